// The schedules: when each fires, and what it started last.

import { h } from "../core/dom.js";
import { exact, sentence } from "../core/format.js";
import { load } from "../core/resources.js";
import { actionButton } from "../parts/dialog.js";
import { age, badge, link, moment, viewHeading } from "../parts/elements.js";
import { pagedList } from "../parts/list.js";
import { pauseNote } from "./audit.js";
import { workLink } from "./queues.js";

// The headline names a schedule after the same time.
const LATE_TICK_SECONDS = 30;
const SCHEDULE_ACTIONS = {
  pause: "No ticks fire until it is resumed. What has started goes on.",
  resume: "Its next tick fires as usual.",
  fire: "It starts one job or run now, besides its ticks.",
  forget: "It is removed from the store. A worker that still declares it adds it again.",
};

function scheduleButtons({ queue, name, revision, paused, hasWorker }) {
  const button = (action) =>
    actionButton(sentence(action), `schedule ${name}`, {
      effect: SCHEDULE_ACTIONS[action],
      path: `actions/schedule/${action}`,
      body: { queue, name, ifRevision: revision },
    });
  return h("div.buttons", [paused ? "resume" : "pause", hasWorker ? "fire" : "forget"].map(button));
}

function scheduleSummary({ queue, name, timing, paused }) {
  return [
    h("p", h("b", name)),
    h("p", h("code.soft", timing)),
    paused && pauseNote({ kind: "schedule", name: queue, id: name }),
  ];
}

function scheduleState({ paused, hasWorker, overdue }) {
  if (paused) return badge("held", "Paused");
  if (!hasWorker) return badge("bad", "No worker");
  return overdue > LATE_TICK_SECONDS ? badge("bad", "Overdue") : badge("good", "Active");
}

function lastStarted({ queue, lastTick, lastJob, lastRun }) {
  const when = age(lastTick) || (lastJob || lastRun ? "by hand" : "never");
  if (lastRun) return link("run", lastRun, when);
  return lastJob ? link("job", { queue, id: lastJob }, when) : when;
}

export function schedulesView(filter, { mayAct }) {
  const list = pagedList(load("schedules", filter), {
    rows: "schedules",
    noun: ["schedule"],
    keyOf: ({ queue, name }) => JSON.stringify([queue, name]),
    columns: [
      ["Schedule", scheduleSummary, "main"],
      ["State", scheduleState, "short"],
      ["Queue", ({ queue }) => workLink(queue)],
      ["Last", lastStarted, "short"],
      ["Next", ({ paused, nextTick }) => !paused && moment(nextTick), "short"],
      ["Skipped", ({ skipped }) => exact(skipped), "number"],
      mayAct && ["Actions", scheduleButtons, "actions"],
    ],
  });
  return [
    viewHeading(
      "Schedules",
      filter.get("queue") &&
        h("p", `of ${filter.get("queue")} · `, link("schedules", {}, "Show all")),
    ),
    h("div.card", list),
  ];
}
