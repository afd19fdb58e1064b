"""`PolicyKind`: all that configuration and telemetry need to know about one class of policy.

Each built-in policy declares its kind in the `kind.py` of its folder. Users declare theirs in the
same way. `policies/kinds.py` holds the registered kinds.

For example, the kind of `CircuitBreaker` says that files configure it under `circuitbreaker`, where
it nests among the other policies of one name, and which metrics it exports.

`protect(name)` wraps a function in all the configured policies that have that name.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, get_args

from seawall.core.errors import ConfigError
from seawall.core.events import Event
from seawall.core.measures import Aggregation, ChartSeries, Measure, Tone, Usage, Values
from seawall.core.policy import Policy, PolicySettings
from seawall.core.settings import Boolean, Number, SettingSpec, Validator, declared, relaxed

#: Java's largest int. Resilience4j counts its default nesting orders (aspect orders) down from it.
LAST_ORDER = 2**31 - 1

#: Resilience4j's keys that mean nothing outside the JVM, unless a kind has such a setting.
WITHOUT_EFFECT = (
    "allow_health_indicator_to_fail",
    "context_propagators",
    "fair_call_handling_enabled",
    "ignore_class_binding_exceptions",
    "register_health_indicator",
    "sliding_window_synchronization_strategy",
    "writable_stack_trace_enabled",
)


class EntryName(Validator):
    """The name of another entry in the configuration."""

    def __init__(self, section: str) -> None:
        self._section = section

    @property
    def expects(self) -> str:
        return f"the name of an entry under {self._section}"

    def parse(self, value: Any) -> str:
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise ValueError
        return str(value)


_BUDGET = SettingSpec(
    "budget",
    None,
    EntryName("retry-budget.instances"),
    "The retry budget to draw on. Unset: that of this name, if any.",
)
_BASE_CONFIG = SettingSpec(
    "base_config", None, EntryName("configs"), "The entry of `configs` to inherit from."
)
_SHARED = SettingSpec("shared", False, Boolean(), "Whether processes share this through the store.")
_RESERVED_SETTINGS = ("name", "clock", "store", _BASE_CONFIG.name, _SHARED.name)


@dataclass(eq=False)
class PolicyKind:
    """Describes a class of policy to configuration files, metrics, the actuator and the dashboard.

    Pass it to `register_kind`. The keys of a file come from the class's `settings_type`, and the
    registry builds a policy as `policy(name, clock=clock, **settings)`.
    """

    policy: type[Policy[Any]]
    _: KW_ONLY
    #: Where `protect` nests this policy among the others. A lower order is further out. Use
    #: `inside(...)` or `outside(...)`.
    order: float
    #: The event classes that the actuator keeps and OpenTelemetry adds to spans.
    events: Sequence[type[Event]] = ()
    #: The numbers to export.
    measures: Sequence[Measure] = ()
    #: The counters that the dashboard charts.
    series: Sequence[ChartSeries] = ()
    #: Computes how much of its limit a policy uses, for the dashboard.
    usage: Callable[[Values], Usage] | None = None

    #: The key in files. For the kind `load_shedder`, the default is `load-shedder`.
    section: str = ""
    #: The start of metric names. The default is like `seawall_loadshedder`.
    prefix: str = ""
    #: The names in the actuator's JSON and, in lower case, its paths: `loadShedder(s)`.
    singular: str = ""
    plural: str = ""
    #: Kinds with the same role are alternatives. If several have a policy of one name, `protect`
    #: uses only the first. For example, a bulkhead and a thread-pool bulkhead have the same role.
    role: str = ""
    #: False for a policy that acts only through others, as a retry budget does.
    is_layer: bool = True
    #: Whether a file may say `shared: true`. The constructor then also gets `store=`.
    can_share: bool = False
    #: Whether the setting `budget` is a `RetryBudget`, which a file gives by its name.
    uses_budget: bool = False
    #: For each old name of a configuration key, the settings that it now sets.
    old_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: For each key that people often write by mistake, the advice to show.
    key_hints: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_policy_class(self.policy)
        self.section = self.section or self.name.replace("_", "-")
        self.prefix = self.prefix or f"seawall_{relaxed(self.name)}"
        self.singular = self.singular or re.sub(r"_(.)", lambda it: it[1].upper(), self.name)
        self.plural = self.plural or f"{self.singular}s"
        try:
            Number(-(2**32), 2**32).check("order", self.order)
            self._check_names()
            self._check_telemetry()
        except ConfigError as error:
            raise ConfigError(f"the kind {self.name!r}: {error}") from None

    @property
    def name(self) -> str:
        """The `kind` of the policy class, such as `circuit_breaker`."""
        return self.policy.kind

    @property
    def label(self) -> str:
        """The name as messages write it, such as `circuit breaker`."""
        return self.name.replace("_", " ")

    @cached_property
    def settings(self) -> Mapping[str, SettingSpec]:
        """The policy's settings, by name."""
        settings_type: type = self.policy.settings_type
        return declared(settings_type)

    @cached_property
    def options(self) -> Mapping[str, SettingSpec]:
        """All that a file can say about one instance: its settings, `base_config` and so on."""
        extra = [_BUDGET] * self.uses_budget + [_BASE_CONFIG] + [_SHARED] * self.can_share
        return {**self.settings, **{each.name: each for each in extra}}

    @cached_property
    def keys(self) -> Mapping[str, tuple[str, ...]]:
        """For each key that a file may use, in its relaxed spelling, the options that it sets."""
        return {
            **{relaxed(name): () for name in WITHOUT_EFFECT},
            **{relaxed(name): current for name, current in self.old_names.items()},
            **{relaxed(name): (name,) for name in self.options},
        }

    def metric_name(self, measure: Measure) -> str:
        """Return the full Prometheus name. One that starts with `seawall_` is already full."""
        is_full = measure.metric.startswith("seawall_")
        return measure.metric if is_full else f"{self.prefix}_{measure.metric}"

    def _check_names(self) -> None:
        if reserved := [name for name in _RESERVED_SETTINGS if name in self.settings]:
            raise ConfigError(f"a setting cannot be named {reserved[0]!r}")
        metrics = [self.metric_name(each) for each in self.measures if isinstance(each, Measure)]
        for name in (self.section.replace("-", "_"), self.singular, self.plural, *metrics):
            if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
                raise ConfigError(f"{name!r} must have only letters, digits and underscores")

    def _check_telemetry(self) -> None:
        """Raise `ConfigError` unless `events`, `measures` and `series` are valid."""
        for event in self.events:
            is_event = isinstance(event, type) and issubclass(event, Event)
            if not (is_event and hasattr(event, "kind") and hasattr(event, "type")):
                raise ConfigError(f"{event!r} must be a subclass of Event with `kind` and `type`")
        for measure in self.measures:
            if not isinstance(measure, Measure):
                raise ConfigError("measures must be one flat list, such as [*counters(...)]")
        counted = [each.key for each in self.measures if each.aggregation is Aggregation.COUNTER]
        for each in self.series:
            if each.key not in counted:
                raise ConfigError(f"series has {each.key!r}, which is not a counter in measures")
            if each.tone not in get_args(Tone):
                raise ConfigError(f"the tone {each.tone!r} is not one of {get_args(Tone)}")


def _check_policy_class(policy: Any) -> None:
    if not (isinstance(policy, type) and issubclass(policy, Policy)):
        raise ConfigError(f"{policy!r} must be a subclass of Policy")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", str(getattr(policy, "kind", ""))):
        raise ConfigError(f'{policy.__name__}.kind must be in snake case, such as "load_shedder"')
    settings = getattr(policy, "settings_type", None)
    if not (isinstance(settings, type) and issubclass(settings, PolicySettings)):
        raise ConfigError(f"{policy.__name__}.settings_type must be a subclass of PolicySettings")
    if "__dataclass_fields__" not in vars(settings):
        raise ConfigError(f"{settings.__name__} needs @dataclass(frozen=True, kw_only=True)")
