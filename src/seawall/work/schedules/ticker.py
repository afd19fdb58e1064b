"""`Ticker`: the thread with which one worker fires the schedules of one store.

Each schedule has a row in the store. A worker *declares* a schedule by writing its definition to
that row for a limited time, like a lease. `decisions.py` computes each change of a row.

A *pass* reads the rows that need a change in one round trip, and stores the changes. There is one
at each tick, and one every few seconds that finds what operators and other workers have done. So
the round trips of an idle worker do not depend on the number of its schedules.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

from seawall.core import classify
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import DAY, MAX_DURATION, MILLISECOND, SECOND
from seawall.core.errors import SeawallError, StoreUnavailable
from seawall.core.log import Throttle, log
from seawall.core.outage import RETRY_INTERVAL, OutageTracker
from seawall.core.threads.background_loop import BackgroundLoop
from seawall.stores.dialect import Execute
from seawall.stores.sql import SqlStore
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.poll import interval_after
from seawall.work.schedules import decisions
from seawall.work.schedules.decisions import DECLARED_FOR, Decision
from seawall.work.schedules.schedule import Schedule
from seawall.work.schedules.timing import to_datetime
from seawall.work.storage import schedules
from seawall.work.storage.claims import Subscription
from seawall.work.storage.operations import MAX_JOBS, WORKER_TIMEOUT
from seawall.work.storage.schedules import ScheduleRow, StoredSchedules
from seawall.work.storage.schema import JOBS

T = TypeVar("T")

PASS_INTERVAL = 2 * SECOND
#: How often a pass reads all the rows. A worker that has no schedules makes no other passes.
FULL_PASS_INTERVAL = 60 * SECOND
#: A declaration that has expired may only be late, after an outage or because one of several
#: workers has stopped. The others get this long to renew it.
RENEWAL_HEAD_START = 5 * SECOND
#: How long the row of a removed schedule is kept, for workers that were only cut off.
KEEP_REMOVED = DAY
_MIN_INTERVAL = 20 * MILLISECOND

_THROTTLE = Throttle(per_minute=1)


class Ticker:
    """Declares and fires `declared`, and marks the schedules that the code no longer has.

    `served` is all that the worker can run. `on_pass` is called after each pass, with the queues
    that got jobs. The attributes that are times are on the system clock.
    """

    def __init__(
        self,
        store: SqlStore,
        declared: Iterable[Schedule],
        served: Iterable[Subscription],
        is_ending: Callable[[], bool],
        on_pass: Callable[[set[str]], None],
    ) -> None:
        self._store, self._is_ending, self._on_pass = store, is_ending, on_pass
        # Of two versions of a workflow, the higher one has the schedule.
        by_version = sorted(declared, key=lambda each: each.version)
        self._schedules = {each.id: each for each in by_version}
        self._served = {
            (each.queue, "" if each.queue.startswith(WORKFLOW_PREFIX) else task)
            for each in served
            for task in each.tasks
        }
        self._queues = {queue for queue, _ in self._served}
        #: When the last job was made, and when the last pass began that left nothing to do.
        self.active_at = self._idle_at = 0
        #: The time of the first pass, on the store's clock.
        self._started_at: int | None = None
        #: The schedules that this worker has not yet declared, or found taken by a newer one.
        self._new = set(self._schedules)
        #: Since when this worker has seen each expired declaration.
        self._expired: dict[str, int] = {}
        self._passed_at = self._full_pass_at = 0
        #: Since when every pass has had a change that was not stored.
        self._failing_since: int | None = None
        self._expects_removal = self._is_closing = False
        #: A permanent error of the store. The worker stops, and raises it.
        self.error: StoreUnavailable | None = None
        self._outage = OutageTracker("schedules may be late", "schedules are on time again")
        self._loop = BackgroundLoop("schedules", self._work)

    def start(self) -> None:
        """Start the ticker's thread."""
        self._loop.start(0)

    def wake_if_older(self, time: int) -> None:
        """Ask for a pass, unless one has begun since `time`."""
        if self._passed_at < time:
            self._loop.wake()

    def is_idle_since(self, time: int) -> bool:
        """Whether no tick was due at some moment after `time`."""
        return self._idle_at >= max(time if self._schedules else 0, 1)

    def close(self) -> None:
        """End the declarations, so that other definitions take over at once. It does not wait."""
        self._is_closing = True
        if self._schedules and self._started_at is not None:
            self._loop.wake()
        else:
            self._loop.stop()

    def join(self, deadline: int) -> None:
        """After `close`: wait for the ticker's thread until `deadline`."""
        self._loop.flush(deadline)
        self._loop.stop(max(deadline - SYSTEM_CLOCK.now(), 0))

    def _work(self) -> int | None:
        """Make a pass, or end the declarations if closing. Returns the wait until the next call."""
        if self._is_closing:
            mine = [(each.id, each.digest) for each in self._schedules.values()]
            with suppress(StoreUnavailable):  # The declarations then expire.
                if mine:
                    schedules.release(mine).run(self._store)
            self._loop.stop()
        if self._is_ending():
            return None
        try:
            delay = self._pass()
        except StoreUnavailable as error:
            self._expired.clear()
            if not classify.is_transient(error):
                self.error = error
                return None
            if not self._schedules:
                return RETRY_INTERVAL  # Nothing is late, and the poller logs the outage.
            return self._outage.retry_delay(error)
        self._outage.succeeded()
        # Nothing tells the ticker when a test moves the store's clock.
        is_manual = self._schedules and self._store.clock.is_manual
        return min(delay, _MIN_INTERVAL) if is_manual else delay

    def _pass(self) -> int:
        """Make one pass, and return the time until the next."""
        store, began = self._store, SYSTEM_CLOCK.now()
        self._passed_at = began
        store.ensure(JOBS)
        is_full = bool(self._new) or began >= self._full_pass_at
        margin = MAX_DURATION if is_full else DECLARED_FOR // 2
        stored = schedules.read_pending(self._queues, margin).run(store)
        read_at, now = SYSTEM_CLOCK.now(), stored.now
        self._expired = {
            row.id: self._expired.get(row.id, began)
            for row in stored.rows
            if row.declared_until <= now
        }
        if self._started_at is not None:
            self._started_at = min(self._started_at, now)
        else:
            self._started_at = now
            # A removal that comes too early does no harm: a worker with the schedule undoes it.
            for id in self._expired.keys() - self._schedules.keys():
                self._expired[id] -= RENEWAL_HEAD_START
        if is_full and self._insert_missing(stored):
            return 0
        self._remove_undeclared(stored, is_full)
        declared = dict(self._declare(stored, self._started_at))
        decided = {
            id: decisions.advance(self._schedules[id], row, now, stored.unfinished.get(id))
            for id, row in declared.items()
        }
        changed = [decided[r.id] for r in stored.rows if r.id in decided and decided[r.id].row != r]
        committed = self._commit(changed, declared)
        is_complete = len(committed) == len(changed)
        self._failing_since = None if is_complete else self._failing_since or began
        if is_full:
            self._full_pass_at = began + FULL_PASS_INTERVAL
        awaits_takeover = any(id in self._schedules and id not in declared for id in self._expired)
        if is_complete and self.active_at < began and not awaits_takeover:
            self._idle_at = began
        self._on_pass({each.row.queue for each in committed if each.ticks})
        if not self._schedules:
            return PASS_INTERVAL if self._expects_removal else FULL_PASS_INTERVAL
        # A row may stay locked for as long as an application's transaction is open.
        retry_in = max(interval_after(began - (self._failing_since or began)), _MIN_INTERVAL)
        delays = [PASS_INTERVAL if is_complete else retry_in]
        for id, decision in decided.items():
            if decision.is_waiting:
                delays.append(max((now - stored.unfinished.get(id, now)) // 8, _MIN_INTERVAL))
        ticks = [stored.next_at or 0, *(each.row.next_at for each in changed)]
        delays += [tick - now - (SYSTEM_CLOCK.now() - read_at) for tick in ticks if tick > now]
        return max(min(delays), 0)

    def _insert_missing(self, stored: StoredSchedules) -> bool:
        """Add a row for each schedule that has none. Returns whether there were any."""
        missing = self._schedules.keys() - {row.id for row in stored.rows}
        for batch in _batches([self._schedules[each].new_row(stored.now) for each in missing]):
            schedules.insert(batch).run(self._store)
        self._new |= missing
        return bool(missing)

    def _is_vacant(self, row: ScheduleRow) -> bool:
        """Whether no worker has renewed the row's declaration, although they all had time to."""
        since = self._expired.get(row.id)
        return since is not None and SYSTEM_CLOCK.now() - since >= RENEWAL_HEAD_START

    def _remove_undeclared(self, stored: StoredSchedules, is_full: bool) -> None:
        """Mark as removed the schedules that are no longer in the code, and delete old rows.

        A worker marks only schedules of its own tasks, and only if no other worker declares them.
        """
        others = [row for row in stored.rows if row.id not in self._schedules]
        undeclared = [
            row
            for row in others
            if row.removed_at is None and (row.queue, row.task) in self._served
        ]
        removed = [
            row._replace(removed_at=stored.now) for row in undeclared if self._is_vacant(row)
        ]
        if is_full:
            self._expects_removal = len(removed) < len(undeclared)
        for batch in _batches(removed):
            for id in schedules.update(batch).run(self._store):
                log.info("schedule %r of %r is no longer in the code", *id.split("\t")[::-1])
        old = stored.now - KEEP_REMOVED
        for batch in _batches([row for row in others if (row.removed_at or stored.now) < old]):
            schedules.delete(batch).run(self._store)

    def _declare(
        self, stored: StoredSchedules, started_at: int
    ) -> Iterator[tuple[str, ScheduleRow]]:
        """Yield the rows that have this worker's definition, or are to get it."""
        now = stored.now
        for row in stored.rows:
            if (schedule := self._schedules.get(row.id)) is None:
                continue
            is_new, is_vacant = row.id in self._new, self._is_vacant(row)
            mine = decisions.declare(schedule, row, now, started_at, is_new, is_vacant)
            if mine is None or mine == row:
                self._new.discard(row.id)
            if mine is not None:
                yield row.id, mine

    def _commit(self, changed: list[Decision], declared: dict[str, ScheduleRow]) -> list[Decision]:
        """Store the decisions. Returns those that were stored, one for each row that was current.

        If a queue takes no jobs, its ticks stay due, and only their `declared` rows are stored.
        """
        plain = [each for each in changed if not each.ticks]
        by_queue: dict[str, list[Decision]] = {}
        for each in changed:
            if each.ticks:
                by_queue.setdefault(each.row.queue, []).append(each)
        stored = []
        for waiting in by_queue.values():
            schedule = self._schedules[waiting[0].row.id]
            try:
                while batch := waiting[: schedule.batch_size]:
                    stored += self._report(self._fire(schedule, batch))
                    del waiting[: len(batch)]
            except StoreUnavailable:
                raise
            except SeawallError as error:
                _warn(schedule, "is late, because %s", error)
                plain += [Decision(declared[each.row.id]) for each in waiting]
        for batch in _batches(plain):
            ids = schedules.update([each.row for each in batch]).run(self._store)
            stored += self._report([each for each in batch if each.row.id in ids])
        return stored

    def _fire(self, schedule: Schedule, batch: list[Decision]) -> list[Decision]:
        """Store the rows of one queue and their jobs in one transaction."""
        update = schedules.update([each.row for each in batch])
        insert = schedule.prepare([tick for each in batch for tick in each.ticks])

        def add(execute: Execute) -> list[Decision]:
            ids = update.run_in(execute)
            if accepted := [each for each in batch if each.row.id in ids]:
                insert(execute, [tick for each in accepted for tick in each.ticks])
                for statement in self._store.notify_statements(schedule.queue):
                    execute(*statement)
            return accepted

        return self._store.transaction(add, timeout=WORKER_TIMEOUT)

    def _report(self, stored: list[Decision]) -> list[Decision]:
        """Emit the events and log the warnings of decisions that were stored. Returns them."""
        for decision in stored:
            schedule = self._schedules[decision.row.id]
            self._new.discard(schedule.id)
            for tick in decision.ticks:
                self.active_at = SYSTEM_CLOCK.now()
                schedule.committed(tick)
            if decision.missed_from is not None:
                since = to_datetime(decision.missed_from).isoformat()
                _warn(schedule, "drops ticks that it has missed, from %s on", since)
            if decision.is_skipped:
                _warn(schedule, "skips a tick, because %r is unfinished", decision.row.last_job)
        return stored


def _warn(schedule: Schedule, message: str, *arguments: object) -> None:
    if (suffix := _THROTTLE.admit((schedule.id, message))) is not None:
        log.warning(f"%s of %r {message}%s", schedule.title, schedule.queue, *arguments, suffix)


def _batches(rows: list[T]) -> Iterator[list[T]]:
    return (rows[start : start + MAX_JOBS] for start in range(0, len(rows), MAX_JOBS))
