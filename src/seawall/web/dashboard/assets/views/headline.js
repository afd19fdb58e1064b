// What needs attention, above every view. The actuator finds the problems, most severe first.

import { h } from "../core/dom.js";
import { capitalized, exact, formatOffset } from "../core/format.js";
import { dot, link } from "../parts/elements.js";

const MAX_PROBLEMS_IN_LINE = 4;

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
  const folded = rest.splice(MAX_PROBLEMS_IN_LINE - 1);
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
