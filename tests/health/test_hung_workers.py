"""Jobs and steps that hang are shown by health, by metrics and on the dashboard."""

import threading

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import seawall
from seawall import checks
from seawall.core.durations import MILLISECOND
from seawall.health.builtin.workers import evaluate_workers
from seawall.work.execution import SourceStatus, WorkerStatus, monitor, worker_statuses
from tests.support.actuator import Operator, Scrape
from tests.support.calls import eventually


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "STALLED_AFTER", 50 * MILLISECOND)
    monkeypatch.setattr(monitor, "_REVIEW_EVERY", 10 * MILLISECOND)
    with seawall.connect(str(tmp_path / "store.db")) as store:
        yield store


@pytest.fixture
def release():
    yield (event := threading.Event())
    event.set()


def fresh(check=None):
    health = seawall.Health()
    if check is not None:
        health.add("workers", check, timeout="30s", groups="liveness")
    return health.run().checks["workers"]


def test_jobs_that_fill_a_worker(store, release):
    registry, reader = seawall.Registry(), InMemoryMetricReader()
    operator, mail = Operator("wsgi", registry, read_token="look"), seawall.Queue("mail", store)
    send = mail.task(name="send")(lambda: release.wait(60))

    def gauges():
        found = Scrape(operator.get("prometheus").text)
        hung = found("seawall_worker_hung_attempts", kind="queue", name="mail")
        return hung, found("seawall_worker_stalled")

    assert not operator.read("health").get("components")
    with seawall.Worker(mail, concurrency=2, grace=0):
        eventually(worker_statuses)
        assert (fresh().status, gauges()) == ("UP", (0, 0))
        for _ in range(3):
            send.enqueue()

        eventually(lambda: gauges() == (2, 1))
        assert fresh().error == "queue 'mail' has 2 hung attempts, 1 stalled worker"
        eventually(lambda: operator.get("health", headers={}).json() == {"status": "DEGRADED"})
        shown = operator.get("dashboard/data", headers={"Authorization": "Bearer look"}).json()
        assert [(it["name"], it["status"]) for it in shown["health"]["checks"]] == [
            ("workers", "DEGRADED")
        ]
        assert {operator.read(f"health/{it}")["status"] for it in ("liveness", "readiness")} == {
            "UP"
        }
        assert fresh(checks.workers()).status == "DEGRADED"
        assert fresh(checks.workers(max_age="1ms")).status == "DOWN"
        with seawall.telemetry.OpenTelemetry(registry, meter_provider=MeterProvider([reader])):
            metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        exported = {each.name: each.data.data_points[0].value for each in metrics}
        assert exported["seawall.worker.hung.attempts"] == 2

        release.set()
        eventually(lambda: gauges() == (0, 0) and fresh().status == "UP")


def test_a_step_that_runs_on_past_its_time_limit(store, release):
    trip = seawall.Workflow("trip", store, complete_by="50ms")
    trip.step(name="book")(lambda ctx: release.wait(60))
    trip.start(None)

    with seawall.Worker(trip, grace=0):
        eventually(lambda: worker_statuses() and fresh().details.get("hung"))

        assert fresh().error.startswith("workflow 'trip' has")
        release.set()


def test_a_worker_that_takes_no_more_work_fails_the_check():
    source = SourceStatus("queue", "mail", 32, 32, 32, 9.0, accepting=False)

    with pytest.raises(seawall.CheckFailed, match="'mail' hang that no more start") as raised:
        evaluate_workers([WorkerStatus(8, 32, False, (source,))])

    assert not isinstance(raised.value, seawall.Degraded)


def test_a_check_of_the_same_name_replaces_the_automatic_one(store):
    health, mail = seawall.Health(), seawall.Queue("mail", store)
    mail.task(name="send")(lambda: None)
    with seawall.Worker(mail):
        eventually(lambda: "workers" in health.run().checks)
        health.add("workers", lambda: False, timeout="30s")

        assert health.run().status == "DOWN"
    with pytest.raises(seawall.ConfigError, match="already"):
        health.add("workers", lambda: True)
