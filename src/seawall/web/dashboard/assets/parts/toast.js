// Short messages at the bottom of the window.

import { byId, h, patch } from "../core/dom.js";

const TOAST_MS = 6000;

/** Shows a message for a few seconds or, if `isLasting`, until it is dismissed. */
export function toast(text, isLasting = false) {
  const message = byId("toasts").appendChild(document.createElement("p"));
  const onclick = () => message.remove();
  patch(message, isLasting ? [text, h("button", { onclick }, "Dismiss")] : [text]);
  if (!isLasting) setTimeout(onclick, TOAST_MS);
}
