"""How a kind of policy describes itself to metrics, the actuator and the dashboard."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from seawall.core.events import Event

Values: TypeAlias = Mapping[str, float]


class Aggregation(Enum):
    """How the values of several workers become one."""

    #: It only rises. Workers that have exited still count.
    COUNTER = auto()
    SUM = auto()
    MAX = auto()
    #: A sum, unless the policy is shared, when every worker reports the same pool.
    POOL = auto()


class Measure(NamedTuple):
    """One number.

    `key` is an attribute of the policy's `metrics`, or `settings.` and a setting's name. If the
    policy keeps no such count, it is the number of events of the class `event`, which must not be
    a routine one. `metric` is its Prometheus name after the kind's prefix, if it is exported, and
    `variant` is the value of its `kind` label.
    """

    key: str
    merge: Aggregation
    metric: str = ""
    doc: str = ""
    variant: str = ""
    event: type[Event] | None = None


class ChartSeries(NamedTuple):
    """A counter that the dashboard charts, in the colour of its `tone`."""

    label: str
    tone: str
    key: str


class Usage(NamedTuple):
    """How much of a limit is taken."""

    used: float
    limit: float
    unit: str


@dataclass(frozen=True)
class MetricsKind:
    """`singular` and `plural` are its names in JSON, and in lower case in the actuator's paths."""

    singular: str
    plural: str
    prefix: str
    measures: tuple[Measure, ...]
    series: tuple[ChartSeries, ...]
    usage: Callable[[Values], Usage] | None = None

    def metric_name(self, measure: Measure) -> str:
        """A measure that Resilience4j lacks spells out a name of seawall's own."""
        own = measure.metric.startswith("seawall_")
        return measure.metric if own else f"{self.prefix}_{measure.metric}"


def variants(merge: Aggregation, metric: str, doc: str, **keys: str) -> tuple[Measure, ...]:
    """The measures of one metric, by the value of their `kind` label."""
    return tuple(Measure(key, merge, metric, doc, variant) for variant, key in keys.items())
