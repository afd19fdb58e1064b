"""Searches a database for workflow runs, of one workflow or of all.

`Workflow.search`, `seawall runs` and the HTTP API all use `RunSearch`. An index gives the runs by
status or by tag, newest first, and the other conditions are checked in Python. These functions
block.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Unpack

from seawall.core.durations import SECOND
from seawall.core.settings import Choice
from seawall.stores.base import TIMEOUT, Store
from seawall.stores.sql import SqlStore, require_durable
from seawall.work import paging
from seawall.work.ids import NAME
from seawall.work.paging import Page, Position, Section
from seawall.work.payloads import decode
from seawall.work.search_conditions import CheckedConditions, SharedConditions
from seawall.work.storage import job_search, plans, run_search
from seawall.work.storage.run_search import RunScans
from seawall.work.storage.scans import Row, Scan
from seawall.work.storage.schema import RUNS, is_used
from seawall.work.workflow import journal
from seawall.work.workflow.actions import while_in
from seawall.work.workflow.entries import RunStatus
from seawall.work.workflow.tags import Tags, check_tags

#: The statuses of the runs to which each action on many runs can apply.
ACTION_STATUSES = {
    "retry": (RunStatus.NEEDS_ATTENTION,),
    "cancel": (RunStatus.PENDING, RunStatus.RUNNING, RunStatus.WAITING, RunStatus.NEEDS_ATTENTION),
    "delete": (RunStatus.COMPLETED, RunStatus.COMPENSATED),
}


@dataclass(frozen=True, slots=True)
class RunSummary:
    """A run in a list of runs.

    `stranded` means that it is unfinished, and no worker has its version. `revision` changes with
    every entry of its journal.
    """

    workflow: str
    id: str
    version: int
    status: RunStatus
    started_at: float
    updated_at: float
    awaiting: list[str]
    errors: list[str]
    stranded: bool
    tags: dict[str, str] = field(default_factory=dict)
    revision: str = ""


class RunConditions(SharedConditions, total=False):
    """What a run must have to be found. Its data, for `text`, is its id, its input and its tags.

    `id` is the only condition that also finds the items of fan-outs.
    """

    #: One status, or any of several.
    status: RunStatus | str | Iterable[RunStatus | str] | None
    #: All of these.
    tags: Tags | None


class RunSearch:
    """A search whose conditions have been checked."""

    def __init__(self, store: Store, workflow: str | None, conditions: RunConditions) -> None:
        self._shared = CheckedConditions.of(conditions, RunConditions.__annotations__)
        self.store, self._workflow = require_durable(store, "a workflow"), workflow
        self._statuses = paging.check_choices("status", conditions.get("status"), RunStatus)
        self._tags = check_tags(conditions.get("tags"))

    def summaries(
        self, limit: int, cursor: str | None, max_scanned: int | None
    ) -> Page[RunSummary]:
        """Return a page of the runs that fit, newest first."""
        start, section = Position.decode(cursor), Section((), self._scans(), self._fits)
        page = paging.read_page(self.store, [section], start, limit, max_scanned)
        loaded = load_summaries(self.store, [row[1] for row in page])
        # A run may have moved on between the two reads.
        return page.with_items(run for run in loaded if run.status in self._statuses)

    def _scans(self) -> list[Scan]:
        store, statuses = self.store, self._statuses
        has_text = self._shared.text is not None
        scans = RunScans(
            self._tags,
            self._shared.period,
            with_errors=self._shared.reads_errors,
            with_partition=has_text or self._shared.partition is not None,
            with_data=has_text,
        )
        names = workflow_names(store, self._workflow) if statuses else []
        if self._shared.id is not None:
            return [scans.with_job(journal.job_of(name, self._shared.id)) for name in names]
        is_any = len(statuses) == len(RunStatus)
        return [
            scan
            for name in names
            for scan in scans.of_workflow(store, name, statuses, is_any_status=is_any)
        ]

    def _fits(self, row: Row) -> bool:
        _, _, status, errors, partition, _, _, *values = row
        return (
            status in self._statuses
            and values == list(self._tags.values())
            and self._shared.partition in (None, partition)
            and (
                self._shared.error is None
                or self._shared.error.fits_any(journal.decode_list(errors))
            )
            and (self._shared.text is None or self._shared.text.fits_any(*_searched_values(row)))
        )


def _searched_values(row: Row) -> list[object]:
    _, job, _, errors, partition, opening_page, tags, *_ = row
    input = opening_page and journal.entries_in(opening_page, 0)[0].data["input"]
    lines = tags.split("\n") if tags else []
    named = dict(zip(lines[::2], lines[1::2], strict=True))
    return [journal.run_of(job)[1], input, named, partition, journal.decode_list(errors)]


def search_runs(
    store: Store,
    *,
    workflow: str | None = None,
    limit: int = 50,
    cursor: str | None = None,
    max_scanned: int | None = None,
    **conditions: Unpack[RunConditions],
) -> Page[RunSummary]:
    """Return a page of the runs that fit all of `conditions`, newest first.

    `max_scanned` bounds how many runs are examined.
    """
    return RunSearch(store, workflow, conditions).summaries(limit, cursor, max_scanned)


def select_runs(
    store: Store,
    action: str,
    *,
    workflow: str | None = None,
    limit: int = paging.MAX_LIMIT,
    cursor: str | None = None,
    max_scanned: int | None = None,
    **conditions: Unpack[RunConditions],
) -> Page[RunSummary]:
    """Return the runs that fit `conditions`, and whose status allows `action`. It changes nothing.

    `action` is `retry`, `cancel` or `delete`. A run may still reject it, as one past a pivot does.
    With its `revision`, so does a run that no longer has a `status` that was asked for.
    """
    allowed = paging.check_action(action, ACTION_STATUSES)
    statuses = paging.check_choices("status", conditions.get("status"), RunStatus)
    conditions["status"] = wanted = [each for each in statuses if each in allowed]
    page = RunSearch(store, workflow, conditions).summaries(limit, cursor, max_scanned)
    if action != "cancel" or len(wanted) == len(allowed):
        return page
    # A plain revision lets `cancel` through while steps run, so a pending run could have begun.
    return page.with_items(replace(it, revision=while_in(it.revision, wanted)) for it in page)


class ChildSummary(NamedTuple):
    """A child run or an item, the step that started it, and the position of its input."""

    run: RunSummary
    step: str
    input_index: int | None


def search_children(
    store: SqlStore, job: str, step: str | None, status: str | None, limit: int, cursor: str | None
) -> Page[ChildSummary]:
    """Return a page of the children of the run whose job this is, oldest first."""
    step = None if step is None else NAME.check("step", step)
    status = None if status is None else str(Choice(*RunStatus).check("status", status))
    section = Section((), [run_search.children(job, step, status)], lambda row: True)
    page = paging.read_page(store, [section], Position.decode(cursor), limit, None)
    places = {child: (step, index) for _, child, step, index in page}
    return page.with_items(
        ChildSummary(run, *places[journal.job_of(run.workflow, run.id)])
        for run in load_summaries(store, list(places))
    )


class UntakenSignal(NamedTuple):
    """A signal that has been sent, and that no worker has written to its run's journal yet."""

    name: str
    time: float
    by: str | None
    data: Any


