"""`AttemptMonitor`: a worker's thread that enforces time limits, and reports attempts that hang.

Each `Executor` has one. Health checks and metrics read its findings with `worker_statuses`, and
`seawall worker` asks it whether the process must be restarted. Times are in nanoseconds.
"""

import heapq
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from threading import Lock, Thread

from seawall.core.clock import Clock
from seawall.core.durations import SECOND, describe
from seawall.core.errors import SeawallError
from seawall.core.fork import call_after_fork
from seawall.core.log import Throttle, fields, log
from seawall.core.threads.start import start_thread
from seawall.core.waits import release
from seawall.work.execution.attempt import WorkAttempt
from seawall.work.execution.group import AttemptGroup, AttemptState
from seawall.work.execution.loop import EventLoop
from seawall.work.hooks import Execution

#: A worker is stalled when every slot is taken and no attempt has ended for this long.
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
    """A snapshot of the attempts of one queue or workflow in one worker.

    `abandoned` counts attempts that still run although nobody waits for them. `hung` counts those
    too, and adds attempts with no time limit that have run for five minutes, and attempts that fill
    a stalled worker. While `accepting` is false, the worker takes no work from this source.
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
    """A snapshot of a running worker, for health checks and metrics.

    The worker is `stalled` if no slot becomes free, or if its event loop is blocked.
    """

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
        states: Mapping[WorkAttempt, AttemptState],
        loop: EventLoop,
        expire: Callable[[AttemptState], None],
        fail: Callable[[BaseException], None],
    ) -> None:
        self.groups: list[AttemptGroup] = []
        #: Set whenever an attempt ends.
        self.progressed = False
        self._concurrency, self._clock, self._grace = concurrency, clock, max(grace, SECOND)
        self._states, self._loop, self._expire, self._fail = states, loop, expire, fail
        self._wakeup, self._starting = Lock(), Lock()
        self._thread: Thread | None = None
        self._stopped = self._is_stalled = False
        self._check_at = _NEVER
        self._progressed_at = self._accepting_at = clock.now()
        self._full: set[AttemptGroup] = set()

    def add(self, group: AttemptGroup) -> None:
        """Include `group` in the status and in the checks."""
        self.groups.append(group)
        _MONITORS.add(self)

    def check_by(self, time: int) -> None:
        """Make sure that the thread checks the attempts no later than `time`."""
        if time >= self._check_at:
            return
        with self._starting:
            if self._thread is None:
                self._thread = start_thread("seawall-monitor", self._run)
        release(self._wakeup)

    def stop(self) -> None:
        """End the thread, and remove the worker from `worker_statuses`."""
        _MONITORS.discard(self)
        self._stopped = True
        release(self._wakeup)
        if self._thread is not None:
            self._thread.join(1)

    def status(self) -> WorkerStatus:
        """Return a snapshot of the worker. Any thread may call this."""
        now, started = self._clock.now(), self._started()
        by_group: dict[AttemptGroup, list[AttemptState]] = {group: [] for group in self.groups}
        for state in started:
            by_group[state.group].append(state)
        sources = tuple(
            SourceStatus(
                group.kind,
                group.name,
                len(states),
                sum(self._is_hung(state, now) for state in states),
                sum(_abandoned_for(state, now) >= _REVIEW_EVERY for state in states),
                max((_age(state, now) for state in states), default=0) / SECOND,
                group.accepting,
            )
            for group, states in by_group.items()
        )
        return WorkerStatus(self._concurrency, len(started), self._is_stalled, sources)

    def oldest(self, limit: int) -> list[tuple[Execution, int]]:
        """Return the attempts that have run longest, each with its age. Any thread may call it."""
        now = self._clock.now()
        states = heapq.nlargest(limit, self._started(), key=lambda state: _age(state, now))
        return [(state.attempt.execution(), _age(state, now)) for state in states]

    def reason_to_restart(self) -> str | None:
        """Return why the process should be replaced, if it should. Nothing else can end a thread.

        An attempt is stuck when it still runs a grace period after it was abandoned. If it keeps
        other work from starting, the process should be replaced at once. Otherwise the restart
        waits for long attempts that it would interrupt. It also waits `HUNG_AFTER` for a stuck
        step, because a step's late result is still recorded.
        """
        now, started = self._clock.now(), self._started()
        is_busy = any(
            each.attempt.abandoned_at is None and _age(each, now) >= self._grace for each in started
        )
        for state in started:
            group, stuck_for = state.group, _abandoned_for(state, now)
            if stuck_for >= self._grace and (
                group.holds_slots
                or not group.accepting
                or (state.attempt.is_async and self._is_stalled)
                or (not is_busy and (stuck_for >= HUNG_AFTER or not group.wants_late_results))
            ):
                duration = describe(stuck_for // SECOND * SECOND)
                return f"{state.attempt.title} still runs {duration} after it was told to stop"
        return None

    def _started(self) -> list[AttemptState]:
        return [each for each in list(self._states.values()) if each.attempt.started_at is not None]

    def _is_hung(self, state: AttemptState, now: int) -> bool:
        if state.attempt.abandoned_at is not None:
            return _abandoned_for(state, now) >= _REVIEW_EVERY
        if not state.has_slot:
            return False
        if self._is_stalled:
            return _age(state, now) >= STALLED_AFTER
        return state.attempt.limit is None and _age(state, now) >= HUNG_AFTER

    def _run(self) -> None:
        """The monitor's thread: check the attempts, and sleep until the next one is due."""
        clock, review_at = self._clock, 0
        try:
            while not self._stopped:
                # A call of `check_by` during the scan then wakes this thread, so no time is missed.
                self._check_at = _NEVER
                now = clock.now()
                if now >= review_at:
                    review_at = now + _REVIEW_EVERY
                    self._review(now)
                self._check_at = min(self._expire_due(now), review_at)
                clock.block(self._wakeup, self._check_at)
        except BaseException as error:
            self._fail(error)

    def _expire_due(self, now: int) -> int:
        """Call `expire` for each attempt that is overdue. Returns when the next one will be."""
        next_at = _NEVER
        for state in list(self._states.values()):
            attempt = state.attempt
            if attempt.started_at is None:
                due = attempt.start_by or 0
            elif attempt.deadline is not None and attempt.abandoned_at is None:
                due = attempt.deadline.at
            else:
                continue
            if due <= now:
                self._expire(state)
            else:
                next_at = min(next_at, due)
        return next_at

    def _review(self, now: int) -> None:
        """Once a second: log attempts that hang, and stop the worker if they block all its work."""
        started = self._started()
        self._review_slots([state for state in started if state.has_slot], now)
        for state in started:
            if not state.is_reported and self._is_hung(state, now):
                state.is_reported = True
                _report(state, now)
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

    def _review_slots(self, with_slot: list[AttemptState], now: int) -> None:
        """Update whether the worker is stalled, and log when it becomes so."""
        is_full = len(with_slot) >= self._concurrency
        if self.progressed or not is_full:
            self.progressed, self._progressed_at = False, now
        if self._loop.blocked_for() >= STALLED_AFTER:
            reason = "a coroutine has blocked its event loop"
        elif is_full and now - self._progressed_at >= STALLED_AFTER:
            reason = f"all {len(with_slot)} of its slots have been taken, and no attempt has ended,"
        else:
            reason = None
        was_healthy, self._is_stalled = not self._is_stalled, reason is not None
        if reason is not None and was_healthy:
            log.warning("the worker is stalled: %s for %s", reason, describe(STALLED_AFTER))


def _age(state: AttemptState, now: int) -> int:
    started_at = state.attempt.started_at
    return 0 if started_at is None else now - started_at


def _abandoned_for(state: AttemptState, now: int) -> int:
    abandoned_at = state.attempt.abandoned_at
    return -1 if abandoned_at is None else now - abandoned_at


def _report(state: AttemptState, now: int) -> None:
    if (suffix := _THROTTLE.admit(state.group.title)) is None:
        return
    title, age = state.attempt.title, describe(_age(state, now) // SECOND * SECOND)
    extra = fields(**state.attempt.log_fields())
    if state.attempt.abandoned_at is not None:
        log.warning(
            "%s hangs: it was told to stop, and has run for %s%s", title, age, suffix, extra=extra
        )
    else:
        log.warning("%s may hang: it has run for %s%s", title, age, suffix, extra=extra)


_MONITORS: set[AttemptMonitor] = set()

call_after_fork(_MONITORS.clear)


def worker_statuses() -> list[WorkerStatus]:
    """Return the status of each worker that runs in this process. It does not use a store."""
    return [monitor.status() for monitor in list(_MONITORS)]
