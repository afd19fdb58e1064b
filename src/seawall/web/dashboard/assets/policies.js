// The cards about policies: traffic, breakers, and everything else that guards a call.

const STATES = {
  CLOSED: ["good", "Closed"],
  OPEN: ["bad", "Open"],
  HALF_OPEN: ["refused", "Half-open"],
  FORCED_OPEN: ["held", "Forced open"],
  DISABLED: ["idle", "Disabled"],
  METRICS_ONLY: ["other", "Metrics only"],
};

const keyOf = (policy, part) => `${policy.kind}\n${part}\n${policy.name}`;
const keysOf = (policies, part) => policies.map((policy) => keyOf(policy, part));
const isBreaker = (policy) => policy.kind === "circuit_breaker";

function samplePolicies(policies, values) {
  for (const policy of policies) {
    for (const { label, total } of policy.series) values.set(keyOf(policy, label), total);
    if (policy.usage) values.set(keyOf(policy, "used"), policy.usage.used);
    if (isBreaker(policy)) {
      values.set(keyOf(policy, "state"), policy.state);
      values.set(keyOf(policy, "seconds"), policy.seconds);
    }
  }
}

/** The series of policies of one kind, added up, each with its rate `now`. */
function layersOf(policies) {
  return policies[0].series.map(({ label, tone }) => {
    const points = timeline.rates(keysOf(policies, label));
    return { label, tone, points, now: points.at(-1)?.[1] ?? 0 };
  });
}

function meanTime(breakers, [succeeded, failed]) {
  const calls = succeeded.now + failed.now;
  return calls ? formatDuration(timeline.rate(keysOf(breakers, "seconds")) / calls) : null;
}

function trafficCard({ policies }) {
  const breakers = policies.filter((policy) => isBreaker(policy) && policy.series.length);
  if (!breakers.length) return null;
  const layers = layersOf(breakers);
  const figure = (tone, label, value, unit) =>
    h("div", h("dt.soft", tone && dot(tone), label), h("dd", value, h("span.soft", unit)));
  return card(
    "traffic",
    "Calls",
    h("span.soft", "per second, through all breakers"),
    h(
      "div.inside",
      h(
        "dl.figures",
        layers.map(({ tone, label, now }) => figure(tone, sentence(label), number(now), "/s")),
        figure(null, "Mean time", ...(meanTime(breakers, layers) ?? "– ").split(" ")),
      ),
      plot(layers, "Calls that succeeded, failed and were refused, over time"),
    ),
  );
}

function breakersCard(data) {
  const breakers = data.policies.filter(isBreaker);
  if (!breakers.length) return null;
  const states = ["CLOSED", "HALF_OPEN", "OPEN", "FORCED_OPEN"].map((state) => STATES[state]);
  const rows = breakers.map((breaker) => breakerRow(breaker, data));
  return card("breakers", "Circuit breakers", legend(states), h("ul.rows", rows));
}

function breakerRow(breaker, data) {
  const [tone, state] = STATES[breaker.state];
  const layers = breaker.series.length ? layersOf([breaker]) : null;
  const [here, all] = [breaker.states[breaker.state], sum(Object.values(breaker.states))];
  const facts = [
    layers && `${number(sum(layers.map((layer) => layer.now)))}/s`,
    layers && meanTime([breaker], layers),
    here < all ? `${here} of ${all} processes` : !layers && `${all} process${all === 1 ? "" : "es"}`,
  ];
  const stretches = timeline.stretches(keyOf(breaker, "state")).map(({ value, start, end }) => ({
    tone: STATES[value][0],
    title: `${STATES[value][1]} for ${formatDuration(end - start)}`,
    from: timeline.place(start),
    to: timeline.place(end),
  }));
  return h(
    "li.wide-row",
    { key: breaker.name },
    h(
      "div",
      h("div.line", named(breaker.name), badge(tone, state)),
      h("p.soft", facts.filter(Boolean).join(" · ")),
    ),
    h(
      "div",
      layers && stacked(layers, `Calls of ${breaker.name} over time`).chart,
      bar("strip", stretches, `States of ${breaker.name}: ${stretches.map((each) => each.title).join(", ")}`),
    ),
    h("div", layers && windowMeter(breaker)),
    h("div.buttons", data.mayAct && breakerButton(breaker, data)),
    breakerNote(breaker, data),
  );
}

/** Of the failure rate and the slow-call rate, the one that is nearer to opening the breaker. */
function windowMeter({ rates, state }) {
  if (state === "FORCED_OPEN" || state === "DISABLED") return null;
  const [{ label, rate, threshold }] = rates.toSorted((a, b) => b.rate / b.threshold - a.rate / a.threshold);
  if (rate < 0) return h("p.soft", "Too few calls to judge");
  const tone = rate >= threshold ? "bad" : rate >= threshold / 2 ? "refused" : "good";
  return [
    h("p.line.soft", `${number(rate)}% ${label}`, h("span.end", `limit ${number(threshold)}%`)),
    meter(tone, rate / 100, threshold / 100, `${number(rate)}% ${label}; opens at ${threshold}%`),
  ];
}

function breakerNote({ override, state, lastError }, { time }) {
  if (override) {
    const until = override.until ? `for another ${formatDuration(seconds(override.until) - time)}` : "until released";
    const reason = override.reason && `: ${override.reason}`;
    return h("p.below.note.held", `Held by ${override.by || "an operator"} ${until}${reason}`);
  }
  return state !== "CLOSED" && lastError && h("p.below.note.clamp", `Last failure: ${lastError}`);
}

function breakerButton({ name, override }, { scope }) {
  const where = {
    fleet: "in every process",
    server: "in every worker of this server only, since there is no store",
    process: "in one process only, since there is no store",
  }[scope];
  const path = `circuitbreakers/${encodeURIComponent(name)}`;
  if (override) {
    const effect = `Calls go through again ${where}.`;
    return actionButton("Release", name, { effect, path, body: { updateState: "RELEASE" } });
  }
  const effect = `Calls are refused ${where}.`;
  return actionButton("Force open", name, { effect, path, body: { updateState: "FORCE_OPEN" }, timed: true });
}

function tilesCard({ policies, omitted }) {
  const others = policies.filter((policy) => !isBreaker(policy));
  if (!others.length) return null;
  const ordered = [...others.filter((each) => each.usage), ...others.filter((each) => !each.usage)];
  const aside = h("span.soft", omitted ? `${number(omitted)} more are not shown` : "use, and calls per second");
  return card("policies", "Limits and retries", aside, h("ul.inside.tiles", ordered.map(tile)));
}

function tile(policy) {
  const { name, kind, usage } = policy;
  let layers = layersOf([policy]);
  const entries = layers
    .filter((layer, index) => layer.now > 0 || (index === 0 && !usage))
    .map(({ tone, label, now }) => [tone, label, number(now) + (usage ? "/s" : "")]);
  if (usage) {
    layers = [{ tone: "other", points: timeline.levels(keyOf(policy, "used")) }];
    entries.unshift(["other", usage.unit, `${number(usage.used)} of ${number(usage.limit)}`]);
  }
  return h(
    "li.tile",
    { key: keyOf(policy, "") },
    h("div.line", named(name), h("span.end.soft", words(kind.replace("pool_bulkhead", "pool")))),
    // A kind may declare neither series nor usage. Its tile then has only a name.
    layers.length > 0 && stacked(layers, `${sentence(kind)} ${name} over time`, { top: usage?.limit }).chart,
    legend(entries),
  );
}