def untaken_signals(store: SqlStore, job: str, limit: int) -> tuple[list[UntakenSignal], int]:
    """Return a run's latest `limit` untaken signals, oldest first, and how many it has in all."""
    rows = run_search.untaken_signals(store, job, limit)
    found = [UntakenSignal(name, at / SECOND, by, decode(data)) for name, at, by, data, _ in rows]
    return found[::-1], rows[0][-1] if rows else 0


def partition_of(store: SqlStore, job: str) -> str | None:
    """Return the partition of a run, if it has one."""
    return job_search.partition_of(store, job) or None


def workflow_names(store: SqlStore, only: str | None = None) -> list[str]:
    """Return the names of the workflows in which to look for runs: all of them, or `only`."""
    if not is_used(store, RUNS, TIMEOUT):
        return []
    if only is not None:
        return [] if ":" in NAME.check("workflow", only) else [only]
    return plans.workflows(store)


def load_summaries(store: SqlStore, jobs: Sequence[str]) -> list[RunSummary]:
    """Return the summaries of those of these runs that exist, in their order."""
    found = run_search.load(store, jobs)
    versions = plans.versions(store) if found else {}
    return [_summary(row, versions, tags) for row, tags in found]


def _summary(
    row: tuple[Any, ...], versions: dict[tuple[str, str], tuple[int, bool]], tags: dict[str, str]
) -> RunSummary:
    started_at, job, plan, stored_status, updated_at, awaiting, trouble, length = row
    workflow, run_id = journal.run_of(job)
    version, unserved = versions[workflow, plan]
    status = RunStatus(stored_status)
    return RunSummary(
        workflow,
        run_id,
        version,
        status,
        started_at / SECOND,
        updated_at / SECOND,
        journal.decode_list(awaiting),
        journal.decode_list(trouble),
        unserved and not status.is_final,
        tags,
        f"{length}-{updated_at}",
    )
