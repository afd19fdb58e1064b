// The list of workflow runs.

import { addressOf } from "../core/address.js";
import { h } from "../core/dom.js";
import { bounded, sentence } from "../core/format.js";
import { bulkToolbar } from "../parts/bulk.js";
import { age, badge, link, viewHeading } from "../parts/elements.js";
import { loadList, pagedList } from "../parts/list.js";
import { TEXT_FIELD, TIME_FIELDS, filterTabs, hasOnly, searchForm } from "../parts/search.js";

export const RUN_TONES = {
  needs_attention: "bad",
  waiting: "refused",
  running: "other",
  pending: "idle",
  compensating: "held",
  compensated: "held",
  completed: "good",
};

const runAction = (statuses, effect, isDestructive = false) => ({
  effect,
  isDestructive,
  appliesTo: ({ status }) => statuses.includes(status),
});

// A list does not have the journals, so it goes by status. The actuator skips a run to which the
// action does not apply after all, and says so.
export const RUNS = {
  noun: "run",
  path: "runs",
  actions: {
    retry: runAction(["needs_attention"], "What gave up is tried again."),
    cancel: runAction(
      ["pending", "running", "waiting", "needs_attention"],
      "No more steps start, and every step that was started is undone.",
      true,
    ),
    delete: runAction(
      ["completed", "compensated"],
      "A run that is deleted is gone, with its journal. This cannot be undone.",
      true,
    ),
  },
};

export const runLink = ({ workflow, id }) => link("run", { workflow, id }, h("b", id));
export const runBadges = ({ status, stranded }) => [
  badge(RUN_TONES[status] ?? "idle", sentence(status)),
  stranded && badge("bad", "Stranded"),
];

export function tagLinks({ tags = {} }) {
  const tag = ([name, value]) =>
    h("a.tag", { href: addressOf("runs", { tag: `${name}=${value}` }) }, `${name}=${value}`);
  return Object.keys(tags).length > 0 && h("span.tags", Object.entries(tags).map(tag));
}

function runSummary(run) {
  return [
    h("p", runLink(run), " ", tagLinks(run)),
    run.awaiting?.length > 0 && h("p.note", `Waits for ${run.awaiting.join(", ")}`),
    run.errors?.map((error) => error !== "hidden" && h("p.note.clamp.bad", error)),
  ];
}

export const RUN_ROWS = {
  rows: "runs",
  noun: ["run"],
  keyOf: ({ workflow, id }) => JSON.stringify([workflow, id]),
  columns: [
    ["Run", runSummary, "main"],
    ["Status", runBadges, "short"],
    ["Workflow", ({ workflow }) => workflow],
    ["Started", ({ startedAt }) => age(startedAt), "short"],
    ["Updated", ({ updatedAt }) => age(updatedAt), "short"],
  ],
};

/** How many runs of all workflows have this status. */
export const runCountOf = ({ runCounts, runCountsAtLeast }, status) =>
  runCounts[status] > 0 && bounded(runCounts[status], runCountsAtLeast.includes(status));

export function runsView(filter, { mayAct, store }) {
  const resource = loadList("runs/search", filter);
  const statuses = Object.keys(RUN_TONES).map((status) => [
    status,
    sentence(status),
    hasOnly(filter, "status") && runCountOf(store, status),
  ]);
  const fields = [
    mayAct && TEXT_FIELD,
    { name: "id", label: "Id" },
    { name: "workflow", label: "Workflow", choices: resource.data?.workflows ?? [] },
    mayAct && { name: "tag", label: "Tag", placeholder: "name=value" },
    mayAct && { name: "partition", label: "Partition" },
    { name: "errorType", label: "Error type" },
    mayAct && { name: "error", label: "Error text" },
    ...TIME_FIELDS,
  ];
  const list = pagedList(resource, {
    ...RUN_ROWS,
    nameOf: mayAct && (({ id }) => `run ${id}`),
    toolbar: mayAct && ((rows) => bulkToolbar(RUNS, filter, rows)),
  });
  return [
    viewHeading("Runs"),
    h("div.card", filterTabs("Status", "status", statuses), searchForm(fields), list),
  ];
}
