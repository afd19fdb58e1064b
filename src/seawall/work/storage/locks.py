"""The SQL with which a worker passes over locked jobs, and keeps its claims on them.

An action in an application's transaction locks its job until the application commits. All of a
worker's queues share one batch, so no statement of a worker waits for a job's row. It leaves out
the rows that are locked, and the worker tries those again. Only PostgreSQL has such locks.

The lease of a locked job cannot be renewed in its row. So its worker adds a row to
`lease_extensions`, and nobody recovers the job while that row is valid. Otherwise the job could be
taken from a healthy worker at the moment when the lock ends, and run twice.
"""

from collections.abc import Iterable, Mapping

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND
from seawall.stores.sql import Rows
from seawall.work.jobs.claims import Claim
from seawall.work.storage.operations import Operation
from seawall.work.storage.schema import IS_RUNNING

# Longer than the time between two renewals.
_RECENTLY = 4 * SECOND


def free_jobs(rows: str, condition: str = "1 = 1") -> str:
    """Return the `WITH` clause for `free`: the jobs of the list `rows` that nobody else has locked.

    It locks those that meet `condition`. A statement that joins `{each rows}` reads it with
    `id {unlocked free}`, which on SQLite is always true.
    """
    return f"""WITH free AS MATERIALIZED (
        SELECT id FROM {{jobs}} WHERE id {{among {rows}}} AND {condition} {{skip_locked}})"""


#: Like `free_jobs`, for a list `wanted` that the statement does not join. Use `id {in free}`.
FREE_OF_WANTED = """WITH wanted AS (SELECT id FROM {each wanted(id TEXT)} AS w),
    free AS MATERIALIZED (SELECT id FROM {jobs} WHERE id {in wanted} {skip_locked})"""
#: For callers that may wait. All lock in this order, so that they cannot deadlock.
IN_LOCK_ORDER = "ORDER BY id {bytewise} {for_update}"
#: Waits for the jobs of the list `wanted`.
LOCK = f"""WITH wanted AS (SELECT id FROM {{each wanted(id TEXT)}} AS w)
    SELECT 1 FROM {{jobs}} WHERE id {{in wanted}} {IN_LOCK_ORDER}"""

_NO_EXTENSION = """(SELECT 1 FROM {lease_extensions} AS x
    WHERE x.job = id AND x.claim = fence AND %s LIMIT 1) IS NULL"""
#: About a running job.
LEASE_HAS_EXPIRED = f"lease_until <= {{now}} AND {_NO_EXTENSION % 'x.valid_until > {now}'}"
#: About a running job. While it is locked, its worker cannot record that an attempt has ended.
NOT_LOCKED_RECENTLY = _NO_EXTENSION % f"x.added_at > {{now}} - {_RECENTLY}"

_LOCKED = f"""{FREE_OF_WANTED} SELECT id FROM {{jobs}}
    WHERE {{has_row_locks}} AND id {{in wanted}} AND id NOT IN (SELECT id FROM free)"""
_DELETE_OLD = f"""WITH old AS MATERIALIZED (SELECT number AS id FROM {{lease_extensions}}
        WHERE valid_until <= {{now}} - {_RECENTLY} {{skip_locked}})
    DELETE FROM {{lease_extensions}} WHERE number {{in old}}"""
_EXTEND = f"""INSERT INTO {{lease_extensions}} (job, claim, added_at, valid_until)
    SELECT id, fence, {{now}}, {{now}} + h.lease
    FROM {{each held(job TEXT, claim BIGINT, lease BIGINT)}} AS h
    JOIN {{jobs}} ON id = h.job AND id {{among held}} AND fence = h.claim
    WHERE {IS_RUNNING} RETURNING job, claim"""


def find_locked(jobs: Iterable[str]) -> Operation[set[str]]:
    """Finds those of `jobs` that somebody else has locked. It locks the others."""
    values = {"wanted": [(job,) for job in jobs]}
    return Operation([(_LOCKED, values)], lambda results: {job for (job,) in results[0]})


def extend_leases(leases: Mapping[Claim, int]) -> Operation[None]:
    """Extends each claim by its lease, although its job is locked."""
    sent_at = SYSTEM_CLOCK.now()
    values = {"held": [(each.id, each.fence, lease) for each, lease in leases.items()]}

    def result(results: list[Rows]) -> None:
        extended, now = set(results[1]), SYSTEM_CLOCK.now()
        for each, lease in leases.items():
            # If the lease ended before this commit, the lock may be that of a job's recovery.
            if (each.id, each.fence) in extended and now < each.trusted_until:
                each.trusted_until = max(each.trusted_until, sent_at + lease)

    return Operation([(_DELETE_OLD, values), (_EXTEND, values)], result)
