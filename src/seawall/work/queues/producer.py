"""`Producer`: writes a queue's new jobs to the store. Every form of `enqueue` ends here.

There are three ways to commit. Jobs can have a transaction of their own, or join the caller's
transaction (`conn=`). Single jobs from concurrent callers can also share one transaction, which is
a *group commit*. `max_depth` is the most unfinished jobs that a queue may have.
"""

import copy
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from threading import Lock
from typing import Any, NamedTuple, Self, cast

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.deadline import within_deadline
from seawall.core.durations import MILLISECOND, nanos
from seawall.core.errors import ConfigError, QueueFull, StoreUnavailable
from seawall.core.fork import register_after_fork
from seawall.core.settings import Instance
from seawall.core.waits import Park, Signal, Sleep, Steps, ready
from seawall.election import LeadershipLost, Term
from seawall.stores import leases
from seawall.stores.adapters import Adapter, adapt
from seawall.stores.base import TIMEOUT
from seawall.stores.caller_transaction import (
    OnConnection,
    batch_in_transaction,
    check_connection,
    commits_later,
    connection_to_join,
)
from seawall.work.jobs.new_job import NewJob, new_id
from seawall.work.payloads import InvalidPayload
from seawall.work.poll import pauses
from seawall.work.queues.base import BaseQueue
from seawall.work.queues.events import JobEnqueued, QueueRefused
from seawall.work.queues.job import Job
from seawall.work.storage import inserts
from seawall.work.storage.inserts import InsertResult
from seawall.work.storage.operations import MAX_BYTES, size_of
from seawall.work.storage.schema import JOBS
from seawall.work.unordered import warn_unordered

MAX_ENQUEUED_JOBS = 100_000
MAX_ENQUEUED_CHARACTERS = 32 * 2**20
_MAX_GROUP_JOBS = 500
_MAX_GROUP_PAYLOAD = 16_384
_BYTES_PER_TIMEOUT = 4 * 2**20
# A commit that fails later than this has timed out. An earlier failure is a quick error.
_TIMED_OUT_AFTER = TIMEOUT // 4


class EnqueueOptions(NamedTuple):
    """The options that concern a whole commit. `wait` is nanoseconds."""

    wait: int = 0
    conn: Any = None
    term: Term | None = None

    @classmethod
    def checked(cls, queue: BaseQueue, wait: float, conn: Any, term: Term | None) -> Self:
        """Return the options, or raise `ConfigError` if they cannot be used together on `queue`."""
        store = queue.store
        if conn is not None:
            check_connection(store, conn)
            if wait:
                raise ConfigError("wait cannot be used with conn: it keeps the transaction open")
        if term is not None:
            other = Instance(Term).check("term", term).store
            if (other.description, other.namespace) != (store.description, store.namespace):
                raise ConfigError(
                    f"the election {term.name!r} is kept in {other!r} and {queue.title} in "
                    f"{store!r}, which cannot check its fence"
                )
        return cls(nanos(wait), conn, term)


