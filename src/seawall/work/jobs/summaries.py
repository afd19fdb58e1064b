"""Summarizes many jobs for an operator: dead jobs by their errors, and the largest partitions.

`seawall queues errors` and the HTTP API use these functions. Each examines a bounded number of
jobs, and blocks.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import NamedTuple, Unpack

from seawall.core.durations import SECOND
from seawall.core.errors import ConfigError
from seawall.core.redaction import clean_text
from seawall.core.settings import Integer
from seawall.stores.base import TIMEOUT, Store
from seawall.stores.sql import SqlStore, require_durable
from seawall.work import paging
from seawall.work.ids import check_id
from seawall.work.jobs.schema import JobState
from seawall.work.jobs.search import JobConditions, JobSearch
from seawall.work.paging import MAX_LIMIT, Page, Position
from seawall.work.storage import job_search
from seawall.work.storage.schema import JOBS, is_used
from seawall.work.stored_errors import HIDDEN, error_type

_MAX_MESSAGES, _MAX_MESSAGE_LENGTH = 5, 200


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
    #: How the most frequent messages start, and how many jobs have each. One class of error often
    #: has several causes.
    messages: dict[str, int] = field(default_factory=dict)


def group_dead_jobs(
    store: Store,
    *,
    queue: str | None = None,
    cursor: str | None = None,
    max_scanned: int = MAX_LIMIT,
    **conditions: Unpack[JobConditions],
) -> Page[ErrorGroup]:
    """Group the dead jobs that fit `conditions` by task and error type, largest group first.

    Only the latest `max_scanned` dead jobs are examined. If there are more, the page is `partial`,
    and the next page groups the older ones.
    """
    if JobState.DEAD not in paging.check_choices("state", conditions.get("state"), JobState):
        raise ConfigError("only dead jobs are grouped by their errors")
    max_scanned = Integer(1, MAX_LIMIT).check("max_scanned", max_scanned)
    search = JobSearch(store, queue, {**conditions, "state": JobState.DEAD})
    page = search.candidates(max_scanned, cursor, max_scanned, with_errors=True)
    groups: dict[tuple[str, str, str], ErrorGroup] = {}
    errors: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
    for job in sorted(page, key=lambda job: job.time, reverse=True):
        key, time = (job.queue, job.task, error_type(job.error) or HIDDEN), job.time / SECOND
        if key not in groups:
            groups[key] = ErrorGroup(*key, 0, time, time, job.id, job.error)
        groups[key].count += 1
        groups[key].first_at = time
        errors[key].append(job.error or "")
    for key, group in groups.items():
        group.messages = _frequent_messages(errors[key])
    largest = sorted(groups.values(), key=lambda group: group.count, reverse=True)
    return Page(largest, page.next, page.next is not None, page.scanned)


def _frequent_messages(errors: list[str]) -> dict[str, int]:
    """Group errors by the first word after their class, and name each group by its common start."""
    by_word = defaultdict(list)
    for error in filter(None, errors):
        line = error[:_MAX_MESSAGE_LENGTH].partition("\n")[0]
        by_word[tuple(line.split(maxsplit=2)[:2])].append((line, error))
    messages: dict[str, int] = {}
    for same in heapq.nlargest(_MAX_MESSAGES, by_word.values(), key=len):
        # The start ends before any secret. A secret that is cut might not be recognized later.
        start = commonprefix([clean_text(same[0][1]), *(line for line, _ in same)])  # noqa: RUF071
        messages[start] = messages.get(start, 0) + len(same)
    return messages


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
    """Yield the size of each partition that follows `last_queue` and `last_name`, in order."""
    for queue in job_search.partitioned_queues(store) if is_used(store, JOBS, TIMEOUT) else ():
        has_more = queue >= last_queue and only in (None, queue)
        after = last_name if queue == last_queue else ""
        while has_more:
            rows, has_more = job_search.count_partitions(store, queue, after)
            for after, ready, delayed, running in rows:
                is_partial = max(ready, delayed, running) >= job_search.MAX_COUNTED
                yield PartitionSize(queue, after, ready, delayed, running, is_partial)


def _size(partition: PartitionSize) -> int:
    return partition.ready + partition.delayed + partition.running
