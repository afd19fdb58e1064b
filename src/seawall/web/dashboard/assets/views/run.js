// One run, in full.

import { h } from "../core/dom.js";
import { count, dotted, exact, sentence, sum, words } from "../core/format.js";
import { load } from "../core/resources.js";
import { bar } from "../parts/charts.js";
import {
  age,
  badge,
  card,
  facts,
  legend,
  link,
  loaded,
  moment,
  nameHeading,
  notice,
  textBlock,
  viewHeading,
} from "../parts/elements.js";
import { gantt, outcomeTone } from "../parts/gantt.js";
import { actionsCard } from "./audit.js";
import { journalCard } from "./journal.js";
import { runButtons } from "./run-actions.js";
import { RUN_TONES, runBadges, runLink, tagLinks } from "./runs.js";

const omittedNote = (amount, noun) =>
  amount > 0 &&
  h("p.inside.soft", `${count(amount, `earlier ${noun}`)} not shown. The journal has all.`);

function waitNotice({ kind, name, step, since, until }) {
  const what = kind === "timer" ? "sleeps" : ["waits for the ", kind, " ", h("b", name)];
  return notice(
    "refused",
    "The step ",
    h("b", step),
    " ",
    what,
    ". It began ",
    age(since),
    until && [kind === "timer" ? ", and ends " : ", and times out ", age(until)],
    ".",
  );
}

function runNotices({ stranded, errors, waits, blockedChildren, blockedChildrenOmitted }) {
  return [
    stranded &&
      notice("bad", "No worker has this version of the workflow, so the run cannot go on."),
    errors.map((error) => error !== "hidden" && notice("bad", error)),
    waits.map(waitNotice),
    blockedChildren.map((child) =>
      notice(
        RUN_TONES[child.status],
        "The child run ",
        runLink(child),
        child.status === "waiting" ? " is waiting." : " needs attention.",
      ),
    ),
    blockedChildrenOmitted > 0 &&
      notice(
        "idle",
        `${count(blockedChildrenOmitted, "more child run")} waiting or in need of attention.`,
      ),
  ];
}

function childrenCard({ workflow, id, children }) {
  function row([step, byStatus]) {
    const counts = Object.entries(byStatus).filter(([, amount]) => amount);
    const total = sum(counts.map(([, amount]) => amount));
    let reached = 0;
    const parts = counts.map(([status, amount]) => ({
      tone: RUN_TONES[status] ?? "idle",
      from: reached / total,
      to: (reached += amount) / total,
    }));
    const entries = counts.map(([status, amount]) => [
      RUN_TONES[status] ?? "idle",
      link(
        "children",
        { workflow, id, step, status: status in RUN_TONES ? status : null },
        `${exact(amount)} ${words(status)}`,
      ),
    ]);
    return h(
      "li.stack",
      { key: step },
      h(
        "div.line",
        nameHeading(link("children", { workflow, id, step }, step)),
        h("span.end.soft", `${exact(total)} in all`),
      ),
      bar("strip", parts, `Progress of ${step}`),
      legend(entries),
    );
  }
  const steps = Object.entries(children);
  return (
    steps.length > 0 && card("children", "Items and child runs", null, h("ul.rows", steps.map(row)))
  );
}

function signalsCard({ signals, signalsOmitted }) {
  const row = ({ kind, name, outcome, time, by, dataJson }) =>
    h(
      "li.stack",
      h(
        "div.line",
        nameHeading(name),
        h("span.end", badge(outcomeTone(outcome), sentence(outcome))),
      ),
      h("p.soft", dotted(sentence(kind), by && `by ${by}`), " · ", age(time)),
      dataJson && dataJson !== "null" && h("pre", dataJson),
    );
  return (
    signals.length > 0 &&
    card(
      "signals",
      "Signals and approvals",
      null,
      h("ul.rows", signals.map(row)),
      omittedNote(signalsOmitted, "signal"),
    )
  );
}

function runFacts(run) {
  const { workflow, partition, parent } = run;
  return facts([
    ["Workflow", link("runs", { workflow }, workflow)],
    ["Version", run.version],
    ["Parent", parent && [runLink(parent), ` (step ${parent.step})`]],
    ["Tags", tagLinks(run)],
    ["Partition", partition && link("runs", { workflow, partition }, partition)],
    ["Started", moment(run.startedAt)],
    ["Updated", moment(run.updatedAt)],
  ]);
}

function runValuesCard({ inputJson, resultsJson }) {
  const results = Object.entries(resultsJson).filter(([, json]) => json !== "null");
  const blocks = [
    textBlock("Input", inputJson),
    results.map(([step, json]) => textBlock(`Result of ${step}`, json)),
  ];
  return card("values", "Data", null, h("div.inside.stack", blocks));
}

function runPage(run, filter, { mayAct }) {
  const { workflow, id, attempts, attemptsOmitted } = run;
  const steps = attempts.length ? gantt(attempts) : h("p.soft", "No step has started.");
  return [
    h("div.stack.notices", { key: "notices" }, runNotices(run)),
    h(
      "div.columns",
      { key: "columns" },
      h(
        "div.column",
        card(
          "steps",
          "Steps",
          h("span.soft", "not to scale"),
          h("div.inside", steps),
          omittedNote(attemptsOmitted, "attempt"),
        ),
        childrenCard(run),
        journalCard(run, filter),
      ),
      h(
        "div.column",
        card("details", "Details", null, runFacts(run)),
        signalsCard(run),
        actionsCard({ kind: "run", name: workflow, id }),
        mayAct && runValuesCard(run),
      ),
    ),
  ];
}

export function runView(filter, overview) {
  const resource = load(
    "run",
    { workflow: filter.get("workflow"), id: filter.get("id") },
    { interval: 2000, mustPoll: true },
  );
  const run = resource.data;
  return [
    viewHeading(
      filter.get("id") ?? "Run",
      run && [runBadges(run), overview.mayAct && runButtons(run)],
    ),
    loaded(resource, () => runPage(run, filter, overview)),
  ];
}
