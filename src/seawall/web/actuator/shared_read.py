"""Reads that may hang, and that many requests want at once."""

from collections.abc import Callable
from typing import Generic, TypeVar

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.fork import register_after_fork
from seawall.core.waits import Steps
from seawall.health.check import Check, CheckRun, CheckSettings

T = TypeVar("T")

_QUICK, _MAX_REST = 250 * MILLISECOND, 20 * SECOND


class SharedRead(Generic[T]):
    """Runs `read` as a health check runs: once at a time, and waited for only so long."""

    def __init__(self, read: Callable[[], T], timeout: float) -> None:
        self._read = read
        self._rests_until = 0
        settings = CheckSettings(timeout=timeout, cache=0)
        self._check = Check("poll", self._refresh, settings, SYSTEM_CLOCK, lambda: None)
        register_after_fork(self)

    def get(self) -> Steps[tuple[T | None, str | None]]:
        """Start reading now. The steps return the value, or else what went wrong."""
        return self._outcome_of(self._check.begin(None))

    def _outcome_of(self, run: CheckRun) -> Steps[tuple[T | None, str | None]]:
        result = yield from self._check.result_of(run)
        return (self._value, None) if result.error is None else (None, result.error)

    def _refresh(self) -> None:
        if (started := SYSTEM_CLOCK.now()) >= self._rests_until:
            self._value = self._read()
            # Counting a backlog of millions must not keep the store busy, however many watch it.
            took = SYSTEM_CLOCK.now() - started
            if took > _QUICK:
                self._rests_until = started + took + min(4 * took, _MAX_REST)

    def after_fork(self) -> None:
        self._check.reset_after_fork()
