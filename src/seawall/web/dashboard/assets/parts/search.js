// The controls that filter a list. They change the address, and the list follows that.

import { changedAddress, currentAddress } from "../core/address.js";
import { WIDE_SCREEN, h } from "../core/dom.js";
import { localTime } from "../core/format.js";
import { reloadAll } from "../core/resources.js";

/** Links that each set the parameter `name`. `choices` are [value, label, count]. */
export function filterTabs(label, name, choices) {
  const chosen = currentAddress().filter.getAll(name);
  function tab([value, text, amount]) {
    const isCurrent = value ? chosen.includes(value) : !chosen.length;
    return h(
      "a",
      { href: changedAddress({ [name]: value }), "aria-current": isCurrent && "true" },
      text,
      amount && [" ", h("span.count", amount)],
    );
  }
  return h("nav.tabs", { key: "tabs", "aria-label": label }, [[null, "All"], ...choices].map(tab));
}

/** Whether `filter` has no condition but these. The overview's counts then fit its list. */
export const hasOnly = (filter, ...names) =>
  [...filter.keys()].every((name) => [...names, "cursor", "limit"].includes(name));

/** The value that a field shows. The address has times in UTC, and a field in local time. */
function shownValue(value, type) {
  if (type !== "datetime-local") return value;
  return Date.parse(value) ? localTime(value).replace(" ", "T") : "";
}

function searchField({ name, label, type = "text", choices, placeholder }, value, index) {
  const key = `${name} ${index}`;
  if (!choices) {
    const step = type === "datetime-local" && 1;
    const input = {
      name,
      type,
      step,
      placeholder,
      value: shownValue(value, type),
      autocomplete: "off",
      autocapitalize: "off",
      spellcheck: "false",
    };
    return h(`label.${type}`, { key }, label, h("input", input));
  }
  const option = (each) =>
    h("option", { key: each, value: each, selected: each === value }, each || "Any");
  const onchange = (event) => event.target.form.requestSubmit();
  const id = `search-${name}`;
  return h(
    "div.choice",
    { key },
    h("label", { for: id }, label),
    h("select", { id, name, onchange }, [...new Set(["", ...choices, value])].map(option)),
  );
}

/** A pasted text often has spaces around it. One that came from the address is kept as it is. */
function enteredValue({ type, value, defaultValue }) {
  if (type === "datetime-local") return value && new Date(value).toISOString();
  return type === "text" && value !== defaultValue ? value.trim() : value;
}

function submitSearch(event) {
  event.preventDefault();
  const changes = {};
  for (const field of event.target.elements) {
    if (field.name) (changes[field.name] ??= []).push(enteredValue(field));
  }
  const before = location.href;
  location.hash = changedAddress(changes);
  if (location.href === before) reloadAll();
}

/** `fields` are { name, label }, with an input's `type` and `placeholder`, or a list of `choices`. */
export function searchForm(fields) {
  const { filter } = currentAddress();
  const present = fields.filter(Boolean);
  const used = present.filter(({ name }) => filter.get(name));
  const valuesOf = ({ name }) => (filter.has(name) ? filter.getAll(name) : [""]);
  const cleared = changedAddress(Object.fromEntries(used.map(({ name }) => [name, null])));
  return h(
    "details.search",
    { key: "search", open: WIDE_SCREEN.matches },
    h(
      "summary",
      used.length
        ? `Filtered by ${used.map(({ label }) => label.toLowerCase()).join(", ")}`
        : "Filters",
    ),
    h(
      "form",
      { role: "search", onsubmit: submitSearch },
      present.map((field) =>
        valuesOf(field).map((value, index) => searchField(field, value, index)),
      ),
      h(
        "div.buttons",
        { key: "buttons" },
        h("button.primary", "Search"),
        used.length > 0 && h("a", { href: cleared }, "Clear"),
      ),
    ),
  );
}

export const TEXT_FIELD = { name: "text", label: "Contains", placeholder: "any text" };
export const TIME_FIELDS = [
  { name: "since", label: "From", type: "datetime-local" },
  { name: "until", label: "Until", type: "datetime-local" },
];
