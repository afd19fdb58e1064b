// The buttons on a run's page. The actuator says which actions apply.

import { addressOf } from "../core/address.js";
import { h } from "../core/dom.js";
import { confirmAction, jsonInput } from "../parts/dialog.js";
import { RUNS } from "./runs.js";

const MAIN_RUN_ACTIONS = ["approve", "signal", "retry"];

const stepsOf = ({ steps, undos }) =>
  steps.map((step) => (undos.includes(step) ? `undo of ${step}` : step)).join(", ");

/** For each action: its button's label, and what its dialog shows and sends. */
const RUN_DIALOGS = {
  approve: (action) => ({
    verb: "Approve",
    subject: action.name,
    effect: `The step ${stepsOf(action)} goes ahead.`,
    fields: { approval: action.name },
    inputs: jsonInput("data", "Data"),
  }),
  reject: (action) => ({
    verb: "Reject",
    subject: action.name,
    effect: `The step ${stepsOf(action)} gives up.`,
    fields: { approval: action.name },
    isDestructive: true,
  }),
  signal: (action) => ({
    verb: "Send",
    subject: action.name,
    effect: `The step ${stepsOf(action)} takes this signal, and goes ahead.`,
    fields: { signal: action.name },
    inputs: jsonInput("data", "Data"),
  }),
  retry: (action) => ({
    verb: "Retry",
    subject: stepsOf(action),
    effect: "What gave up is tried again.",
  }),
  resolve: (action) => ({
    verb: "Resolve",
    subject: stepsOf(action),
    effect: `What gave up counts as done by hand, and the run goes on.${action.takesResult ? " Later steps get the result that you give here." : ""}`,
    inputs: action.takesResult && jsonInput("result", "Result"),
  }),
  cancel: () => ({ verb: "Cancel run", ...RUNS.actions.cancel }),
  compensate: () => ({
    verb: "Compensate run",
    effect: "Every step that was done is undone.",
    isDestructive: true,
  }),
  delete: (_, { workflow }) => ({
    verb: "Delete run",
    ...RUNS.actions.delete,
    done: () => location.replace(addressOf("runs", { workflow })),
  }),
};

export function runButtons(run) {
  const { workflow, id, revision } = run;
  function button(action) {
    const { verb, subject, fields, ...dialog } = RUN_DIALOGS[action.action](action, run);
    const label = subject ? `${verb} ${subject}` : verb;
    const onclick = () =>
      confirmAction({
        ...dialog,
        title: subject ? `${label} for run ${id}?` : `${label} ${id}?`,
        confirm: verb,
        path: `actions/run/${action.action}`,
        body: { workflow, id, ifRevision: revision, ...fields },
      });
    // With the steps in its key, the button for a later step does not inherit this one's focus.
    return h(
      MAIN_RUN_ACTIONS.includes(action.action) ? "button.primary" : "button",
      { key: `${label} ${stepsOf(action)}`, onclick },
      label,
    );
  }
  return h("div.buttons.end", run.actions.map(button));
}
