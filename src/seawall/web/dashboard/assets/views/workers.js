// The workers: who is alive, where, with which tasks and versions, and what each is running.

import { h } from "../core/dom.js";
import { count, dotted, exact, sentence } from "../core/format.js";
import { load } from "../core/resources.js";
import { age, badge, legend, link, viewHeading } from "../parts/elements.js";
import { pagedList } from "../parts/list.js";

const WORKER_TONES = { alive: "good", stopping: "held", lost: "bad" };
const MAX_NAMES_IN_LINE = 4;

/** Shows a few items, and folds a long list. */
function foldedList(items, summary) {
  const list = h(
    "ul",
    items.map((item) => h("li", item)),
  );
  return items.length > MAX_NAMES_IN_LINE ? h("details", h("summary", summary), list) : list;
}

function workerIdentity({ id, host, pid, release, seawallVersion }) {
  return [
    h("p", h("b", host), h("span.soft", ` pid ${pid}`)),
    h("p.soft", dotted(release && `release ${release}`, `seawall ${seawallVersion}`)),
    h("p", h("code.soft", id)),
  ];
}

function workerServes({ queues, workflows }) {
  const items = [
    ...queues.map(({ name, tasks }) => [
      link("jobs", { queue: name }, name),
      h("span.soft", ` ${tasks.join(", ")}`),
    ]),
    ...workflows.map(({ name, version }) => [
      link("runs", { workflow: name }, name),
      h("span.soft", ` workflow, version ${version}`),
    ]),
  ];
  return foldedList(
    items,
    dotted(
      queues.length && count(queues.length, "queue"),
      workflows.length && count(workflows.length, "workflow"),
    ),
  );
}

function workerRunning({ running, runningCount }) {
  const item = ({ kind, id, queue, task, workflow, since }) => [
    kind === "job"
      ? link("job", { queue, id }, `${task} ${id}`)
      : link("run", { workflow, id }, `${workflow} ${id}`),
    since && h("span.soft", " started ", age(since)),
  ];
  const more =
    runningCount > running.length ? [`and ${exact(runningCount - running.length)} more`] : [];
  return runningCount
    ? foldedList([...running.map(item), ...more], `${exact(runningCount)} jobs and runs`)
    : h("span.soft", "Nothing");
}

function workerStatus({ status, stalled, seenAt }) {
  return [
    badge(WORKER_TONES[status], sentence(status)),
    stalled && badge("bad", "Stalled"),
    h("p.soft", "seen ", age(seenAt)),
  ];
}

export function workersView(filter) {
  const resource = load("workers", filter);
  const counts = Object.entries(resource.data?.counts ?? {}).filter(([, amount]) => amount);
  const list = pagedList(resource, {
    rows: "workers",
    noun: ["worker"],
    keyOf: ({ id }) => id,
    columns: [
      ["Worker", workerIdentity, "lead"],
      ["Status", workerStatus, "short"],
      ["Serves", workerServes],
      ["Running", workerRunning],
      ["Slots", ({ concurrency }) => exact(concurrency), "number"],
      ["Started", ({ startedAt }) => age(startedAt), "short"],
    ],
  });
  const summary = legend(
    counts.map(([status, amount]) => [WORKER_TONES[status], status, exact(amount)]),
  );
  return [
    viewHeading("Workers", summary, filter.get("id") && link("workers", {}, "Show all")),
    h("div.card", list),
  ];
}
