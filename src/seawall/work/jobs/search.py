"""Finds jobs in a store, in every queue. Code, the actuator and `seawall queues` all use this.

These functions block.
"""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypedDict, Unpack

from seawall.core.durations import SECOND
from seawall.core.errors import ConfigError
from seawall.stores.base import TIMEOUT, Store
from seawall.stores.sql import SqlStore, require_durable
from seawall.work import paging
from seawall.work.ids import Id, check_id
from seawall.work.jobs import records
from seawall.work.jobs.records import JobRecord
from seawall.work.jobs.schema import WORKFLOW_PREFIX, JobState
from seawall.work.paging import Page, Position, Section, Time
from seawall.work.storage import job_search
from seawall.work.storage.job_search import MAX_COUNTED, Candidate, JobScans
from seawall.work.storage.scans import Row
from seawall.work.storage.schema import JOBS, is_used
from seawall.work.stored_errors import HIDDEN, ErrorCondition, error_type

_UNFINISHED = (JobState.RUNNING, JobState.READY, JobState.DELAYED)
# The first parts of the sections' names, in the order of a list.
_ONLY, _RUNNING, _READY, _DELAYED, _FINISHED = "01234"
# Stands for a partition's name in a cursor, because a reader may not be allowed to see that name.
_SOME_PARTITION = "?"


class JobConditions(TypedDict, total=False):
    """What a job must have to be found. `None` is the same as no condition."""

    id: Id | None
    task: str | None
    #: One state, or any of several.
    state: JobState | str | Iterable[JobState | str] | None
    #: The job's `key`, or its debounce key.
    key: Id | None
    partition: Id | None
    #: A part of the last error's text, in any case.
    error: str | None
    #: The name of the last error's class, as its text starts.
    error_type: str | None
    #: When the job finished or, if it has not, when it was enqueued.
    since: Time | None
    until: Time | None


class JobSearch:
    """A search whose conditions have been checked."""

    def __init__(self, store: Store, queue: str | None, conditions: JobConditions) -> None:
        paging.check_names(conditions, JobConditions.__annotations__)
        self.store = require_durable(store, "a queue")
        given = {**conditions, "queue": queue}
        self._queue, self._id, self._task, self._key, self._partition = (
            None if given.get(name) is None else check_id(name, given[name])
            for name in ("queue", "id", "task", "key", "partition")
        )
        if self._queue is not None and self._queue.startswith(WORKFLOW_PREFIX):
            raise ConfigError(f"{queue!r} is not the name of a queue")
        self._states = paging.check_choices("state", conditions.get("state"), JobState)
        self._error = ErrorCondition.checked(conditions.get("error"), conditions.get("error_type"))
        self._since, self._until = paging.check_period(
            conditions.get("since"), conditions.get("until")
        )
        self._is_unfiltered = all(each is None for each in given.values())

    def candidates(
        self, limit: int, cursor: str | None, max_scanned: int | None, *, with_errors: bool = False
    ) -> Page[Candidate]:
        """Return a page of the jobs that fit, without their data."""
        start, store = Position.decode(cursor), self.store
        sections: Iterable[Section] = ()
        if is_used(store, JOBS, TIMEOUT):
            with_errors |= self._error is not None
            start = self._with_partition(start)
            scans = JobScans(store, self._queue, self._task, with_errors=with_errors)
            sections = self._sections(scans)
        page = paging.read_page(store, sections, start, limit, max_scanned, _without_partition)
        # A job that changes its state while the sections are read can be in two of them.
        return page.with_items({job.id: job for job in map(Candidate.of, page)}.values())

    def records(
        self, limit: int, cursor: str | None, max_scanned: int | None, *, brief: bool = False
    ) -> Page[JobRecord]:
        """Return a page of the jobs that fit. `records.load_jobs` explains `brief`."""
        page = self.candidates(limit, cursor, max_scanned)
        loaded = records.load_jobs(self.store, [job.id for job in page], brief=brief)
        return page.with_items(job for job in loaded if job.state in self._states)

    def _sections(self, scans: JobScans) -> Iterator[Section]:
        fits, states = self._fits, self._states
        if self._id is not None or self._is_unfiltered:
            yield Section((_ONLY,), [scans.with_id(self._id) if self._id else scans.newest()], fits)
            return
        if self._key is not None:
            yield Section((_ONLY,), scans.holding_key(self._key), fits)
            fits = partial(fits, unless_key_is_held=True)
        else:
            if JobState.RUNNING in states:
                yield Section((_RUNNING,), scans.running_or_delayed(JobState.RUNNING), fits)
            if JobState.READY in states:
                for queue, task, scan in scans.ready(self._partition):
                    yield Section((_READY, queue, task), [scan], fits)
            if JobState.DELAYED in states:
                yield Section((_DELAYED,), scans.running_or_delayed(JobState.DELAYED), fits)
        if finished := [each for each in states if each not in _UNFINISHED]:
            yield Section((_FINISHED,), scans.finished(finished, self._since, self._until), fits)

    def _fits(self, row: Row, *, unless_key_is_held: bool = False) -> bool:
        job = Candidate.of(row)
        return (
            self._task in (None, job.task)
            and self._key in (None, job.key, job.debounce_key)
            and self._partition in (None, job.partition)
            and self._queue in (None, job.queue)
            and job.state in self._states
            and self._since <= job.time < self._until
            and not job.queue.startswith(WORKFLOW_PREFIX)
            and not (unless_key_is_held and job_search.holds_key(job))
            and (self._error is None or self._error.fits_any([job.error]))
        )

    def _with_partition(self, start: Position) -> Position:
        """Reverse `_without_partition`. A name that the cursor itself holds is never used."""
        if not _has_partition(start):
            return start
        name = job_search.partition_of(self.store, start.key_like("", 0, 0, "")[-1])
        # If the job is gone, its task's jobs are listed again, so that none is missed.
        return start._replace(key=() if name is None else (name, *start.key[1:]))


