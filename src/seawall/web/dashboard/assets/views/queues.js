// Queues: their card on the overview, and their list.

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
import { badge, link, viewHeading } from "../parts/elements.js";
import { table } from "../parts/list.js";
import { searchForm } from "../parts/search.js";
import { staleStoreNotice, storeCard } from "../parts/stale.js";
import { timeline } from "../parts/timeline.js";
import { pauseNote } from "./audit.js";

const MAX_OVERVIEW_QUEUES = 6;
export const WORKFLOW_PREFIX = "workflow:";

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

/** The search field for a queue. Its name is typed if there are too many queues to list. */
export function queueField({ queues, queuesOmitted }, others = []) {
  const choices = queuesOmitted ? null : [...queues.map(({ name }) => name), ...others];
  return { name: "queue", label: "Queue", choices };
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

function deadLink(queue, noun = " dead") {
  return (
    queue.dead > 0 &&
    h(
      "a.badge.bad",
      { href: addressOf("errors", { queue: queue.name }) },
      countOf(queue, "dead") + noun,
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

function countColumn(state) {
  const cell = (queue) =>
    queue[state]
      ? link("jobs", { queue: queue.name, state }, countOf(queue, state))
      : h("span.soft", "0");
  return [sentence(state), cell, "number"];
}

export function queuesView(filter, overview, isStale) {
  const only = filter.get("queue");
  // The overview may have left out this queue.
  const own = only && overview.store.queuesOmitted > 0 && load("dashboard/data", { queue: only });
  const { store, mayAct } = own?.data ?? overview;
  const queues = store.queues.filter(({ name }) => !only || name === only);
  const columns = [
    [
      "Queue",
      (queue) => [
        queueHeading(queue),
        queue.paused && pauseNote({ kind: "queue", name: queue.name }),
        queue.unserved.length > 0 && h("p.note.bad", `No worker has ${queue.unserved.join(", ")}`),
      ],
      "main",
    ],
    ...["ready", "delayed", "running"].map(countColumn),
    ["Dead", (queue) => deadLink(queue, "") || h("span.soft", "0"), "number"],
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
      : h("p.empty", own && !own.data ? (own.error?.message ?? "Loading…") : "No queues found."),
    h(
      "footer.pager",
      h(
        "p.soft",
        dotted(
          count(store.totals.queues, "queue"),
          ...totals,
          store.queuesOmitted > 0 &&
            !only &&
            `${count(store.queuesOmitted, "more queue")} not shown: search by name`,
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
    h(
      isStale || store.stale ? "div.card.stale" : "div.card",
      store.queuesOmitted > 0 && searchForm([queueField(store)]),
      staleStoreNotice(store),
      list,
    ),
  ];
}
