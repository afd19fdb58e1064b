// Marks what the actuator last read from a store that has stopped answering.

import { h } from "../core/dom.js";
import { age, card, notice } from "./elements.js";

export const staleStoreNotice = ({ stale, readAt }) =>
  stale &&
  notice(
    "refused",
    "Stale · ",
    readAt ? ["The store last answered ", age(readAt)] : "The store has not answered yet",
  );

/** A card that shows data from the store. */
export function storeCard(store, id, title, aside, ...content) {
  return card(
    id,
    title,
    aside,
    h(
      store.stale ? "div.stale" : "div",
      staleStoreNotice(store),
      h("div", { key: "data" }, content),
    ),
  );
}
