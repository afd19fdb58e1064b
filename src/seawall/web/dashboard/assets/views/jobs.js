// The list of jobs.

import { withChanges } from "../core/address.js";
import { h } from "../core/dom.js";
import { exact, rounded, sentence } from "../core/format.js";
import { bulkToolbar } from "../parts/bulk.js";
import { bar } from "../parts/charts.js";
import { age, badge, link, viewHeading } from "../parts/elements.js";
import { loadList, pagedList } from "../parts/list.js";
import { TEXT_FIELD, TIME_FIELDS, filterTabs, hasOnly, searchForm } from "../parts/search.js";
import { countOf, queueField } from "./queues.js";

const JOB_TONES = {
  running: "other",
  ready: "refused",
  delayed: "idle",
  succeeded: "good",
  dead: "bad",
  cancelled: "idle",
  expired: "idle",
};

const jobAction = (name, effect, isDestructive = false) => ({
  effect,
  isDestructive,
  appliesTo: (job) => job.actions.includes(name),
});

export const JOBS = {
  noun: "job",
  path: "jobs",
  actions: {
    retry: jobAction(
      "retry",
      "A dead job runs again, with a new set of attempts. A delayed job runs now.",
    ),
    cancel: jobAction("cancel", "A job that is cancelled is not started again.", true),
    delete: jobAction(
      "delete",
      "A job that is deleted is gone, with its arguments. This cannot be undone.",
      true,
    ),
  },
};

export const jobBadge = (state) => badge(JOB_TONES[state], sentence(state));

export function jobFields({ mayAct, store }) {
  return [
    mayAct && TEXT_FIELD,
    { name: "id", label: "Id" },
    queueField(store),
    { name: "task", label: "Task" },
    mayAct && { name: "key", label: "Key" },
    mayAct && { name: "partition", label: "Partition" },
    { name: "errorType", label: "Error type" },
    mayAct && { name: "error", label: "Error text" },
    ...TIME_FIELDS,
  ];
}

function jobSummary({ id, queue, task, argsPreview, progressPreview, state, error }) {
  return [
    h("p", link("job", { queue, id }, h("b", task)), " ", h("code.soft", id)),
    argsPreview && h("p.clamp", h("code", argsPreview)),
    state === "running" && progressPreview && progressOf(progressPreview),
    error && h("p.note.clamp.bad", error),
  ];
}

/** A number from 0 to 1 is drawn as a bar. Any other progress is shown as it is. */
export function progressOf(json) {
  const share = Number(json);
  if (!(share >= 0 && share <= 1)) return h("p", h("code", json));
  const text = `${rounded(100 * share)}%`;
  return h(
    "div.line.progress",
    bar("meter", [{ tone: "other", from: 0, to: share }], `${text} done`),
    h("span.soft", text),
  );
}

function jobTime({ state, finishedAt, runAt, enqueuedAt }) {
  const enqueued = ["enqueued ", age(enqueuedAt)];
  const later = finishedAt
    ? ["ended ", age(finishedAt)]
    : state === "delayed" && ["due ", age(runAt)];
  return later ? [h("p", later), h("p.soft", enqueued)] : enqueued;
}

const JOB_COLUMNS = [
  ["Job", jobSummary, "main"],
  ["State", ({ state }) => jobBadge(state), "short"],
  ["Queue", ({ queue, partition }) => [queue, partition && h("p.soft", partition)]],
  ["Attempts", ({ attempts }) => exact(attempts), "number"],
  ["When", jobTime, "short.unlabelled"],
];

function stateTabs(filter, { queues, totals }) {
  const queue = filter.get("queue");
  const counts =
    hasOnly(filter, "queue", "state") &&
    (queue ? queues.find(({ name }) => name === queue) : totals);
  const tab = (state) => [state, sentence(state), counts?.[state] > 0 && countOf(counts, state)];
  return filterTabs("State", "state", Object.keys(JOB_TONES).map(tab));
}

export function jobsView(filter, overview) {
  const { mayAct } = overview;
  const list = pagedList(loadList("jobs", filter), {
    rows: "jobs",
    noun: ["job"],
    columns: JOB_COLUMNS,
    keyOf: ({ id }) => id,
    nameOf: mayAct && (({ id }) => `job ${id}`),
    toolbar: mayAct && ((rows) => bulkToolbar(JOBS, filter, rows)),
  });
  const grouped = withChanges(filter, { state: null, cursor: null });
  return [
    viewHeading("Jobs", link("errors", grouped, "Dead jobs by error")),
    h("div.card", stateTabs(filter, overview.store), searchForm(jobFields(overview)), list),
  ];
}
