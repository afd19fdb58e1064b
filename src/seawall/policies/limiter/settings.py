"""The settings and metrics of a rate limiter.

Each field declares its default, its valid values and its description. Keyword arguments,
configuration files and the tables in the docs all use this one declaration.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from seawall.core.durations import DurationLike
from seawall.core.settings import REQUIRED, Boolean, Choice, Duration, Function, Integer, setting
from seawall.policies.keywords import HealthKeywords
from seawall.policies.shared.settings import SharedKeywords, SharedSettings


class Algorithm(StrEnum):
    """How a rate limiter counts its permits.

    `ATOMIC` and `SEMAPHORE` refill at the start of each period, and `TOKEN_BUCKET` refills
    steadily. `SLIDING_WINDOW` keeps the limit in every span of one period.
    """

    ATOMIC = "atomic"
    SEMAPHORE = "semaphore"
    TOKEN_BUCKET = "token_bucket"
    SLIDING_WINDOW = "sliding_window"


class _DefaultTimeout(float):
    """The default timeout. Its type shows that the user did not choose it."""

    __slots__ = ()


class _Timeout(Duration):
    def check(self, name: str, value: object) -> Any:
        return value if isinstance(value, _DefaultTimeout) else super().check(name, value)


@dataclass(frozen=True, kw_only=True, slots=True)
class RateLimiterSettings(SharedSettings):
    """The settings of a `RateLimiter`. Durations are seconds."""

    limit_for_period: int = setting(50, Integer(1), "The permits in each period.")
    limit_refresh_period: float = setting(REQUIRED, Duration(1), "The length of a period.")
    timeout_duration: float = setting(
        _DefaultTimeout(5),
        _Timeout(),
        "A call that would wait longer than this for a permit is rejected at once.",
    )
    algorithm: Algorithm = setting(
        Algorithm.ATOMIC, Choice(*Algorithm), "How permits are refilled."
    )
    max_keys: int = setting(
        1_000_000, Integer(1), "While this many keys are in use, a new key is rejected."
    )
    drain_permissions_on_result: Callable[[Any], object] | None = setting(
        None,
        Function("error_or_result"),
        "If it returns true for a call's outcome, the free permits are discarded.",
    )
    subscribe_for_events: bool = setting(
        False, Boolean(), "Whether the actuator keeps this limiter's events."
    )
    register_health_indicator: bool = setting(
        False, Boolean(), "Whether the health report shows this limiter."
    )
    allow_health_indicator_to_fail: bool = setting(
        False, Boolean(), "Whether the health report is `DOWN` while this limiter rejects calls."
    )

    @property
    def has_default_timeout(self) -> bool:
        """Whether `timeout_duration` was left unset."""
        return isinstance(self.timeout_duration, _DefaultTimeout)


class RateLimiterKeywords(HealthKeywords, SharedKeywords, total=False):
    """The keyword arguments of `RateLimiter`, for type checkers."""

    limit_for_period: int
    limit_refresh_period: DurationLike
    timeout_duration: DurationLike
    algorithm: Algorithm | str
    max_keys: int
    drain_permissions_on_result: Callable[[Any], object] | None
    subscribe_for_events: bool


@dataclass(frozen=True, slots=True)
class RateLimiterMetrics:
    """A snapshot of a rate limiter, or of one of its keys.

    Each key has its own permits. The limiter's snapshot shows only those of calls with no key.

    `available_permissions` is negative when future permits are already reserved. `seconds_to_wait`
    is how long a request for one permit would wait. `number_of_waiting_threads` includes tasks. It
    and `keys` are for the whole limiter.
    """

    available_permissions: int
    seconds_to_wait: float
    number_of_waiting_threads: int
    keys: int
