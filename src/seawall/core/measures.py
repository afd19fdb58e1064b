"""Describes the numbers that a class of policy reports, such as its count of rejected calls.

Each policy's `kind.py` lists its `Measure`s in a `PolicyKind`. The Prometheus and OpenTelemetry
exporters, the actuator (the HTTP API for operators) and the dashboard all read that list, so a new
policy needs no code in them.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Literal, NamedTuple, TypeAlias

from seawall.core.events import Event

#: The value of each measure of one policy, by the measure's key.
Values: TypeAlias = Mapping[str, float]
#: The colour of a series on the dashboard.
Tone: TypeAlias = Literal["good", "bad", "refused", "other"]


class Aggregation(Enum):
    """How the values from the processes of one server are combined."""

    #: A sum of values that only rise. Processes that have exited still count.
    COUNTER = auto()
    SUM = auto()
    MAX = auto()
    #: A sum. For a shared policy it is the maximum, because every process reports the same pool.
    POOL = auto()


class Measure(NamedTuple):
    """One number of a policy. `counters`, `gauges` and `variants` build the usual ones.

    `key` is an attribute of the policy's `metrics`, or `settings.` and the name of a setting. If
    `event` is given, the value is instead the number of events of that class. `metric` is the
    Prometheus name after the kind's prefix; without it, only the dashboard sees the number.
    `variant` is the value of the metric's `kind` label.
    """

    key: str
    aggregation: Aggregation
    metric: str = ""
    doc: str = ""
    variant: str = ""
    event: type[Event] | None = None


class ChartSeries(NamedTuple):
    """One line of a dashboard chart: the rate of the counter `key`."""

    label: str
    tone: Tone
    key: str


class Usage(NamedTuple):
    """How much of a limit is in use. The dashboard shows it as "running 3 of 10"."""

    used: float
    limit: float
    unit: str


def counters(**docs: str) -> tuple[Measure, ...]:
    """Return a counter for each `key="description"`. It is exported as `<prefix>_<key>_total`."""
    return tuple(Measure(key, Aggregation.COUNTER, f"{key}_total", docs[key]) for key in docs)


def gauges(aggregation: Aggregation = Aggregation.SUM, /, **docs: str) -> tuple[Measure, ...]:
    """Return a gauge for each `key="description"`. It is exported as `<prefix>_<key>`."""
    return tuple(Measure(key, aggregation, key, doc) for key, doc in docs.items())


def variants(
    metric: str, doc: str, aggregation: Aggregation = Aggregation.COUNTER, /, **keys: str
) -> tuple[Measure, ...]:
    """Return the measures of one metric that has a `kind` label: one for each `label="key"`."""
    return tuple(Measure(key, aggregation, metric, doc, label) for label, key in keys.items())


def rejections(metric: str, event: type[Event]) -> Measure:
    """Return the counter `rejected_calls` for a policy that reports rejections only as events."""
    doc = "Calls that were rejected."
    return Measure("rejected_calls", Aggregation.COUNTER, metric, doc, event=event)


#: The chart of a policy whose only counter is `rejected_calls`.
REJECTED_SERIES = (ChartSeries("refused", "refused", "rejected_calls"),)
