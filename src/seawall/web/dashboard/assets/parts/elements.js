// Small elements that every view uses. A tone is the class that gives a colour: see theme.css.

import { addressOf } from "../core/address.js";
import { serviceTime } from "../core/clock.js";
import { h } from "../core/dom.js";
import { capitalized, dotted, formatOffset, localTime, seconds, timeZone } from "../core/format.js";
import { toast } from "./toast.js";

const OWN_FRAMES = /((?:^ {2}File ".*\bseawall.(?:core|policies|work)\b.*\n(?: {4}.*\n)*)+)/m;

export const badge = (tone, text) => h(`span.badge.${tone}`, text);
export const dot = (tone) => h(`span.dot.${tone}`);
export const link = (view, filter, ...content) =>
  h("a", { href: addressOf(view, filter) }, content);
export const nameHeading = (...content) => h("h3.name", content);
export const notice = (tone, ...content) => h(`p.notice.${tone}`, content);

export function card(id, title, aside, ...content) {
  const header = h("header", h("h2", { id: `${id}-title` }, title), aside);
  return h("section.card", { id, key: id, "aria-labelledby": `${id}-title` }, header, content);
}

/** The heading of a view. It gets the focus when the view is opened. */
export function viewHeading(title, ...aside) {
  return h(
    "div.view-heading",
    { key: "heading" },
    h("h1", { id: "view-title", tabindex: -1 }, title),
    aside,
  );
}

/** `entries` are [tone, label, value]. */
export function legend(entries) {
  const item = ([tone, label, value]) => h("li", dot(tone), value && h("b", value), label);
  return h("ul.legend", entries.map(item));
}

/** A list of [label, value] pairs. One with no value is left out. */
export function facts(pairs) {
  const present = pairs.filter(([, value]) => value || value === 0);
  return h(
    "dl.facts.inside",
    present.map(([label, value]) => h("div", { key: label }, h("dt", label), h("dd", value))),
  );
}

/** A text that may be long, such as JSON or a traceback, in full and with a button to copy it. */
export function textBlock(label, text, { mayScroll = true, parts = text } = {}) {
  if (!text) return null;
  const onclick = () =>
    navigator.clipboard.writeText(text).then(
      () => toast("Copied"),
      () => toast("The browser did not allow copying"),
    );
  // Only a secure page has a clipboard.
  const copy =
    navigator.clipboard &&
    h("button.quiet.end", { "aria-label": `Copy ${label}`, onclick }, "Copy");
  // A block that scrolls must be able to get the focus, or a keyboard could not read it.
  const isLong = mayScroll && (text.length > 2000 || text.split("\n").length > 20);
  const content = isLong ? h("pre.scrolls", { tabindex: 0 }, parts) : h("pre", parts);
  return h("div.block", { key: label }, h("div.line", h("h3", label), copy), content);
}

/** A traceback, with seawall's frames folded. Its end matters most, so it does not scroll. */
export function tracebackBlock(text) {
  const folded = (lines) => h("details.soft", h("summary", "frames in seawall"), lines);
  const parts = text?.split(OWN_FRAMES).map((lines, index) => (index % 2 ? folded(lines) : lines));
  return textBlock("Traceback", text, { mayScroll: false, parts });
}

const ageOf = (iso) => formatOffset(seconds(iso) - serviceTime());
const fullTime = (iso) => `${localTime(iso)} ${timeZone(iso)}`;

/** How long ago, or in how long. */
export const age = (iso) => iso && h("time", { datetime: iso, title: fullTime(iso) }, ageOf(iso));
/** The date and time, then the age. */
export const moment = (iso) =>
  iso &&
  h("time.moment", { datetime: iso }, h("span", fullTime(iso)), " ", h("span.soft", ageOf(iso)));

/** Draws a resource's data, or says why there is none. Stale data is kept, and marked. */
export function loaded(resource, draw) {
  const { data, error, isStale, loadedAt } = resource;
  const problem = error && capitalized(error.message);
  if (!data && !error) return h("p.empty", "Loading…");
  if (!data) return h("p.notice.bad", { role: "alert" }, problem);
  const since = `This is how things stood ${formatOffset((loadedAt - Date.now()) / 1000)}`;
  return h(
    isStale ? "div.stack.stale" : "div.stack",
    isStale && notice("refused", dotted("Stale", problem, since)),
    h("div.stack", { key: "data" }, draw(data)),
  );
}