def _has_partition(position: Position) -> bool:
    return position.section[:1] == (_READY,) and len(position.key) == 4 and position.key[0] != ""


def _without_partition(end: Position) -> str:
    if _has_partition(end):
        end = end._replace(key=(_SOME_PARTITION, *end.key[1:]))
    return end.encode()


def search_jobs(
    store: Store,
    *,
    queue: str | None = None,
    limit: int = 50,
    cursor: str | None = None,
    max_scanned: int | None = None,
    **conditions: Unpack[JobConditions],
) -> Page[JobRecord]:
    """Return a page of the jobs that fit all of `conditions`, from one queue or from all.

    With no condition, the newest job is first. Otherwise the order is running, ready, delayed, and
    then finished jobs, latest first. `max_scanned` bounds how many jobs are examined.
    """
    return JobSearch(store, queue, conditions).records(limit, cursor, max_scanned)


@dataclass(slots=True)
class ErrorGroup:
    """The dead jobs of one task whose last errors have the same type."""

    queue: str
    task: str
    error_type: str
    count: int
    #: When the first and the last of them died.
    first_at: float
    last_at: float
    #: The id and the error of the last one.
    example_id: str
    example_error: str | None


def group_dead_jobs(
    store: Store, queue: str | None, conditions: JobConditions, cursor: str | None, max_scanned: int
) -> Page[ErrorGroup]:
    """Group the latest `max_scanned` dead jobs that fit by their errors, largest group first."""
    search = JobSearch(store, queue, {**conditions, "state": JobState.DEAD})
    page = search.candidates(max_scanned, cursor, max_scanned, with_errors=True)
    groups: dict[tuple[str, str, str], ErrorGroup] = {}
    for job in sorted(page, key=lambda job: job.time, reverse=True):
        key, time = (job.queue, job.task, error_type(job.error) or HIDDEN), job.time / SECOND
        if key not in groups:
            groups[key] = ErrorGroup(*key, 0, time, time, job.id, job.error)
        groups[key].count += 1
        groups[key].first_at = time
    largest = sorted(groups.values(), key=lambda group: group.count, reverse=True)
    return Page(largest, page.next, page.next is not None, page.scanned)


class PartitionSize(NamedTuple):
    """The unfinished jobs of a partition. With `partial`, there are more than were counted."""

    queue: str
    name: str
    ready: int
    delayed: int
    running: int
    partial: bool


def largest_partitions(
    store: Store, queue: str | None, limit: int, cursor: str | None, max_scanned: int
) -> tuple[Page[PartitionSize], int]:
    """Return the largest partitions among about `max_scanned` jobs, and how many others there are.

    The cursor holds a partition's name.
    """
    sql = require_durable(store, "a queue")
    start = Position.decode(cursor).key_like("", "") if cursor else ("", "")
    found: list[PartitionSize] = []
    scanned, end = 0, None
    for each in _count_partitions(sql, queue and check_id("queue", queue), *start):
        if scanned >= max_scanned:
            end = Position((), found[-1][:2]).encode()
            break
        found.append(each)
        scanned += _size(each)
    largest = heapq.nlargest(limit, found, key=_size)
    return Page(largest, end, end is not None, scanned), len(found) - len(largest)


def _count_partitions(
    store: SqlStore, only: str | None, last_queue: str, last_name: str
) -> Iterator[PartitionSize]:
    for queue in job_search.partitioned_queues(store) if is_used(store, JOBS, TIMEOUT) else ():
        has_more = queue >= last_queue and only in (None, queue)
        after = last_name if queue == last_queue else ""
        while has_more:
            rows, has_more = job_search.count_partitions(store, queue, after)
            for after, ready, delayed, running in rows:
                is_partial = max(ready, delayed, running) >= MAX_COUNTED
                yield PartitionSize(queue, after, ready, delayed, running, is_partial)


def _size(partition: PartitionSize) -> int:
    return partition.ready + partition.delayed + partition.running
