"""`Chaos`: injects errors and latency, so that users can test their other policies.

It is a *gate*: a policy whose `admit` runs before each call (`core/gate.py`). `admit` may sleep or
raise. Otherwise it returns `UNTRACKED`, which admits the call and asks for no report of its
outcome. `try_admit` is the shortcut for when chaos is off.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Unpack

from seawall.core import atomics
from seawall.core.clock import Clock
from seawall.core.durations import DurationLike, nanos
from seawall.core.errors import ConfigError, SeawallError
from seawall.core.gate import UNTRACKED, Gate
from seawall.core.log import log
from seawall.core.matchers import ExceptionList
from seawall.core.policy import Policy, PolicySettings
from seawall.core.settings import Boolean, Duration, Exceptions, Function, Number, setting
from seawall.core.shapes import Args, Kwargs
from seawall.core.waits import Sleep, Steps
from seawall.policies.chaos.events import ChaosErrorInjected, ChaosLatencyInjected
from seawall.policies.keywords import PolicyKeywords

_ENABLED_VARIABLE = "SEAWALL_CHAOS_ENABLED"
_TRUE_VALUES = ("", "true", "yes", "on", "1")


def _is_switched_off() -> bool:
    """Whether the environment disables chaos. An unknown value does, because that is safer."""
    return os.environ.get(_ENABLED_VARIABLE, "").strip().lower() not in _TRUE_VALUES


class InjectedFault(SeawallError, ConnectionError):
    """The transient error that `Chaos` raises by default, in place of making a call."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ChaosSettings(PolicySettings):
    """The settings of a `Chaos`. Durations are in seconds."""

    enabled: bool = setting(False, Boolean(), "Nothing is injected until this is true.")
    error_rate: float = setting(
        0.0, Number(0, 100), "The percentage of calls that raise instead of running."
    )
    exceptions: tuple[type[Exception], ...] = setting(
        (), Exceptions(), "The classes to raise, picked at random. With none, `InjectedFault`."
    )
    exception_factory: Callable[[], Exception] | None = setting(
        None, Function(), "Makes the error to raise, in place of `exceptions`."
    )
    latency_rate: float = setting(0.0, Number(0, 100), "The percentage of calls that are delayed.")
    latency: float = setting(1.0, Duration(), "How long a delayed call waits.")

    def check_consistency(self) -> None:
        for each in self.exceptions:
            try:
                usable = isinstance(each("a message"), Exception)
            except TypeError:
                usable = False
            if not usable:
                raise ConfigError(
                    f"exceptions has {each!r}, which is not an Exception class that takes just "
                    "a message. Name one that is, or use exception_factory."
                )


class ChaosKeywords(PolicyKeywords, total=False):
    """The keyword arguments of `Chaos`, for type checkers."""

    enabled: bool
    error_rate: float
    exceptions: ExceptionList
    exception_factory: Callable[[], Exception] | None
    latency_rate: float
    latency: DurationLike


@dataclass(frozen=True, slots=True)
class ChaosMetrics:
    """Whether faults are being injected, and how many were since the policy was built."""

    enabled: bool
    injected_errors: int
    injected_delays: int


class Chaos(Policy[ChaosSettings], Gate):
    """Delays some calls and fails others before they run, once `enabled` is true.

    Put it innermost, so that the other policies treat its faults as the dependency's.
    `SEAWALL_CHAOS_ENABLED=false` in the environment disables every `Chaos`, whatever its settings.
    """

    __slots__ = ("_delays", "_errors", "switched_off")

    kind = "chaos"
    settings_type = ChaosSettings

    def __init__(
        self, name: str, *, clock: Clock | None = None, **settings: Unpack[ChaosKeywords]
    ) -> None:
        super().__init__(name, clock, settings)
        self._errors, self._delays = atomics.counter(), atomics.counter()
        #: Set by a registry that has `seawall.chaos.enabled: false`. It wins over `enabled`.
        self.switched_off = False
        self._warn_if_on()

    @property
    def metrics(self) -> ChaosMetrics:
        """The faults injected so far."""
        return ChaosMetrics(
            enabled=self._is_on(),
            injected_errors=atomics.count_of(self._errors),
            injected_delays=atomics.count_of(self._delays),
        )

    def try_admit(self) -> Any:
        is_on = self.current_settings.enabled and not self.switched_off and not _is_switched_off()
        return None if is_on else UNTRACKED

    def _is_on(self) -> bool:
        return self.try_admit() is None

    def admit(self, args: Args, kwargs: Kwargs) -> Steps[Any]:
        """Delay the call, fail it, or both, at random and at the configured rates."""
        if not self._is_on():
            return UNTRACKED
        settings, random = self.current_settings, self.clock.random
        if random() * 100 < settings.latency_rate:
            next(self._delays)
            self.emit(ChaosLatencyInjected, settings.latency)
            # The sleep ignores the deadline, as a slow dependency would.
            yield Sleep(self.clock, nanos(settings.latency))
        if random() * 100 < settings.error_rate:
            raise self._fault(settings)
        return UNTRACKED

    def _fault(self, settings: ChaosSettings) -> Exception:
        if settings.exception_factory is not None:
            error = settings.exception_factory()
        else:
            classes = settings.exceptions or (InjectedFault,)
            error = classes[int(self.clock.random() * len(classes))](f"injected by {self.title}")
        next(self._errors)
        self.emit(ChaosErrorInjected, error)
        return error

    def on_settings_changed(self, before: ChaosSettings) -> None:
        self._warn_if_on()

    def _warn_if_on(self) -> None:
        settings = self.current_settings
        if self._is_on():
            message = "%s is on: it fails %g%% of calls and delays %g%%"
            log.warning(message, self.title, settings.error_rate, settings.latency_rate)
