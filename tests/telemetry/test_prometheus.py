import gc
import threading
import weakref

import prometheus_client
import pytest
from prometheus_client.openmetrics import exposition as openmetrics
from prometheus_client.openmetrics import parser as strict

import seawall
from seawall.policies.kinds import KINDS
from seawall.telemetry import PrometheusCollector, attempts, samples
from tests.support.actuator import Scrape, fail
from tests.support.calls import Script
from tests.support.tools import promtool_complaints

REQUIRED = {"rate_limiter": {"limit_refresh_period": "1s"}, "last_good": {"key": "arguments"}}
BREAKER = "resilience4j_circuitbreaker_"


def scraper(registry, **options):
    served = prometheus_client.CollectorRegistry()
    served.register(PrometheusCollector(registry, **options))
    return lambda: Scrape(prometheus_client.generate_latest(served).decode())


@pytest.fixture
def registry():
    return seawall.Registry()


@pytest.fixture
def scrape(registry):
    return scraper(registry)


def test_every_kind_of_policy_is_in_the_table():
    public = (getattr(seawall, name) for name in seawall.policies.__all__)

    assert {each.kind for each in public if hasattr(each, "settings_type")} == set(KINDS)


def test_the_strict_openmetrics_parser_accepts_everything(registry, tmp_path):
    for name in ("b", 'a "b"\n\\ü'):
        for kind in KINDS.values():
            settings = {"tags": {"team.name": name}, **REQUIRED.get(kind.name, {})}
            registry.add(kind.policy(name, **settings))
    health, served = seawall.Health(), prometheus_client.CollectorRegistry()
    with seawall.connect(str(tmp_path / "store.db")) as store:
        served.register(PrometheusCollector(registry, health=health, store=store))
        mail, trip = seawall.Queue("mail", store), seawall.Workflow("trip", store)
        job = mail.task(name="send")(lambda: None).enqueue()
        trip.step(name="book")(lambda ctx: None)
        run = trip.start(None)
        with seawall.Worker(mail, trip):
            job.result(timeout=60)
            run.wait(timeout=60)
            text = openmetrics.generate_latest(served).decode()
            classic = prometheus_client.generate_latest(served).decode()

    types = {family.name: family.type for family in strict.text_string_to_metric_families(text)}

    assert promtool_complaints(classic) == ""
    assert types[BREAKER + "calls_seconds"] == types["seawall_queue_attempts_seconds"] == "summary"
    assert {"seawall_queue_jobs", "seawall_worker_hung_attempts", "seawall_health_status"} <= {
        *types
    }


def test_promtool_accepts_every_kind_under_resilience4js_names(registry):
    for kind in KINDS.values():
        registry.add(kind.policy('a "b"\n\\ü', **REQUIRED.get(kind.name, {})))
    health = seawall.Health()
    health.add("db", lambda: False)

    found = scraper(registry, health=health)()

    assert promtool_complaints(found.text) == ""
    assert found("seawall_health_check_status", name="db", status="down") == 1
    assert found("seawall_health_status", status="up") == 0
    # Attempts are the whole process's, so other tests may have made some.
    own = [each for each in found.samples if each.name not in attempts.METRICS]
    assert {each.labels.get("name") for each in own} == {None, "db", 'a "b"\n\\ü'}
    expected = {
        "circuitbreaker": "state calls_seconds_count calls_seconds_sum calls_seconds_max "
        "not_permitted_calls_total buffered_calls slow_calls failure_rate slow_call_rate",
        "retry": "calls_total",
        "timelimiter": "calls_total",
        "ratelimiter": "available_permissions waiting_threads",
        "bulkhead": "available_concurrent_calls max_allowed_concurrent_calls queue_depth "
        "queue_capacity thread_pool_size max_thread_pool_size core_thread_pool_size "
        "active_thread_count available_thread_count",
    }
    assert {each.name for each in found.samples if each.name.startswith("resilience4j")} == {
        f"resilience4j_{kind}_{name}" for kind, names in expected.items() for name in names.split()
    }


def test_a_breaker(registry, scrape, clock):
    breaker = registry.add(seawall.CircuitBreaker("pay", clock=clock, sliding_window_size=4))
    assert scrape()(BREAKER + "failure_rate") == -1
    breaker.call(clock.advance, "2s")
    fail(breaker, times=5)

    found = scrape()

    assert found(BREAKER + "calls_seconds_count", kind="failed") == 3
    assert found(BREAKER + "calls_seconds_sum", kind="successful") == 2
    assert found(BREAKER + "calls_seconds_max", kind="successful") == 2
    assert found(BREAKER + "not_permitted_calls_total", kind="not_permitted") == 2
    assert found(BREAKER + "failure_rate") == 75
    assert [
        s.labels["state"] for s in found.samples if s.name == BREAKER + "state" and s.value
    ] == ["open"]