class Producer:
    """Stores the new jobs of one queue. Its tasks share it, on any thread or event loop.

    Single jobs use group commit: one commit runs at a time, under `_committing`. Jobs that arrive
    meanwhile wait in `_pending`, and share the next commit.
    """

    def __init__(self, queue: BaseQueue) -> None:
        self.queue = queue
        self._store = queue.store
        self._store.register_schemas(JOBS)
        self.after_fork()
        register_after_fork(self)

    @property
    def _max_depth(self) -> int | None:
        return self.queue.settings.max_depth

    def put_plain(self, task: str, payload: str, metadata: str | None) -> Job[Any] | None:
        """The fast path for a job with no options. Returns `None` if the caller must use `put`."""
        if self._max_depth is not None or self._store.joins_transactions:
            return None
        if not self._committing.acquire(False):
            return None
        store, queue, job, began = self._store, self.queue, new_id(), SYSTEM_CLOCK.now()
        try:
            store.ensure(JOBS)
            inserts.add_plain(store, queue.name, job, task, payload, metadata)
        except StoreUnavailable as error:
            self._after_failure(error, began)
            raise
        finally:
            self._release_lock()
        if queue.has_routine_listeners:
            queue.emit(JobEnqueued, job, task)
        return Job(queue, job)

    def put(self, new: Iterable[NewJob], options: EnqueueOptions) -> Steps[list[Job[Any]]]:
        """Store the jobs, and return their handles.

        Waits up to `options.wait` if the queue is full.
        """
        queue, jobs = self.queue, self._collect(new)
        if not jobs:
            return []
        if (conn := (yield from connection_to_join(self._store, options.conn))) is not None:
            # A wait for room would hold the transaction open.
            options = options._replace(conn=conn, wait=0)
        waits = None
        while None in (result := (yield from self._insert(jobs, options))).ids:
            if result.term_expired:
                raise LeadershipLost(
                    f"{queue.title} stored nothing, because {options.term!r} is no longer current"
                )
            if result.full:
                waits = waits or pauses(within_deadline(options.wait))
                if (pause := next(waits, None)) is None:
                    queue.emit(QueueRefused, len(jobs))
                    raise QueueFull(
                        f"{queue.title} has no room: its max_depth is {self._max_depth:,}",
                        policy=queue.name,
                    )
                yield pause
            else:
                # The job that held a key has just ended or been claimed. The others are stored.
                missing = [job for job, found in zip(jobs, result.ids, strict=True) if not found]
                yield Sleep(SYSTEM_CLOCK, MILLISECOND)
                if len(missing) < len(jobs):
                    later = iter((yield from self.put(missing, options)))
                    handles = yield from self._handles(jobs, result, conn)
                    return [each or next(later) for each in handles]
        return cast("list[Job[Any]]", (yield from self._handles(jobs, result, conn)))

    def _handles(
        self, jobs: list[NewJob], result: InsertResult, conn: Any
    ) -> Steps[list[Job[Any] | None]]:
        """Return a handle for each stored job, and `None` for the others. Emits `JobEnqueued`."""
        queue, revived = self.queue, set(result.revived)
        handles: list[Job[Any] | None] = []
        added: list[tuple[str | None, str]] = []
        for job, stored in zip(jobs, result.ids, strict=True):
            is_new = stored == job.id or stored in revived
            revived.discard(stored)
            if is_new and queue.has_routine_listeners:
                added.append((stored, job.task))
            handles.append(None if stored is None else Job(queue, stored, not is_new))
        if added:
            yield from self._emit_enqueued(added, conn)
        return handles

    def _emit_enqueued(self, added: list[tuple[str | None, str]], conn: Any) -> Steps[None]:
        """Emit the events now or, if the library of `conn` reports it, at the caller's commit."""

        def emit() -> None:
            for job, task in added:
                self.queue.emit(JobEnqueued, job, task)

        def emit_at_commit(adapter: Adapter) -> Steps[None]:
            adapter.after_commit(emit)
            return ready(None)

        if conn is None or self._store.ignores_conn or not adapt(conn).reports_commits:
            emit()
        else:
            yield OnConnection(self._store, conn, emit_at_commit)

    def _collect(self, new: Iterable[NewJob]) -> list[NewJob]:
        """Return the jobs as a list. Raises if they are too many or too large."""
        jobs, size = [], 0
        for job in new:
            jobs.append(job)
            size += len(job.payload)
            if len(jobs) > MAX_ENQUEUED_JOBS or size > MAX_ENQUEUED_CHARACTERS:
                raise InvalidPayload("one enqueue_many takes up to 100,000 jobs and 32 MiB")
        if self._max_depth is not None and len(jobs) > self._max_depth:
            raise ConfigError(
                f"{len(jobs):,} jobs can never fit in {self.queue.title}, "
                f"whose max_depth is {self._max_depth:,}"
            )
        if self.queue.settings.ordered and not all(job.partition for job in jobs):
            warn_unordered(self.queue.title, "job")
        return jobs

    def _insert(self, jobs: list[NewJob], options: EnqueueOptions) -> Steps[InsertResult]:
        """Try once to store `jobs`, in whichever of the three ways applies."""
        term = None if options.term is None else (options.term.name, options.term.fence)
        if options.term is not None and not options.term.active:
            return InsertResult([None], term_expired=True)
        first = jobs[0]
        key = first.key or first.debounce_key
        result: InsertResult
        if options.conn is not None:
            result = yield from self._insert_in_transaction(jobs, options.conn, term)
        # A key may have to wait for somebody's open transaction, which must not hold up a group.
        elif len(jobs) == 1 and not (term or key) and len(first.payload) <= _MAX_GROUP_PAYLOAD:
            result = yield _PendingInsert(self, first)
        elif len(jobs) == 1 and key is not None:
            result = yield from self._commit_keyed(first, term)
        else:
            result = yield self._store.call(partial(self._commit, jobs, term))
        return result

    def _commit_keyed(self, job: NewJob, term: tuple[str, int] | None) -> Steps[InsertResult]:
        """Store a job that has a key.

        Of several callers with that key, only the first tries at once.

        The insert may have to wait for an open transaction that has the same key. The other callers
        wait here and hold no connection, or they could use up the store's connections.
        """
        key, timeout_at = (job.task, job.key or job.debounce_key), SYSTEM_CLOCK.now() + TIMEOUT
        while True:
            signal = Signal()
            with self._keys_lock:
                waiters = self._keys.setdefault(key, [])
                waiters.append(signal)
            is_first = waiters[0] is signal
            if not is_first and not (yield Park(SYSTEM_CLOCK, signal, timeout_at)):
                raise self._store.timeout_error(TIMEOUT)
            if is_first or waiters[0].is_set:
                break
        try:
            left = max(timeout_at - SYSTEM_CLOCK.now(), MILLISECOND)
            result: InsertResult = yield self._store.call(partial(self._commit, [job], term, left))
            # The first caller's signal tells the others that no open transaction has the key.
            signal.set()
            return result
        finally:
            if is_first:
                with self._keys_lock:
                    self._keys.pop(key, None)
                for waiter in waiters[1:]:
                    waiter.set()

    def _commit(
        self, jobs: Sequence[NewJob], term: tuple[str, int] | None = None, timeout: int = TIMEOUT
    ) -> InsertResult:
        store, name = self._store, self.queue.name
        store.ensure(JOBS)
        add = inserts.add(name, jobs, self._max_depth, term, self.queue.settings.ordered)
        add = add.notifying(store, name)
        size = sum([len(job.payload) for job in jobs])
        extra = TIMEOUT * (len(jobs) // 20_000 + size // _BYTES_PER_TIMEOUT)
        return add.run(store, timeout + extra)

    def _insert_in_transaction(
        self, jobs: list[NewJob], conn: Any, term: tuple[str, int] | None
    ) -> Steps[InsertResult]:
        """Store `jobs` in the caller's open transaction, on the connection `conn`."""
        store, name, max_depth = self._store, self.queue.name, self._max_depth
        if (
            max_depth is not None
            and store.engine != "sqlite"
            and (yield from commits_later(store, conn))
        ):
            # Reserve room under `max_depth` in a separate transaction. In the caller's transaction,
            # the lock on the queue's depth would stop every other producer until the commit.
            own = inserts.own_transaction()
            xid = own.result(
                (yield from batch_in_transaction(store, conn, (JOBS,), own.statements))
            )
            reserve = inserts.reserve(name, len(jobs), max_depth, xid)
            if not (yield store.call(partial(reserve.run, store, TIMEOUT))):
                return InsertResult([None], full=True)
            max_depth = None
        add = inserts.add(name, jobs, max_depth, term, self.queue.settings.ordered)
        schemas = (JOBS,) if term is None else (JOBS, leases.SCHEMA)
        return add.result((yield from batch_in_transaction(store, conn, schemas, add.statements)))

    def _queue_insert(self, insert: "_PendingInsert") -> None:
        self._pending.append(insert)
        self._start_group_commit()

    def _release_lock(self) -> None:
        self._committing.release()
        self._start_group_commit()

    def _start_group_commit(self) -> None:
        """Commit the pending jobs on a pool thread, unless a commit is running.

        A caller queues its job and then calls this. The lock's holder releases it and then calls
        this. So no job is left waiting.
        """
        while self._pending and self._committing.acquire(False):
            try:
                self._store.thread_pool.submit(self._commit_pending)
                return
            except RuntimeError as error:  # No thread can be started. Only pending jobs need one.
                self._fail_pending(error)
                self._committing.release()

    def _fail_pending(self, error: Exception) -> None:
        """With the lock held: fail the pending jobs, which were not sent, with `error`."""
        while self._pending:
            self._pending.popleft().set_result(copy.copy(error))

    def _commit_pending(self) -> None:
        pending, group, size = self._pending, list[_PendingInsert](), 0
        try:
            while pending and len(group) < _MAX_GROUP_JOBS and size < MAX_BYTES:
                if not (insert := pending.popleft()).is_cancelled:
                    group.append(insert)
                    size += size_of(insert.job.payload, insert.job.metadata)
            self._commit_group(group)
        finally:
            self._release_lock()

    def _commit_locked(self, jobs: Sequence[NewJob]) -> InsertResult:
        began = SYSTEM_CLOCK.now()
        try:
            return self._commit(jobs)
        except StoreUnavailable as error:
            self._after_failure(error, began)
            raise

    def _after_failure(self, error: StoreUnavailable, began: int) -> None:
        """After a timeout, fail the jobs that waited for that commit, so they wait only once."""
        if SYSTEM_CLOCK.now() - began >= _TIMED_OUT_AFTER:
            self._fail_pending(error)

    def _commit_group(self, group: list["_PendingInsert"]) -> None:
        """Store the jobs of `group` in one commit. If the queue is too full, split the group."""
        if not group:
            return
        try:
            result = self._commit_locked([insert.job for insert in group])
        except Exception as error:
            for insert in group:
                insert.set_result(copy.copy(error))
            return
        if result.full and len(group) > 1:
            self._commit_group(group[: len(group) // 2])
            self._commit_group(group[len(group) // 2 :])
            return
        for insert, stored in zip(group, result.ids, strict=True):
            insert.set_result(InsertResult([stored], full=result.full))

    def after_fork(self) -> None:
        self._committing = Lock()
        self._pending: deque[_PendingInsert] = deque()
        self._keys_lock = Lock()
        #: By task and key: who commits that key now, and then those who wait for the answer.
        self._keys: dict[tuple[str, str | None], list[Signal]] = {}


class _PendingInsert:
    """A `Wait` for one job's commit. Jobs that arrive during a commit share the next one."""

    __slots__ = ("_done", "_producer", "_result", "is_cancelled", "job")

    def __init__(self, producer: Producer, job: NewJob) -> None:
        self._producer = producer
        self._done = Signal()
        self.job = job
        self.is_cancelled = False

    def set_result(self, result: InsertResult | Exception) -> None:
        self._result = result
        self._done.set()

    def block(self) -> InsertResult:
        producer = self._producer
        if producer._committing.acquire(False):
            try:
                return producer._commit_locked((self.job,))
            finally:
                producer._release_lock()
        producer._queue_insert(self)
        try:
            return self._read(self._park().block())
        finally:
            self.is_cancelled = True

    async def wait(self) -> InsertResult:
        self._producer._queue_insert(self)
        try:
            return self._read(await self._park().wait())
        finally:
            self.is_cancelled = True

    def _park(self) -> Park:
        # Long enough for the commit under way, and then this job's own.
        return Park(SYSTEM_CLOCK, self._done, SYSTEM_CLOCK.now() + 2 * TIMEOUT)

    def _read(self, answered: bool) -> InsertResult:
        if not answered:
            raise self._producer._store.timeout_error(2 * TIMEOUT)
        if isinstance(self._result, Exception):
            raise self._result
        return self._result
