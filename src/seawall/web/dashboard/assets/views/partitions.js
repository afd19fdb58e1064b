// The partitions with the most unfinished work.

import { h } from "../core/dom.js";
import { bounded, count, sentence } from "../core/format.js";
import { load } from "../core/resources.js";
import { loaded, viewHeading } from "../parts/elements.js";
import { table } from "../parts/list.js";
import { searchForm } from "../parts/search.js";
import { WORKFLOW_PREFIX, queueField, workLink } from "./queues.js";

export function partitionsView(filter, { store }) {
  const number = (field) => [sentence(field), (row) => bounded(row[field], row.partial), "number"];
  const columns = [
    [
      "Partition",
      ({ queue, name }) =>
        name === undefined
          ? h("span.soft", "Needs the full token")
          : h("b", workLink(queue, { partition: name }, name)),
      "main",
    ],
    ["Queue", ({ queue }) => workLink(queue)],
    ...["ready", "delayed", "running"].map(number),
  ];
  const list = ({ partitions, omitted, partial }) => [
    partitions.length
      ? table("Partitions", columns, partitions, () => undefined)
      : h("p.empty", "No partition has unfinished work."),
    (partial || omitted > 0) &&
      h(
        "footer.pager",
        h(
          "p.soft",
          omitted > 0 && `${count(omitted, "smaller partition")} not shown. `,
          partial &&
            "There are too many partitions to compare them all, so a larger one may be missing.",
        ),
      ),
  ];
  const workflows = store.workflows.map((name) => WORKFLOW_PREFIX + name);
  return [
    viewHeading("Largest partitions"),
    h(
      "div.card",
      searchForm([queueField(store, workflows)]),
      loaded(load("partitions", filter), list),
    ),
  ];
}
