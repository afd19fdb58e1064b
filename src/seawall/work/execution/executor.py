"""`Executor`: runs a worker's attempts on threads and on an event loop, within its concurrency.

Queues and workflows call `submit`. An attempt needs one of `concurrency` *slots* to run, and waits
in line until it gets one. It releases its slot when it ends, when it is abandoned, and while it
waits for another job or run. An attempt that is dropped before it starts is *withdrawn*.

One lock guards every change of an attempt's state. Callbacks run after the lock is released.
"""

import sys
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from contextvars import Context
from threading import Lock
from typing import TYPE_CHECKING, Any

from seawall.core.cancellation import cancel
from seawall.core.clock import Clock
from seawall.core.durations import SECOND
from seawall.core.errors import ConfigError, SeawallError
from seawall.core.log import log, log_failure
from seawall.core.orm import cleanup
from seawall.core.threads.pool import BoundedThreadPool
from seawall.core.waits import Signal
from seawall.work.execution.around import Around
from seawall.work.execution.attempt import CURRENT, WorkAttempt
from seawall.work.execution.group import AttemptGroup, AttemptState
from seawall.work.execution.loop import EventLoop
from seawall.work.execution.monitor import AttemptMonitor
from seawall.work.execution.rejections import RejectionBackoff

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from seawall.work.isolation.pool import ProcessPool

#: An attempt that has not started by then goes back to the store, for another worker to take.
START_TIMEOUT = 5 * SECOND
#: The most attempts that wait for other jobs or runs without a slot. Each may hold a thread.
MAX_WAITING = 1000
# Slots, MAX_WAITING and the limits on abandoned attempts are what really bound the threads.
_MAX_THREADS = 1_000_000
_CANCEL_SECONDS = 1.0


