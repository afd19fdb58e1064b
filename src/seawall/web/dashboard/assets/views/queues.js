// Queues: their card on the overview, their list, and their largest partitions.

import { addressOf } from "../core/address.js";
import { h } from "../core/dom.js";
import {
  bounded,
  count,
  dotted,
  exact,
  formatDuration,
  rounded,
  sentence,
  words,
} from "../core/format.js";
import { load } from "../core/resources.js";
import { stacked } from "../parts/charts.js";
import { actionButton } from "../parts/dialog.js";
import { badge, link, loaded, viewHeading } from "../parts/elements.js";
import { table } from "../parts/list.js";
import { searchForm } from "../parts/search.js";
import { staleStoreNotice, storeCard } from "../parts/stale.js";
import { timeline } from "../parts/timeline.js";

const MAX_OVERVIEW_QUEUES = 6;
const WORKFLOW_PREFIX = "workflow:";

const depthKey = (name) => `queue\n${name}`;
/** One of the counts of a queue, or of the totals. */
export const countOf = (queue, field) => bounded(queue[field], queue.atLeast.includes(field));

export function sampleQueues(queues, values) {
  for (const { name, depth } of queues) values.set(depthKey(name), depth);
}

/** A link to the jobs of a queue, or to the runs of the workflow that "workflow:NAME" stands for. */
export function workLink(queue, filter = {}, text = null) {
  if (!queue.startsWith(WORKFLOW_PREFIX)) return link("jobs", { queue, ...filter }, text ?? queue);
  const workflow = queue.slice(WORKFLOW_PREFIX.length);
  return link("runs", { workflow, ...filter }, text ?? `${workflow} (workflow)`);
}

function pauseButton({ name, paused, revision }) {
  const [verb, effect] = paused
    ? ["Resume", "Workers start its jobs again."]
    : ["Pause", "Running jobs finish, and no more start. New jobs are still accepted."];
  const body = { queue: name, ifRevision: revision };
  return h(
    "div.buttons",
    actionButton(verb, name, { effect, path: `actions/queue/${words(verb)}`, body }),
  );
}

function queueHeading({ name, paused, unserved }) {
  return h(
    "div.line",
    h("b.name", link("jobs", { queue: name }, name)),
    paused && badge("held", "Paused"),
    unserved.length > 0 && badge("bad", "No worker"),
  );
}

function deadLink(queue) {
  return (
    queue.dead > 0 &&
    h(
      "a.badge.bad",
      { href: addressOf("errors", { queue: queue.name }) },
      `${countOf(queue, "dead")} dead`,
    )
  );
}

function queueRow(queue, mayAct) {
  const { name, oldestAge, successRate } = queue;
  const points = timeline.levels(depthKey(name));
  return h(
    "li.wide-row",
    { key: name },
    h(
      "div",
      queueHeading(queue),
      h(
        "p.soft",
        `${countOf(queue, "running")} running · ${rounded(successRate)} done/s over 1 min`,
      ),
    ),
    h("div", stacked([{ tone: "other", points }], `Depth of ${name} over time`).chart),
    h(
      "div",
      h("p", `${countOf(queue, "depth")} waiting`),
      oldestAge >= 1 && h("p.soft", `oldest ${formatDuration(oldestAge)}`),
      deadLink(queue),
    ),
    mayAct && pauseButton(queue),
  );
}

export function queuesCard({ store, mayAct }) {
  const { queues, totals } = store;
  if (!queues?.length) return null;
  const trouble = ({ unserved, paused, dead, depth }) =>
    8 * (unserved.length > 0) + 4 * paused + 2 * (dead > 0) + (depth > 0);
  const shown = new Set(
    queues.toSorted((a, b) => trouble(b) - trouble(a)).slice(0, MAX_OVERVIEW_QUEUES),
  );
  const rows = queues.filter((queue) => shown.has(queue)).map((queue) => queueRow(queue, mayAct));
  const all = link(
    "queues",
    {},
    shown.size < totals.queues
      ? `${shown.size} of ${exact(totals.queues)} queues. Show all`
      : "All queues",
  );
  return storeCard(store, "queues", "Queues", all, h("ul.rows", rows));
}

export function queuesView(filter, { store, mayAct }, isStale) {
  const only = filter.get("queue");
  const queues = store.queues.filter(({ name }) => !only || name === only);
  const column = (state) => [
    sentence(state),
    (queue) =>
      queue[state]
        ? link(
            state === "dead" ? "errors" : "jobs",
            { queue: queue.name, state: state === "dead" ? null : state },
            countOf(queue, state),
          )
        : h("span.soft", "0"),
    "number",
  ];
  const columns = [
    [
      "Queue",
      (queue) => [
        queueHeading(queue),
        queue.unserved.length > 0 && h("p.note.bad", `No worker has ${queue.unserved.join(", ")}`),
      ],
      "main",
    ],
    ...["ready", "delayed", "running", "dead"].map(column),
    ["Oldest", ({ oldestAge }) => oldestAge >= 1 && formatDuration(oldestAge), "number"],
    ["Done/s over 1 min", ({ successRate }) => rounded(successRate), "number"],
    ["Workers", ({ workers }) => exact(workers), "number"],
    mayAct && ["Actions", pauseButton, "actions"],
  ];
  const totals = ["ready", "running", "dead"].map(
    (state) => `${countOf(store.totals, state)} ${state}`,
  );
  const list = [
    queues.length
      ? table("Queues", columns, queues, ({ name }) => name)
      : h("p.empty", "No queues found."),
    h(
      "footer.pager",
      h(
        "p.soft",
        dotted(
          count(store.totals.queues, "queue"),
          ...totals,
          store.queuesOmitted > 0 && `${exact(store.queuesOmitted)} more queues are not shown`,
        ),
      ),
    ),
  ];
  return [
    viewHeading(
      "Queues",
      link("partitions", { queue: only }, "Largest partitions"),
      only && link("queues", {}, "Show all queues"),
    ),
    h(isStale || store.stale ? "div.card.stale" : "div.card", staleStoreNotice(store), list),
  ];
}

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
  const choices = [
    ...store.queues.map(({ name }) => name),
    ...store.workflows.map((name) => WORKFLOW_PREFIX + name),
  ];
  return [
    viewHeading("Largest partitions"),
    h(
      "div.card",
      searchForm([{ name: "queue", label: "Queue", choices }]),
      loaded(load("partitions", filter), list),
    ),
  ];
}
