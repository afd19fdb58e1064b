"""Takes the gate and the interceptor of `third_party.py` through all that a built-in policy has."""

import ast
import asyncio
import json
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

import seawall
from seawall import extend as ext
from seawall.policies.kinds import all_kinds, kind_of
from seawall.telemetry import OpenTelemetry
from tests.support.actuator import Operator, Scrape

MODULE = Path(__file__).with_name("third_party.py")
CONFIG = """
seawall:
  retry.instances.stock: {maxAttempts: 1}
  circuitbreaker.instances.stock: {}
  bulkhead.instances.stock: {}
  turn-stile:
    configs.default: {maxCalls: 2}
    instances.stock: {tags: {team: shop}}
  failover.instances.stock: {region: backup, budget: 5}
"""


@pytest.fixture
def load():
    """Returns a function that runs the module. Its kinds are unregistered after the test."""
    undo = []

    def load():
        module = SimpleNamespace(**runpy.run_path(str(MODULE)))
        undo.extend(module.UNREGISTER)
        return module

    yield load
    for unregister in undo:
        unregister()


@pytest.fixture
def theirs(load):
    return load()


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "app.yaml").write_text(CONFIG)
    return path


@pytest.fixture
def registry(theirs, file):
    return seawall.Registry(file, names=theirs.NAMES)


def read_stock(region="east"):
    if region == "east":
        raise ConnectionError("east is down")
    return region


def kinds_in(pipeline):
    return [policy.kind for policy in pipeline.policies]


def test_the_module_imports_only_public_names():
    imports = [n for n in ast.walk(ast.parse(MODULE.read_text())) if isinstance(n, ast.ImportFrom)]

    assert [each.module for each in imports if "seawall" in each.module] == ["seawall"]


@pytest.mark.parametrize("around", [(), (seawall.Retry,), (seawall.Retry, seawall.Bulkhead)])
def test_both_run_in_a_pipeline(theirs, mode, clock, around):
    gate, events = theirs.Turnstile("stock"), []
    failover = theirs.Failover("stock", region=lambda: "west", clock=clock)
    for policy in (gate, failover):
        policy.subscribe(events.append)
    pipeline = seawall.Pipeline(*(each("stock") for each in around), failover, gate)

    assert mode.run(pipeline(mode.function(read_stock))) == "west"
    assert [event.type for event in events] == ["FAILED_OVER", "PASSED"]
    assert gate.running == 0


@pytest.mark.parametrize("gates_before", [0, 1, 2, 3])
@pytest.mark.parametrize("retries", [0, 1])
def test_a_ticket_of_none_is_released_in_every_position(theirs, mode, retries, gates_before):
    gate = theirs.Turnstile("stock")
    outer = [seawall.Bulkhead(str(number)) for number in range(gates_before)]
    retry = [seawall.Retry("stock", max_attempts=1)] * retries
    guarded = seawall.Pipeline(*retry, *outer, gate)(mode.function(read_stock))

    for _ in range(3):
        with pytest.raises(ConnectionError):
            mode.run(guarded)
        assert gate.running == 0


@pytest.mark.parametrize("ticket", [None, 0, (1, 2)])
@pytest.mark.parametrize("around", [(), (seawall.Retry,), (seawall.Retry, seawall.Bulkhead)])
def test_a_gate_that_never_waits_needs_no_generator(mode, around, ticket):
    tickets = []

    class Plain(policy_class()):
        def admit(self, args, kwargs):
            return ticket

        def on_success(self, ticket, result):
            tickets.append(ticket)

    gate = Plain("a", None, {})
    pipeline = seawall.Pipeline(*(each("a") for each in around), gate)
    for _ in range(2):  # A retry takes its fast path from the second call on.
        mode.call(pipeline, read_stock, "west")
    mode.block(gate.guard(), lambda: None)

    assert tickets == [ticket] * 3


def test_a_call_waits_at_the_gate_until_another_thread_leaves(theirs, mode):
    gate = theirs.Turnstile("stock", max_wait="1m")

    with ThreadPoolExecutor(1) as pool:
        with gate.guard():
            waiting = pool.submit(mode.call, gate, read_stock, "west")
            while not gate.waiters:
                with pytest.raises(TimeoutError):
                    waiting.result(0.001)
        assert waiting.result(30) == "west"
    assert gate.running == 0


def test_cancellation_reaches_a_gate_that_waits(theirs):
    gate = theirs.Turnstile("stock", max_calls=0, max_wait="1m")

    async def main():
        task = asyncio.create_task(gate.call_async(asyncio.sleep, 0))
        await asyncio.sleep(0)
        assert len(gate.waiters) == 1
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert not gate.waiters


def test_the_gate_guards_a_generator_until_it_ends(theirs):
    gate = theirs.Turnstile("stock")

    @gate
    def rows():
        yield gate.running

    assert (list(rows()), gate.running) == ([1], 0)


