// The dead jobs, grouped by their error.

import { withChanges } from "../core/address.js";
import { h } from "../core/dom.js";
import { bounded, exact, sum } from "../core/format.js";
import { load } from "../core/resources.js";
import { filterButton } from "../parts/bulk.js";
import { age, link, viewHeading } from "../parts/elements.js";
import { pagedList } from "../parts/list.js";
import { searchForm } from "../parts/search.js";
import { JOBS, jobFields } from "./jobs.js";

export function errorsView(filter, overview) {
  const groupFilter = ({ queue, task, errorType }) =>
    withChanges(filter, { queue, task, errorType, state: "dead", cursor: null });
  const subjectOf = ({ queue, task, errorType }) =>
    `${task} jobs in ${queue} that died of ${errorType}`;
  // The user's own conditions are kept. Both of these match a part of an error.
  const unused = ["error", "text"].find((name) => !filter.has(name));
  const messageFilter = (group, start) =>
    withChanges(groupFilter(group), unused ? { [unused]: start } : {});
  function messages(group) {
    const line = ({ start, count }) =>
      h(
        "p.note.clamp",
        `${exact(count)} × `,
        link("jobs", messageFilter(group, start), `${start}…`),
      );
    const others = group.count - sum(group.messages.map(({ count }) => count));
    const rest = others > 0 && h("p.note", `${exact(others)} × other messages`);
    return [group.messages.map(line), rest];
  }
  const summary = (group) => [
    h(
      "p",
      link(
        "jobs",
        groupFilter(group),
        h("b", group.errorType === "hidden" ? "Other errors" : group.errorType),
      ),
    ),
    overview.mayAct && messages(group),
  ];
  const buttons = (group) =>
    ["retry", "delete"].map((name) =>
      filterButton(JOBS, name, groupFilter(group), subjectOf(group)),
    );
  const resource = load("jobs/errors", filter);
  const list = pagedList(resource, {
    rows: "groups",
    noun: ["group"],
    keyOf: ({ queue, task, errorType }) => JSON.stringify([queue, task, errorType]),
    columns: [
      ["Error", summary, "main"],
      ["Task", ({ task }) => task],
      ["Queue", ({ queue }) => queue],
      ["Jobs", (group) => bounded(group.count, resource.data.partial), "number"],
      ["First", ({ firstAt }) => age(firstAt), "short"],
      ["Latest", ({ lastAt }) => age(lastAt), "short"],
      overview.mayAct && ["Actions", (group) => h("div.buttons", buttons(group)), "actions"],
    ],
  });
  return [
    viewHeading(
      "Dead jobs by error",
      link("jobs", withChanges(filter, { state: "dead", cursor: null }), "As a list"),
    ),
    h("div.card", searchForm(jobFields(overview)), list),
  ];
}
