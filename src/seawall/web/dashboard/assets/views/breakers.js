// The overview's card of circuit breakers.

import { h } from "../core/dom.js";
import { capitalized, count, dotted, exact, formatDuration, rounded, sum } from "../core/format.js";
import { load } from "../core/resources.js";
import { bar, meter, stacked } from "../parts/charts.js";
import { actionButton } from "../parts/dialog.js";
import { age, badge, card, legend, link, nameHeading } from "../parts/elements.js";
import { searchForm } from "../parts/search.js";
import { RATE_SECONDS, timeline } from "../parts/timeline.js";
import { isBreaker, layersOf, meanTime, seriesKey } from "./policies.js";

export const BREAKER_STATES = {
  CLOSED: ["good", "Closed"],
  OPEN: ["bad", "Open"],
  HALF_OPEN: ["refused", "Half-open"],
  FORCED_OPEN: ["held", "Forced open"],
  DISABLED: ["idle", "Disabled"],
  METRICS_ONLY: ["other", "Metrics only"],
};

const HOLD_DURATIONS = [
  ["5m", "5 minutes"],
  ["30m", "30 minutes"],
  ["2h", "2 hours"],
  ["12h", "12 hours"],
  ["", "until released"],
];

// With more breakers than this, the card has a search, and lists those with a problem first.
const MAX_UNSEARCHED_BREAKERS = 12;

const hasProblem = ({ state, openKeyCount }) => state !== "CLOSED" || openKeyCount > 0;

/** The breakers whose names contain `text`, also those that the overview has left out. */
function breakersNamed(text, overview) {
  const own = overview.breakersOmitted > 0 && load("dashboard/data", { breaker: text });
  const { policies, breakersOmitted } = own?.data ?? overview;
  const charted = new Map(overview.policies.filter(isBreaker).map((each) => [each.name, each]));
  const found = policies
    .filter((each) => isBreaker(each) && each.name.toLowerCase().includes(text.toLowerCase()))
    // The charts have no samples of a breaker that was left out.
    .map((each) => charted.get(each.name) ?? { ...each, series: [] });
  const note =
    own?.error?.message ??
    (own && !own.data
      ? "Loading…"
      : breakersOmitted > 0
        ? `${count(breakersOmitted, "more breaker")} found: type more of the name.`
        : !found.length && "No breakers found.");
  return [found, note];
}

/** Returns the breakers to show, and a note about the others. */
function chosenBreakers(overview, filter) {
  if (filter.get("breaker")) return breakersNamed(filter.get("breaker"), overview);
  const all = overview.policies.filter(isBreaker).sort((a, b) => hasProblem(b) - hasProblem(a));
  const limit = Math.max(MAX_UNSEARCHED_BREAKERS, all.filter(hasProblem).length);
  const shown = filter.has("all") ? all : all.slice(0, limit);
  const others = all.length - shown.length + overview.breakersOmitted;
  const more = shown.length < all.length && link("", { all: "breakers" }, "Show more");
  return [shown, others > 0 && [`${count(others, "more breaker")}: search by name. `, more]];
}

export function breakersCard(data, filter) {
  const all = data.policies.filter(isBreaker);
  if (!all.length) return null;
  const isLong = all.length + data.breakersOmitted > MAX_UNSEARCHED_BREAKERS;
  const [breakers, note] = isLong ? chosenBreakers(data, filter) : [all];
  const states = ["CLOSED", "HALF_OPEN", "OPEN", "FORCED_OPEN"].map(
    (state) => BREAKER_STATES[state],
  );
  const rows = breakers.map((breaker) => breakerRow(breaker, data, filter.get("breaker")));
  return card(
    "breakers",
    "Circuit breakers",
    legend(states),
    isLong && searchForm([{ name: "breaker", label: "Name", placeholder: "any part" }]),
    h("ul.rows", rows, note && h("li.soft", note)),
  );
}

