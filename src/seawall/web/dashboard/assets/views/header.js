// The top of every view: the service's name, the navigation and the theme.

import { addressOf } from "../core/address.js";
import { storedToken } from "../core/api.js";
import { byId, h, redraw } from "../core/dom.js";
import { signOut } from "../core/session.js";
import { browserStorage } from "../core/storage.js";
import { badge } from "../parts/elements.js";

const THEME_KEY = "seawall theme";

export const logo = () =>
  h(
    "svg.logo",
    { viewBox: "0 0 24 24", "aria-hidden": "true" },
    h("rect", { width: 24, height: 24, rx: 6 }),
    h("path", { d: "M4.5 10q2-3 4 0t4 0M4.5 15q2-3 4 0t4 0M17.5 6.5v11" }),
  );

export function applyTheme() {
  const theme = browserStorage.getItem(THEME_KEY);
  if (theme) document.documentElement.dataset.theme = theme;
}

function themeButton() {
  const { theme } = document.documentElement.dataset;
  const isDark = theme ? theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  function onclick() {
    browserStorage.setItem(THEME_KEY, isDark ? "light" : "dark");
    applyTheme();
    redraw();
  }
  return h("button.quiet", { key: "theme", onclick }, isDark ? "Light" : "Dark");
}

/** `sections` are [view, label], and `current` is the view of the one that is open. */
export function pageHeader({ title, mayAct }, sections, current) {
  const tab = ([view, label]) =>
    h("a", { key: view, href: addressOf(view), "aria-current": view === current && "page" }, label);
  return h(
    "header.top",
    h("button.skip", { onclick: () => byId("view-title")?.focus() }, "Skip to the content"),
    h("p.brand", logo(), h("span.name", title ?? "seawall"), !mayAct && badge("idle", "read-only")),
    h("nav", { "aria-label": "Views" }, sections.map(tab)),
    h(
      "div.controls",
      themeButton(),
      storedToken() && h("button.quiet", { onclick: signOut }, "Sign out"),
    ),
  );
}
