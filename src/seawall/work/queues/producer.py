"""Stores new jobs: alone, in the caller's transaction, or in one commit with other callers'."""

import copy
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.deadline import within_deadline
from seawall.core.durations import nanos
from seawall.core.errors import ConfigError, QueueFull
from seawall.core.events.queue import JobEnqueued, QueueRefused
from seawall.core.forking import renew_after_fork
from seawall.core.settings import Instance
from seawall.core.waiting import Park, Signal, Steps
from seawall.election import LeadershipLost, Term
from seawall.stores import leases
from seawall.stores.base import TIMEOUT
from seawall.stores.joining import check_connection, commits_later, joined
from seawall.work.jobs.intake import (
    ADD_PLAIN,
    OWN_TRANSACTION,
    Intake,
    NewJob,
    Outcome,
    new_id,
    reservation,
)
from seawall.work.jobs.schema import SCHEMA
from seawall.work.payloads import InvalidPayload
from seawall.work.queues.job import Job, pauses

if TYPE_CHECKING:
    from seawall.work.queues.queue import Queue

MOST_JOBS = 100_000
MOST_CHARACTERS = 32 * 2**20
_GROUP_JOBS = 500
_GROUP_PAYLOAD = 16_384


class Delivery(NamedTuple):
    """The options that concern a whole commit. `wait` is nanoseconds."""

    wait: int = 0
    conn: Any = None
    term: Term | None = None

    @classmethod
    def checked(cls, queue: "Queue", wait: float, conn: Any, term: Term | None) -> Self:
        store = queue.store
        if conn is not None:
            check_connection(store, conn)
            if wait:
                raise ConfigError("wait cannot go with conn: it would hold the transaction open")
        if term is not None:
            other = Instance(Term).check("term", term).store
            if (other.description, other.namespace) != (store.description, store.namespace):
                raise ConfigError(
                    f"the election {term.name!r} is kept in {other!r} and {queue._title} in "
                    f"{store!r}, which cannot check its fence"
                )
        return cls(nanos(wait), conn, term)


