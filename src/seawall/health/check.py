"""`Check`: runs one health check with a timeout, and caches its result.

`Health` (in `monitor.py`) has one `Check` for each function that the user has added. To build a
report, it calls `start_run` on all of them, and then waits with `result_of` or `result_within`.

- A *run* is one call of the user's function. Callers that ask at the same time share one run.
- An *outcome* is what the function reported: `UP`, `DEGRADED` or `DOWN`. A *result* adds the times,
  and has secrets removed.

Settings are in seconds. All other times are in nanoseconds, on the monotonic clock.

See `monitor.py` for *group*, and `core/waits.py` for `Steps`.
"""

import inspect
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from threading import Lock
from typing import TYPE_CHECKING, Any, TypeAlias

from seawall.core.cancellation import cancel
from seawall.core.clock import Clock
from seawall.core.deadline import CURRENT, Deadline
from seawall.core.durations import MILLISECOND, SECOND, describe, nanos
from seawall.core.errors import ConfigError
from seawall.core.fork import register_after_fork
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
    """Validates the setting `groups`, and stores it as a tuple."""

    expects = "a group's name or a list of them"

    def parse(self, value: Any) -> tuple[str, ...]:
        names = tuple(value) if isinstance(value, list | tuple | set) else (value,)
        if not all(isinstance(name, str) and name for name in names):
            raise ValueError
        return names


@dataclass(frozen=True, kw_only=True, slots=True)
class CheckSettings(Settings):
    """The settings of one check, which `Health.add` takes as keywords."""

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
            raise ConfigError(
                "slow must be shorter than timeout, or the check would time out first"
            )


@dataclass(eq=False, slots=True)
class CheckRun:
    """One run of a check. It has a `result` once the function has ended or timed out."""

    started: int
    deadline: int
    result: CheckResult | None = None
    waiters: set[Signal] = field(default_factory=set)


