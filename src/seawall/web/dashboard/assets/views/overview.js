// The overview: policies, health, and a summary of the durable work.

import { h, redraw } from "../core/dom.js";
import { count, dotted, localTime, words } from "../core/format.js";
import { load } from "../core/resources.js";
import { age, legend, link, viewHeading } from "../parts/elements.js";
import { storeCard } from "../parts/stale.js";
import { timeline } from "../parts/timeline.js";
import { breakersCard } from "./breakers.js";
import { tilesCard, trafficCard } from "./policies.js";
import { queuesCard } from "./queues.js";
import { RUN_ROWS, RUN_TONES, runBadges, runCountOf, runLink } from "./runs.js";
import { changesCard, healthCard, leadersCard } from "./service.js";

const WALL = matchMedia("(min-width: 1760px)");
const WINDOWS = [
  [120, "2 minutes"],
  [900, "15 minutes"],
  [3600, "1 hour"],
];
const MAX_WAITING_RUNS = 5;

function runsCard({ store }) {
  const { runCounts } = store;
  const statuses = Object.keys(RUN_TONES).filter((status) => runCounts[status]);
  if (!statuses.length) return null;
  const counts = statuses.map((status) => [
    RUN_TONES[status],
    link("runs", { status }, h("b", runCountOf(store, status)), ` ${words(status)}`),
  ]);
  // The runs that most need a person.
  const status = ["needs_attention", "waiting"].find((each) => runCounts[each]);
  const runs =
    (status && load("runs/search", { status, limit: MAX_WAITING_RUNS }).data?.runs) ?? [];
  const row = (run) =>
    h(
      "li.line",
      { key: RUN_ROWS.keyOf(run) },
      runLink(run),
      h("span.soft", run.workflow),
      h("span.end.soft", age(run.startedAt)),
      runBadges(run),
    );
  const more =
    runs.length > 0 &&
    runCounts[status] > runs.length &&
    h(
      "li.soft",
      { key: "more" },
      link("runs", { status }, `Show all ${runCountOf(store, status)}`),
    );
  return storeCard(
    store,
    "runs",
    "Runs",
    link("runs", {}, "All runs"),
    h("div.inside", legend(counts)),
    h("ul.rows", runs.map(row), more),
  );
}

function windowChoice() {
  function onchange(event) {
    timeline.window = Number(event.target.value);
    redraw();
  }
  const option = ([value, label]) =>
    h("option", { value, selected: value === timeline.window }, label);
  return h("select", { "aria-label": "Time that the charts show", onchange }, WINDOWS.map(option));
}

export function overviewView(filter, data, isStale) {
  const layout = WALL.matches
    ? [
        [trafficCard, breakersCard, queuesCard],
        [runsCard, tilesCard],
        [healthCard, leadersCard, changesCard],
      ]
    : [
        [trafficCard, breakersCard, queuesCard, tilesCard],
        [healthCard, runsCard, leadersCard, changesCard],
      ];
  const column = (cards) =>
    h(
      "div.column",
      cards.map((draw) => draw(data, filter)),
    );
  const { durable, workers } = data.store;
  const summary = h(
    "p",
    durable && [link("workers", {}, count(workers.alive, "worker")), " · "],
    dotted(
      data.workers > 1 && count(data.workers, "server process", "server processes"),
      `as of ${localTime(1000 * data.time).slice(-8)}`,
    ),
  );
  return [
    viewHeading("Overview", summary, h("div.end", windowChoice())),
    h(isStale ? "div.columns.overview.stale" : "div.columns.overview", layout.map(column)),
  ];
}

WALL.addEventListener("change", redraw);