def test_protect_nests_them_where_they_asked_unless_a_file_says_otherwise(theirs, registry, file):
    pipeline = registry.protect("stock")
    assert kinds_in(pipeline) == ["retry", "failover", "circuit_breaker", "turn_stile", "bulkhead"]

    file.write_text(CONFIG + "  turn-stile.turnStileAspectOrder: 1\n")
    registry.reload()

    assert kinds_in(pipeline)[0] == "turn_stile"


def test_a_reload_changes_their_settings_and_keeps_their_state(theirs, registry, file, mode):
    guarded = registry.protect("stock")(mode.function(read_stock))
    assert mode.run(guarded) == "west"

    file.write_text(CONFIG.replace("maxCalls: 2", "maxCalls: 0").replace("budget: 5", "budget: 1"))

    assert len(registry.reload()) == 2
    with pytest.raises(seawall.Rejected, match="turn stile 'stock' is full"):
        mode.run(guarded)
    assert registry.get(theirs.Failover, "stock").failovers == 1
    assert registry.describe()["failover"]["stock"]["budget"] == 1


def test_the_environment_and_the_default_config_apply(theirs, file, monkeypatch):
    monkeypatch.setenv("SEAWALL_TURN_STILE_INSTANCES_STOCK_MAXWAIT", "3s")
    registry = seawall.Registry(file, names=theirs.NAMES)

    assert registry.get("turn_stile", "stock").settings.max_wait == 3
    assert registry.get("turn-stile", "unlisted").settings.max_calls == 2


def test_a_file_that_is_read_before_the_module_says_what_to_do(file):
    with pytest.raises(seawall.ConfigError, match="import its module first"):
        seawall.Registry(file)


def check(*arguments):
    command = [sys.executable, "-m", "seawall", "check", "--import", MODULE.stem, *arguments]
    return subprocess.run(command, cwd=MODULE.parent, capture_output=True, text=True)


def test_seawall_check_shows_them_and_finds_their_mistakes(file):
    good = check("--names", "third_party:NAMES", file)
    file.write_text(CONFIG.replace("maxCalls", "maxCals"))
    bad = check("--names", "third_party:NAMES", file)

    assert good.returncode == 0, good.stdout + good.stderr
    assert "retry > failover > circuit breaker > turn stile > bulkhead" in good.stdout
    assert bad.returncode == 1
    assert "Did you mean maxCalls?" in bad.stdout


def test_the_json_schema_has_their_settings():
    schema = jsonschema.Draft7Validator(json.loads(check("--schema").stdout))

    def is_valid(section, **settings):
        return schema.is_valid({"seawall": {section: {"instances": {"stock": settings}}}})

    assert is_valid("turn-stile", maxCalls=100) and is_valid("failover", delay="1s")
    assert not is_valid("turn-stile", maxCalls=101) and not is_valid("failover", delai="1s")


@pytest.fixture(params=["registered first", "registered last"])
def service(request, load):
    """A service in which one call has failed over, and one was rejected after a failover."""
    theirs = load() if request.param == "registered first" else None
    registry, reader = seawall.Registry(), InMemoryMetricReader()
    operator = Operator("asgi", registry, read_token="reader-token")
    operator.read("retries")
    meters = MeterProvider([reader], shutdown_on_exit=False)
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("test")
    with OpenTelemetry(registry, meter_provider=meters):
        theirs = theirs or load()
        gate = registry.add(theirs.Turnstile("stock", tags={"team": "shop"}))
        registry.add(theirs.Failover("stock", region=lambda: "west", on=ConnectionError))
        guarded = registry.protect("stock")(read_stock)
        with tracer.start_as_current_span("request") as span:
            guarded()
            with gate.guard(), pytest.raises(seawall.Rejected):
                guarded()
        with gate.guard():
            yield SimpleNamespace(operator=operator, reader=reader, span=span)


def test_prometheus_exports_them(service):
    scrape = Scrape(service.operator.get("prometheus").text)

    assert scrape("seawall_turnstile_rejected_calls_total", name="stock", team="shop") == 1
    assert scrape("seawall_turnstile_running_calls", name="stock") == 1
    assert scrape("seawall_failover_failovers_total", name="stock") == 1


def test_opentelemetry_exports_them(service):
    values = {
        metric.name: metric.data.data_points[0].value
        for resource in service.reader.get_metrics_data().resource_metrics
        for scope in resource.scope_metrics
        for metric in scope.metrics
        if scope.scope.name == "seawall"
    }

    assert values["seawall.turnstile.rejected.calls"] == values["seawall.failover.failovers"] == 1
    assert [event.name for event in service.span.events] == [
        "seawall.failover.failed_over",
        "seawall.turn_stile.turned_away",
    ]