class Executor:
    """Runs the attempts of one run of a worker. Any thread may call its methods.

    `wake` tells the worker that it may claim more. Coroutines run on `loop`, or else on a loop of
    the executor's own. An abandoned attempt counts as stuck when it has run on for `grace`.
    """

    def __init__(
        self,
        concurrency: int,
        clock: Clock,
        grace: int,
        wake: Callable[[], object],
        loop: "AbstractEventLoop | None" = None,
        around: Around | None = None,
        max_attempts: int | None = None,
    ) -> None:
        self.concurrency = concurrency
        self.around = around
        #: Set by the first queue that has a task with `isolation="process"`.
        self.processes: ProcessPool | None = None
        self.clock = clock
        #: Attempts that have given up their slot to wait for another job or run.
        self.waiting = 0
        #: Attempts that have ended or were abandoned.
        self.ended = 0
        #: After this many attempts have ended, the worker takes no more work. Any thread may lower
        #: it.
        self.max_attempts = max_attempts
        self._wake = wake
        self._lock = Lock()
        self._free = concurrency
        self._states: dict[WorkAttempt, AttemptState] = {}
        self._queued: deque[AttemptState] = deque()
        self._functions: dict[Hashable, object] = {}
        self._failure: BaseException | None = None
        self._cancelled_by = 0.0
        self._threads = BoundedThreadPool("seawall-job", _MAX_THREADS)
        self._loop = EventLoop(loop, clock)
        # On the caller's loop, the thread's sessions are the application's.
        self._loop_sessions = cleanup.LoopSessions() if loop is None else None
        self.monitor = AttemptMonitor(
            concurrency, clock, grace, self._states, self._loop, self._expire, self._fail
        )

    @property
    def capacity(self) -> int:
        """How many attempts the worker may have now.

        `max_attempts` does not apply while an attempt waits for another job or run, because this
        may be the only worker that can run it.
        """
        if self.max_attempts is None or self.waiting:
            return self.concurrency + self.waiting
        return min(self.concurrency, self.max_attempts - self.ended)

    @property
    def is_retiring(self) -> bool:
        """Whether the worker has reached `max_attempts`, and starts no more."""
        return self.max_attempts is not None and self.capacity <= 0

    @property
    def is_retired(self) -> bool:
        """Whether it is retiring, and has no attempt left that is worth waiting for."""
        return self.is_retiring and all(each.abandoned_at is not None for each in self.running())

    def group(self, kind: str, name: str, max_abandoned: int, **options: Any) -> AttemptGroup:
        """Add a queue or a workflow. See `AttemptGroup`."""
        group = AttemptGroup(kind, name, max_abandoned, RejectionBackoff(self.clock), **options)
        self.monitor.add(group)
        return group

    def require_unique(self, owner: Hashable, functions: Mapping[str, object]) -> None:
        """Raise `ConfigError` if this worker has another function under one of these titles."""
        for title, function in functions.items():
            if self._functions.setdefault((owner, title), function) != function:
                raise ConfigError(
                    f"{title} is defined twice, with different functions, and this worker would "
                    "run either. Define it once, or give one of them another name"
                )

    def submit(self, group: AttemptGroup, attempts: Iterable[WorkAttempt]) -> None:
        """Start each attempt as soon as it has a slot."""
        now, with_slot = self.clock.now(), []
        start_by = check_at = now + START_TIMEOUT
        with self._lock:
            for attempt in attempts:
                state = self._states[attempt] = AttemptState(attempt, group, self)
                if attempt.start_by is None or attempt.start_by > start_by:
                    attempt.start_by = start_by
                check_at = min(check_at, attempt.start_by)
                if self._free:
                    self._free -= 1
                    state.has_slot = True
                    with_slot.append(state)
                else:
                    self._queued.append(state)
        self.monitor.check_by(check_at)
        # Waking the loop is a system call, so all coroutines share one.
        if coroutines := [state for state in with_slot if state.attempt.is_async]:
            self._launch(*coroutines)
        for state in with_slot:
            if not state.attempt.is_async:
                self._launch(state)

    def interrupt(self, attempt: WorkAttempt) -> None:
        """Cancel a coroutine, or withdraw an attempt that has not started. It keeps its slot."""
        self._stop(attempt, abandon=False)

    def abandon(self, attempt: WorkAttempt) -> None:
        """Like `interrupt`, but a function that keeps running releases its slot."""
        self._stop(attempt, abandon=True)

    def await_cancelled(self) -> None:
        """Give abandoned coroutines and processes a moment to end, counted from the first call."""
        self._cancelled_by = self._cancelled_by or time.monotonic() + _CANCEL_SECONDS
        while time.monotonic() < self._cancelled_by and any(
            attempt.can_be_stopped and attempt.abandoned_at is not None
            for attempt in list(self._states)
        ):
            time.sleep(0.005)

    def running(self) -> list[WorkAttempt]:
        """The attempts that have not ended, abandoned ones included."""
        return list(self._states)

    def check(self) -> None:
        """Raise if the worker cannot go on."""
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        """End the threads and the loop. Abandoned functions run on, on daemon threads."""
        self.monitor.stop()
        self._threads.stop_idle_threads()
        self._loop.close()
        if self.processes is not None:
            self.processes.close()

    def _launch(self, state: AttemptState, *coroutines: AttemptState) -> None:
        """Start or resume an attempt that has just got a slot, and start `coroutines` with it."""
        if state.resumed is not None:
            state.resumed.set()
            return
        try:
            if state.attempt.is_async:
                self._loop.call_soon(self._create_tasks, state, *coroutines)
            else:
                self._threads.submit(lambda: Context().run(self._run, state))
        except (RuntimeError, OSError) as error:  # No thread can be started, or the loop is closed.
            log_failure(error, "%s could not be started", state.attempt.title)
            for each in (state, *coroutines):
                self._withdraw(each, "the worker could not start a thread or a task for it")

    def _create_tasks(self, *states: AttemptState) -> None:
        for state in states:
            if not state.has_ended:
                state.task = self._loop.create_task(self._run_async(state), state.attempt.name)

    def _run(self, state: AttemptState) -> None:
        if not self._begin(state):
            return
        try:
            result = cleanup.run(state.attempt.run)
        except BaseException as error:
            self._end_after_leftover_calls(state, error)
        else:
            self._end(state, result, None)

    async def _run_async(self, state: AttemptState) -> None:
        if not self._begin(state):
            return
        try:
            if self._loop_sessions is not None and "sqlalchemy.orm" in sys.modules:
                result = await self._loop_sessions.run(state.attempt.run_async)
            else:
                result = await cleanup.run_async(state.attempt.run_async)
        except BaseException as error:
            self._end_after_leftover_calls(state, error)
        else:
            self._end(state, result, None)

    def _begin(self, state: AttemptState) -> bool:
        """Mark the attempt as started. Returns false if it is too late, or was withdrawn."""
        attempt = state.attempt
        attempt.around = self.around
        # After a pause of the process, the monitor may not have had its turn yet.
        if self.clock.now() > (attempt.start_by or 0) or not attempt.enter():
            self._withdraw(state, "the worker did not start it in time")
        with self._lock:
            if not state.has_ended:
                attempt.begin(self.clock)
        if attempt.started_at is None:
            attempt.leave()
            return False
        CURRENT.set(state)
        if attempt.deadline is not None:
            self.monitor.check_by(attempt.deadline.at)
        return True

    def _end_after_leftover_calls(self, state: AttemptState, error: BaseException) -> None:
        """End an attempt whose function has raised, and may have left calls on other threads.

        If the attempt counts toward a limit that all workers share, or is abandoned, it ends only
        when those calls have ended.
        """
        attempt = state.attempt
        must_wait = state.group.holds_slots or attempt.abandoned_at is not None
        leftovers = state.leftover_calls(error) if must_wait else []

        def end_after_next(_: object = None) -> None:
            leftovers[:] = [each for each in leftovers if not each.done()]
            if leftovers:
                leftovers.pop().add_done_callback(end_after_next)
            else:
                self._end(state, None, error)

        if leftovers and attempt.abandoned_at is None:
            attempt.early_error = error
            self.abandon(attempt)
            self._wake()
        end_after_next()

    def _end(self, state: AttemptState, result: Any, error: BaseException | None) -> None:
        """Record that the function has ended, pass its slot on, and report the outcome."""
        attempt, group = state.attempt, state.group
        with self._lock:
            attempt.end(self.clock)
            state.has_ended, state.task = True, None
            del self._states[attempt]
            self.ended += attempt.abandoned_at is None
            group.abandoned.discard(attempt)
            group.rejections.successes += error is None
            successor = self._release_slot(state)
        self.monitor.progressed = True
        if successor is not None:
            self._launch(successor)
        try:
            attempt.finished(result, error)
        except BaseException as failure:
            self._fail(failure)

    def _withdraw(self, state: AttemptState, reason: str) -> bool:
        """End an attempt that has not started. Returns false if it has."""
        with self._lock:
            if state.attempt.started_at is not None:
                return False
            if state.has_ended:
                return True
            state.has_ended = True
            del self._states[state.attempt]
            successor = self._release_slot(state)
        try:
            state.attempt.not_started(reason)
        except BaseException as failure:
            self._fail(failure)
        if successor is not None:
            self._launch(successor)
        return True

    def _stop(self, attempt: WorkAttempt, abandon: bool, timed_out: bool = False) -> bool:
        """Stop an attempt. Returns true if this call has abandoned a running function."""
        state, successor = self._states.get(attempt), None
        if state is None or self._withdraw(state, "it was stopped before it started"):
            return False
        with self._lock:
            if state.has_ended or attempt.abandoned_at is not None:
                return False
            task, state.cancelled = None if state.cancelled else state.task, True
            if abandon:
                attempt.abandoned_at, attempt.timed_out = self.clock.now(), timed_out
                state.group.abandoned.add(attempt)
                self.ended += 1
                successor = self._release_slot(state)
        if abandon:
            attempt.kill()
        if task is not None:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon(cancel, task)
        if successor is not None:
            self._launch(successor)
        return abandon

    def _expire(self, state: AttemptState) -> None:
        """The monitor has found that `state` is past its `start_by` or its deadline."""
        attempt = state.attempt
        if self._withdraw(state, "the worker did not start it in time"):
            return
        limit = attempt.deadline
        if limit is not None and limit.left() <= 0 and self._stop(attempt, True, timed_out=True):
            attempt.overdue()

    def _fail(self, error: BaseException) -> None:
        """Make the worker stop with `error`."""
        if not isinstance(error, SeawallError):
            log_failure(error, "a worker's executor failed, so the worker stops")
        self._failure = self._failure or error
        self._wake()

    def _release_slot(self, state: AttemptState) -> AttemptState | None:
        """With the lock held: release the attempt's slot. Returns the attempt that gets it."""
        if state.is_suspended:
            state.is_suspended = False
            self.waiting -= 1
        if not state.has_slot:
            with suppress(ValueError):
                self._queued.remove(state)
            if state.resumed is not None:
                state.resumed.set()
            return None
        state.has_slot = False
        if not self._queued:
            self._free += 1
            return None
        successor = self._queued.popleft()
        successor.has_slot = True
        return successor

    def suspend(self, state: AttemptState) -> None:
        """Give up a running attempt's slot. Calls nest, and each needs its `resume`."""
        with self._lock:
            state.waits += 1
            # An attempt that is still queued for a slot after an earlier wait leaves that queue.
            if state.is_suspended or state.has_ended or state.attempt.abandoned_at is not None:
                return
            if is_full := self.waiting >= MAX_WAITING:
                successor = None
            else:
                successor = self._release_slot(state)
                state.is_suspended = True
                self.waiting += 1
        if is_full:
            log.warning("%s keeps its slot, because too many others wait", state.attempt.title)
        if successor is not None:
            self._launch(successor)
        self._wake()

    def resume(self, state: AttemptState) -> Signal | None:
        """Take a slot again. Returns the signal to wait for, if none is free."""
        with self._lock:
            state.waits -= 1
            if state.waits or not state.is_suspended:
                return None
            state.is_suspended = False
            self.waiting -= 1
            if self._free:
                self._free -= 1
                state.has_slot = True
                return None
            state.resumed = Signal()
            self._queued.appendleft(state)
            return state.resumed
