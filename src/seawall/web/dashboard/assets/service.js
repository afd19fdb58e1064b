// The service as a whole: what needs attention, health, leaders and recent events.

const HEALTH_TONES = { UP: "good", DEGRADED: "refused", DOWN: "bad", OUT_OF_SERVICE: "held" };
const healthBadge = (status) => badge(HEALTH_TONES[status], sentence(status));

/** Returns [tone, sentence] for everything that needs attention, the most severe first. */
function concerns({ health, policies, store, silent }) {
  const failing = (checks) => checks.map((check) => `${check.name} is ${words(check.status)}`);
  const troubled = health.checks.filter((check) => check.status !== "UP");
  const fatal = troubled.filter((check) => check.critical && check.status === "DOWN");
  const breakers = (state, text) =>
    policies.filter((policy) => policy.state === state).map((policy) => `${policy.name} ${text}`);
  const some = (amount, noun, text = "") => amount > 0 && `${count(amount, noun)} ${text}`.trim();
  const runs = (status) => store.runCounts?.[status] ?? 0;
  const byTone = [
    ["bad", failing(fatal), breakers("OPEN", "is failing, and its breaker is open")],
    ["bad", store.error && "The store does not answer", some(silent, "worker", "not answering")],
    ["bad", some(runs("needs_attention"), "run", "in need of attention")],
    ["held", breakers("FORCED_OPEN", "is forced open")],
    ["held", health.status === "OUT_OF_SERVICE" && "This process is draining"],
    ["refused", breakers("HALF_OPEN", "is being probed")],
    ["refused", failing(troubled.filter((check) => !fatal.includes(check)))],
    ["refused", some(sum((store.queues ?? []).map((queue) => queue.dead)), "dead job")],
    ["other", some(runs("waiting"), "run", "waiting for approval")],
  ];
  return byTone.flatMap(([tone, ...texts]) => texts.flat().filter(Boolean).map((text) => [tone, text]));
}

function headline(found) {
  const [[tone, first] = ["good", "All is well"], ...rest] = found;
  const more = rest.slice(0, 4).map(([, text]) => text);
  if (rest.length > 4) more.push(`and ${rest.length - 4} more`);
  return h(`div.headline.${tone}`, h("strong", { role: "status" }, first), h("span", more.join(" · ")));
}

function healthCard({ health }) {
  if (!health.checks.length) return null;
  const row = ({ name, status, critical, responseTime, errorType, error = errorType }) =>
    h(
      "li",
      { key: name },
      h(
        "div.line",
        named(name),
        !critical && h("span.soft", "optional"),
        h("span.end.soft", formatDuration(responseTime)),
        healthBadge(status),
      ),
      error && h("p.note.clamp", { title: error }, error),
    );
  return card("health", "Health", healthBadge(health.status), h("ul.rows", health.checks.map(row)));
}

function leadersCard({ store, time }) {
  if (!store.leaders?.length) return null;
  const row = ({ name, holder, fence, electedAt }) =>
    h(
      "li",
      { key: name },
      h("div.line", named(name), h("span.end.soft", `for ${formatDuration(time - seconds(electedAt))}`)),
      h("p.note", `${holder} · term ${fence}`),
    );
  return card("leaders", "Leaders", null, h("ul.rows", store.leaders.map(row)));
}

/** Returns [tone, subject, what happened, details] for an event. */
function describeEvent({ type, name, extras }) {
  if (type === "STATE_TRANSITION") {
    const [tone, state] = STATES[extras.stateTransition.split("_TO_")[1]];
    return [tone, name, `is ${words(state)}`];
  }
  if (type === "CHECK_CHANGED") {
    return [HEALTH_TONES[extras.toStatus], extras.check, `is ${words(extras.toStatus)}`, extras.errorMessage];
  }
  if (type === "OPERATOR_ACTION") {
    return ["held", `${sentence(extras.action)}:`, extras.target, `by ${extras.by}${extras.reason && `: ${extras.reason}`}`];
  }
  if (type === "RELOADED") return ["other", "Configuration", "was reloaded"];
  return ["bad", "Configuration", "could not be reloaded", extras.errorMessage];
}

function eventsCard({ events }) {
  function row(event) {
    const [tone, subject, what, more] = describeEvent(event);
    return h(
      "li",
      { key: event.id },
      h(
        "div.line",
        dot(tone),
        h("div", h("b", subject), " ", what, more && h("p.note.clamp", more)),
        h("time.end.soft", { datetime: event.time }, clockTime(event.time)),
      ),
    );
  }
  const latest = events.toReversed().slice(0, WALL.matches ? 9 : 5);
  const rows = events.length ? latest.map(row) : h("li.soft", "Nothing has changed yet.");
  return card("events", "Recent changes", null, h("ol.rows.events", rows));
}
