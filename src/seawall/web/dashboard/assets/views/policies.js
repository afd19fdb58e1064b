// The overview's cards about calls: all traffic, and every policy that is not a breaker.

import { h } from "../core/dom.js";
import { exact, formatDuration, rounded, sentence, words } from "../core/format.js";
import { plot, stacked } from "../parts/charts.js";
import { card, dot, legend, nameHeading } from "../parts/elements.js";
import { RATE_SECONDS, timeline } from "../parts/timeline.js";

export const seriesKey = (policy, part) => `${policy.kind}\n${part}\n${policy.name}`;
const seriesKeys = (policies, part) => policies.map((policy) => seriesKey(policy, part));
export const isBreaker = (policy) => policy.kind === "circuit_breaker";

export function samplePolicies(policies, values) {
  for (const policy of policies) {
    for (const { label, total } of policy.series) values.set(seriesKey(policy, label), total);
    if (policy.usage) values.set(seriesKey(policy, "used"), policy.usage.used);
    if (isBreaker(policy)) {
      values.set(seriesKey(policy, "state"), policy.state);
      values.set(seriesKey(policy, "seconds"), policy.seconds);
    }
  }
}

/** The series of policies of one kind, added up, each with its rate `now`. */
export function layersOf(policies) {
  return policies[0].series.map(({ label, tone }) => {
    const keys = seriesKeys(policies, label);
    return { label, tone, points: timeline.rates(keys), now: timeline.rate(keys) };
  });
}

export function meanTime(breakers, [succeeded, failed]) {
  const calls = succeeded.now + failed.now;
  return calls ? formatDuration(timeline.rate(seriesKeys(breakers, "seconds")) / calls) : null;
}

export function trafficCard({ allBreakers }) {
  if (!allBreakers) return null;
  const breakers = [allBreakers];
  const layers = layersOf(breakers);
  const figure = (tone, label, value, unit) =>
    h("div", h("dt.soft", tone && dot(tone), label), h("dd", value, h("span.soft", unit)));
  return card(
    "traffic",
    "Calls",
    h("span.soft", `through all breakers, per second over the last ${RATE_SECONDS} s`),
    h(
      "div.inside",
      h(
        "dl.figures",
        layers.map(({ tone, label, now }) => figure(tone, sentence(label), rounded(now), "/s")),
        figure(null, "Mean time", ...(meanTime(breakers, layers) ?? "– ").split(" ")),
      ),
      plot(layers, "Calls that succeeded, failed and were refused, over time"),
    ),
  );
}

export function tilesCard({ policies, omitted }) {
  const others = policies.filter((policy) => !isBreaker(policy));
  if (!others.length) return null;
  const ordered = [...others.filter((each) => each.usage), ...others.filter((each) => !each.usage)];
  const aside = h(
    "span.soft",
    omitted
      ? `${exact(omitted)} more policies are not shown`
      : `use, and calls per second over the last ${RATE_SECONDS} s`,
  );
  return card("policies", "Limits and retries", aside, h("ul.inside.tiles", ordered.map(tile)));
}

function tile(policy) {
  const { name, kind, usage } = policy;
  let layers = layersOf([policy]);
  const entries = layers
    .filter((layer, index) => layer.now > 0 || (index === 0 && !usage))
    .map(({ tone, label, now }) => [tone, label, `${rounded(now)}/s`]);
  if (usage) {
    layers = [{ tone: "other", points: timeline.levels(seriesKey(policy, "used")) }];
    entries.unshift(["other", usage.unit, `${rounded(usage.used)} of ${rounded(usage.limit)}`]);
  }
  return h(
    "li.tile",
    { key: seriesKey(policy, "") },
    h(
      "div.line",
      nameHeading(name),
      h("span.end.soft", words(kind.replace("pool_bulkhead", "pool"))),
    ),
    // A kind may declare neither series nor usage. Its tile then has only a name.
    layers.length > 0 &&
      stacked(layers, `${sentence(kind)} ${name} over time`, { top: usage?.limit }).chart,
    legend(entries),
  );
}