function breakerRow(breaker, data, linkedName) {
  const [tone, state] = BREAKER_STATES[breaker.state];
  const layers = breaker.series.length ? layersOf([breaker]) : null;
  const [here, all] = [breaker.states[breaker.state], sum(Object.values(breaker.states))];
  const figures = [
    layers && `${rounded(sum(layers.map((layer) => layer.now)))}/s over ${RATE_SECONDS} s`,
    layers && meanTime([breaker], layers),
    here < all ? `${here} of ${all} processes` : !layers && count(all, "process", "processes"),
  ];
  const stretches = timeline
    .stretches(seriesKey(breaker, "state"))
    .map(({ value, start, end }) => ({
      tone: BREAKER_STATES[value][0],
      title: `${BREAKER_STATES[value][1]} for ${formatDuration(end - start)}`,
      from: timeline.place(start),
      to: timeline.place(end),
    }));
  return h(
    "li.wide-row",
    { key: breaker.name, "data-linked": breaker.name === linkedName },
    h(
      "div",
      h("div.line", nameHeading(breaker.name), badge(tone, state)),
      h("p.soft", dotted(...figures)),
    ),
    h(
      "div",
      layers && stacked(layers, `Calls of ${breaker.name} over time`).chart,
      bar(
        "strip",
        stretches,
        `States of ${breaker.name}: ${stretches.map((each) => each.title).join(", ")}`,
      ),
    ),
    h("div", breaker.rates && windowMeter(breaker)),
    h("div.buttons", data.mayAct && breakerButton(breaker, data)),
    breakerNotes(breaker, data),
  );
}

/** Of the failure rate and the slow-call rate, the one that is nearer to opening the breaker. */
function windowMeter({ rates, state, openKeyCount }) {
  if (state === "FORCED_OPEN" || state === "DISABLED") return null;
  const [{ label, rate, threshold }] = rates.toSorted(
    (a, b) => b.rate / b.threshold - a.rate / a.threshold,
  );
  // The calls of a breaker with keys are in its keys' windows.
  if (rate < 0) return !openKeyCount && h("p.soft", "Too few calls to judge");
  const tone = rate >= threshold ? "bad" : rate >= threshold / 2 ? "refused" : "good";
  return [
    h("p.line.soft", `${rounded(rate)}% ${label}`, h("span.end", `limit ${rounded(threshold)}%`)),
    meter(tone, rate / 100, threshold / 100, `${rounded(rate)}% ${label}; opens at ${threshold}%`),
  ];
}

function overrideNote({ by, reason, until }, isStale) {
  const end = until ? ["ends ", age(until)] : "until released";
  return h(
    "p.note.held",
    `Held by ${by || "an operator"}`,
    reason && `: ${reason}`,
    " · ",
    end,
    isStale && " · stale",
  );
}

function causeNote({ text, time, host, pid }) {
  return h(
    "p.note",
    dotted(capitalized(text), host && `on ${host}`, pid && `pid ${pid}`),
    time && [" · ", age(time)],
  );
}

/** A breaker with keys has a state for each key. The read token is not given the keys. */
function openKeysNote({ openKeyCount, openKeys = [] }) {
  const keys = openKeys.map(({ key, state }) =>
    h(`span.badge.key.${BREAKER_STATES[state][0]}`, { title: BREAKER_STATES[state][1] }, key),
  );
  const more =
    keys.length > 0 &&
    openKeyCount > keys.length &&
    `and ${exact(openKeyCount - keys.length)} more`;
  return h("p.note.line", `Open for ${count(openKeyCount, "key")}`, keys, more);
}

function breakerNotes(breaker, { store }) {
  const { override, cause, state, lastError, openKeyCount } = breaker;
  const notes = [
    override ? overrideNote(override, store.stale) : cause && causeNote(cause),
    !override && state !== "CLOSED" && lastError && h("p.note", `Last failure: ${lastError}`),
    openKeyCount > 0 && openKeysNote(breaker),
  ];
  return notes.some(Boolean) && h("div.below", notes);
}

function breakerButton({ name, override, revision }, { scope }) {
  const where = {
    fleet: "in every process",
    server: "in the processes of this server only, since there is no store",
    process: "in one process only, since there is no store",
  }[scope];
  const body = { name, ifRevision: revision };
  if (override) {
    const effect = `The breaker decides for itself again ${where}.`;
    return actionButton("Release", name, {
      effect,
      path: "actions/breaker/release",
      body,
      success: `Circuit breaker ${name} is released`,
    });
  }
  const option = ([value, label]) => h("option", { value, selected: value === "30m" }, label);
  const inputs = h("label", "For", h("select", { name: "for" }, HOLD_DURATIONS.map(option)));
  const effect = `Calls are rejected ${where}.`;
  return actionButton("Force open", name, {
    effect,
    path: "actions/breaker/force-open",
    body,
    inputs,
    success: `Circuit breaker ${name} is forced open`,
  });
}
