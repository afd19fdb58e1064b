"""The SQL that counts a run toward `max_running` while an abandoned step of that run still runs.

A job with an abandoned attempt stays claimed, so it counts as running. A run cannot stay claimed,
because it has to go on, and then waits with no claim or ends. So its worker adds a row to
`held_slots`, with a lease, and claims count that row as a running job. They do not count it while
the run is ready or running, so the run can use its own slot.
"""

from collections.abc import Sequence

from seawall.stores.sql import Rows
from seawall.work.storage.operations import Operation, last_rows

_DELETE = """WITH old AS MATERIALIZED (SELECT id FROM {held_slots} WHERE queue = :queue
        AND (worker = :worker OR lease_until <= {now}) {skip_locked})
    DELETE FROM {held_slots} WHERE id {in old}"""
_INSERT = """INSERT INTO {held_slots} (queue, partition_key, job, worker, lease_until)
    SELECT :queue, part, job, :worker, {now} + :lease FROM {each held(job TEXT, part TEXT)} AS h"""


def count_sql(condition: str = "1 = 1") -> str:
    """Return the SQL for the number of `:queue`'s held slots `s` that meet `condition`."""
    return f"""(SELECT count(DISTINCT s.job) FROM {{held_slots}} AS s
        WHERE s.queue = :queue AND {condition} AND s.lease_until > {{now}}
        AND coalesce((SELECT state FROM {{jobs}} WHERE id = s.job), '')
            NOT IN ('ready', 'running'))"""


def replace(
    queue: str, worker: str, held: Sequence[tuple[str, str]], lease: int
) -> Operation[Rows]:
    """Sets the slots that `worker` holds in `queue`, as pairs of a job and its partition."""
    values = {"queue": queue, "worker": worker, "held": held, "lease": lease}
    return Operation([(_DELETE, values), (_INSERT, values)], last_rows)
