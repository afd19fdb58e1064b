"""The executor: runs a worker's attempts on threads and on an event loop, within its concurrency.

An attempt needs one of `concurrency` places to run. It gives the place up when it ends, when it is
abandoned, and while it waits for another job or run. Abandoned attempts have a limit of their own.

One lock guards every change of an attempt's state. Callbacks run after it is released.
"""

import sys
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from contextvars import Context
from threading import Lock
from typing import TYPE_CHECKING, Any

from seawall.core import abandoned
from seawall.core.cancellation import cancel
from seawall.core.clock import Clock
from seawall.core.durations import SECOND
from seawall.core.errors import ConfigError, SeawallError
from seawall.core.log import log, log_failure
from seawall.core.orm import cleanup
from seawall.core.threads.pool import BoundedThreadPool
from seawall.core.waits import Signal
from seawall.work.execution.attempt import CURRENT, WorkAttempt
from seawall.work.execution.group import AttemptGroup, AttemptState
from seawall.work.execution.loop import EventLoop
from seawall.work.execution.monitor import AttemptMonitor

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

#: An attempt that has not started by then goes back to the store, for another worker to take.
START_TIMEOUT = 5 * SECOND
#: The most attempts that wait for other jobs or runs without a place. Each may hold a thread.
MAX_WAITING = 1000
# Places, MAX_WAITING and the limits on abandoned attempts are what really bound the threads.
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
    ) -> None:
        self.concurrency = concurrency
        self.clock = clock
        #: Attempts that have given up their place to wait for another job or run.
        self.waiting = 0
        self._wake = wake
        self._lock = Lock()
        self._free = concurrency
        self._tickets: dict[WorkAttempt, AttemptState] = {}
        self._queued: deque[AttemptState] = deque()
        self._functions: dict[Hashable, object] = {}
        self._failure: BaseException | None = None
        self._cancelled_by = 0.0
        self._threads = BoundedThreadPool("seawall-job", _MAX_THREADS)
        self._loop = EventLoop(loop, clock)
        # On the caller's loop, the thread's sessions are the application's.
        self._sessions = cleanup.LoopSessions() if loop is None else None
        self.monitor = AttemptMonitor(
            concurrency, clock, grace, self._tickets, self._loop, self._expire, self._fail
        )

    def group(self, kind: str, name: str, max_abandoned: int, **options: bool) -> AttemptGroup:
        """Add a queue or a workflow. See `AttemptGroup`."""
        group = AttemptGroup(kind, name, max_abandoned, self.clock, **options)
        self.monitor.add(group)
        return group

    def require_unique(self, owner: Hashable, functions: Mapping[str, object]) -> None:
        """Refuse a second function for stored work that another function of this worker runs."""
        for title, function in functions.items():
            if self._functions.setdefault((owner, title), function) != function:
                raise ConfigError(
                    f"{title} is defined twice, with different functions, and this worker would "
                    "run either. Define it once, or give one of them another name"
                )

    def submit(self, group: AttemptGroup, attempts: Iterable[WorkAttempt]) -> None:
        """Start each attempt as soon as it has a place."""
        now, placed = self.clock.now(), []
        start_by = look_at = now + START_TIMEOUT
        with self._lock:
            for attempt in attempts:
                ticket = self._tickets[attempt] = AttemptState(attempt, group, self)
                if attempt.start_by is None or attempt.start_by > start_by:
                    attempt.start_by = start_by
                look_at = min(look_at, attempt.start_by)
                if self._free:
                    self._free -= 1
                    ticket.has_place = True
                    placed.append(ticket)
                else:
                    self._queued.append(ticket)
        self.monitor.look_by(look_at)
        # Waking the loop is a system call, so one does for all coroutines.
        if coroutines := [ticket for ticket in placed if ticket.attempt.is_async]:
            self._launch(*coroutines)
        for ticket in placed:
            if not ticket.attempt.is_async:
                self._launch(ticket)

    def interrupt(self, attempt: WorkAttempt) -> None:
        """Cancel a coroutine, or withdraw an attempt that has not started. It keeps its place."""
        self._stop(attempt, abandon=False)

    def abandon(self, attempt: WorkAttempt) -> None:
        """Like `interrupt`, but a function that runs on no longer takes up a place."""
        self._stop(attempt, abandon=True)

    def await_cancelled(self) -> None:
        """Give abandoned coroutines a moment to clean up, counted from the first call."""
        self._cancelled_by = self._cancelled_by or time.monotonic() + _CANCEL_SECONDS
        while time.monotonic() < self._cancelled_by and any(
            attempt.is_async and attempt.abandoned_at is not None for attempt in list(self._tickets)
        ):
            time.sleep(0.005)

    def running(self) -> list[WorkAttempt]:
        """The attempts that have not ended, abandoned ones included."""
        return list(self._tickets)

    def check(self) -> None:
        """Raise if the worker cannot go on."""
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        """End the threads and the loop. Abandoned functions run on, on daemon threads."""
        self.monitor.stop()
        self._threads.stop_idle_threads()
        self._loop.close()

    def _launch(self, ticket: AttemptState, *coroutines: AttemptState) -> None:
        """Use the place that `ticket` has just been given. A coroutine may bring others along."""
        if ticket.resumed is not None:
            ticket.resumed.set()
            return
        try:
            if ticket.attempt.is_async:
                self._loop.call_soon(self._create_tasks, ticket, *coroutines)
            else:
                self._threads.submit(lambda: Context().run(self._run, ticket))
        except (RuntimeError, OSError) as error:  # No thread can be started, or the loop is closed.
            log_failure(error, "%s could not be started", ticket.attempt.title)
            for each in (ticket, *coroutines):
                self._withdraw(each, "the worker could not start a thread or a task for it")

    def _create_tasks(self, *tickets: AttemptState) -> None:
        for ticket in tickets:
            if not ticket.is_over:
                ticket.task = self._loop.create_task(self._run_async(ticket), ticket.attempt.name)

    def _run(self, ticket: AttemptState) -> None:
        if not self._begin(ticket):
            return
        try:
            result = cleanup.run(ticket.attempt.run)
        except BaseException as error:
            self._end_with_leftovers(ticket, error)
        else:
            self._end(ticket, result, None)

    async def _run_async(self, ticket: AttemptState) -> None:
        if not self._begin(ticket):
            return
        try:
            if self._sessions is not None and "sqlalchemy.orm" in sys.modules:
                result = await self._sessions.run(ticket.attempt.run_async)
            else:
                result = await cleanup.run_async(ticket.attempt.run_async)
        except BaseException as error:
            self._end_with_leftovers(ticket, error)
        else:
            self._end(ticket, result, None)

    def _begin(self, ticket: AttemptState) -> bool:
        attempt = ticket.attempt
        # After a pause of the process, the monitor may not have had its turn yet.
        if self.clock.now() > (attempt.start_by or 0) or not attempt.enter():
            self._withdraw(ticket, "the worker did not start it in time")
            return False
        with self._lock:
            if ticket.is_over:
                return False
            attempt.begin(self.clock)
        CURRENT.set(ticket)
        if attempt.deadline is not None:
            self.monitor.look_by(attempt.deadline.at)
        return True

    def _end_with_leftovers(self, ticket: AttemptState, error: BaseException) -> None:
        """The function has raised. A call that it has left on another thread may run on.

        That call keeps a shared place, and prolongs an attempt that is abandoned already.
        """
        attempt = ticket.attempt
        leftovers: list[Any] = []
        if ticket.group.holds_places or attempt.abandoned_at is not None:
            leftovers = list(ticket.thread_calls or ())
            with suppress(Exception):  # It reads the error's attributes, which can raise.
                leftovers += filter(None, [abandoned.left_running(None, error)])

        def end_after_next(_: object = None) -> None:
            leftovers[:] = [each for each in leftovers if not each.done()]
            if leftovers:
                leftovers.pop().add_done_callback(end_after_next)
            else:
                self._end(ticket, None, error)

        if leftovers and attempt.abandoned_at is None:
            attempt.early_error = error
            self.abandon(attempt)
            self._wake()
        end_after_next()

    def _end(self, ticket: AttemptState, result: Any, error: BaseException | None) -> None:
        attempt, group = ticket.attempt, ticket.group
        with self._lock:
            attempt.end(self.clock)
            ticket.is_over, ticket.task = True, None
            del self._tickets[attempt]
            group.abandoned.discard(attempt)
            group.refusals.successes += error is None
            successor = self._leave(ticket)
        self.monitor.progressed = True
        if successor is not None:
            self._launch(successor)
        try:
            attempt.finished(result, error)
        except BaseException as fault:
            self._fail(fault)

    def _withdraw(self, ticket: AttemptState, reason: str) -> bool:
        """End an attempt that has not started. Returns false if it has."""
        with self._lock:
            if ticket.attempt.started_at is not None:
                return False
            if ticket.is_over:
                return True
            ticket.is_over = True
            del self._tickets[ticket.attempt]
            successor = self._leave(ticket)
        try:
            ticket.attempt.not_started(reason)
        except BaseException as fault:
            self._fail(fault)
        if successor is not None:
            self._launch(successor)
        return True

    def _stop(self, attempt: WorkAttempt, abandon: bool, timed_out: bool = False) -> bool:
        """Returns whether this call abandoned a running function."""
        ticket, successor = self._tickets.get(attempt), None
        if ticket is None or self._withdraw(ticket, "it was stopped before it started"):
            return False
        with self._lock:
            if ticket.is_over or attempt.abandoned_at is not None:
                return False
            task, ticket.cancelled = None if ticket.cancelled else ticket.task, True
            if abandon:
                attempt.abandoned_at, attempt.timed_out = self.clock.now(), timed_out
                ticket.group.abandoned.add(attempt)
                successor = self._leave(ticket)
        if task is not None:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon(cancel, task)
        if successor is not None:
            self._launch(successor)
        return abandon

    def _expire(self, ticket: AttemptState) -> None:
        """The monitor has found that `ticket` is past its `start_by` or its deadline."""
        attempt = ticket.attempt
        if self._withdraw(ticket, "the worker did not start it in time"):
            return
        limit = attempt.deadline
        if limit is not None and limit.left() <= 0 and self._stop(attempt, True, timed_out=True):
            attempt.overdue()

    def _fail(self, error: BaseException) -> None:
        if not isinstance(error, SeawallError):
            log_failure(error, "a worker's executor failed, so the worker stops")
        self._failure = self._failure or error
        self._wake()

    def _leave(self, ticket: AttemptState) -> AttemptState | None:
        """With the lock held: `ticket` needs no place any more. Returns who gets the one it had."""
        if ticket.is_suspended:
            ticket.is_suspended = False
            self.waiting -= 1
        if not ticket.has_place:
            with suppress(ValueError):
                self._queued.remove(ticket)
            if ticket.resumed is not None:
                ticket.resumed.set()
            return None
        ticket.has_place = False
        if not self._queued:
            self._free += 1
            return None
        successor = self._queued.popleft()
        successor.has_place = True
        return successor

    def suspend(self, ticket: AttemptState) -> None:
        """Give up a running attempt's place. Calls nest, and each needs its `resume`."""
        with self._lock:
            ticket.waits += 1
            # One that is in line for its place, after an earlier wait, leaves the line again.
            if ticket.is_suspended or ticket.is_over or ticket.attempt.abandoned_at is not None:
                return
            if is_full := self.waiting >= MAX_WAITING:
                successor = None
            else:
                successor = self._leave(ticket)
                ticket.is_suspended = True
                self.waiting += 1
        if is_full:
            log.warning("%s keeps its place, because too many others wait", ticket.attempt.title)
        if successor is not None:
            self._launch(successor)
        self._wake()

    def resume(self, ticket: AttemptState) -> Signal | None:
        """Take a place again. Returns the signal to wait for, if none is free."""
        with self._lock:
            ticket.waits -= 1
            if ticket.waits or not ticket.is_suspended:
                return None
            ticket.is_suspended = False
            self.waiting -= 1
            if self._free:
                self._free -= 1
                ticket.has_place = True
                return None
            ticket.resumed = Signal()
            self._queued.appendleft(ticket)
            return ticket.resumed
