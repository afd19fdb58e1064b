// The audit trail: who did what, why and when.

import { withChanges } from "../core/address.js";
import { h } from "../core/dom.js";
import { dotted } from "../core/format.js";
import { load } from "../core/resources.js";
import { age, card, link, moment, notice, viewHeading } from "../parts/elements.js";
import { pagedList } from "../parts/list.js";
import { searchForm } from "../parts/search.js";

const SUBJECT_KINDS = ["breaker", "queue", "job", "run", "schedule", "configuration"];
const SOURCES = ["dashboard", "actuator", "cli", "code"];
const MAX_PAUSE_ENTRIES = 200;

/** An entry's text, as a link to its subject where that has a page. */
export function auditText({ kind, name, id, action, text }) {
  if (action === "delete" || !name) return text;
  if (kind === "job" && id) return link("job", { queue: name, id }, text);
  if (kind === "run" && id) return link("run", { workflow: name, id }, text);
  if (kind === "job") return link("jobs", { queue: name }, text);
  if (kind === "run") return link("runs", { workflow: name }, text);
  if (kind === "queue") return link("queues", { queue: name }, text);
  if (kind === "schedule") return link("schedules", { queue: name }, text);
  return kind === "breaker" ? link("", { breaker: name }, text) : text;
}

/** Who paused a queue or a schedule, and why. One request serves all the rows of a list. */
export function pauseNote(subject) {
  const { data } = load("audit", { kind: subject.kind, limit: MAX_PAUSE_ENTRIES });
  const latest = data?.entries.find(
    ({ name, id, action }) =>
      name === subject.name && (!subject.id || id === subject.id) && action !== "fire",
  );
  if (latest?.action !== "pause") return h("p.note", link("audit", subject, "Who paused it?"));
  const { by, reason, time } = latest;
  return h("p.note.held", `Paused by ${by}`, reason && `: ${reason}`, " · ", age(time));
}

/** What operators did to one job or run. */
export function actionsCard(subject) {
  const { data, error } = load("audit", { ...subject, limit: 5 });
  const row = ({ number, by, text, reason, time }) =>
    h(
      "li",
      { key: number },
      h("p", h("b", by), " ", text),
      h("p.note", reason && `${reason} · `, age(time)),
    );
  const rows = data?.entries.map(row) ?? [];
  const more = data?.next && link("audit", subject, "Show all");
  return (
    (rows.length > 0 || error) &&
    card(
      "actions",
      "Operators' actions",
      more,
      h("ol.rows", rows, error && h("li.note.bad", error.message)),
    )
  );
}

export function auditView(filter, { mayAct }) {
  const resource = load(
    "audit",
    withChanges(filter, { cursor: null, before: filter.get("cursor") }),
  );
  const fields = [
    { name: "kind", label: "Kind", choices: SUBJECT_KINDS },
    { name: "name", label: "Breaker, queue or workflow" },
    { name: "id", label: "Job, run or schedule" },
    { name: "action", label: "Action" },
    { name: "source", label: "Source", choices: SOURCES },
  ];
  const details = (entry) =>
    Object.entries(entry.details ?? {}).map(
      ([name, value]) => `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`,
    );
  const list = pagedList(resource, {
    rows: "entries",
    noun: ["entry", "entries"],
    keyOf: ({ number }) => number,
    columns: [
      [
        "What",
        (entry) => [h("p", auditText(entry)), h("p.note", dotted(...details(entry)))],
        "main",
      ],
      ["Who", ({ by, source }) => [h("b", by), h("p.soft", source)]],
      mayAct && ["Why", ({ reason }) => reason],
      ["When", ({ time }) => moment(time), "short"],
    ],
  });
  const isLocal = resource.data && resource.data.scope !== "fleet";
  return [
    viewHeading("Audit trail"),
    isLocal &&
      notice(
        "idle",
        "There is no store, so this has the actions of this server only, since it started.",
      ),
    h("div.card", { key: "list" }, searchForm(fields), list),
  ];
}
