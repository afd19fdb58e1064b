// The cards about durable work: queues with their dead jobs, and runs with their timelines.

const RUN_TONES = {
  pending: "idle",
  running: "other",
  waiting: "refused",
  compensating: "held",
  completed: "good",
  compensated: "held",
  needs_attention: "bad",
};
const OUTCOME_TONES = {
  succeeded: "good",
  granted: "good",
  received: "good",
  fired: "good",
  running: "other",
  waiting: "refused",
  postponed: "refused",
  withdrawn: "idle",
};

const queuePath = (name) => `queues/${encodeURIComponent(name)}`;
const runPath = ({ workflow, id }) => `runs/${encodeURIComponent(workflow)}/${encodeURIComponent(id)}`;

function sampleQueues(queues, values) {
  for (const { name, depth } of queues) values.set(`queue\n${name}`, depth);
}

function queuesCard(data) {
  const { queues } = data.store;
  if (!queues?.length) return null;
  const rows = queues.map((queue) => queueRow(queue, data));
  return card("queues", "Queues", h("span.soft", "jobs waiting"), h("ul.rows", rows));
}

function queueRow(queue, data) {
  const { name, paused, depth, running, dead, deadJobs, oldestAge, successRate } = queue;
  const points = timeline.levels(`queue\n${name}`);
  const [verb, effect] = paused
    ? ["Resume", "Workers start its jobs again."]
    : ["Pause", "Running jobs finish, and no more start. New jobs are still accepted."];
  return h(
    "li.wide-row",
    { key: name },
    h(
      "div",
      h("div.line", named(name), paused && badge("held", "Paused"), dead > 0 && badge("bad", `${number(dead)} dead`)),
      h("p.soft", `${number(running)} running · ${number(successRate)}/s done`),
    ),
    h("div", stacked([{ tone: "other", points }], `Depth of ${name} over time`).chart),
    h("div", h("p", `${number(depth)} waiting`), oldestAge >= 1 && h("p.soft", `oldest ${formatDuration(oldestAge)}`)),
    h("div.buttons", data.mayAct && actionButton(verb, name, { effect, path: `${queuePath(name)}/${words(verb)}` })),
    dead > 0 && h("ul.below", deadJobs.map((job) => deadJob(name, job, data)), moreDead(queue, data)),
  );
}

function deadJob(queue, { id, task, args, kwargs, error, attempts }, { mayAct }) {
  // The read token is not given the arguments.
  const shown = !args ? ["…"] : [
    ...args.map((value) => JSON.stringify(value)),
    ...Object.entries(kwargs).map(([key, value]) => `${key}=${JSON.stringify(value)}`),
  ];
  const effect = "The job runs again, with a fresh set of attempts.";
  return h(
    "li.job.line",
    { key: id },
    h(
      "div",
      h("p.name", h("code", `${task}(${shown.join(", ")})`)),
      h("p.note.clamp", { title: error }, `${error} · ${count(attempts, "attempt")}`),
    ),
    h("div.end", mayAct && actionButton("Redrive", task, { effect, path: `${queuePath(queue)}/retry`, body: { job: id } })),
  );
}

function moreDead({ name, dead, deadJobs }, { mayAct }) {
  if (dead <= deadJobs.length) return null;
  const action = { effect: `All ${count(dead, "dead job")} run again.`, path: `${queuePath(name)}/retry` };
  return h(
    "li.job.line",
    { key: "more" },
    h("div.soft", `and ${number(dead - deadJobs.length)} more`),
    h("div.end", mayAct && actionButton("Redrive all", `in ${name}`, action)),
  );
}

function runsCard(data) {
  const { runCounts } = data.store;
  const runs = view.runStatus || WALL.matches ? data.store.runs : data.store.runs?.slice(0, 4);
  if (!runs?.length && !(runs && view.runStatus)) return null;
  // The run that is being read stays, even when newer ones have pushed it off the list.
  const open = view.run && runPath(view.run);
  const shown = !open || runs.some((run) => runPath(run) === open) ? runs : [view.run, ...runs];
  const counts = Object.entries(runCounts)
    .filter(([, amount]) => amount)
    .map(([status, amount]) => [RUN_TONES[status], words(status), number(amount)]);
  const rows = shown.map((run) => (runPath(run) === open ? runRow(view.run, true, data) : runRow(run, false, data)));
  function onchange(event) {
    Object.assign(view, { runStatus: event.target.value, run: null });
    refresh();
  }
  const option = (value, label) => h("option", { value, selected: value === view.runStatus ? "" : null }, label);
  const statuses = Object.keys(RUN_TONES).map((status) => option(status, sentence(status)));
  const filter = h("select", { "aria-label": "Runs to show", onchange }, option("", "Most pressing"), statuses);
  return card("runs", "Runs", filter, h("div.inside", legend(counts)), h("ul.rows", rows));
}

