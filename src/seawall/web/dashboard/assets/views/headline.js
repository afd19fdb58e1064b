// What needs attention, above every view. The actuator finds the problems, most severe first.

import { WIDE_SCREEN, h } from "../core/dom.js";
import { capitalized, exact, formatOffset } from "../core/format.js";
import { dot, link } from "../parts/elements.js";

// How many problems stand outside the fold.
const UNFOLDED_PROBLEMS = { wide: 4, narrow: 2 };

function problemText({ text, link: target }) {
  if (!target) return text;
  const { view, ...filter } = target;
  if (view === "breakers") return link("", { breaker: filter.name }, text);
  if (view === "health") return link("", { card: "health" }, text);
  return link(view, filter, text);
}

/** Data that is old proves nothing, so its age comes before the problems that it had. */
function problemsOf({ data, error, isStale, loadedAt }) {
  if (!isStale) return data.problems;
  return [
    { tone: "bad", text: error ? capitalized(error.message) : "The data is out of date" },
    {
      tone: "bad",
      text: `This is how things stood ${formatOffset((loadedAt - Date.now()) / 1000)}`,
    },
    ...data.problems,
  ];
}

export function headline(overview) {
  const [first = { tone: "good", text: "All is well" }, ...rest] = problemsOf(overview);
  const omitted = overview.data.problemsOmitted;
  const room = UNFOLDED_PROBLEMS[WIDE_SCREEN.matches ? "wide" : "narrow"] - 1;
  // "1 more" would take the place of the problem that it hides.
  const folded = rest.length > room + 1 ? rest.splice(room) : [];
  const more = h(
    "details",
    { key: "more" },
    h("summary", `${exact(folded.length + omitted)} more`),
    h(
      "ul",
      folded.map((problem) => h("li", dot(problem.tone), problemText(problem))),
      omitted > 0 && h("li", `and ${exact(omitted)} more`),
    ),
  );
  return h(
    `div.headline.${first.tone}`,
    h("strong", { role: "status" }, problemText(first)),
    rest.map((problem) => h("span", problemText(problem))),
    folded.length > 0 && more,
  );
}
