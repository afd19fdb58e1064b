"""One check: its settings, its latest result, and the one run of it that may be in flight."""

import inspect
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from threading import Lock
from typing import TYPE_CHECKING, Any, TypeAlias

from seawall.core.cancellation import cancel
from seawall.core.clock import Clock
from seawall.core.deadline import CURRENT, Deadline
from seawall.core.durations import MILLISECOND, SECOND, describe, nanos
from seawall.core.errors import ConfigError
from seawall.core.orm import cleanup
from seawall.core.redaction import clean, clean_text
from seawall.core.settings import Boolean, Duration, Settings, Validator, setting
from seawall.core.threads.cache import THREAD_CACHE
from seawall.core.threads.offload import OffloadedCall
from seawall.core.waits import Park, Signal, Steps
from seawall.health.outcomes import CheckOutcome, of_error, of_value
from seawall.health.results import CheckResult, Degraded, HealthStatus

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

CheckFunction: TypeAlias = Callable[[], object]

LIVENESS, READINESS = "liveness", "readiness"


class _GroupNames(Validator):
    expects = "a group's name or a list of them"

    def parse(self, value: Any) -> tuple[str, ...]:
        names = tuple(value) if isinstance(value, list | tuple | set) else (value,)
        if not all(isinstance(name, str) and name for name in names):
            raise ValueError
        return names


@dataclass(frozen=True, kw_only=True, slots=True)
class CheckSettings(Settings):
    timeout: float = setting(2.0, Duration(MILLISECOND), "A check that takes longer has failed.")
    slow: float | None = setting(
        None, Duration(1), "A check that passes but takes longer than this is `DEGRADED`."
    )
    critical: bool = setting(
        True, Boolean(), "Whether its failure makes the service `DOWN`, or only `DEGRADED`."
    )
    groups: tuple[str, ...] = setting((READINESS,), _GroupNames(), "The groups that include it.")
    cache: float = setting(
        1.0, Duration(), "How long a result is used before the check runs again."
    )

    def check_consistency(self) -> None:
        if self.slow is not None and self.slow >= self.timeout:
            raise ConfigError("slow must be shorter than timeout, or it could never apply")


class CheckRun:
    """One run. It has a `result` once the function has ended or has run out of time."""

    __slots__ = ("ends", "result", "started", "waiters")

    def __init__(self, started: int, timeout: int) -> None:
        self.started, self.ends = started, started + timeout
        self.result: CheckResult | None = None
        self.waiters: set[Signal] = set()


