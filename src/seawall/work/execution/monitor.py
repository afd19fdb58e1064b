"""Watches a worker's attempts: ends those that are overdue, and reports those that hang."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from threading import Lock, Thread

from seawall.core.clock import Clock
from seawall.core.durations import SECOND, describe
from seawall.core.errors import SeawallError
from seawall.core.log import Throttle, log
from seawall.core.waits import release
from seawall.work.execution.attempt import WorkAttempt
from seawall.work.execution.group import AttemptGroup, AttemptState
from seawall.work.execution.loop import EventLoop

#: A worker is stalled when every place is taken and no attempt has ended for this long.
STALLED_AFTER = 15 * SECOND
#: An attempt with no time limit counts as hung after this long.
HUNG_AFTER = 300 * SECOND
#: A worker ends with an error when abandoned attempts have kept it from all work for this long.
GIVE_UP_AFTER = 60 * SECOND
# Also how long an abandoned attempt gets to end before it counts as hung.
_REVIEW_EVERY = SECOND
_NEVER = 2**80

_THROTTLE = Throttle(per_minute=10)


@dataclass(frozen=True, slots=True)
class SourceStatus:
    """The attempts of one queue or workflow in one worker.

    `abandoned` were given up on, and run on. `hung` adds those with no time limit that have run
    for five minutes, and those that fill a stalled worker. Unless it is `accepting`, the worker
    takes none of its work.
    """

    kind: str
    name: str
    running: int
    hung: int
    abandoned: int
    oldest_seconds: float
    accepting: bool


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    """A running worker. It is `stalled` if no place comes free, or its event loop is blocked."""

    concurrency: int
    running: int
    stalled: bool
    sources: tuple[SourceStatus, ...]


class AttemptMonitor:
    """A thread that calls `expire` for each attempt that is late to start or to end.

    It never uses a store, so no outage delays a time limit. `fail` stops the worker.
    """

    def __init__(
        self,
        concurrency: int,
        clock: Clock,
        grace: int,
        tickets: Mapping[WorkAttempt, AttemptState],
        loop: EventLoop,
        expire: Callable[[AttemptState], None],
        fail: Callable[[BaseException], None],
    ) -> None:
        self.groups: list[AttemptGroup] = []
        #: Set whenever an attempt ends.
        self.progressed = False
        self._concurrency, self._clock, self._grace = concurrency, clock, max(grace, SECOND)
        self._tickets, self._loop, self._expire, self._fail = tickets, loop, expire, fail
        self._latch, self._starting = Lock(), Lock()
        self._thread: Thread | None = None
        self._stopped = self._is_stalled = False
        self._look_at = _NEVER
        self._moving_at = self._accepting_at = clock.now()
        self._full: set[AttemptGroup] = set()

    def add(self, group: AttemptGroup) -> None:
        self.groups.append(group)
        _MONITORS.add(self)

    def look_by(self, time: int) -> None:
        """Make sure that the thread looks at the attempts no later than `time`."""
        if time >= self._look_at:
            return
        with self._starting:
            if self._thread is None:
                thread = Thread(target=self._run, name="seawall-monitor", daemon=True)
                thread.start()
                self._thread = thread
        release(self._latch)

    def stop(self) -> None:
        _MONITORS.discard(self)
        self._stopped = True
        release(self._latch)
        if self._thread is not None:
            self._thread.join(1)

    def status(self) -> WorkerStatus:
        now, started = self._clock.now(), self._started()
        by_group: dict[AttemptGroup, list[AttemptState]] = {group: [] for group in self.groups}
        for ticket in started:
            by_group[ticket.group].append(ticket)
        sources = tuple(
            SourceStatus(
                group.kind,
                group.name,
                len(tickets),
                sum(self._is_hung(ticket, now) for ticket in tickets),
                sum(_abandoned_for(ticket, now) >= _REVIEW_EVERY for ticket in tickets),
                max((_age(ticket, now) for ticket in tickets), default=0) / SECOND,
                group.accepting,
            )
            for group, tickets in by_group.items()
        )
        return WorkerStatus(self._concurrency, len(started), self._is_stalled, sources)

    def reason_to_restart(self) -> str | None:
        """Why the process should be replaced, which is the only way to end a thread.

        An attempt is stuck when it has run on for the grace period after it was abandoned. That
        is reason enough if it keeps other work from starting. Otherwise the restart waits for
        attempts that it would cut short, and for a while for a step, whose late result matters.
        """
        now, started = self._clock.now(), self._started()
        is_busy = any(
            each.attempt.abandoned_at is None and _age(each, now) >= self._grace for each in started
        )
        for ticket in started:
            group, stuck_for = ticket.group, _abandoned_for(ticket, now)
            if stuck_for >= self._grace and (
                group.holds_places
                or not group.accepting
                or (ticket.attempt.is_async and self._is_stalled)
                or (not is_busy and (stuck_for >= HUNG_AFTER or not group.wants_late_results))
            ):
                duration = describe(stuck_for // SECOND * SECOND)
                return f"{ticket.attempt.title} still runs {duration} after it was told to stop"
        return None

    def _started(self) -> list[AttemptState]:
        return [t for t in list(self._tickets.values()) if t.attempt.started_at is not None]

    def _is_hung(self, ticket: AttemptState, now: int) -> bool:
        if ticket.attempt.abandoned_at is not None:
            return _abandoned_for(ticket, now) >= _REVIEW_EVERY
        if not ticket.has_place:
            return False
        if self._is_stalled:
            return _age(ticket, now) >= STALLED_AFTER
        return ticket.attempt.limit is None and _age(ticket, now) >= HUNG_AFTER

    def _run(self) -> None:
        clock, review_at = self._clock, 0
        try:
            while not self._stopped:
                # Whoever adds a time during the scan then releases the latch, so none is missed.
                self._look_at = _NEVER
                now = clock.now()
                if now >= review_at:
                    review_at = now + _REVIEW_EVERY
                    self._review(now)
                self._look_at = min(self._expire_due(now), review_at)
                clock.block(self._latch, self._look_at)
        except BaseException as error:
            self._fail(error)

    def _expire_due(self, now: int) -> int:
        """Returns when the next attempt is due."""
        next_at = _NEVER
        for ticket in list(self._tickets.values()):
            attempt = ticket.attempt
            if attempt.started_at is None:
                due = attempt.start_by or 0
            elif attempt.deadline is not None and attempt.abandoned_at is None:
                due = attempt.deadline.at
            else:
                continue
            if due <= now:
                self._expire(ticket)
            else:
                next_at = min(next_at, due)
        return next_at

    def _review(self, now: int) -> None:
        started = self._started()
        self._review_places([ticket for ticket in started if ticket.has_place], now)
        for ticket in started:
            if not ticket.is_reported and self._is_hung(ticket, now):
                ticket.is_reported = True
                _report(ticket, now)
        full = {group for group in self.groups if not group.accepting}
        for group in full - self._full:
            count = len(group.abandoned)
            log.error("%s: %d attempts hang, so this worker takes no more", group.title, count)
        self._full = full
        if len(full) < len(self.groups):
            self._accepting_at = now
        elif now - self._accepting_at >= GIVE_UP_AFTER:
            self._fail(
                SeawallError(
                    f"{sum(len(group.abandoned) for group in full)} attempts are stuck past their "
                    "complete_by. Restart the worker, and give their calls timeouts"
                )
            )

    def _review_places(self, placed: list[AttemptState], now: int) -> None:
        is_full = len(placed) >= self._concurrency
        if self.progressed or not is_full:
            self.progressed, self._moving_at = False, now
        if self._loop.blocked_for() >= STALLED_AFTER:
            reason = "a coroutine has blocked its event loop"
        elif is_full and now - self._moving_at >= STALLED_AFTER:
            reason = f"all {len(placed)} of its places have been taken, and no attempt has ended,"
        else:
            reason = None
        is_news, self._is_stalled = not self._is_stalled, reason is not None
        if reason is not None and is_news:
            log.warning("the worker is stalled: %s for %s", reason, describe(STALLED_AFTER))


def _age(ticket: AttemptState, now: int) -> int:
    started_at = ticket.attempt.started_at
    return 0 if started_at is None else now - started_at


def _abandoned_for(ticket: AttemptState, now: int) -> int:
    abandoned_at = ticket.attempt.abandoned_at
    return -1 if abandoned_at is None else now - abandoned_at


def _report(ticket: AttemptState, now: int) -> None:
    if (suffix := _THROTTLE.admit(ticket.group.title)) is None:
        return
    title, age = ticket.attempt.title, describe(_age(ticket, now) // SECOND * SECOND)
    if ticket.attempt.abandoned_at is not None:
        log.warning("%s hangs: it was told to stop, and has run for %s%s", title, age, suffix)
    else:
        log.warning("%s may hang: it has run for %s%s", title, age, suffix)


_MONITORS: set[AttemptMonitor] = set()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_MONITORS.clear)


def worker_statuses() -> list[WorkerStatus]:
    """The status of each worker that runs in this process. It does not use a store."""
    return [monitor.status() for monitor in list(_MONITORS)]
