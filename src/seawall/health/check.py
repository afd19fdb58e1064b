"""One check: its settings, its latest result, and the one run of it that may be in flight."""

import inspect
import weakref
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from threading import Lock
from typing import TYPE_CHECKING, Any, TypeAlias

from seawall.core.clock import Clock
from seawall.core.deadline import CURRENT, Deadline
from seawall.core.durations import MILLISECOND, SECOND, describe, nanos
from seawall.core.errors import ConfigError
from seawall.core.settings import Duration, Flag, Rule, Settings, setting
from seawall.core.waiting import Park, Signal, Steps
from seawall.health.display import clean, clean_text, error_text
from seawall.health.results import CheckFailed, CheckResult, Degraded, HealthStatus
from seawall.policies.offloading import Job
from seawall.policies.timelimiter.threads import THREADS

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

CheckFunction: TypeAlias = Callable[[], object]

LIVENESS, READINESS = "liveness", "readiness"


class _Groups(Rule):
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
        True, Flag(), "Whether its failure makes the service `DOWN`, or only `DEGRADED`."
    )
    groups: tuple[str, ...] = setting((READINESS,), _Groups(), "The groups that include it.")
    cache: float = setting(
        1.0, Duration(), "How long a result is used before the check runs again."
    )

    def _check_together(self) -> None:
        if self.slow is not None and self.slow >= self.timeout:
            raise ConfigError("slow must be shorter than timeout, or it could never apply")


class Run:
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
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forget any run, as a forked child must: the thread that ran it is not there."""
        self._lock = Lock()
        self._run: Run | None = None
        self._busy = False
        self._fresh_until = 0
        self._own_loop: AbstractEventLoop | None = None
        self._last_loop: AbstractEventLoop | None = None

    def begin(self, loop: "AbstractEventLoop | None") -> Run:
        """The run that answers for now: the one in flight, a recent one, or a new one."""
        loop = self._last_loop = loop or usable(self._last_loop)
        with self._lock:
            now = self._clock.now()
            if self._run is not None and (self._busy or now < self._fresh_until):
                return self._run
            run = self._run = Run(now, nanos(self.settings.timeout))
            self._busy = True
        try:
            # The result is shared, so no one caller's deadline or transaction may bind it.
            THREADS.start(Job(lambda: self._execute(run, loop), independent=True))
        except RuntimeError as error:  # The process has run out of threads.
            self._settle(run, self._judge(run, None, error), ended=True)
        return run

    def result_of(self, run: Run, until: int | None = None) -> Steps[CheckResult]:
        """The run's result or, if there is none by the time `until`, the previous one."""
        previous = self.latest
        ends = run.ends if until is None or previous is None else min(until, run.ends)
        if run.result is None:
            signal = Signal()
            with self._lock:
                run.waiters.add(signal)
            try:
                while run.result is None and self._clock.now() < ends:
                    yield Park(self._clock, signal, ends)
            finally:
                with self._lock:
                    run.waiters.discard(signal)
        if previous is not None and self._clock.now() < run.ends:
            return run.result or previous
        return run.result or self._settle(run, self._timed_out(run), ended=False)

    def _execute(self, run: Run, loop: "AbstractEventLoop | None") -> None:
        deadline = Deadline(self.name, self._clock, run.ends - self._clock.now())
        CURRENT.set(deadline)
        try:
            value = self._function()
            if inspect.isawaitable(value):
                value = self._await(self._until(run.ends, value), loop)
            result = self._judge(run, value, None)
        except BaseException as error:
            result = self._judge(run, None, error)
        deadline.active = False
        self._settle(run, result, ended=True)

    async def _until(self, ends: int, awaitable: Awaitable[object]) -> object:
        import asyncio

        task = asyncio.ensure_future(awaitable)

        def cancel() -> None:
            task.cancel()

        timer = self._clock.call_at(asyncio.get_running_loop(), ends, cancel)
        try:
            return await task
        finally:
            timer.cancel()

    def _await(self, coroutine: Any, loop: "AbstractEventLoop | None") -> object:
        """Use the asker's loop, to which the application's pools and clients are tied."""
        import asyncio
        from concurrent.futures import wait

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

    def _judge(self, run: Run, value: object, error: BaseException | None) -> CheckResult:
        now, slow = self._clock.now(), self.settings.slow
        details = value if isinstance(value, Mapping) else {}
        if now >= run.ends:
            return self._timed_out(run)
        if isinstance(error, CheckFailed):
            status = HealthStatus.DEGRADED if isinstance(error, Degraded) else HealthStatus.DOWN
            return self._result(run, status, str(error), error.details)
        if error is not None:
            return self._result(run, HealthStatus.DOWN, error_text(error), {})
        if value is False:
            return self._result(run, HealthStatus.DOWN, "the check returned False", {})
        if slow is not None and now - run.started > nanos(slow):
            problem = f"took {describe(now - run.started)}, over {describe(nanos(slow))}"
            return self._result(run, HealthStatus.DEGRADED, problem, details)
        return self._result(run, HealthStatus.UP, None, details)

    def _timed_out(self, run: Run) -> CheckResult:
        problem = f"timed out after {describe(run.ends - run.started)}"
        return self._result(run, HealthStatus.DOWN, problem, {})

    def _result(
        self, run: Run, status: HealthStatus, problem: str | None, details: Mapping[Any, Any]
    ) -> CheckResult:
        try:
            shown = clean(details)
        except Exception as error:
            shown = {"unreadable": type(error).__name__}
        return CheckResult(
            status=status,
            critical=self.settings.critical,
            response_time=(min(self._clock.now(), run.ends) - run.started) / SECOND,
            time=self._clock.wall() / SECOND,
            error=None if problem is None else clean_text(problem),
            details=shown,
        )

    def _settle(self, run: Run, result: CheckResult, *, ended: bool) -> CheckResult:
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