def test_the_actuator_lists_them_and_their_events(service):
    read = service.operator.read
    (rejection,) = read("turnstileevents/stock/turned_away")["turnStileEvents"]
    (failover,) = read("failoverevents")["failoverEvents"]

    assert read("turnstiles") == {"turnStiles": ["stock"]}
    assert read("failovers") == {"failovers": ["stock"]}
    assert (rejection["turnStileName"], rejection["customer"]) == ("stock", "ada@example.test")
    assert failover["errorMessage"] == "ConnectionError: east is down"


def test_the_read_token_does_not_see_the_fields_of_their_events(service):
    reply = service.operator.get(
        "turnstileevents", headers={"Authorization": "Bearer reader-token"}
    )
    (rejection,) = reply.json()["turnStileEvents"]

    assert rejection.keys() == {"turnStileName", "type", "creationTime"}


def test_the_dashboard_shows_them(service):
    failover, gate = service.operator.read("dashboard/data")["policies"]

    assert failover["series"] == [{"label": "failed over", "tone": "other", "total": 1}]
    assert gate["series"] == [{"label": "rejected", "tone": "refused", "total": 1}]
    assert gate["usage"] == {"used": 1, "limit": 1, "unit": "running"}


def policy_class(kind="mine", settings_type=ext.PolicySettings):
    return type("Mine", (ext.Policy, ext.Gate), {"kind": kind, "settings_type": settings_type})


class NoDataclass(ext.PolicySettings):
    size: int = ext.setting(1, ext.Integer(0), "")


@dataclass(frozen=True, kw_only=True)
class HasReservedName(ext.PolicySettings):
    clock: int = ext.setting(1, ext.Integer(0), "")


class OfAnotherKind(ext.Event):
    kind, type = "mien", "TYPO"


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (dict, {}, "subclass of Policy"),
        (policy_class("My Policy"), {}, "snake case"),
        (policy_class("circuitbreaker"), {}, "already registered, by .*CircuitBreaker"),
        (policy_class(), {"section": "retry"}, "already registered"),
        (policy_class(settings_type=dict), {}, "subclass of PolicySettings"),
        (policy_class(settings_type=NoDataclass), {}, "needs @dataclass"),
        (policy_class(settings_type=HasReservedName), {}, "cannot be named 'clock'"),
        (policy_class(), {"order": float("nan")}, "order is nan"),
        (policy_class(), {"events": [ext.Event]}, "with `kind` and `type`"),
        (policy_class(), {"events": [OfAnotherKind]}, "'mien', not 'mine'"),
        (policy_class(), {"measures": [ext.counters(a="")]}, "one flat list"),
        (policy_class(), {"measures": ext.gauges(a=""), "prefix": "a-b"}, "only letters"),
        (policy_class(), {"series": [ext.ChartSeries("a", "bad", "a")]}, "not a counter"),
    ],
)
def test_a_mistake_in_a_declaration_is_named(policy, options, message):
    with pytest.raises(seawall.ConfigError, match=message):
        ext.register_kind(ext.PolicyKind(policy, **{"order": 0, **options}))


def test_each_new_kind_goes_directly_beside_the_policy_that_it_names(request):
    registry = seawall.Registry()
    for policy in (seawall.Retry("a"), seawall.Hedge("a")):
        registry.add(policy)
    for number in range(6):
        policy = policy_class(f"mine{number}")
        kind = ext.PolicyKind(policy, order=ext.inside(seawall.Retry))
        request.addfinalizer(ext.register_kind(kind))
        registry.add(policy("a", None, {}))

    expected = ["retry", *(f"mine{number}" for number in reversed(range(6))), "hedge"]
    assert kinds_in(registry.protect("a")) == expected


def test_a_kind_goes_halfway_to_the_next_and_at_most_half_a_step(request):
    first, last = (kind_of(each).order for each in (seawall.LastGood, seawall.Chaos))
    kind = ext.PolicyKind(policy_class(), order=first - 0.5, events=[seawall.events.RetryScheduled])

    assert (ext.outside(seawall.LastGood), ext.inside(seawall.Chaos)) == (first - 0.5, last + 0.5)
    request.addfinalizer(ext.register_kind(kind))
    assert ext.outside(seawall.LastGood) == first - 0.25


def test_undoing_a_registration_twice_leaves_a_newer_one_alone(request):
    undo = ext.register_kind(ext.PolicyKind(policy_class(), order=0))
    undo()
    assert "mine" not in [each.name for each in all_kinds()]
    request.addfinalizer(ext.register_kind(newer := ext.PolicyKind(policy_class(), order=0)))

    undo()

    assert kind_of("mine") is newer


@pytest.mark.parametrize("use", [ext.register_kind, ext.inside])
@pytest.mark.parametrize("given", [dict, 5])
def test_what_is_neither_a_kind_nor_a_policy_is_named(use, given):
    with pytest.raises(seawall.ConfigError, match="kind"):
        use(given)
