"""The query that tells a test when a worker next has something to do.

`time_skipping.py` moves the test's clock to that time. A `Subscription` names one queue, and the
tasks that the worker takes from it.
"""

from typing import NamedTuple

from seawall.core.durations import MILLISECOND
from seawall.stores.sql import Rows
from seawall.work.storage import partitions
from seawall.work.storage.claims import Subscription
from seawall.work.storage.operations import Operation


class Outlook(NamedTuple):
    """What a worker has to do in one queue."""

    #: Whether it could claim a job now, and whether a job's state must change now.
    has_ready: bool
    has_due: bool
    #: The next time at which a job, a partition or a tick becomes due, or a job expires.
    next_at: int | None


_OWN = """FROM {jobs} WHERE queue = :queue
    AND task IN (SELECT task FROM {each tasks(task TEXT)} AS t)"""
_UNPAUSED = "coalesce((SELECT paused FROM {queues} WHERE name = :queue), 0) = 0"
# Until the worker has added the queue's row, no partition has a turn.
_OUTLOOK = f"""SELECT (SELECT 1 FROM {{served_queues}} WHERE name = :queue),
    (SELECT min(partition_key) {_OWN} AND state = 'ready' AND {_UNPAUSED}),
    (SELECT 1 {_OWN} AND state = 'delayed' AND run_at <= {{now}} AND {_UNPAUSED} LIMIT 1),
    (SELECT 1 {_OWN} AND finished_at IS NULL AND expires_at <= {{now}} AND state <> 'running'
        LIMIT 1),
    (SELECT min(run_at) {_OWN} AND state = 'delayed' AND run_at > {{now}}),
    (SELECT min(expires_at) {_OWN} AND finished_at IS NULL AND expires_at > {{now}}),
    (SELECT min(turn_at) FROM {{partitions}}
        WHERE queue = :queue AND turn_at > {{now}} + {MILLISECOND}),
    (SELECT min(next_at) FROM {{schedules}}
        WHERE queue = :queue AND paused = 0 AND next_at > {{now}})"""

_UNANNOUNCED = "SELECT 1 FROM {messages} WHERE announced = 0 LIMIT 1"


def read(subscription: Subscription) -> Operation[Outlook]:
    """Reads the outlook for the tasks of `subscription`."""
    values = {"queue": subscription.queue, "tasks": [(task,) for task in subscription.tasks]}
    turn = partitions.has_turn(subscription)
    messages = _UNANNOUNCED if subscription.has_runs else "SELECT 1 WHERE 1 = 0"

    def result(results: list[Rows]) -> Outlook:
        [(is_registered, partition, due, expired, *times)] = results[0]
        has_ready = partition == "" or (partition is not None and turn.result(results[2:]))
        next_at = min((time for time in times if time is not None), default=None)
        return Outlook(has_ready, bool(due or expired or results[1] or not is_registered), next_at)

    return Operation([(_OUTLOOK, values), (messages, {}), *turn.statements], result, writes=False)
