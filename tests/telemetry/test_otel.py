import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import messaging_attributes as messaging

import seawall
from seawall.telemetry import OpenTelemetry
from tests.support.calls import Script


class Rig:
    def __init__(self, store):
        self.registry, self.store, health = seawall.Registry(), store, seawall.Health()
        self.check = Script(None)
        health.add("db", self.check, cache=0)
        self.reader, self.exporter = InMemoryMetricReader(), InMemorySpanExporter()
        tracers = TracerProvider(shutdown_on_exit=False)
        tracers.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = tracers.get_tracer("test").start_as_current_span
        self.telemetry = OpenTelemetry(
            self.registry,
            health=health,
            store=store,
            meter_provider=MeterProvider([self.reader], shutdown_on_exit=False),
            tracer_provider=tracers,
        )

    def spans(self):
        return self.exporter.get_finished_spans()

    def collect(self):
        data = self.reader.get_metrics_data()
        return {
            (metric.name, *sorted(point.attributes.values())): point.value
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            if scope.scope.name == "seawall"
            for metric in scope.metrics
            for point in metric.data.data_points
        }


@pytest.fixture
def rig(tmp_path):
    with seawall.connect(str(tmp_path / "store.db")) as store:
        rig = Rig(store)
        with rig.telemetry:
            yield rig


def test_each_collection_is_one_fresh_reading(rig):
    breaker = rig.registry.add(seawall.CircuitBreaker("pay"))

    for calls in (1, 2):
        breaker.call(int)
        found = rig.collect()
        assert (
            found["resilience4j.circuitbreaker.calls.seconds.count", "pay", "successful"] == calls
        )
        assert rig.check.calls == calls

    assert found["resilience4j.circuitbreaker.state", "closed", "pay"] == 1
    assert found["seawall.store.up",] == 1
    assert not breaker.has_routine_listeners
    rig.telemetry.close()
    assert rig.collect() == {}


def test_a_retry_is_an_event_on_the_current_span_without_the_errors_text(rig, clock, mode):
    retry = rig.registry.add(seawall.Retry("pay", clock=clock))

    with rig.span("request"):
        mode.call(retry, Script(OSError("hunter2"), None))

    first, second = rig.spans()[0].events
    assert (first.name, second.name) == ("seawall.retry.retry", "seawall.retry.success")
    assert dict(first.attributes) == {
        "seawall.policy": "pay",
        "seawall.attempts": 1,
        "seawall.wait": 0.5,
        "error.type": "OSError",
    }


def test_a_breakers_key_is_not_on_the_span(rig, clock, mode):
    window = {"sliding_window_size": 1, "minimum_number_of_calls": 1}
    breaker = rig.registry.add(seawall.CircuitBreaker("pay", clock=clock, **window))

    with rig.span("request"), pytest.raises(OSError):
        mode.call(breaker.for_key("hunter2"), Script(OSError()))

    events = {each.name: dict(each.attributes) for each in rig.spans()[0].events}
    assert events["seawall.circuit_breaker.key_state_transition"]["seawall.to_state"] == "OPEN"
    assert "hunter2" not in repr(events)


def test_a_trace_goes_through_a_job_and_the_steps_that_it_starts(rig, mode):
    queue, trip = seawall.Queue("orders", rig.store), seawall.Workflow("trip", rig.store)

    def flight(ctx):
        raise seawall.PermanentError("hunter2")

    def cancel(ctx):
        assert trace.get_current_span().is_recording()

    def order():
        trip.start({})

    trip.step()(mode.function(flight)).undo(mode.function(cancel))
    with rig.span("request"):
        queue.task(mode.function(order)).enqueue()
    seawall.Worker(queue).run_until_idle()
    seawall.Worker(trip).run_until_idle()

    request, job, step, undo = rig.spans()
    assert [each.parent.span_id for each in (job, step, undo)] == [
        each.context.span_id for each in (request, job, job)
    ]
    assert [(each.name, each.attributes["seawall.task"]) for each in (job, step, undo)] == [
        ("process orders", "order"),
        ("process workflow:trip", "flight"),
        ("process workflow:trip", "undo flight"),
    ]
    assert [link.context.span_id for link in job.links] == [request.context.span_id]
    assert job.kind is trace.SpanKind.CONSUMER
    assert (step.status.is_ok, step.attributes["error.type"]) == (False, "seawall.PermanentError")
    assert undo.status.is_ok and "hunter2" not in step.to_json()


def test_a_span_follows_the_semantic_conventions_for_messaging(rig):
    queue = seawall.Queue("orders", rig.store)
    queue.task(lambda: None, name="order").enqueue()
    seawall.Worker(queue).run_until_idle()

    (job,) = rig.spans()
    assert {
        messaging.MESSAGING_SYSTEM: "seawall",
        messaging.MESSAGING_OPERATION_NAME: "process",
        messaging.MESSAGING_OPERATION_TYPE: messaging.MessagingOperationTypeValues.PROCESS.value,
        messaging.MESSAGING_DESTINATION_NAME: "orders",
    }.items() <= job.attributes.items()


def test_a_job_from_no_trace_does_not_join_the_workers(rig):
    queue = seawall.Queue("orders", rig.store)

    @queue.task
    def order():
        pass

    order.enqueue()
    with rig.span("worker"):
        seawall.Worker(queue).run_until_idle()

    assert rig.spans()[0].parent is None
