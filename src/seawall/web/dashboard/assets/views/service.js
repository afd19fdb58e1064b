// The overview's cards about the service as a whole: health, leaders and recent changes.

import { h } from "../core/dom.js";
import { exact, formatDuration, sentence, words } from "../core/format.js";
import { load } from "../core/resources.js";
import { age, badge, card, dot, link, loaded, nameHeading, notice } from "../parts/elements.js";
import { storeCard } from "../parts/stale.js";
import { auditText } from "./audit.js";
import { BREAKER_STATES } from "./breakers.js";

const MAX_CHANGES = 7;
const HEALTH_TONES = { UP: "good", DEGRADED: "refused", DOWN: "bad", OUT_OF_SERVICE: "held" };
const healthBadge = (status) => badge(HEALTH_TONES[status], sentence(status));

export function healthCard({ health }, filter) {
  if (!health.checks.length) return null;
  const row = ({ name, status, critical, responseTime, errorType, error = errorType }) =>
    h(
      "li",
      { key: name },
      h(
        "div.line",
        nameHeading(name),
        !critical && h("span.soft", "optional"),
        h("span.end.soft", formatDuration(responseTime)),
        healthBadge(status),
      ),
      error && h("p.note", error),
    );
  const rows = h(
    "ul.rows",
    { "data-linked": filter.get("card") === "health" },
    health.checks.map(row),
  );
  return card("health", "Health", healthBadge(health.status), rows);
}

export function leadersCard({ store }) {
  if (!store.leaders?.length) return null;
  const row = ({ name, holder, fence, electedAt }) =>
    h(
      "li",
      { key: name },
      h("div.line", nameHeading(name), h("span.end.soft", "elected ", age(electedAt))),
      h("p.note", `${holder} · term ${fence}`),
    );
  const more =
    store.leadersOmitted > 0 && h("span.soft", `${exact(store.leadersOmitted)} more are not shown`);
  return storeCard(store, "leaders", "Leaders", more, h("ul.rows", store.leaders.map(row)));
}

/** Returns [tone, subject, what happened, details] for a change. */
function describeChange(change) {
  const { type, name, extras } = change;
  if (type === "ACTION") return ["held", change.by, auditText(change), change.reason];
  if (type === "STATE_TRANSITION") {
    const [tone, state] = BREAKER_STATES[extras.stateTransition.split("_TO_")[1]];
    return [tone, name, `is ${state.toLowerCase()}`];
  }
  if (type === "CHECK_CHANGED") {
    return [
      HEALTH_TONES[extras.toStatus],
      extras.check,
      `is ${words(extras.toStatus)}`,
      extras.errorMessage,
    ];
  }
  if (type === "RELOADED") return ["other", "Configuration", "was reloaded"];
  return ["bad", "Configuration", "could not be reloaded", extras.errorMessage];
}

export function changesCard() {
  function row(change) {
    const [tone, subject, what, more] = describeChange(change);
    const copies = change.type !== "ACTION" && change.count > 1 && ` in ${change.count} processes`;
    return h(
      "li.line",
      { key: change.key },
      dot(tone),
      h("div", h("b", subject), " ", what, copies, more && h("p.note", more)),
      h("span.end.soft", age(change.time)),
    );
  }
  const rows = ({ changes, error }) => [
    error && notice("refused", "The store does not answer, so actions may be missing here."),
    h(
      "ol.rows.events",
      { key: "rows" },
      changes.length ? changes.map(row) : h("li.soft", "Nothing has changed yet."),
    ),
  ];
  const resource = load("changes", { limit: MAX_CHANGES }, { interval: 2000 });
  return card(
    "changes",
    "Recent changes",
    link("audit", {}, "Audit trail"),
    loaded(resource, rows),
  );
}
