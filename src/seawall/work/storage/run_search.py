"""The SQL that finds, reads and counts workflow runs. `workflow/search.py` uses it.

These functions block.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from seawall.stores.sql import Rows, SqlStore
from seawall.work.storage.scans import MAX_ROWS, MAX_SEARCHED_BYTES, MIN_INTEGER, Scan, smallest

_WANTED = "WITH wanted AS (SELECT id FROM {each wanted(id TEXT)} AS w)"
_ROWS = f"""{_WANTED} SELECT started_at, job, plan, status, updated_at, awaiting, trouble, length
    FROM {{runs}} WHERE job {{in wanted}}"""
_TAGS = f"{_WANTED} SELECT job, name, value FROM {{run_tags}} WHERE job {{in wanted}}"
_CHILDREN = """{runs} WHERE parent = :job
    AND parent_step = coalesce(:step, parent_step) AND status || '' = coalesce(:status, status)"""
_COUNT = "SELECT status, count(*) FROM {runs} WHERE workflow = :workflow GROUP BY status"
_UNTAKEN_SIGNALS = """SELECT name, sent_at, sender, data, count(*) OVER () FROM {messages}
    WHERE job = :job AND taken_at IS NULL AND kind || '' = 'signal'
    ORDER BY position DESC LIMIT :limit"""
# Subqueries with one value, because a planner may turn a join into a read of a whole table.
_OF_RUN = "(SELECT %s FROM {runs} WHERE job = f.job)"
_PARTITION = "(SELECT partition_key FROM {jobs} WHERE id = f.job)"
_TAG = "(SELECT value FROM {run_tags} WHERE job = f.job AND name = :name%d)"
_ALL_TAGS = """(SELECT {string_agg}(name || :newline || value, :newline) FROM {run_tags}
    WHERE job = f.job)"""
_OPENING_PAGE = f"""(SELECT CASE WHEN {{bytes entries}} <= {MAX_SEARCHED_BYTES} THEN entries END
    FROM {{journal}} WHERE job = f.job AND base = 0)"""


class RunScans:
    """Builds the scans for one search, newest run first.

    A row has the start, the job, the status, the errors, the partition, the run's data, and the
    value of each of `tags`. The errors, the partition and the data are read only on request. The
    data is two columns: the journal's first page, and a line for each name and value of a tag.
    """

    def __init__(
        self,
        tags: Mapping[str, str],
        period: tuple[int, int],
        *,
        with_errors: bool,
        with_partition: bool,
        with_data: bool,
    ) -> None:
        self._tags, (since, self._until) = tags, period
        self._values = {"since": since, **{f"name{n}": name for n, name in enumerate(tags)}}
        self._values["newline"] = "\n"
        self._own_columns = ("status", "trouble" if with_errors else "NULL")
        self._other_columns = [_PARTITION if with_partition else "NULL"]
        self._other_columns += [_OPENING_PAGE, _ALL_TAGS] if with_data else ["NULL", "NULL"]
        self._other_columns += [_TAG % n for n in range(len(tags))]

    def with_job(self, job: str) -> Scan:
        """The run, or the item of a fan-out, whose job this is."""
        return self._scan("{runs}", "f.job = :job", job=job)

    def of_workflow(
        self, store: SqlStore, workflow: str, statuses: Sequence[str], *, is_any_status: bool
    ) -> Sequence[Scan]:
        """Return scans of a workflow's runs, by status or by one tag: the one with fewest rows."""
        where = "f.workflow = :workflow AND f.name = :name AND f.value = :value"
        choices = [
            [self._scan("{run_tags}", where, workflow=workflow, name=name, value=value)]
            for name, value in self._tags.items()
        ]
        if not (choices and is_any_status):
            where = "f.workflow = :workflow AND f.status = :status"
            choices.append(
                [self._scan("{runs}", where, workflow=workflow, status=str(it)) for it in statuses]
            )
        return smallest(store, choices)

    def _scan(self, table: str, where: str, **values: str) -> Scan:
        own = [
            it if table == "{runs}" or it == "NULL" else _OF_RUN % it for it in self._own_columns
        ]
        return Scan(
            f"{table} AS f WHERE {where}",
            self._values | values,
            order=("f.started_at",),
            start=(self._until,),
            descending=True,
            id="f.job",
            columns=", ".join(own + self._other_columns),
            bound="f.started_at >= :since",
        )


def children(job: str, step: str | None, status: str | None) -> Scan:
    """A run's children, oldest first. A row has the start, the job, the step and the index."""
    values = {"job": job, "step": step, "status": status}
    return Scan(
        _CHILDREN, values, ("started_at",), (MIN_INTEGER,), False, "job", "parent_step, item"
    )


def children_of(store: SqlStore, job: str, step: str | None, status: str | None) -> list[str]:
    """Returns the jobs of a run's children, or only those of one step or with one status."""
    values = {"job": job, "step": step, "status": status}
    rows = store.read(f"SELECT job FROM {_CHILDREN} ORDER BY started_at, item", values)
    return [child for (child,) in rows]


def load(store: SqlStore, jobs: Sequence[str]) -> list[tuple[tuple[Any, ...], dict[str, str]]]:
    """Returns the row and the tags of each of these runs that exists, in their order.

    A row has the start, job, plan, status, last change, `awaiting`, `trouble` and `length`.
    """
    found: dict[str, tuple[tuple[Any, ...], dict[str, str]]] = {}
    for first in range(0, len(jobs), MAX_ROWS):
        values = {"wanted": [(job,) for job in jobs[first : first + MAX_ROWS]]}
        rows, tags = store.read_batch([(_ROWS, values), (_TAGS, values)])
        found.update((row[1], (row, {})) for row in rows)
        for job, name, value in sorted(tags):
            if job in found:
                found[job][1][name] = value
    return [found[job] for job in jobs if job in found]


def untaken_signals(store: SqlStore, job: str, limit: int) -> Rows:
    """Returns the latest signals that no worker has written to the run's journal yet.

    A row has the name, the time, the sender, the data, and how many such signals there are.
    """
    return store.read(_UNTAKEN_SIGNALS, {"job": job, "limit": limit})


def count(store: SqlStore, workflows: Sequence[str]) -> list[dict[str, int]]:
    """For each workflow, returns how many runs have each status."""
    statements = [(_COUNT, {"workflow": name}) for name in workflows]
    return [dict(rows) for rows in store.read_batch(statements)] if statements else []