class Check:
    """Runs a function on a borrowed thread, never twice at once.

    A thread cannot be stopped, so a function that hangs keeps its one thread, and the check stays
    `DOWN` without starting another until that call returns.
    """

    def __init__(
        self,
        name: str,
        function: CheckFunction,
        settings: CheckSettings,
        clock: Clock,
        on_result: Callable[[], None],
    ) -> None:
        self.name, self.settings = name, settings
        self.latest: CheckResult | None = None
        self._function, self._clock, self._on_result = function, clock, on_result
        self.reset_after_fork()

    def reset_after_fork(self) -> None:
        """Forget any run, as a forked child must: the thread that ran it is not there."""
        self._lock = Lock()
        self._run: CheckRun | None = None
        self._busy = False
        self._fresh_until = 0
        self._own_loop: AbstractEventLoop | None = None
        self._last_loop: AbstractEventLoop | None = None

    def begin(self, loop: "AbstractEventLoop | None") -> CheckRun:
        """The run that answers for now: the one in flight, a recent one, or a new one."""
        loop = self._last_loop = loop or usable(self._last_loop)
        with self._lock:
            now = self._clock.now()
            if self._run is not None and (self._busy or now < self._fresh_until):
                return self._run
            run = self._run = CheckRun(now, nanos(self.settings.timeout))
            self._busy = True
        try:
            # The result is shared, so no one caller's deadline or transaction may bind it.
            THREAD_CACHE.start(OffloadedCall(lambda: self._execute(run, loop), independent=True))
        except RuntimeError as error:  # The process has run out of threads.
            self._settle(run, self._judge(run, of_error(error)), ended=True)
        return run

    def result_of(self, run: CheckRun, until: int | None = None) -> Steps[CheckResult]:
        """The run's result or, if there is none by the time `until`, the previous one.

        If there is no previous one either, it waits for the run.
        """
        previous = self.latest
        yield from self._wait(run, run.ends if until is None or previous is None else until)
        if previous is not None and self._clock.now() < run.ends:
            return run.result or previous
        return run.result or self._settle(run, self._timed_out(run), ended=False)

    def result_within(self, run: CheckRun, timeout: int) -> Steps[CheckResult]:
        """The result that the run has `timeout` after its start, or else the previous one.

        A check that has never answered is reported as down, but its run goes on.
        """
        yield from self._wait(run, run.started + timeout)
        if run.result is None and self._clock.now() >= run.ends:
            return self._settle(run, self._timed_out(run), ended=False)
        unanswered = CheckOutcome(
            HealthStatus.DOWN, "it has not answered yet", TimeoutError.__name__
        )
        return run.result or self.latest or self._result(run, unanswered)

    def _wait(self, run: CheckRun, until: int) -> Steps[None]:
        if run.result is not None:
            return
        ends, signal = min(until, run.ends), Signal()
        with self._lock:
            run.waiters.add(signal)
        try:
            while run.result is None and self._clock.now() < ends:
                yield Park(self._clock, signal, ends)
        finally:
            with self._lock:
                run.waiters.discard(signal)

    def _execute(self, run: CheckRun, loop: "AbstractEventLoop | None") -> None:
        deadline = Deadline(self.name, self._clock, run.ends - self._clock.now())
        CURRENT.set(deadline)
        try:
            value = self._function()
            if inspect.isawaitable(value):
                value = self._await(self._until(run.ends, value), loop)
            elif isinstance(value, Future):
                value = value.result(max(deadline.left(), 0) / SECOND)
            result = self._judge(run, of_value(value))
        except BaseException as error:
            result = self._judge(run, of_error(error))
        deadline.active = False
        self._settle(run, result, ended=True)

    async def _until(self, ends: int, awaitable: Awaitable[object]) -> object:
        import asyncio

        task = asyncio.ensure_future(cleanup.run_async(lambda: awaitable))
        timer = self._clock.call_at(asyncio.get_running_loop(), ends, lambda: cancel(task))
        try:
            return await task
        finally:
            timer.cancel()

    def _await(self, coroutine: Any, loop: "AbstractEventLoop | None") -> object:
        """Use the asker's loop, to which the application's pools and clients are tied."""
        import asyncio

        if loop is None:
            # Kept between runs, for the sake of connections that the check holds open.
            if self._own_loop is None:
                self._own_loop = asyncio.new_event_loop()
                weakref.finalize(self, self._own_loop.close).atexit = False
            return self._own_loop.run_until_complete(coroutine)
        future = asyncio.run_coroutine_threadsafe(coroutine, loop)
        while not wait([future], timeout=0.5).done:
            if not loop.is_running():
                future.cancel()
                break
        return future.result()

    def _judge(self, run: CheckRun, answer: CheckOutcome) -> CheckResult:
        now, slow = self._clock.now(), self.settings.slow
        if now >= run.ends:
            return self._timed_out(run)
        if (
            answer.status is HealthStatus.UP
            and slow is not None
            and now - run.started > nanos(slow)
        ):
            problem = f"took {describe(now - run.started)}, over {describe(nanos(slow))}"
            answer = CheckOutcome(HealthStatus.DEGRADED, problem, Degraded.__name__, answer.details)
        return self._result(run, answer)

    def _timed_out(self, run: CheckRun) -> CheckResult:
        problem = f"timed out after {describe(run.ends - run.started)}"
        return self._result(run, CheckOutcome(HealthStatus.DOWN, problem, TimeoutError.__name__))

    def _result(self, run: CheckRun, answer: CheckOutcome) -> CheckResult:
        try:
            shown = clean(answer.details)
        except Exception as error:
            shown = {"unreadable": type(error).__name__}
        return CheckResult(
            status=answer.status,
            critical=self.settings.critical,
            response_time=(min(self._clock.now(), run.ends) - run.started) / SECOND,
            time=self._clock.wall() / SECOND,
            error=None if answer.error is None else clean_text(answer.error),
            details=shown,
            error_type=answer.error_type,
        )

    def _settle(self, run: CheckRun, result: CheckResult, *, ended: bool) -> CheckResult:
        """The first result of a run stands, whether it is the function's or the timeout's."""
        with self._lock:
            if ended:
                self._busy = False
            if run.result is not None:
                return run.result
            run.result = self.latest = result
            self._fresh_until = self._clock.now() + nanos(self.settings.cache)
            waiters = list(run.waiters)
        for waiter in waiters:
            waiter.set()
        self._on_result()
        return result


def usable(loop: "AbstractEventLoop | None") -> "AbstractEventLoop | None":
    """A thread that asks borrows the loop that asked last, unless it would block that loop."""
    if loop is None or not loop.is_running():
        return None

    import asyncio

    with suppress(RuntimeError):
        if asyncio.get_running_loop() is loop:
            return None
    return loop
