// The list of a run's items and child runs.

import { h } from "../core/dom.js";
import { sentence } from "../core/format.js";
import { load } from "../core/resources.js";
import { viewHeading } from "../parts/elements.js";
import { pagedList } from "../parts/list.js";
import { filterTabs } from "../parts/search.js";
import { RUN_ROWS, RUN_TONES, runLink } from "./runs.js";

export function childrenView(filter) {
  const parent = { workflow: filter.get("workflow"), id: filter.get("id") };
  const statuses = Object.keys(RUN_TONES).map((status) => [status, sentence(status)]);
  const columns = RUN_ROWS.columns.toSpliced(
    2,
    0,
    ["Step", ({ step }) => step],
    ["Item", ({ index }) => index, "number"],
  );
  return [
    viewHeading(
      "Items and child runs",
      h("p", "of ", runLink(parent), filter.get("step") && `, step ${filter.get("step")}`),
    ),
    h(
      "div.card",
      filterTabs("Status", "status", statuses),
      pagedList(load("run/children", filter), { ...RUN_ROWS, columns }),
    ),
  ];
}
