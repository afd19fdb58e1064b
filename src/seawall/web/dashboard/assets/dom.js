// A small virtual DOM, and formatting helpers. Text always becomes a text node, so a name, an error
// or a payload can never be parsed as HTML.

const SVG_TAGS = new Set(["svg", "path", "rect", "title"]);

/** Describes an element. `selector` is a tag and its classes, as in "p.soft". */
function h(selector, attributes, ...children) {
  if (attributes?.constructor !== Object || attributes.tag) {
    [attributes, children] = [{}, [attributes, ...children]];
  }
  const [tag, ...classes] = selector.split(".");
  const { key, ...rest } = attributes;
  const shown = children.flat(Infinity).filter((child) => child || child === 0);
  return { tag, key, attributes: { ...rest, class: classes.join(" ") || null }, children: shown };
}

/** Changes `parent` as little as it can, so that focus, selection and open details survive. */
function patch(parent, children) {
  const idOf = (child, index) => `${child.tag} ${child.key ?? index}`;
  const old = new Map([...parent.childNodes].map((node) => [node.drawnAs, node]));
  const wanted = new Set(children.map(idOf));
  for (const [id, node] of old) if (!wanted.has(id)) node.remove();
  children.forEach((child, index) => {
    const node = old.get(idOf(child, index)) ?? create(child.tag);
    node.drawnAs = idOf(child, index);
    if (child.tag) {
      assign(node, child.attributes);
      patch(node, child.children);
    } else if (node.data !== String(child)) {
      node.data = child;
    }
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index]);
  });
}

function create(tag) {
  if (!tag) return document.createTextNode("");
  if (SVG_TAGS.has(tag)) return document.createElementNS("http://www.w3.org/2000/svg", tag);
  return document.createElement(tag);
}

function assign(node, attributes) {
  const before = node.drawnWith ?? {};
  for (const name of Object.keys({ ...before, ...attributes })) {
    const value = attributes[name] ?? null;
    if (name.startsWith("on")) node[name] = value;
    else if (value === null) node.removeAttribute(name);
    else if (value !== before[name]) node.setAttribute(name, value);
  }
  node.drawnWith = attributes;
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const number = (value) => compact.format(Math.abs(value) >= 10 ? Math.round(value) : value);
const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
const words = (name) => name.toLowerCase().replaceAll("_", " ");
const sentence = (name) => words(name).replace(/^./, (first) => first.toUpperCase());
const seconds = (iso) => Date.parse(iso) / 1000;
const clockTime = (iso) => new Date(iso).toLocaleTimeString("en-GB");
const sum = (values) => values.reduce((total, value) => total + value, 0);

function formatDuration(length) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]].find(
    ([size]) => length >= (size > 1 ? 1.5 * size : 1),
  ) ?? [0.001, "ms"];
  return `${number(Math.max(length, 0) / size)} ${unit}`;
}

const badge = (tone, text) => h(`span.badge.${tone}`, text);
const dot = (tone) => h(`span.dot.${tone}`);
const named = (text) => h("h3.name", { title: text }, text);

function card(id, title, aside, ...content) {
  const header = h("header", h("h2", { id: `${id}-title` }, title), aside);
  return h("section.card", { id, key: id, "aria-labelledby": `${id}-title` }, header, content);
}

/** `entries` are [tone, label, value]. */
function legend(entries) {
  const item = ([tone, label, value]) => h("li", dot(tone), value && h("b", value), label);
  return h("ul.legend", entries.map(item));
}