class Producer:
    """The enqueueing side of one queue."""

    def __init__(self, queue: "Queue") -> None:
        self._queue = queue
        self._store = queue.store
        self._max_depth = queue.settings.max_depth
        self._after_fork()
        renew_after_fork(self)

    def put_plain(self, task: str, payload: str, metadata: str | None) -> Job[Any] | None:
        """A short cut for a thread with a job that has no options, if it has nobody to wait for."""
        if self._max_depth is not None or not self._committing.acquire(False):
            return None
        store, queue, job = self._store, self._queue, new_id()
        try:
            store.ensure(SCHEMA)
            row = {
                "id": job,
                "queue": queue.name,
                "task": task,
                "payload": payload,
                "metadata": metadata,
            }
            store.batch([(ADD_PLAIN, row), *store.announcement(queue.name)])
        finally:
            self._pass_on()
        if queue._observed:
            queue._emit(JobEnqueued, job, task)
        return Job(queue, job)

    def put(self, new: Iterable[NewJob], delivery: Delivery) -> Steps[list[Job[Any]]]:
        queue, jobs = self._queue, self._gather(new)
        if not jobs:
            return []
        waits = None
        while None in (outcome := (yield from self._try(jobs, delivery))).ids:
            if outcome.deposed:
                raise LeadershipLost(
                    f"{queue._title} stored nothing, because {delivery.term!r} is no longer current"
                )
            if outcome.full:
                waits = waits or pauses(within_deadline(delivery.wait))
                if (pause := next(waits, None)) is None:
                    queue._emit(QueueRefused, len(jobs))
                    raise QueueFull(
                        f"{queue._title} has no room: its max_depth is {self._max_depth:,}",
                        policy=queue.name,
                    )
                yield pause
            else:
                # The job that held a key was cancelled just now. The others are stored already.
                missing = [job for job, found in zip(jobs, outcome.ids, strict=True) if not found]
                later = iter((yield from self.put(missing, delivery)))
                return [
                    self._handle(job, found) if found else next(later)
                    for job, found in zip(jobs, outcome.ids, strict=True)
                ]
        return list(map(self._handle, jobs, outcome.ids))

    def _handle(self, job: NewJob, stored: Any) -> Job[Any]:
        if self._queue._observed and stored == job.id:
            self._queue._emit(JobEnqueued, job.id, job.task)
        return Job(self._queue, stored, stored != job.id)

    def _gather(self, new: Iterable[NewJob]) -> list[NewJob]:
        jobs, size = [], 0
        for job in new:
            jobs.append(job)
            size += len(job.payload)
            if len(jobs) > MOST_JOBS or size > MOST_CHARACTERS:
                raise InvalidPayload("one enqueue_many takes up to 100,000 jobs and 32 MiB")
        if self._max_depth is not None and len(jobs) > self._max_depth:
            raise ConfigError(
                f"{len(jobs):,} jobs can never fit in {self._queue._title}, "
                f"whose max_depth is {self._max_depth:,}"
            )
        return jobs

    def _try(self, jobs: list[NewJob], delivery: Delivery) -> Steps[Outcome]:
        term = None if delivery.term is None else (delivery.term.name, delivery.term.fence)
        if delivery.term is not None and not delivery.term.active:
            return Outcome([None], deposed=True)
        first = jobs[0]
        if delivery.conn is not None:
            outcome = yield from self._join(jobs, delivery.conn, term)
        # A key may have to wait for somebody's open transaction, which must not hold up a group.
        elif len(jobs) == 1 and not (term or first.key) and len(first.payload) <= _GROUP_PAYLOAD:
            outcome = yield _Ticket(self, first)
        else:
            outcome = yield self._store.call(partial(self._commit, jobs, term))
        return outcome

    def _commit(self, jobs: Sequence[NewJob], term: tuple[str, int] | None = None) -> Outcome:
        store, name = self._store, self._queue.name
        store.ensure(SCHEMA)
        intake = Intake(name, jobs, self._max_depth, term)
        statements = intake.statements + store.announcement(name)
        return intake.outcome(store.batch(statements, timeout=TIMEOUT * (1 + len(jobs) // 20_000)))

    def _join(self, jobs: list[NewJob], conn: Any, term: tuple[str, int] | None) -> Steps[Outcome]:
        store, name, max_depth = self._store, self._queue.name, self._max_depth
        if max_depth is not None and store.engine != "sqlite" and commits_later(store, conn):
            # Apart from the caller's transaction, whose lock would stop every other producer.
            [[(xid,)]] = yield from joined(store, conn, (SCHEMA,), [OWN_TRANSACTION])
            reserve = partial(store.batch, reservation(name, len(jobs), max_depth, xid))
            if not (yield store.call(reserve))[-1]:
                return Outcome([None], full=True)
            max_depth = None
        intake = Intake(name, jobs, max_depth, term)
        schemas = (SCHEMA,) if term is None else (SCHEMA, leases.SCHEMA)
        return intake.outcome((yield from joined(store, conn, schemas, intake.statements)))

    def _join_line(self, ticket: "_Ticket") -> None:
        self._line.append(ticket)
        self._serve_line()

    def _pass_on(self) -> None:
        self._committing.release()
        self._serve_line()

    def _serve_line(self) -> None:
        """A caller joins and then tries the lock; its holder releases it and then looks."""
        if self._line and self._committing.acquire(False):
            self._store._threads.submit(self._commit_line)

    def _commit_line(self) -> None:
        line = self._line
        group = [line.popleft() for _ in range(min(len(line), _GROUP_JOBS))]
        self._commit_group([ticket for ticket in group if not ticket.withdrawn])
        self._pass_on()

    def _commit_group(self, group: list["_Ticket"]) -> None:
        if not group:
            return
        try:
            outcome = self._commit([ticket.job for ticket in group])
        except Exception as error:
            for ticket in group:
                ticket.answer(copy.copy(error))
            return
        if outcome.full and len(group) > 1:
            self._commit_group(group[: len(group) // 2])
            self._commit_group(group[len(group) // 2 :])
            return
        for ticket, stored in zip(group, outcome.ids, strict=True):
            ticket.answer(Outcome([stored], outcome.full))

    def _after_fork(self) -> None:
        self._committing = Lock()
        self._line: deque[_Ticket] = deque()


class _Ticket:
    """A `Wait` for one job's commit. Jobs that arrive during a commit share the next one."""

    __slots__ = ("_answer", "_done", "_producer", "job", "withdrawn")

    def __init__(self, producer: Producer, job: NewJob) -> None:
        self._producer = producer
        self._done = Signal()
        self.job = job
        self.withdrawn = False

    def answer(self, answer: Outcome | Exception) -> None:
        self._answer = answer
        self._done.set()

    def block(self) -> Outcome:
        producer = self._producer
        if producer._committing.acquire(False):
            try:
                return producer._commit((self.job,))
            finally:
                producer._pass_on()
        producer._join_line(self)
        try:
            return self._read(self._park().block())
        finally:
            self.withdrawn = True

    async def wait(self) -> Outcome:
        self._producer._join_line(self)
        try:
            return self._read(await self._park().wait())
        finally:
            self.withdrawn = True

    def _park(self) -> Park:
        # Long enough for the commit under way, and then this job's own.
        return Park(SYSTEM_CLOCK, self._done, SYSTEM_CLOCK.now() + 2 * TIMEOUT)

    def _read(self, answered: bool) -> Outcome:
        if not answered:
            raise self._producer._store._timed_out(2 * TIMEOUT)
        if isinstance(self._answer, Exception):
            raise self._answer
        return self._answer
