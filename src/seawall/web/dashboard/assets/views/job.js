// One job, in full.

import { addressOf } from "../core/address.js";
import { h } from "../core/dom.js";
import { sentence } from "../core/format.js";
import { load } from "../core/resources.js";
import { actionButton } from "../parts/dialog.js";
import {
  card,
  facts,
  link,
  loaded,
  moment,
  textBlock,
  tracebackBlock,
  viewHeading,
} from "../parts/elements.js";
import { actionsCard } from "./audit.js";
import { JOBS, jobBadge, progressOf } from "./jobs.js";

function jobButtons({ id, queue, task, revision, actions, state }) {
  function button(name) {
    const { effect, isDestructive } = JOBS.actions[name];
    const request = { path: `actions/job/${name}`, body: { queue, id, ifRevision: revision } };
    const done = name === "delete" ? () => location.replace(addressOf("jobs", { queue })) : null;
    const verb = name === "retry" && state === "delayed" ? "Run now" : `${sentence(name)} job`;
    return actionButton(verb, `${id} (${task})`, {
      effect,
      isDestructive,
      done,
      isMain: name === "retry",
      ...request,
    });
  }
  return h("div.buttons.end", actions.map(button));
}

function jobFacts(job) {
  const { queue, task, key, partition, schedule } = job;
  return facts([
    ["Id", h("code", job.id)],
    ["Queue", link("jobs", { queue }, queue)],
    ["Task", link("jobs", { queue, task }, task)],
    ["Key", key && link("jobs", { queue, key }, key)],
    ["Partition", partition && link("jobs", { queue, partition }, partition)],
    ["Priority", job.priority],
    ["Attempts", job.attempts],
    ["Worker", job.worker && link("workers", { id: job.worker }, job.worker)],
    ["Schedule", schedule && link("schedules", { queue }, schedule.name)],
    ["Scheduled for", moment(job.scheduledFor)],
    ["Enqueued", moment(job.enqueuedAt)],
    ["Due", ["ready", "delayed"].includes(job.state) && moment(job.runAt)],
    ["Ended", moment(job.finishedAt)],
  ]);
}

function jobPage(job, { mayAct }) {
  const values = [
    textBlock("Arguments", job.argsJson),
    job.kwargsJson !== "{}" && textBlock("Keyword arguments", job.kwargsJson),
    textBlock("Result", job.resultJson),
  ];
  const hidden = h("p.soft", "Arguments and results need the full token.");
  const data = card("values", "Data", null, h("div.inside.stack", mayAct ? values : hidden));
  return h(
    "div.columns",
    h(
      "div.column",
      job.progressJson &&
        card("progress", "Progress", null, h("div.inside", progressOf(job.progressJson))),
      job.error &&
        card(
          "failure",
          "Latest failure",
          null,
          h("div.inside.stack", textBlock("Error", job.error), tracebackBlock(job.traceback)),
        ),
      !job.error && data,
    ),
    h(
      "div.column",
      card("details", "Details", null, jobFacts(job)),
      job.error && data,
      actionsCard({ kind: "job", name: job.queue, id: job.id }),
    ),
  );
}

export function jobView(filter, overview) {
  const resource = load("job", filter, { interval: 2000 });
  const job = resource.data;
  return [
    viewHeading(
      job?.task ?? "Job",
      job && [jobBadge(job.state), overview.mayAct && jobButtons(job)],
    ),
    loaded(resource, () => jobPage(job, overview)),
  ];
}
