// Draws the view that the address names, under the header and the headline.

import { currentAddress } from "./core/address.js";
import { takeTokenFromAddress } from "./core/api.js";
import { setServiceTime } from "./core/clock.js";
import { byId, h, onRedraw, patch } from "./core/dom.js";
import { dotted } from "./core/format.js";
import { forgetAll, load, withResources } from "./core/resources.js";
import { link, loaded, viewHeading } from "./parts/elements.js";
import { selection } from "./parts/list.js";
import { timeline } from "./parts/timeline.js";
import { auditView } from "./views/audit.js";
import { childrenView } from "./views/children.js";
import { errorsView } from "./views/errors.js";
import { applyTheme, pageHeader } from "./views/header.js";
import { headline } from "./views/headline.js";
import { jobView } from "./views/job.js";
import { jobsView } from "./views/jobs.js";
import { overviewView } from "./views/overview.js";
import { partitionsView } from "./views/partitions.js";
import { samplePolicies } from "./views/policies.js";
import { queuesView, sampleQueues } from "./views/queues.js";
import { runView } from "./views/run.js";
import { runsView } from "./views/runs.js";
import { schedulesView } from "./views/schedules.js";
import { signInView } from "./views/sign-in.js";
import { workersView } from "./views/workers.js";

// A view is a function of the address's filter and of the overview's data. One with a `label` is
// in the navigation. The others name their `section` of it.
const VIEWS = new Map([
  ["", { draw: overviewView, label: "Overview" }],
  ["queues", { draw: queuesView, label: "Queues" }],
  ["partitions", { draw: partitionsView, section: "queues" }],
  ["jobs", { draw: jobsView, label: "Jobs" }],
  ["job", { draw: jobView, section: "jobs" }],
  ["errors", { draw: errorsView, section: "jobs" }],
  ["runs", { draw: runsView, label: "Runs" }],
  ["run", { draw: runView, section: "runs" }],
  ["children", { draw: childrenView, section: "runs" }],
  ["schedules", { draw: schedulesView, label: "Schedules" }],
  ["workers", { draw: workersView, label: "Workers" }],
  ["audit", { draw: auditView, label: "Audit trail" }],
]);
const NO_VIEW = {
  draw: () => [viewHeading("There is no such view"), h("p", link("", {}, "Go to the overview"))],
};
const NO_DURABLE_WORK = {
  draw: () => [
    viewHeading("There is no durable work"),
    h("p", "Jobs, runs, schedules and workers need a store on SQLite or PostgreSQL."),
  ],
};
// Without an SQL store there is no durable work.
const VIEWS_WITHOUT_STORE = ["", "audit"];
// The overview's charts need every second. The other views need only its headline.
const OVERVIEW_INTERVAL_MS = 1000;
const HEADLINE_INTERVAL_MS = 5000;

function onOverview(data) {
  setServiceTime(data.time);
  const values = new Map();
  samplePolicies([...data.policies, data.allBreakers].filter(Boolean), values);
  sampleQueues(data.store.queues, values);
  timeline.add(data.time, values);
}

function drawPage() {
  const { view, filter } = currentAddress();
  const interval = view === "" ? OVERVIEW_INTERVAL_MS : HEADLINE_INTERVAL_MS;
  const overview = load("dashboard/data", {}, { interval, onData: onOverview });
  // Polling goes on after a 401, so that a display recovers by itself if its token is valid again.
  if (overview.error?.status === 401) return [h("main", signInView())];
  if (!overview.data) return [h("main", h("div.sign-in", loaded(overview)))];

  const isOffered = (name) => overview.data.store.durable || VIEWS_WITHOUT_STORE.includes(name);
  const found = VIEWS.has(view) && (isOffered(view) ? VIEWS.get(view) : NO_DURABLE_WORK);
  const { draw, section = view } = found || NO_VIEW;
  const sections = [...VIEWS]
    .map(([name, { label }]) => [name, label])
    .filter(([name, label]) => label && isOffered(name));
  const content = h("div.stack.view", { key: view }, draw(filter, overview.data, overview.isStale));
  return [
    pageHeader(overview.data, sections, section),
    h("main", { key: "main" }, headline(overview), content),
  ];
}

/** A page that cannot be drawn must not go on showing an old headline. */
function drawPageOrFailure() {
  try {
    return drawPage();
  } catch (error) {
    reportError(error);
    const text = "The page cannot show this data. Reload it: the service may have been upgraded.";
    return [h("main", h("div.sign-in", h("p.notice.bad", { role: "alert" }, text)))];
  }
}

let scrolledFor = null;

/** Scrolls once to the breaker or card that the address names. */
function scrollToLinked() {
  const linked = document.querySelector("[data-linked]");
  if (linked && scrolledFor !== location.hash) linked.scrollIntoView({ block: "center" });
  scrolledFor = linked && location.hash;
}

function render() {
  const focused = document.activeElement;
  withResources(() => patch(byId("app"), drawPageOrFailure()));
  // An element loses the focus when it is moved, as a row is when its list changes order.
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
  scrollToLinked();
  // A hidden tab does not poll, so its title must not keep a headline that may be out of date.
  const problem =
    !document.hidden && document.querySelector(".headline:not(.good) strong")?.textContent;
  document.title = dotted(
    problem,
    byId("view-title")?.textContent,
    document.querySelector(".brand .name")?.textContent ?? "seawall",
  );
}

let shownView = currentAddress().view;

function onAddressChange() {
  if (takeTokenFromAddress()) forgetAll();
  selection.clear();
  byId("dialog").close();
  const { view } = currentAddress();
  const hadFocus = document.activeElement;
  if (view !== shownView) scrollTo(0, 0);
  render();
  // The fields go back to what the address says.
  document.querySelector("form[role=search]")?.reset();
  if (view !== shownView || !hadFocus.isConnected) {
    byId("view-title")?.focus({ preventScroll: true });
  }
  shownView = view;
}

applyTheme();
takeTokenFromAddress();
onRedraw(render);
addEventListener("hashchange", onAddressChange);
document.addEventListener("visibilitychange", render);
// Ages advance, and data turns stale, even while no reply arrives.
setInterval(() => document.hidden || render(), 2000);
render();
