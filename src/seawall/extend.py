"""Everything that you need to write a policy of your own. The built-in policies use the same.

Subclass `Policy` together with `Gate` or `Interceptor`. The class then works as a decorator and in
a `Pipeline`, on threads and under asyncio. Pass a `PolicyKind` to `register_kind` to add
configuration files, metrics, the actuator and the dashboard.
"""

from seawall.core.clock import Clock
from seawall.core.deadline import within_deadline
from seawall.core.durations import nanos
from seawall.core.errors import ConfigError, Rejected
from seawall.core.events import Event
from seawall.core.gate import Gate
from seawall.core.interceptor import Call, Interceptor
from seawall.core.kinds import PolicyKind
from seawall.core.matchers import matches
from seawall.core.measures import (
    Aggregation,
    ChartSeries,
    Measure,
    Usage,
    counters,
    gauges,
    variants,
)
from seawall.core.policy import Policy, PolicySettings
from seawall.core.settings import (
    REQUIRED,
    Boolean,
    Choice,
    Duration,
    Exceptions,
    Function,
    Integer,
    Number,
    Validator,
    setting,
)
from seawall.core.shapes import NO_RESULT, UNTRACKED
from seawall.core.waits import Park, Signal, Sleep, Steps
from seawall.policies.kinds import inside, outside, register_kind

__all__ = [
    "NO_RESULT",
    "REQUIRED",
    "UNTRACKED",
    "Aggregation",
    "Boolean",
    "Call",
    "ChartSeries",
    "Choice",
    "Clock",
    "ConfigError",
    "Duration",
    "Event",
    "Exceptions",
    "Function",
    "Gate",
    "Integer",
    "Interceptor",
    "Measure",
    "Number",
    "Park",
    "Policy",
    "PolicyKind",
    "PolicySettings",
    "Rejected",
    "Signal",
    "Sleep",
    "Steps",
    "Usage",
    "Validator",
    "counters",
    "gauges",
    "inside",
    "matches",
    "nanos",
    "outside",
    "register_kind",
    "setting",
    "variants",
    "within_deadline",
]
