"""The read token sees states, counts and errors' types, on every endpoint."""

import base64
import re

import pytest

import seawall
from seawall.policies.kinds import all_kinds
from seawall.web.actuator import app, streams
from seawall.web.actuator.context import Route
from seawall.web.actuator.messages import Response
from seawall.web.actuator.visibility import error_type, fields
from tests.support.actuator import BEARER, fail

SECRET, NUMBER = "swordfish", 4111111111111111
READER = {"Authorization": "Bearer look"}
# The paths on which the full token is shown the secret, and then all others.
REVEALING = [
    *("health", "health/readiness", "health/raises", "health/says", "health/details"),
    *("circuitbreakerevents", "retryevents/pay", "timelimiterevents", "queues/mail/jobs"),
    *("queues/mail/jobs?state=succeeded", "runs", "runs/trip/1", "runs/payout/1", "dashboard/data"),
    *("streamcircuitbreakerevents", "hystrixstreamcircuitbreakerevents/pay"),
    *("audit", "overrides", "changes"),
    *("jobs", "jobs/errors", "job?id=JOB", "partitions", "runs/search"),
    *(f"{path}?workflow=payout&id=1" for path in ("run", "run/journal", "run/children")),
]
OF_KINDS = [it.lower() for kind in all_kinds() for it in (kind.plural, f"{kind.singular}events")]
OTHERS = [
    "circuitbreakers",
    "schedules",
    "prometheus",
    "queues",
    "workers",
    "leaders",
    "dashboard",
    "run?workflow=payout&id=2",
    "runs/payout/2",
    # A cursor is text too, and an index that has the partition in it must not give it away.
    *(f"jobs?limit=1&queue=mail&state={state}" for state in ("ready", "delayed")),
    *("jobs?limit=1", "runs/search?limit=1", "partitions?limit=1"),
    "run/children?workflow=payout&id=1&limit=1",
]
# With the routes that have a view, these must cover every route.
FORBIDDEN = {
    "GET": ["jobs/selection", "runs/selection"],
    "POST": [
        *("circuitbreakers/pay", "refresh", "queues/mail/pause", "queues/mail/retry"),
        *("runs/trip/1/retry", "jobs/retry", "runs/retry", "actions/breaker/release"),
        *("actions/queue/pause", "actions/job/retry", "actions/schedule/fire", "actions/run/retry"),
    ],
}


def decoded(cursor):
    return base64.urlsafe_b64decode(cursor + "==").decode(errors="replace")


def leak(*_, **__):
    raise OSError(f"{SECRET} {NUMBER}")


