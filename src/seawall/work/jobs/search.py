"""Searches a database for jobs, in one queue or in all.

`Queue.search`, `seawall queues` and the HTTP API all use `JobSearch`. Each state of a job has its
own index, so a search reads one *section* for each state, in a fixed order. It then checks the
other conditions in Python. These functions block.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple, Unpack

from seawall.core.errors import ConfigError
from seawall.stores.base import TIMEOUT, Store
from seawall.stores.sql import require_durable
from seawall.work import paging
from seawall.work.ids import Id
from seawall.work.jobs import records
from seawall.work.jobs.records import JobRecord
from seawall.work.jobs.schema import ACTION_STATES, WORKFLOW_PREFIX, JobState
from seawall.work.paging import Page, Position, Section
from seawall.work.payloads import decode
from seawall.work.search_conditions import CheckedConditions, SharedConditions, optional_id
from seawall.work.storage import job_search
from seawall.work.storage.job_search import Candidate, JobScans
from seawall.work.storage.scans import Row
from seawall.work.storage.schema import JOBS, is_used

_UNFINISHED = (JobState.RUNNING, JobState.READY, JobState.DELAYED)
# The first parts of the sections' names, in the order of a list.
_ONLY, _DEAD, _RUNNING, _READY, _DELAYED, _FINISHED = "012345"
# Stands for a partition's name in a cursor, because a reader may not be allowed to see that name.
_SOME_PARTITION = "?"


class JobConditions(SharedConditions, total=False):
    """What a job must have to be found. Its data, for `text`, is its arguments and its key."""

    task: str | None
    #: One state, or any of several.
    state: JobState | str | Iterable[JobState | str] | None
    #: The job's `key`, or its debounce key.
    key: Id | None


class JobSearch:
    """A search whose conditions have been checked."""

    def __init__(self, store: Store, queue: str | None, conditions: JobConditions) -> None:
        self._shared = CheckedConditions.of(conditions, JobConditions.__annotations__)
        self.store, self._queue = require_durable(store, "a queue"), optional_id("queue", queue)
        self._task = optional_id("task", conditions.get("task"))
        self._key = optional_id("key", conditions.get("key"))
        if self._queue is not None and self._queue.startswith(WORKFLOW_PREFIX):
            raise ConfigError(f"{queue!r} is not the name of a queue")
        self._states = paging.check_choices("state", conditions.get("state"), JobState)
        self._is_unfiltered = queue is None and all(it is None for it in conditions.values())

    def candidates(
        self, limit: int, cursor: str | None, max_scanned: int | None, *, with_errors: bool = False
    ) -> Page[Candidate]:
        """Return a page of the jobs that fit, without their data."""
        start, store = Position.decode(cursor), self.store
        sections: Iterable[Section] = ()
        if is_used(store, JOBS, TIMEOUT):
            start = self._with_partition(start)
            scans = JobScans(
                store,
                self._queue,
                self._task,
                with_errors=with_errors or self._shared.reads_errors,
                with_payloads=self._shared.text is not None,
            )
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
        """Yield the parts of the indexes that the search must read, in the order of its results."""
        fits, states, period = self._fits, self._states, self._shared.period
        if (id := self._shared.id) is not None or self._is_unfiltered:
            yield Section((_ONLY,), [scans.with_id(id) if id else scans.newest()], fits)
            return
        if self._key is not None:
            yield Section((_ONLY,), scans.holding_key(self._key), fits)
            fits = partial(fits, unless_key_is_held=True)
        else:
            # Few jobs of a backlog have an error, so a bounded search would end before the dead.
            if self._shared.reads_errors and JobState.DEAD in states:
                states = [each for each in states if each is not JobState.DEAD]
                yield Section((_DEAD,), scans.finished([JobState.DEAD], *period), fits)
            if JobState.RUNNING in states:
                yield Section((_RUNNING,), scans.running(), fits)
            if JobState.READY in states:
                for queue, task, scan in scans.ready(self._shared.partition):
                    yield Section((_READY, queue, task), [scan], fits)
            if JobState.DELAYED in states:
                yield Section((_DELAYED,), scans.delayed(self._shared.partition), fits)
        if finished := [each for each in states if each not in _UNFINISHED]:
            yield Section((_FINISHED,), scans.finished(finished, *period), fits)

    def _fits(self, row: Row, *, unless_key_is_held: bool = False) -> bool:
        """Whether a row meets every condition.

        `unless_key_is_held` leaves out the jobs that the section for the key has listed already.
        """
        job, shared = Candidate.of(row), self._shared
        since, until = shared.period
        return (
            self._task in (None, job.task)
            and self._key in (None, job.key, job.debounce_key)
            and shared.partition in (None, job.partition)
            and self._queue in (None, job.queue)
            and job.state in self._states
            and since <= job.time < until
            and not job.queue.startswith(WORKFLOW_PREFIX)
            and not (unless_key_is_held and job_search.holds_key(job))
            and (shared.error is None or shared.error.fits_any([job.error]))
            and (shared.text is None or shared.text.fits_any(*_searched_values(job)))
        )

    def _with_partition(self, start: Position) -> Position:
        """Put back the partition's name that `_without_partition` took out of a cursor.

        The name is read from the cursor's job. A name in the cursor itself is never trusted.
        """
        if not _has_partition(start):
            return start
        name = job_search.partition_of(self.store, start.key_like("", 0, 0, "")[-1])
        # If the job is gone, its task's jobs are listed again, so that none is missed.
        return start._replace(key=() if name is None else (name, *start.key[1:]))


def _searched_values(job: Candidate) -> list[object]:
    return [
        job.payload and decode(job.payload),
        job.key,
        job.debounce_key,
        job.partition,
        job.error,
    ]


def _has_partition(position: Position) -> bool:
    return position.section[:1] == (_READY,) and len(position.key) == 4 and position.key[0] != ""


def _without_partition(end: Position) -> str:
    """Return the cursor for `end`, with a placeholder for the name of its partition."""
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
    then finished jobs, latest first. A search for an error or a text starts with the dead
    jobs. `max_scanned` bounds how many jobs are examined.
    """
    return JobSearch(store, queue, conditions).records(limit, cursor, max_scanned)


class SelectedJob(NamedTuple):
    """A job that was chosen for an action, and its revision at that time."""

    id: str
    revision: str


def select_jobs(
    store: Store,
    action: str,
    *,
    queue: str | None = None,
    limit: int = paging.MAX_LIMIT,
    cursor: str | None = None,
    max_scanned: int | None = None,
    **conditions: Unpack[JobConditions],
) -> Page[SelectedJob]:
    """Return the jobs that fit `conditions`, and to which `action` applies. It changes nothing.

    `action` is `retry`, `cancel` or `delete`. Use it to learn how many jobs the action will change.
    `retry` selects delayed jobs only if `state` names them.
    """
    allowed = paging.check_action(action, ACTION_STATES)
    states = paging.check_choices("state", conditions.get("state"), JobState)
    if action == "retry" and conditions.get("state") is None:
        states = [JobState.DEAD]  # A filter must not run next month's jobs by accident.
    conditions["state"] = [each for each in states if each in allowed]
    page = JobSearch(store, queue, conditions).candidates(limit, cursor, max_scanned)
    return page.with_items(
        SelectedJob(job.id, records.job_revision(job.state, job.fence, job.replacements))
        for job in page
    )
