"""The kinds of policy that a configuration can describe, and the keys that each one takes.

A new kind needs one entry in `KINDS`, an accessor on `Registry` and a decorator in `default`.
Its keys come from the declarations of its settings.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from seawall.config.problems import relaxed
from seawall.core.errors import ConfigError
from seawall.core.policy import Policy
from seawall.core.settings import Boolean, SettingSpec, Validator, declared
from seawall.policies import (
    AdaptiveBulkhead,
    Bulkhead,
    Chaos,
    CircuitBreaker,
    Hedge,
    LastGood,
    RateLimiter,
    Retry,
    RetryBudget,
    ThreadPoolBulkhead,
    TimeLimiter,
)

ROOTS = ("resilience4j", "seawall")
INSTANCE_SECTIONS = ("instances", "backends", "limiters")

# Keys that mean nothing outside the JVM. A kind that declares one of them does use it.
WITHOUT_EFFECT = (
    "allow_health_indicator_to_fail",
    "context_propagators",
    "fair_call_handling_enabled",
    "ignore_class_binding_exceptions",
    "register_health_indicator",
    "sliding_window_synchronization_strategy",
    "writable_stack_trace_enabled",
)


class PolicyName(Validator):
    expects = "the name of an entry under configs"

    def parse(self, value: Any) -> str:
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise ValueError
        return str(value)


class BudgetName(PolicyName):
    expects = "the name of an entry under retry-budget.instances"


# In code this setting is the budget itself.
_BUDGET = SettingSpec(
    "budget", None, BudgetName(), "The retry budget to draw on. Unset: that of this name, if any."
)
_BASE_CONFIG = SettingSpec(
    "base_config", None, PolicyName(), "The entry of `configs` to inherit from."
)
_SHARED = SettingSpec("shared", False, Boolean(), "Whether processes share this through the store.")


@dataclass(frozen=True, eq=False)
class ConfigKind:
    """One kind of policy.

    `section` is its key under the root. `protect` puts a lower `order` further out, and of kinds
    with one `role` it takes the first in the table that lists the name. `old_names` gives the
    settings that a former key stands for, and `mistaken` the advice for a key that people invent.
    """

    section: str
    policy: type[Policy[Any]]
    order: float
    role: str = ""
    can_share: bool = False
    old_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    mistaken: Mapping[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.policy.kind

    @property
    def guards(self) -> bool:
        """Whether it is a layer of `protect`. A budget acts through those that draw on it."""
        return self.policy is not RetryBudget

    @property
    def label(self) -> str:
        return self.name.replace("_", " ")

    @cached_property
    def settings(self) -> Mapping[str, SettingSpec]:
        """The policy's own settings."""
        settings_type: type = self.policy.settings_type
        return declared(settings_type)

    @cached_property
    def options(self) -> Mapping[str, SettingSpec]:
        """The settings, and what else an instance may say."""
        extra = (_BASE_CONFIG, _SHARED) if self.can_share else (_BASE_CONFIG,)
        by_name = (_BUDGET,) if _BUDGET.name in self.settings else ()
        return {**self.settings, **{each.name: each for each in (*by_name, *extra)}}

    @cached_property
    def keys(self) -> Mapping[str, tuple[str, ...]]:
        """The options that each accepted key sets, by its relaxed spelling."""
        return {
            **{relaxed(name): () for name in WITHOUT_EFFECT},
            **{relaxed(name): now for name, now in self.old_names.items()},
            **{relaxed(name): (name,) for name in self.options},
        }


# Resilience4j's aspect orders count back from Java's largest int.
_LAST = 2**31 - 1

BUDGET = ConfigKind("retry-budget", RetryBudget, _LAST)
CHAOS = ConfigKind("chaos", Chaos, _LAST + 1)

KINDS = (
    ConfigKind(
        "retry",
        Retry,
        _LAST - 5,
        old_names={"max_retry_attempts": ("max_attempts",)},
        mistaken={
            "max_wait_duration": "The cap on backoff is exponentialMaxWaitDuration.",
            "randomization_factor": "Write enableRandomizedWait: true and randomizedWaitFactor.",
        },
    ),
    ConfigKind(
        "circuitbreaker",
        CircuitBreaker,
        _LAST - 4,
        can_share=True,
        old_names={
            "ring_buffer_size_in_closed_state": ("sliding_window_size", "minimum_number_of_calls"),
            "ring_buffer_size_in_half_open_state": (
                "permitted_number_of_calls_in_half_open_state",
            ),
            "wait_interval": ("wait_duration_in_open_state",),
        },
    ),
    ConfigKind(
        "ratelimiter",
        RateLimiter,
        _LAST - 3,
        can_share=True,
        old_names={
            "limit_refresh_period_in_millis": ("limit_refresh_period",),
            "timeout_in_millis": ("timeout_duration",),
        },
    ),
    ConfigKind("timelimiter", TimeLimiter, _LAST - 2),
    ConfigKind(
        "bulkhead",
        Bulkhead,
        _LAST - 1,
        role="bulkhead",
        can_share=True,
        old_names={
            "max_concurrent_call": ("max_concurrent_calls",),
            "max_wait_time": ("max_wait_duration",),
        },
    ),
    ConfigKind("thread-pool-bulkhead", ThreadPoolBulkhead, _LAST - 1, role="bulkhead"),
    BUDGET,
    # Each hedge takes its own permits and time limit, and a retry sees the race as one attempt.
    ConfigKind("hedge", Hedge, _LAST - 4.5),
    ConfigKind("adaptive-bulkhead", AdaptiveBulkhead, _LAST - 0.5),
    # These two stay at the ends, whatever orders a file gives to the other kinds.
    ConfigKind("last-good", LastGood, -_LAST - 2),
    CHAOS,
)

BY_SECTION = {relaxed(name): kind for kind in KINDS for name in (kind.section, kind.name)}


def kind_of(given: object) -> ConfigKind:
    """The kind for a name in any spelling, or for a policy class."""
    name = given.kind if isinstance(given, type) and issubclass(given, Policy) else given
    if isinstance(name, str) and relaxed(name) in BY_SECTION:
        return BY_SECTION[relaxed(name)]
    names = ", ".join(kind.name for kind in KINDS)
    raise ConfigError(f"{given!r} is not a kind of policy. The kinds are {names}.")
