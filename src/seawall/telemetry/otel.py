"""`OpenTelemetry`: reports seawall's metrics, events and traces to the OpenTelemetry SDK.

A user creates one at startup. Metrics are observable instruments, so they are read only when the
SDK collects. The actuator serves the same metrics to Prometheus.
"""

import dataclasses
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from seawall.config import Registry
from seawall.core.events import Event
from seawall.core.extras import needs_extra
from seawall.core.kinds import PolicyKind
from seawall.core.measures import Aggregation
from seawall.stores import Store
from seawall.telemetry import attempts, samples, store_stats
from seawall.telemetry.kinds import for_each_kind, subscribe_to_policies
from seawall.telemetry.sources import MetricSources
from seawall.work import hooks
from seawall.work.execution import worker_statuses

with needs_extra("otel", "OpenTelemetry export"):
    from opentelemetry import context, metrics, propagate, trace


class OpenTelemetry:
    """Reports to OpenTelemetry until `close` is called. Create one in each process.

    It exports the actuator's metrics for this process, with dots instead of underscores in their
    names. Policy events, such as retries and rejections, are added to the current span. A job or a
    workflow step runs in its own span, in the trace that enqueued or started it.
    """

    def __init__(
        self,
        registry: Registry | None = None,
        *,
        health: Any = None,
        store: Store | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        tracer_provider: trace.TracerProvider | None = None,
    ) -> None:
        self._sources: MetricSources | None = MetricSources.checked(registry, health, store)
        self._tracer = trace.get_tracer("seawall", tracer_provider=tracer_provider)
        self._collecting = threading.Lock()
        self._unread: dict[str, list[metrics.Observation]] = {}
        self._meter = metrics.get_meter("seawall", meter_provider=meter_provider)
        self._instruments: list[str] = []
        for name, doc in attempts.METRICS.items():
            self._add_instrument(name, doc, is_counter=True)
        for gauge in (*samples.GAUGES, *store_stats.GAUGES):
            self._add_instrument(gauge.name, gauge.doc, is_counter=False)
        registry = self._sources.observer.registry
        self._cleanups = [
            for_each_kind(registry, self._add_kind),
            subscribe_to_policies(registry, _add_to_span, routine=False),
            hooks.install(_inject_context, self._span_around),
        ]

    def close(self) -> None:
        """Stop reporting."""
        self._sources = None
        while self._cleanups:
            self._cleanups.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add_kind(self, kind: PolicyKind) -> None:
        for measure in kind.measures:
            if measure.metric and (name := kind.metric_name(measure)) not in self._instruments:
                is_counter = measure.aggregation is Aggregation.COUNTER
                self._add_instrument(name, measure.doc, is_counter=is_counter)

    def _add_instrument(self, name: str, doc: str, *, is_counter: bool) -> None:
        self._instruments.append(name)
        dotted = name.removesuffix("_total").replace("_", ".")
        is_seconds = name.removesuffix("_sum").removesuffix("_max").endswith("_seconds")
        callbacks, unit = [partial(self._observe, name)], "s" if is_seconds else ""
        if is_counter:
            self._meter.create_observable_counter(dotted, callbacks, unit, doc)
        else:
            self._meter.create_observable_gauge(dotted, callbacks, unit, doc)

    def _observe(self, name: str, _: metrics.CallbackOptions) -> list[metrics.Observation]:
        """Return one instrument's observations.

        The SDK calls each instrument separately, and they share one snapshot. When an instrument
        asks a second time, a new collection has begun, so a new snapshot is taken.
        """
        if (sources := self._sources) is None:
            return []
        with self._collecting:
            if name not in self._unread:
                self._unread = {each: [] for each in self._instruments}
                for sample in (
                    *samples.of_policies(sources.observer.local()),
                    *samples.of_attempts(sources.observer.attempts()),
                    *samples.of_workers(worker_statuses()),
                    *sources.health_and_store_samples(),
                ):
                    seen = metrics.Observation(float(sample.value), sample.labels)
                    self._unread.setdefault(sample.metric, []).append(seen)
            return self._unread.pop(name)

    @contextmanager
    def _span_around(self, execution: hooks.Execution) -> Iterator[None]:
        """Run one attempt at a job or a step in a span, in the trace that enqueued it."""
        parent = propagate.extract(execution.metadata, context.Context())
        producer = trace.get_current_span(parent).get_span_context()
        token = context.attach(parent)
        try:
            with self._tracer.start_as_current_span(
                f"process {execution.queue}",
                kind=trace.SpanKind.CONSUMER,
                # The messaging conventions ask for a link even when the producer is the parent.
                links=[trace.Link(producer)] if producer.is_valid else [],
                attributes={
                    "messaging.system": "seawall",
                    "messaging.operation.name": "process",
                    "messaging.operation.type": "process",
                    "messaging.destination.name": execution.queue,
                    "messaging.message.id": execution.id,
                    "seawall.task": execution.task,
                    "seawall.attempt": execution.attempt,
                },
                # Both would export the error's text, which may quote a secret.
                record_exception=False,
                set_status_on_exception=False,
            ) as span:
                try:
                    yield
                except BaseException as error:
                    span.set_attribute("error.type", _error_type(error))
                    span.set_status(trace.StatusCode.ERROR)
                    raise
        finally:
            context.detach(token)


def _error_type(error: BaseException) -> str:
    """Return the qualified name, as the conventions ask: `ConnectionError` alone is ambiguous."""
    cls = type(error)
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")


def _inject_context(queue: str, task: str) -> Mapping[str, str]:
    """Return the current trace context, to be stored with a new job."""
    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    return carrier


def _add_to_span(event: Event) -> None:
    """Add a policy's event to the current span."""
    span = trace.get_current_span()
    if not span.is_recording():
        return
    attributes: dict[str, Any] = {"seawall.policy": event.policy}
    for field in dataclasses.fields(event)[2:]:
        value = getattr(event, field.name)
        if isinstance(value, BaseException):
            attributes["error.type"] = _error_type(value)
        # A field that is kept out of the event's repr, such as a breaker's key, may be a secret.
        elif field.repr and field.name != "result" and isinstance(value, str | int | float):
            attributes[f"seawall.{field.name}"] = str(value) if isinstance(value, str) else value
    span.add_event(f"seawall.{event.kind}.{event.type.lower()}", attributes)
