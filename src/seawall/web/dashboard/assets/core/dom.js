// A small virtual DOM. Text always becomes a text node, so a name, an error
// or a payload can never be parsed as HTML.

const SVG_TAGS = new Set(["svg", "path", "rect", "title"]);
// These reverse the text that follows them, so that "txt.exe" would read as "exe.txt".
const DIRECTION_CONTROLS = /[\u202a-\u202e\u2066-\u2069]/g;

const visibleText = (text) =>
  String(text).replace(DIRECTION_CONTROLS, (control) => `\\u${control.charCodeAt(0).toString(16)}`);

/** Describes an element. `selector` is a tag and its classes, as in "p.soft". */
export function h(selector, attributes, ...children) {
  if (attributes?.constructor !== Object || attributes.tag) {
    [attributes, children] = [{}, [attributes, ...children]];
  }
  const [tag, ...classes] = selector.split(".");
  const { key, ...rest } = attributes;
  const shown = children.flat(Infinity).filter((child) => child || child === 0);
  return { tag, key, attributes: { ...rest, class: classes.join(" ") || null }, children: shown };
}

/** Changes `parent` as little as it can, so that focus, selection and open details survive. */
export function patch(parent, children) {
  const idOf = (child, index) =>
    `${child.tag} ${child.key === undefined ? index : `key ${child.key}`}`;
  const old = new Map([...parent.childNodes].map((node) => [node.drawnAs, node]));
  const wanted = new Set(children.map(idOf));
  for (const [id, node] of old) if (!wanted.has(id)) node.remove();
  children.forEach((child, index) => {
    const node = old.get(idOf(child, index)) ?? create(child.tag);
    node.drawnAs = idOf(child, index);
    if (child.tag) {
      assign(node, child.attributes);
      patch(node, child.children);
    } else if (node.data !== visibleText(child)) {
      node.data = visibleText(child);
    }
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index]);
  });
}

function create(tag) {
  if (!tag) return document.createTextNode("");
  if (SVG_TAGS.has(tag)) return document.createElementNS("http://www.w3.org/2000/svg", tag);
  return document.createElement(tag);
}

/** An attribute that is false, null or undefined is left out. */
function assign(node, attributes) {
  const before = node.drawnWith ?? {};
  for (const name of Object.keys({ ...before, ...attributes })) {
    const value = attributes[name] ?? false;
    if (name.startsWith("on")) node[name] = value || null;
    else if (name === "checked" || name === "indeterminate") node[name] = value;
    else if (value === before[name]) continue;
    else if (value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
  node.drawnWith = attributes;
}

const redraws = new EventTarget();

/** Asks for the page to be drawn again, after a change to something that it shows. */
export const redraw = () => void redraws.dispatchEvent(new Event("redraw"));
export const onRedraw = (draw) => redraws.addEventListener("redraw", draw);
export const byId = (id) => document.getElementById(id);

/** Matches unless the screen is a phone's. The styles change at the same width. */
export const WIDE_SCREEN = matchMedia("(min-width: 701px)");
WIDE_SCREEN.addEventListener("change", redraw);
