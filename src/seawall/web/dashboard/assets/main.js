// Polls the actuator, draws the page, and sends the operator's actions.

const POLL_MS = 1000;
const BASE = location.pathname.replace(/dashboard\/*$/, "");
const TOKEN = `seawall token ${BASE}`;
const WINDOWS = [[120, "2 minutes"], [900, "15 minutes"], [3600, "1 hour"]];
const WALL = matchMedia("(min-width: 1760px)");
const TWO_COLUMNS = [
  [trafficCard, breakersCard, queuesCard, tilesCard],
  [healthCard, runsCard, leadersCard, eventsCard],
];
const THREE_COLUMNS = [
  [trafficCard, breakersCard, queuesCard],
  [runsCard, tilesCard],
  [healthCard, leadersCard, eventsCard],
];

/** `run` is the run that is open: undefined until one is chosen, and null for none. */
const view = { data: null, run: undefined, runStatus: "", trouble: null, signedOut: false };
const byId = (id) => document.getElementById(id);

async function api(path, body) {
  const token = sessionStorage.getItem(TOKEN);
  const response = await fetch(location.origin + BASE + path, {
    method: body ? "POST" : "GET",
    headers: {
      ...(token && { Authorization: `Bearer ${token}` }),
      ...(body && { "Content-Type": "application/json" }),
    },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(35_000),
  });
  const content = await response.json().catch(() => ({ message: `status ${response.status}` }));
  if (!response.ok) throw Object.assign(new Error(content.message), { status: response.status });
  return content;
}

async function refresh() {
  try {
    const data = await api("dashboard/data");
    const values = new Map();
    samplePolicies(data.policies, values);
    sampleQueues(data.store.queues ?? [], values);
    timeline.add(data.time, values);
    if (view.runStatus && data.store.runs) {
      data.store.runs = (await api(`runs?status=${view.runStatus}`)).runs;
    }
    Object.assign(view, { data, trouble: null, signedOut: false, heardAt: Date.now() });
    if (view.run === undefined) {
      view.run = data.store.runs?.find((run) => ["needs_attention", "waiting"].includes(run.status));
    }
    await refreshRun();
  } catch (error) {
    view.signedOut = error.status === 401;
    view.trouble = error.message;
  }
  render();
}

async function refreshRun() {
  const asked = view.run;
  if (!asked || view.data.store.error) return;
  const run = await api(runPath(asked)).catch((error) => (error.status === 404 ? null : asked));
  if (view.run === asked) view.run = run;
}

async function openRun(run) {
  view.run = run;
  await refreshRun();
  render();
}

async function poll() {
  try {
    if (!view.signedOut) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

function actionButton(verb, subject, action) {
  const onclick = () => askToConfirm(verb, subject, action);
  return h("button", { "aria-label": `${verb} ${subject}`, onclick }, verb);
}

function askToConfirm(verb, subject, { effect, path, body, timed }) {
  const [dialog, go] = [byId("confirm"), byId("confirm-go")];
  const form = dialog.querySelector("form");
  form.reset();
  form.by.value = localStorage.getItem("seawall name") ?? "";
  byId("confirm-title").textContent = `${verb} ${subject}?`;
  byId("confirm-effect").textContent = effect;
  byId("confirm-error").textContent = "";
  byId("confirm-duration").hidden = !timed;
  byId("confirm-back").onclick = () => dialog.close();
  go.textContent = verb;
  form.onsubmit = async (event) => {
    event.preventDefault();
    localStorage.setItem("seawall name", form.by.value);
    const given = { reason: form.reason.value, by: form.by.value, ...(timed && { for: form.duration.value }) };
    go.disabled = true;
    try {
      toast((await api(path, { ...body, ...given })).message);
      dialog.close();
      refresh();
    } catch (error) {
      byId("confirm-error").textContent = error.message;
    } finally {
      go.disabled = false;
    }
  };
  dialog.showModal();
}

function toast(text) {
  byId("toast").textContent = text;
  clearTimeout(toast.timer);
  toast.timer = setTimeout(() => (byId("toast").textContent = ""), 6000);
}

const logo = () =>
  h(
    "svg.logo",
    { viewBox: "0 0 24 24", "aria-hidden": "true" },
    h("rect", { width: 24, height: 24, rx: 6 }),
    h("path", { d: "M4.5 10q2-3 4 0t4 0M4.5 15q2-3 4 0t4 0M17.5 6.5v11" }),
  );

function signIn() {
  function onsubmit(event) {
    event.preventDefault();
    sessionStorage.setItem(TOKEN, event.target.token.value.trim());
    refresh();
  }
  const input = h("input", { name: "token", type: "password", required: "", pattern: "[ -~]+", autofocus: "" });
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", logo(), "seawall"),
    h("label", "The actuator's token", input),
    h("p.problem", { role: "alert" }, sessionStorage.getItem(TOKEN) && "That token was not accepted."),
    h("button.primary", "Sign in"),
  );
}

function isDark() {
  const { theme } = document.documentElement.dataset;
  return theme ? theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
}

function topBar({ title, workers, mayAct }) {
  function chooseWindow(event) {
    timeline.window = Number(event.target.value);
    render();
  }
  function switchTheme() {
    const theme = isDark() ? "light" : "dark";
    localStorage.setItem("seawall theme", (document.documentElement.dataset.theme = theme));
    render();
  }
  const facts = [workers > 1 && count(workers, "worker"), !mayAct && "read-only", new Date(view.heardAt).toLocaleTimeString("en-GB")];
  const windows = WINDOWS.map(([value, label]) => h("option", { value }, label));
  return h(
    "header.top",
    h("h1", logo(), h("span.name", title ?? "seawall"), title && h("span.soft", "seawall")),
    h(
      "div.controls",
      h("span.soft", facts.filter(Boolean).join(" · ")),
      h("select", { "aria-label": "Time that the charts show", onchange: chooseWindow }, windows),
      h("button", { onclick: switchTheme }, isDark() ? "Light" : "Dark"),
    ),
  );
}

function render() {
  const { data, trouble, signedOut, heardAt } = view;
  if (signedOut) return patch(byId("app"), [signIn()]);
  if (!data) return patch(byId("app"), [h("p.card.sign-in", `The actuator does not answer: ${trouble}`)]);
  // Stale numbers must never look live, even while a request hangs.
  const silence = (Date.now() - heardAt) / 1000;
  const stale = trouble || silence > 10;
  const found = stale ? [["bad", "The actuator does not answer"], ["bad", `This is how things stood ${formatDuration(silence)} ago`]] : concerns(data);
  const column = (cards) => h("div.column", cards.map((draw) => draw(data)));
  document.title = [found[0]?.[1], data.title ?? "seawall"].filter(Boolean).join(" · ");
  patch(byId("app"), [
    topBar(data),
    h(
      stale ? "main.stale" : "main",
      headline(found),
      h("div.columns", (WALL.matches ? THREE_COLUMNS : TWO_COLUMNS).map(column)),
    ),
  ]);
}

/** Removes a token from the URL, so that it stays out of screenshots and bookmarks. */
function takeToken() {
  const token = location.hash.match(/^#token=(.+)/)?.[1];
  if (!token) return;
  sessionStorage.setItem(TOKEN, decodeURIComponent(token));
  history.replaceState(null, "", location.pathname);
  view.signedOut = false;
}

if (localStorage.getItem("seawall theme")) {
  document.documentElement.dataset.theme = localStorage.getItem("seawall theme");
}
addEventListener("hashchange", takeToken);
WALL.addEventListener("change", () => view.data && render());
setInterval(() => Date.now() - view.heardAt > 10_000 && !document.hidden && render(), 2000);
takeToken();
poll();
