// Actions on many jobs or runs: on the ticked rows, or on everything that matches a filter.
//
// Either way the dialog holds a list of ids with their revisions. So the action touches only what
// was counted, and leaves alone what has changed since.
//
// A `kind` has the `noun`, the `path` of its endpoints, and its `actions` by name. Each action has
// its `effect`, and `appliesTo(row)`.

import { queryString, withChanges } from "../core/address.js";
import { request } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, exact, sentence } from "../core/format.js";
import { confirmAction } from "./dialog.js";
import { selection } from "./list.js";

function bulkAction(kind, name, items, more) {
  const [verb, amount] = [sentence(name), count(items.length, kind.noun)];
  const { effect, isDestructive } = kind.actions[name];
  return {
    title: `${verb} ${amount}?`,
    confirm: `${verb} ${amount}`,
    effect: [h("p", effect), more.notes.map((note) => note && h("p", note))],
    isDestructive,
    path: `${kind.path}/${name}`,
    body: { items, filter: more.filter },
    done: () => selection.clear(),
  };
}

function selectionButton(kind, name) {
  const rows = [...selection.values()].filter(kind.actions[name].appliesTo);
  const items = rows.map(({ id, workflow, revision }) => ({ id, workflow, revision }));
  const others = selection.size - rows.length;
  const notes = [
    others > 0 && `This does not apply to ${exact(others)} of the selected ${kind.noun}s.`,
  ];
  const onclick = () => confirmAction(bulkAction(kind, name, items, { notes }));
  return (
    rows.length > 0 &&
    h("button", { key: name, onclick }, `${sentence(name)} ${exact(rows.length)} selected`)
  );
}

/** Returns the action on all that matches `filter`. A large one is done in batches, from `cursor`. */
function filterAction(kind, name, filter, cursor = null) {
  async function prepare() {
    const found = await request(
      `${kind.path}/selection${queryString(withChanges(filter, { action: name, cursor, limit: null }))}`,
    );
    const nextBatch = () => confirmAction(filterAction(kind, name, filter, found.next));
    const scope = `Filter: ${found.filter || "none"}.`;
    if (!found.count) {
      const further = found.next && [
        h("p", `The search stopped after ${exact(found.scanned)} rows.`),
        h("button", { type: "button", onclick: nextBatch }, "Search further"),
      ];
      return { title: `No ${kind.noun}s to ${name}`, effect: [h("p", scope), further] };
    }
    const notes = [
      scope,
      found.next && `More ${kind.noun}s may match. You are asked about those next.`,
    ];
    const action = bulkAction(kind, name, found.items, { notes, filter: found.filter });
    return found.next ? { ...action, next: nextBatch } : action;
  }
  return { title: `${sentence(name)} all matching ${kind.noun}s?`, effect: "Counting…", prepare };
}

/** A button that counts what matches `filter`, and then asks. */
export function filterButton(kind, name, filter, subject = `matching ${kind.noun}s`) {
  const text = `${sentence(name)} all`;
  const onclick = () => confirmAction(filterAction(kind, name, filter));
  return h("button", { key: name, "aria-label": `${text} ${subject}`, onclick }, text);
}

/** The buttons above a list. One for the whole filter is offered if it applies to a row in view. */
export function bulkToolbar(kind, filter, rows) {
  const names = Object.keys(kind.actions);
  const isFiltered = withChanges(filter, { cursor: null, limit: null }).size > 0;
  const buttons = selection.size
    ? names.map((name) => selectionButton(kind, name))
    : names.map(
        (name) =>
          isFiltered && rows.some(kind.actions[name].appliesTo) && filterButton(kind, name, filter),
      );
  const hint = isFiltered
    ? "Tick rows, or act on all that match the filter."
    : "Tick rows or set a filter, to act on many at once.";
  return h(
    "div.toolbar",
    { key: "toolbar" },
    h("p.soft", selection.size ? `${exact(selection.size)} selected` : hint),
    h("div.buttons", buttons),
  );
}