class Check:
    """Runs a check's function on another thread, one run at a time.

    A thread cannot be stopped. So a function that hangs keeps its thread, and the check stays
    `DOWN` until that call returns. No second run starts in the meantime.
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
        self.after_fork()
        register_after_fork(self)

    def after_fork(self) -> None:
        """Forget the current run. Its thread does not exist in a forked child."""
        self._lock = Lock()
        self._run: CheckRun | None = None
        self._is_running = False
        self._cached_until = 0
        self._own_loop: AbstractEventLoop | None = None
        self._last_loop: AbstractEventLoop | None = None

    def start_run(self, loop: "AbstractEventLoop | None") -> CheckRun:
        """Return the run in progress, or a run that is still cached. Otherwise start a new one."""
        loop = self._last_loop = loop or usable_loop(self._last_loop)
        with self._lock:
            now = self._clock.now()
            if self._run is not None and (self._is_running or now < self._cached_until):
                return self._run
            run = self._run = CheckRun(now, now + nanos(self.settings.timeout))
            self._is_running = True
        try:
            # Callers share the result, so the run must not inherit one caller's deadline or
            # transaction.
            THREAD_CACHE.start(OffloadedCall(lambda: self._execute(run, loop), independent=True))
        except RuntimeError as error:  # The process has run out of threads.
            self._complete(run, self._evaluate(run, of_error(error)), ended=True)
        return run

    def result_of(self, run: CheckRun, until: int | None = None) -> Steps[CheckResult]:
        """Wait for the run's result. If it has none at the time `until`, return the previous one.

        If there is no previous result, wait until the run ends or times out.
        """
        previous = self.latest
        yield from self._wait(run, run.deadline if until is None or previous is None else until)
        if previous is not None and self._clock.now() < run.deadline:
            return run.result or previous
        return run.result or self._complete(run, self._timed_out(run), ended=False)

    def result_within(self, run: CheckRun, timeout: int) -> Steps[CheckResult]:
        """Wait until `timeout` after the run's start. Returns its result, or else the previous one.

        A check that has never had a result is reported as `DOWN`, but its run continues.
        """
        yield from self._wait(run, run.started + timeout)
        if run.result is None and self._clock.now() >= run.deadline:
            return self._complete(run, self._timed_out(run), ended=False)
        pending = CheckOutcome(HealthStatus.DOWN, "it has not answered yet", TimeoutError.__name__)
        return run.result or self.latest or self._result(run, pending)

    def _wait(self, run: CheckRun, until: int) -> Steps[None]:
        """Wait until the run has a result, but not past the time `until` or its deadline."""
        if run.result is not None:
            return
        deadline, signal = min(until, run.deadline), Signal()
        with self._lock:
            run.waiters.add(signal)
        try:
            while run.result is None and self._clock.now() < deadline:
                yield Park(self._clock, signal, deadline)
        finally:
            with self._lock:
                run.waiters.discard(signal)

    def _execute(self, run: CheckRun, loop: "AbstractEventLoop | None") -> None:
        """Call the user's function on this thread, and record the result."""
        scope = Deadline(self.name, self._clock, run.deadline - self._clock.now())
        CURRENT.set(scope)
        try:
            value = self._function()
            if inspect.isawaitable(value):
                value = self._run_coroutine(self._await_until(run.deadline, value), loop)
            elif isinstance(value, Future):
                value = value.result(max(scope.left(), 0) / SECOND)
            result = self._evaluate(run, of_value(value))
        except BaseException as error:
            result = self._evaluate(run, of_error(error))
        scope.active = False
        self._complete(run, result, ended=True)

    async def _await_until(self, deadline: int, awaitable: Awaitable[object]) -> object:
        """Await an async check, and cancel it at the deadline."""
        import asyncio

        task = asyncio.ensure_future(cleanup.run_async(lambda: awaitable))
        timer = self._clock.call_at(asyncio.get_running_loop(), deadline, lambda: cancel(task))
        try:
            return await task
        finally:
            timer.cancel()

    def _run_coroutine(self, coroutine: Any, loop: "AbstractEventLoop | None") -> object:
        """Run a coroutine on the caller's loop, if any, because clients are bound to that loop."""
        import asyncio

        if loop is None:
            # Kept between runs, because the check may hold connections that are bound to it.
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

    def _evaluate(self, run: CheckRun, outcome: CheckOutcome) -> CheckResult:
        """Return the result for an outcome, after applying the settings `timeout` and `slow`."""
        now, slow = self._clock.now(), self.settings.slow
        if now >= run.deadline:
            return self._timed_out(run)
        took = now - run.started
        if outcome.status is HealthStatus.UP and slow is not None and took > nanos(slow):
            problem = f"took {describe(took)}, over {describe(nanos(slow))}"
            outcome = CheckOutcome(
                HealthStatus.DEGRADED, problem, Degraded.__name__, outcome.details
            )
        return self._result(run, outcome)

    def _timed_out(self, run: CheckRun) -> CheckResult:
        problem = f"timed out after {describe(run.deadline - run.started)}"
        return self._result(run, CheckOutcome(HealthStatus.DOWN, problem, TimeoutError.__name__))

    def _result(self, run: CheckRun, outcome: CheckOutcome) -> CheckResult:
        """Build the public result of a run. Secrets are removed from its error and details."""
        try:
            details = clean(outcome.details)
        except Exception as error:
            details = {"unreadable": type(error).__name__}
        return CheckResult(
            status=outcome.status,
            critical=self.settings.critical,
            response_time=(min(self._clock.now(), run.deadline) - run.started) / SECOND,
            time=self._clock.wall() / SECOND,
            error=None if outcome.error is None else clean_text(outcome.error),
            details=details,
            error_type=outcome.error_type,
        )

    def _complete(self, run: CheckRun, result: CheckResult, *, ended: bool) -> CheckResult:
        """Record a run's result. The first one wins, whether it is the function's or a timeout.

        `ended` is true if the function has returned or raised, so that a new run may start.
        """
        with self._lock:
            if ended:
                self._is_running = False
            if run.result is not None:
                return run.result
            run.result = self.latest = result
            self._cached_until = self._clock.now() + nanos(self.settings.cache)
            waiters = list(run.waiters)
        for waiter in waiters:
            waiter.set()
        self._on_result()
        return result


def usable_loop(loop: "AbstractEventLoop | None") -> "AbstractEventLoop | None":
    """Return `loop` if this thread can wait for it: it is running, and on another thread."""
    if loop is None or not loop.is_running():
        return None

    import asyncio

    return None if asyncio._get_running_loop() is loop else loop