def test_retries_and_rejections(registry, scrape, clock):
    retry = registry.add(seawall.Retry("pay", clock=clock))
    limiter = seawall.RateLimiter("pay", clock=clock, limit_for_period=1, limit_refresh_period="1h")
    registry.add(seawall.ThreadPoolBulkhead("pay"))
    retry.call(Script(OSError(), None))
    fail(registry.add(limiter), times=4)
    fail(registry.add(seawall.Bulkhead("pay", max_concurrent_calls=0)), times=2)

    found = scrape()

    assert found("resilience4j_retry_calls_total", kind="successful_with_retry") == 1
    assert found("seawall_ratelimiter_rejected_calls_total") == 3
    assert found("seawall_bulkhead_rejected_calls_total") == 2
    assert found("seawall_threadpool_rejected_calls_total") == 0
    assert scraper(registry)()("seawall_ratelimiter_rejected_calls_total") == 3


def test_tags_become_valid_labels_that_hide_none(registry):
    registry.add(
        seawall.Bulkhead("pay", tags={"team.name": "a", "name": "b", "__x": "c", "env": "d"})
    )

    found = scraper(registry, tags={"application": "shop", "env": "all"})()

    assert found.samples[0].labels == {
        "name": "pay",
        "team_name": "a",
        "tag_name": "b",
        "tag___x": "c",
        "env": "d",
        "application": "shop",
    }
    assert promtool_complaints(found.text) == ""


def test_labels_are_bounded(registry, scrape, monkeypatch):
    monkeypatch.setattr(samples, "MAX_PER_KIND", 2)
    for number in range(5):
        registry.add(seawall.Retry("x" * 1000 + str(number)))
    limiter = registry.add(seawall.RateLimiter("api", limit_refresh_period="1s"))
    before = len(scrape().samples)
    for user in range(100):
        limiter.for_key(user).acquire()

    found = scrape()

    names = {each.labels["name"] for each in found.samples if "retry" in each.name}
    assert [len(name) for name in names] == [128, 128]
    assert (found("seawall_omitted_policies"), len(found.samples)) == (3, before)


def test_outside_a_server_nothing_is_started_or_kept():
    threads, registry = set(threading.enumerate()), seawall.Registry()
    retry = weakref.ref(registry.add(seawall.Bulkhead("pay")))
    scraper(registry)()

    del registry
    gc.collect()

    assert retry() is None and set(threading.enumerate()) <= threads


def test_attempts_at_jobs_and_steps_are_counted(scrape, tmp_path, mode):
    name = f"mail {tmp_path.name}"
    with seawall.connect(str(tmp_path / "store.db")) as store:
        queue = seawall.Queue(name, store, retry=seawall.Retry("mail", wait_duration=0))
        script = Script(OSError(), seawall.BulkheadFull(retry_after=0.001), None)
        queue.task(mode.function(lambda: script()), name="send").enqueue()
        trip = seawall.Workflow(tmp_path.name, store)

        @trip.step()
        def flight(ctx):
            pass

        trip.start({})
        seawall.Worker(queue, trip).run_until_idle()

    found = scrape()

    for kind, steps in (("successful", 1), ("failed", 0), ("refused", 0)):
        assert found("seawall_queue_attempts_seconds_count", name=name, kind=kind) == 1
        assert found("seawall_workflow_attempts_seconds_count", name=trip.name, kind=kind) == steps
    assert found("seawall_queue_attempts_seconds_sum", name=name, kind="failed") > 0
    assert promtool_complaints(found.text) == ""


def test_ended_runs_and_dead_jobs_are_counted_and_outlive_their_rows(scrape, tmp_path):
    name = tmp_path.name
    with seawall.connect(str(tmp_path / "store.db")) as store:
        queue, payout = seawall.Queue(name, store), seawall.Workflow(name, store)

        @queue.task
        def send():
            raise seawall.PermanentError

        @payout.step(each=lambda ctx: ctx.input)
        def pay(ctx):
            if ctx.item == "closed":
                raise seawall.PermanentError
            if ctx.item == "slow":
                raise seawall.Later("1d")

        send.enqueue()
        runs = [payout.start(items) for items in (["a", "b"], ["closed"], [], ["slow"])]
        seawall.Worker(queue, payout).run_until_idle()
        runs[0].delete()
        queue.purge("dead")

    found = scrape()

    ended = {"completed": 2, "compensated": 1, "needs_attention": 0}
    for status, count in ended.items():
        assert found("seawall_workflow_ended_runs_total", name=name, status=status) == count
    assert found("seawall_queue_dead_jobs_total", name=name) == 1
    assert found("seawall_workflow_attempts_seconds_count", name=name, kind="postponed") == 1
    assert promtool_complaints(found.text) == ""