function runRow(run, isOpen, data) {
  const summary = h(
    "button.disclose.line",
    { "aria-expanded": String(isOpen), onclick: () => openRun(isOpen ? null : run) },
    h("b.name", run.id),
    h("span.soft.name", run.workflow),
    h("span.end.soft", `${formatDuration(Math.max(data.time - seconds(run.startedAt), 1))} ago`),
    badge(RUN_TONES[run.status], sentence(run.status)),
  );
  return h("li", { key: runPath(run) }, h("div.line", summary), isOpen && run.history && runDetails(run, data));
}

function runDetails(run, data) {
  const journal = [
    ...("input" in run ? [`input ${JSON.stringify(run.input)}`] : []),
    ...run.history.map(({ time, text, kind, step }) => `${clockTime(time)} ${text ?? `${words(kind)} ${step ?? ""}`}`),
  ];
  return h(
    "div.run-details",
    gantt(run, data.time),
    runNotes(run).map((note) => h("p.note", note)),
    run.errors.map((error) => error !== "hidden" && h("p.note.bad", error)),
    data.mayAct && runButtons(run),
    h("details", { key: "journal" }, h("summary.soft", "Journal"), h("pre", journal.join("\n"))),
  );
}

/** What the run waits for, and how far its items and child runs are. */
function runNotes({ parent, children, blockedChildren, awaitingSignals, sleepsUntil }) {
  const counts = (byStatus) => Object.entries(byStatus).map(([status, amount]) => `${number(amount)} ${words(status)}`);
  return [
    ...(parent ? [`Started by the step ${parent.step} of ${parent.id} (${parent.workflow})`] : []),
    ...Object.entries(children).map(([step, byStatus]) => `${step}: ${counts(byStatus).join(", ") || "none"}`),
    ...blockedChildren.map(({ workflow, id, status }) => `${id} (${workflow}): ${words(status)}`),
    ...awaitingSignals.map((signal) => `Waits for the signal ${signal}`),
    ...(sleepsUntil ? [`Sleeps until ${new Date(sleepsUntil).toLocaleString()}`] : []),
  ];
}

/** A Gantt chart, with one row for each step, undo and wait, with a bar for each attempt. */
function gantt(run, now) {
  const lanes = Map.groupBy(run.attempts, ({ about, name }) => (about === "step" ? name : `${about} ${name}`));
  const end = (attempt) => (attempt.end ? seconds(attempt.end) : now);
  const moments = [...new Set(run.attempts.flatMap((each) => [seconds(each.start), end(each)]))].sort((a, b) => a - b);
  // Long intervals are compressed. Otherwise a wait of one day would hide the steps.
  let length = 0;
  const offsets = new Map(
    moments.map((moment, index) => [moment, (length += Math.log1p(moment - (moments[index - 1] ?? moment)))]),
  );
  const place = (moment) => offsets.get(moment) / (length || 1);

  function lane([label, attempts]) {
    const parts = attempts.map((attempt) => ({
      tone: attempt.about === "undo" && attempt.outcome === "succeeded" ? "held" : (OUTCOME_TONES[attempt.outcome] ?? "bad"),
      from: place(seconds(attempt.start)),
      to: place(end(attempt)),
      title: `${words(attempt.outcome)}, ${formatDuration(end(attempt) - seconds(attempt.start))}`,
    }));
    const last = parts.at(-1);
    return [
      h("span.name.soft", { title: label }, label),
      bar("track", parts, `${label}: ${parts.map((part) => part.title).join("; ")}`),
      h(`span.note.${last.tone}`, last.title),
    ];
  }
  return h("div.gantt", [...lanes].map(lane));
}

function runButtons(run) {
  const button = (verb, subject, effect, body) =>
    actionButton(verb, subject, { effect, body, path: `${runPath(run)}/${words(verb)}` });
  const approvals = run.awaiting.filter((name) => !run.awaitingSignals.includes(name));
  const buttons = approvals.flatMap((approval) => [
    button("Approve", `${approval} for ${run.id}`, "The step that waits for this goes ahead.", { approval }),
    button("Reject", `${approval} for ${run.id}`, "The step that waits for this gives up.", { approval }),
  ]);
  if (run.status === "needs_attention") {
    buttons.push(
      button("Retry", run.id, "What gave up is tried again."),
      button("Resolve", run.id, "What gave up counts as done by hand, and the run goes on."),
    );
  } else if (["pending", "running", "waiting"].includes(run.status)) {
    buttons.push(button("Cancel", run.id, "Every step that was started is undone."));
  }
  return buttons.length > 0 && h("div.buttons", { key: "buttons" }, buttons);
}