@pytest.fixture
def operator(operate, registry, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_LIFETIME", 200_000_000)
    monkeypatch.setattr(streams, "_POLL", 200_000_000)
    health, data = seawall.Health(), {SECRET: NUMBER}

    def says():
        raise seawall.CheckFailed(SECRET, **data)

    for name, check in (("raises", leak), ("says", says), ("details", lambda: data)):
        health.add(name, check, timeout="20s", cache="1h")
    with seawall.connect(str(tmp_path / "store.db")) as store:
        operator = operate(registry, health=health, store=store, read_token="look")
        health.run()
        for kind in ("circuit_breaker", "retry", "time_limiter"):
            registry.get(kind, "pay").update(**{"inline": True} if kind == "time_limiter" else {})
            fail(registry.get(kind, "pay"), OSError(SECRET))
        mail, trip = seawall.Queue("mail", store), seawall.Workflow("trip", store)

        @mail.task
        def send(data, *, to):
            seawall.current_job().progress(data)
            if to:
                raise seawall.PermanentError(SECRET)
            return data

        @trip.step()
        def flight(ctx):
            return data

        @trip.step()
        def hotel(ctx):
            raise seawall.PermanentError(SECRET)

        dead = send.options(key=SECRET).enqueue(data, to=SECRET)
        send.enqueue(data, to=None)
        trip.start(data, id="1")
        payout = seawall.Workflow("payout", store)
        payout.step(name="check", approval="boss")(flight)
        payout.step(name="pay", signal="paid", each=lambda ctx: [data, data])(flight)
        payout.child(trip)
        run = payout.start(data, id="1", tags={SECRET: NUMBER}, partition=SECRET)
        run.approve("boss", data, reason=SECRET)
        run.signal("paid", data, key=SECRET)
        payout.start(data, id="2").cancel(reason=f"the call failed: {SECRET}: {NUMBER}")
        send.schedule(cron="0 2 29 2 *", args=[data], kwargs={"to": SECRET})
        seawall.Worker(mail, trip, payout).run_until_idle()
        for delay in (0, 0, "1h", "1h"):
            send.options(partition=SECRET, delay=delay).enqueue(data, to=None)
        mail.pause(reason=SECRET)
        registry.overrides.force("held", by="ada", reason=SECRET)
        registry.circuit_breaker("pay").for_key(SECRET).transition_to("OPEN")
        operator.store, operator.dead = store, dead
        yield operator


def test_no_endpoint_shows_the_read_token_a_secret(operator):
    def text(path, headers):
        path = path.replace("JOB", operator.dead.id)
        reply = operator.get(path, headers={**headers, "Last-Event-ID": "1"})
        assert reply.status_code in (200, 503) and '"message"' not in reply.text[:80], path
        return reply.text

    for path in REVEALING:
        assert SECRET in text(path, BEARER), path
    for path in (*REVEALING, *OTHERS, *OF_KINDS):
        for accept in ("*/*", "application/health+json"):
            if accept == "*/*" or path.startswith("health"):
                shown = text(path, {**READER, "Accept": accept})
                shown += "".join(map(decoded, re.findall(r'"next": ?"(.*?)"', shown)))
                assert SECRET not in shown and str(NUMBER) not in shown, path
    tried = [path.partition("?")[0] for path in (*REVEALING, *OTHERS, *OF_KINDS)]
    for pattern, route in app._routes(all_kinds()):
        if route.method == "GET" and route.view is not None:
            assert any(map(pattern.fullmatch, tried)), route.pattern
        else:
            assert any(map(pattern.fullmatch, FORBIDDEN[route.method])), route.pattern
    for method, paths in FORBIDDEN.items():
        for path in paths:
            assert operator.request(method, path, READER).status_code == 403, path
    for path in (*tried, *FORBIDDEN["GET"]):
        if not path.startswith("health") and path != "dashboard":
            assert operator.get(path, headers={}).status_code == 401, path


def test_the_read_token_sees_states_counts_and_types(operator):
    def read(path):
        return operator.get(path, headers=READER).json()

    event, _ = read("circuitbreakerevents")["circuitBreakerEvents"]
    (job,), run = read("queues/mail/jobs")["jobs"], read("runs/trip/1")
    components = read("health")["components"]

    assert (event["circuitBreakerName"], event["errorMessage"]) == ("pay", "OSError")
    assert (job["task"], job["attempts"], job["error"]) == ("send", 1, "seawall.PermanentError")
    assert (run["status"], run["errors"]) == ("compensated", ["seawall.PermanentError"])
    assert run["attempts"] == operator.read("runs/trip/1")["attempts"]
    assert [components[name]["details"].get("error") for name in components] == [
        *("OSError", "CheckFailed", None)
    ]
    assert (
        read("queues")["queues"]["mail"].keys() == operator.read("queues")["queues"]["mail"].keys()
    )
    assert read("overrides")["overrides"]["held"]["by"] == "ada"
    for path in ("circuitbreakers", "leaders", "retries"):
        assert read(path) == operator.read(path)


def test_the_read_token_sees_how_far_children_are_but_cannot_search_by_tag(operator):
    run = operator.get("runs/payout/1", headers=READER).json()
    search = f"runs?tag={SECRET}={NUMBER}"

    assert run["children"] == {"pay": {"compensated": 2}, "trip": {"compensated": 1}}
    assert run["errors"] == ["seawall.PermanentError"]
    assert [each["id"] for each in operator.read(search)["runs"]] == ["1"]
    assert operator.get(search, headers=READER).status_code == 403
    assert operator.get("runs?tag=customer").status_code == 400
    for child in seawall.work.workflow.find_run(operator.store, "1", workflow="payout").children():
        path = f"runs/{child.workflow}/{child.id}"
        shown = operator.get(path, headers=READER)
        assert (shown.json()["parent"]["id"], SECRET in shown.text) == ("1", False)
        assert SECRET in operator.get(path).text


def test_whoever_authorize_lets_only_read_is_shown_no_more(operate, registry):
    def authorize(request):
        return request.method == "GET" or request.headers.get("x-user") == "ada"

    operator = operate(registry, authorize=authorize)
    fail(registry.circuit_breaker("pay"), OSError(SECRET))

    shown = [operator.get("circuitbreakerevents", headers={"X-User": it}) for it in ("bo", "ada")]

    assert [(it.status_code, SECRET in it.text) for it in shown] == [(200, False), (200, True)]


def store_down(context, request):
    raise seawall.StoreUnavailable(SECRET)


@pytest.mark.parametrize(
    ("handler", "view", "status"),
    [
        (lambda *_: {"new": SECRET}, None, 403),
        (lambda *_: {"count": 1, "new": SECRET}, fields("count"), 200),
        (lambda *_: {"count": [SECRET]}, fields("count"), 200),
        (lambda *_: Response(SECRET.encode(), "text/plain"), fields("count"), 500),
        (store_down, fields(), 503),
    ],
)
def test_what_nobody_has_listed_is_hidden(operate, registry, monkeypatch, handler, view, status):
    routes = [(re.compile("new"), Route("GET", "new", handler, view))]
    monkeypatch.setattr(app, "_routes", lambda kinds: routes)
    operator = operate(registry, read_token="look")

    reply = operator.get("new", headers=READER)

    assert (reply.status_code, SECRET in reply.text) == (status, False)
    assert SECRET in operator.get("new").text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("socket.gaierror: a: b", "socket.gaierror"),
        ("app.main.<locals>.Declined", "app.main.<locals>.Declined"),
        ("OSError: the call failed: swordfish: b", "OSError"),
        ("the undo of step 'a' failed: KeyError: 'b'", "KeyError"),
        ('File "swordfish", line 1\nSyntaxError: b', "hidden"),
        ("cancelled by ada", "hidden"),
        ("KeyError\nthe note failed: Swordfish", "KeyError"),
        ("step 'a' gave up: swordfish", "hidden"),
    ],
)
def test_the_type_of_a_stored_error(text, shown):
    assert error_type(text) == shown
