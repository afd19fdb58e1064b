// The one list: a table with paging and, where rows can be acted on, a selection.

import { changedAddress, currentAddress } from "../core/address.js";
import { h, redraw } from "../core/dom.js";
import { capitalized, count, exact } from "../core/format.js";
import { load } from "../core/resources.js";
import { loaded } from "./elements.js";

/** The ticked rows by key, each as it was when it was ticked. */
export const selection = new Map();
/** For each page's cursor, the cursor of the page before. The actuator pages forward only. */
const previousCursors = new Map();

/** `columns` are [heading, cell, class]: `cell(row)` draws a cell. On a phone a row is a block. */
export function table(label, columns, rows, keyOf) {
  const present = columns.filter(Boolean);
  const kind = (tag, name) => (name ? `${tag}.${name}` : tag);
  const heading = ([text, , name]) =>
    h(kind("th", name), { scope: "col" }, name === "actions" ? h("span.unseen", text) : text);
  const cells = (row) =>
    present.map(([text, cell, name]) =>
      h(kind("td", name), { "data-label": typeof text === "string" && text }, cell(row)),
    );
  return h(
    "table",
    { key: "table", "aria-label": label },
    h("thead", h("tr", present.map(heading))),
    h(
      "tbody",
      rows.map((row) => h("tr", { key: keyOf(row) }, cells(row))),
    ),
  );
}

function tickColumn(rows, keyOf, nameOf) {
  function tick(label, covered) {
    const ticked = covered.filter((row) => selection.has(keyOf(row))).length;
    function onchange({ target }) {
      for (const row of covered)
        target.checked ? selection.set(keyOf(row), row) : selection.delete(keyOf(row));
      redraw();
    }
    const state = {
      checked: ticked === covered.length,
      indeterminate: ticked > 0 && ticked < covered.length,
    };
    return h(
      "label",
      h("input", { type: "checkbox", onchange, ...state }),
      h("span.unseen", label),
    );
  }
  return [tick("Select this page", rows), (row) => tick(`Select ${nameOf(row)}`, [row]), "tick"];
}

/** Says how much of the list is shown, and links to the rest. */
function pager(resource, shown, noun, cursorName) {
  const { next, partial, scanned, omitted = 0, total = shown + omitted } = resource.data;
  const cursor = currentAddress().filter.get(cursorName);
  const to = (target, text, onclick) =>
    h("a.button", { key: text, href: changedAddress({ [cursorName]: target }), onclick }, text);
  const amount =
    total > shown ? `${exact(shown)} of ${count(total, ...noun)}` : count(shown, ...noun);
  const extent = partial
    ? `${amount} found. The search stopped after ${exact(scanned)} rows, so there may be more.`
    : next
      ? `${amount} on this page. There are more.`
      : cursor
        ? `${amount} on this page, the last.`
        : shown > 0 && amount + (resource.isPolled ? "" : ".");
  return (
    extent &&
    h(
      "footer.pager",
      { key: "pager" },
      h(
        partial ? "p.note.refused" : "p.soft",
        extent,
        !resource.isPolled && " This list does not update by itself.",
      ),
      h(
        "div.buttons",
        cursor && to(null, "First"),
        previousCursors.get(cursor) && to(previousCursors.get(cursor), "Previous"),
        next &&
          to(next, partial ? "Search further" : "Next", () => previousCursors.set(next, cursor)),
      ),
    )
  );
}

/**
 * Draws one page of a list from `resource`.
 *
 * - `rows`: the field of the reply that holds them. `noun` is [singular, plural].
 * - `columns`, `keyOf`: as for `table`. `nameOf(row)` makes rows selectable, and labels their boxes.
 * - `toolbar(rows)`: what stands above the rows.
 */
export function pagedList(
  resource,
  { rows: field, noun, columns, keyOf, nameOf, toolbar, cursorName = "cursor" },
) {
  const plural = noun[1] ?? `${noun[0]}s`;
  return loaded(resource, (data) => {
    const rows = data[field];
    const shown = [nameOf && tickColumn(rows, keyOf, nameOf), ...columns];
    return [
      rows.length > 0 && toolbar && toolbar(rows),
      rows.length > 0
        ? table(capitalized(plural), shown, rows, keyOf)
        : !data.partial && h("p.empty", `No ${plural} found.`),
      pager(resource, rows.length, noun, cursorName),
    ];
  });
}

/** Loads a list that has a selection. It stands still while rows are ticked. */
export const loadList = (path, filter) =>
  load(path, filter, selection.size ? { interval: Infinity } : {});
