// The dialog that confirms every action, and asks who does it and why.
//
// An action is fixed when its dialog opens. It names the revision that its user saw then, so the
// actuator refuses it if someone else has acted since.

import { JsonText, request } from "../core/api.js";
import { byId, h, patch } from "../core/dom.js";
import { capitalized } from "../core/format.js";
import { reloadAll } from "../core/resources.js";
import { browserStorage } from "../core/storage.js";
import { toast } from "./toast.js";

const NAME_KEY = "seawall name";
// The statuses that say that the action's subject has changed or is gone.
const REFUSALS = [404, 409];

/** The latest dialog: its `action`, and how far that has got. */
let opened = null;
let dialogsOpened = 0;

/**
 * Opens the dialog for an action, which has:
 *
 * - `title`, `effect`: the question, and what will happen.
 * - `confirm`: the label of the button that does it. `isDestructive` makes that button red.
 * - `path`, `body`: the request. Without a `path` there is nothing to confirm.
 * - `inputs`: more fields. The value of a textarea is sent as JSON.
 * - `prepare`: an async function that returns more of these properties, such as a count.
 * - `done`: a function that is called once the action is accepted.
 * - `success`: what to say then, in place of the actuator's message.
 * - `next`: a function that opens the dialog that follows this one.
 */
export async function confirmAction(action) {
  const state = (opened = { action, number: ++dialogsOpened, isBusy: Boolean(action.prepare) });
  drawDialog();
  byId("dialog").showModal();
  if (!action.prepare) return;
  try {
    state.action = { ...action, ...(await action.prepare()) };
  } catch (error) {
    state.problem = error.message;
  }
  state.isBusy = false;
  drawDialog();
  if (isShowing(state)) byId("dialog").querySelector("input, button").focus();
}

/**
 * A button that opens the dialog. `subject` tells it from other buttons with the same `verb`.
 * It stands out if the action `isMain`: the one that a user most likely came for.
 */
export function actionButton(verb, subject, action) {
  const label = `${verb} ${subject}`;
  const onclick = () => confirmAction({ title: `${label}?`, confirm: verb, ...action });
  return h(
    action.isMain ? "button.primary" : "button",
    { key: verb, "aria-label": label, onclick },
    verb,
  );
}

export const jsonInput = (name, label) =>
  h("label", `${label} (JSON, optional)`, h("textarea", { name, rows: 3, spellcheck: "false" }));

const isShowing = (state) => state === opened && byId("dialog").open;

/** Returns the form's values. Throws an error that tells the user what to correct. */
function formValues(form) {
  const values = {};
  for (const { name, value, type } of form.elements) {
    if (!name || !value.trim()) continue;
    try {
      values[name] = type === "textarea" ? new JsonText(value) : value;
    } catch {
      throw new Error(`The ${name} is not valid JSON. Text needs double quotes.`);
    }
  }
  if (!values.reason) throw new Error("Give a reason.");
  return values;
}

async function submitAction(state, form) {
  const { title, path, body, done, success, next } = state.action;
  Object.assign(state, { isBusy: true, problem: null });
  drawDialog();
  try {
    const values = formValues(form);
    browserStorage.setItem(NAME_KEY, values.by ?? "");
    const reply = await request(path, { ...body, ...values, source: "dashboard" });
    done?.();
    if (!next && (!reply.changed || reply.skipped)) {
      // Less happened than the user asked for, so the message stays until it is read.
      Object.assign(state, { isOver: true, problem: reply.message });
    } else {
      toast(success ?? capitalized(reply.message));
      if (isShowing(state)) next ? next() : byId("dialog").close();
    }
  } catch (error) {
    const doubt =
      error.status === 0 ? ". The action may have taken effect: see the audit trail." : "";
    Object.assign(state, {
      isOver: REFUSALS.includes(error.status),
      problem: error.message + doubt,
    });
  }
  state.isBusy = false;
  // The user may have closed this dialog while it waited, and opened another.
  if (state.problem && !isShowing(state)) toast(`${title} ${capitalized(state.problem)}`, true);
  drawDialog();
  if (state.isOver && isShowing(state)) byId("dialog-dismiss").focus();
  reloadAll();
}

function drawDialog() {
  const state = opened;
  const { action, number, isBusy, isOver, problem } = state;
  const canConfirm = action.path && !isOver;
  function onsubmit(event) {
    event.preventDefault();
    if (canConfirm && !state.isBusy) submitAction(state, event.target);
  }
  const fields = h(
    "div.fields",
    h(
      "label",
      "Reason",
      h("input", {
        name: "reason",
        maxlength: 500,
        autocomplete: "off",
        required: true,
        autofocus: true,
      }),
    ),
    action.inputs,
    h(
      "label",
      "Your name",
      h("input", {
        name: "by",
        maxlength: 100,
        autocomplete: "name",
        value: browserStorage.getItem(NAME_KEY),
      }),
    ),
  );
  const dismiss = { type: "button", id: "dialog-dismiss", onclick: () => byId("dialog").close() };
  const form = h(
    "form",
    { key: number, onsubmit },
    h("h2", { id: "dialog-title" }, action.title),
    h("div.effect", { id: "dialog-effect", hidden: isOver }, action.effect),
    canConfirm && fields,
    h("p.problem", { key: "problem", role: "alert" }, problem && capitalized(problem)),
    h(
      "div.buttons",
      { key: "buttons" },
      h("button", dismiss, canConfirm && !isBusy ? "Not now" : "Close"),
      // A disabled button would lose the focus.
      canConfirm &&
        h(
          action.isDestructive ? "button.primary.bad" : "button.primary",
          { "aria-disabled": String(isBusy) },
          action.confirm,
        ),
    ),
  );
  patch(byId("dialog"), [form]);
}
