"""The statements that list and count runs. These functions block."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from seawall.stores.sql import Rows, SqlStore, Statement

# A search with several conditions reads the index of the rarest. They are counted up to here.
_MAX_COUNTED = 1000

_COLUMNS = "started_at, job, plan, status, updated_at, awaiting, trouble"
_WITH_STATUS = "{runs} AS f WHERE f.workflow = :workflow AND f.status = :status"
_WITH_TAG = """{run_tags} AS f
    WHERE f.workflow = :workflow AND f.name = :name0 AND f.value = :value0"""
_NEWEST_FIRST = "AND f.started_at < :before ORDER BY f.started_at DESC LIMIT :limit"
_NEWEST = f"SELECT {_COLUMNS} FROM {_WITH_STATUS} {_NEWEST_FIRST}"
_COUNT_UP_TO = f"SELECT count(*) FROM (SELECT 1 FROM %s {_NEWEST_FIRST}) AS head"
_WANTED = "WITH wanted AS (SELECT id FROM {each wanted(id TEXT)} AS w)"
_ROWS = f"{_WANTED} SELECT {_COLUMNS} FROM {{runs}} WHERE job {{in wanted}}"
_TAGS = f"{_WANTED} SELECT job, name, value FROM {{run_tags}} WHERE job {{in wanted}}"
_CHILDREN = """SELECT job FROM {runs} WHERE parent = :job
    AND parent_step = coalesce(:step, parent_step) AND status || '' = coalesce(:status, status)
    ORDER BY started_at, item"""
_COUNT = "SELECT status, count(*) FROM {runs} WHERE workflow = :workflow GROUP BY status"


def newest(
    store: SqlStore, workflows: Sequence[str], statuses: Sequence[str], before: int, limit: int
) -> Rows:
    """Returns up to `limit` runs of each workflow and status that started before `before`.

    A row has the start, job, plan, status, last change, `awaiting` and `trouble`.
    """
    statements = [
        (_NEWEST, {"workflow": name, "status": str(each), "before": before, "limit": limit})
        for name in workflows
        for each in statuses
    ]
    return [row for rows in store.read_batch(statements) for row in rows] if statements else []


def newest_tagged(
    store: SqlStore,
    workflows: Sequence[str],
    tags: Mapping[str, str],
    status: str | None,
    before: int,
    limit: int,
) -> Rows:
    """Like `newest`, for up to `limit` runs in all that have every one of `tags`."""
    searches = []
    for workflow in workflows:
        values = {"workflow": workflow, "status": status, "before": before, "limit": limit}
        searches.append(_search(store, values, list(tags.items())))
    found = [row for rows in store.read_batch(searches) for row in rows] if searches else []
    wanted = [(job,) for _, job in sorted(found, reverse=True)[:limit]]
    rows = store.read(_ROWS, {"wanted": wanted}) if wanted else []
    # A run may have moved on between the two reads.
    return [row for row in rows if status in (None, row[3])]


def _search(store: SqlStore, values: dict[str, Any], tags: list[tuple[str, str]]) -> Statement:
    has_status, by_status = values["status"] is not None, False
    if len(tags) + has_status > 1:
        bounded = {**values, "limit": _MAX_COUNTED}
        counting = [(_COUNT_UP_TO % _WITH_TAG, bounded | _numbered([tag])) for tag in tags]
        counting += [(_COUNT_UP_TO % _WITH_STATUS, bounded)] * has_status
        counts = [rows[0][0] for rows in store.read_batch(counting)]
        by_status = counts.index(min(counts)) == len(tags)
        tags = [tag for _, tag in sorted(zip(counts, tags, strict=False))]
    return _search_sql(len(tags), has_status, by_status), values | _numbered(tags)


def _numbered(tags: list[tuple[str, str]]) -> dict[str, Any]:
    names = {f"name{n}": name for n, (name, _) in enumerate(tags)}
    return {**names, **{f"value{n}": value for n, (_, value) in enumerate(tags)}}


@cache
def _search_sql(tags: int, has_status: bool, by_status: bool) -> str:
    # Subqueries with one value, because a planner may turn a join into a read of a whole table.
    others = [
        f"AND :value{n} = (SELECT value FROM {{run_tags}} WHERE job = f.job AND name = :name{n})"
        for n in range(0 if by_status else 1, tags)
    ]
    if has_status and not by_status:
        others.append("AND :status = (SELECT status FROM {runs} WHERE job = f.job)")
    source = _WITH_STATUS if by_status else _WITH_TAG
    return f"SELECT f.started_at, f.job FROM {source} {' '.join(others)} {_NEWEST_FIRST}"


def tags_of(store: SqlStore, jobs: Sequence[str]) -> dict[str, dict[str, str]]:
    """Returns the tags of each of these runs."""
    found: dict[str, dict[str, str]] = {job: {} for job in jobs}
    rows = store.read(_TAGS, {"wanted": [(job,) for job in jobs]}) if jobs else []
    for job, name, value in sorted(rows):
        found[job][name] = value
    return found


def children_of(store: SqlStore, job: str, step: str | None, status: str | None) -> list[str]:
    """Returns the jobs of a run's children, or only those of one step or with one status."""
    values = {"job": job, "step": step, "status": status}
    return [child for (child,) in store.read(_CHILDREN, values)]


def count(store: SqlStore, workflows: Sequence[str]) -> list[dict[str, int]]:
    """For each workflow, returns how many runs have each status."""
    statements = [(_COUNT, {"workflow": name}) for name in workflows]
    return [dict(rows) for rows in store.read_batch(statements)] if statements else []
