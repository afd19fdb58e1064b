"""The SQL of `messages`: signals from users, and what parent and child runs send each other.

A message is stored outside its run's journal, because it may come before the run, or in a caller's
open transaction. The scheduler that holds the run *takes* it: one commit writes its entry and marks
it. A taken signal keeps its row, for its key. Other messages are deleted.

A run must never be *parked* (left to wait, with no claim) with a message that it has not taken. So
a sender locks the run's job and wakes it (makes it ready), and a scheduler locks the job and looks
for messages before it parks the run. A sender that cannot lock the job leaves `announced` at 0, and
a worker then *announces* the message: it locks the job and wakes it, unless the run has taken the
message by then.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from seawall.core.durations import SECOND
from seawall.stores.sql import Rows, SqlStore
from seawall.work.storage.locks import LOCK, free_jobs
from seawall.work.storage.operations import WORKER_TIMEOUT, Operation, query

#: The signals that one run may receive.
MAX_SIGNALS = 1000
#: How long a signal waits for a run that has not started.
EARLY_SIGNAL_RETENTION = 7 * 86_400 * SECOND
#: The topic of the notification that there are messages to announce.
UNANNOUNCED = "workflow:"
_BATCH_SIZE = 200


class StoredMessage(NamedTuple):
    """A message that its run has not taken."""

    job: str
    position: int
    kind: str
    name: str
    key: str | None
    sender: str | None
    #: `None` if it was left out, for its size.
    data: str | None


class NewMessage(NamedTuple):
    """A message from one run to the run `job`. With `urgent`, that run goes ahead of new runs."""

    job: str
    kind: str
    name: str
    sender: str | None
    data: str
    urgent: bool


class SignalResult(NamedTuple):
    """What became of a signal, and the status of its run, if that exists."""

    is_new: bool
    #: Whether it was not stored because an earlier signal has its key.
    is_repeat: bool
    status: str | None


#: Workers lock only such runs of others. A claimed run's own write would be rejected for the lock.
IS_UNCLAIMED = "state <> 'running'"
_HAS_MESSAGE = "(SELECT 1 FROM {messages} WHERE job = id AND taken_at IS NULL LIMIT 1) = 1"
# A run that has begun has an odd rank, ahead of the new runs of its priority. See `runs.NewStart`.
# An earlier statement must have locked the job. Otherwise this could miss that it was just parked.
WAKE = f"""{free_jobs("woken", f"{IS_UNCLAIMED} AND {_HAS_MESSAGE}")}
    UPDATE {{jobs}} SET state = 'ready', rank = -priority - c.urgent, finished_at = NULL,
        run_at = CASE WHEN state = 'ready' THEN run_at ELSE {{now}} END
    FROM {{each woken(run TEXT, urgent BIGINT)}} AS c
    WHERE id = c.run AND id {{unlocked free}} AND state <> 'running'
    AND (state <> 'ready' OR rank > -priority - c.urgent)
    AND (SELECT 1 FROM {{messages}} WHERE job = c.run AND taken_at IS NULL LIMIT 1) = 1"""

_READ = """WITH wanted AS (SELECT id FROM {each wanted(id TEXT)} AS w),
    found AS (SELECT job, position, kind, name, key, sender, {bytes data} AS size,
            sum({bytes data}) OVER (ORDER BY job, position) AS total
        FROM {messages} WHERE job {in wanted} AND taken_at IS NULL)
    SELECT job, position, kind, name, key, sender, CASE WHEN total <= :max_bytes OR total = size
        THEN (SELECT data FROM {messages} AS m WHERE m.position = f.position) END
    FROM found AS f ORDER BY job, position"""
_WAITING = """SELECT w.run FROM {each wanted(run TEXT)} AS w
    WHERE (SELECT 1 FROM {messages} WHERE job = w.run AND taken_at IS NULL LIMIT 1) = 1"""

_EXPIRED = f"taken_at IS NULL AND kind = 'signal' AND sent_at <= {{now}} - {EARLY_SIGNAL_RETENTION}"
DROP_EXPIRED = f"""DELETE FROM {{messages}} WHERE job = :job AND {_EXPIRED}
    AND (SELECT 1 FROM {{runs}} WHERE job = :job) IS NULL"""
_ALL_EXPIRED = f"""SELECT position FROM {{messages}} AS m WHERE {_EXPIRED}
    AND (SELECT 1 FROM {{runs}} AS r WHERE r.job = m.job) IS NULL
    ORDER BY sent_at LIMIT {_BATCH_SIZE}"""
_DROP_ALL_EXPIRED = f"""WITH expired (id) AS MATERIALIZED ({_ALL_EXPIRED} {{skip_locked}})
    DELETE FROM {{messages}} WHERE position {{in expired}} RETURNING 1"""

_HAS_KEY = "(SELECT 1 FROM {messages} WHERE job = :job AND name = :name AND key = :key)"
# Under REPEATABLE READ, a conflict with a row that a worker has changed since would be an error.
_ADD_SIGNAL = f"""INSERT INTO {{messages}} (job, kind, name, key, sent_at, announced, sender, data)
    SELECT :job, 'signal', :name, :key, {{now}}, 0, :sender, :data WHERE {_HAS_KEY} IS NULL
    AND (SELECT count(*) FROM {{messages}} WHERE job = :job AND kind = 'signal') < {MAX_SIGNALS}
    ON CONFLICT DO NOTHING RETURNING 1"""
# The job is locked only now, because the insert may wait for a caller that has the same key.
# The sender itself writes the signal to the journal of a run that has ended, if it does not crash.
_ANNOUNCE_IF_OPEN = """UPDATE {messages} SET announced = 1
    WHERE job = :job AND taken_at IS NULL AND announced + 0 = 0
    AND (SELECT state FROM {jobs} WHERE id = :job {for_update}) <> 'succeeded'"""
_WAKE_IF_OPEN = f"{WAKE} AND state <> 'succeeded'"
_AFTER_SIGNAL = f"SELECT {_HAS_KEY}, (SELECT status FROM {{runs}} WHERE job = :job)"
_LENGTH_AND_UNTAKEN = """SELECT (SELECT length FROM {runs} WHERE job = :job),
    (SELECT count(*) FROM {messages}
        WHERE job = :job AND name = :name AND kind = 'signal' AND taken_at IS NULL)"""

_UNANNOUNCED = f"""SELECT position, job FROM {{messages}} WHERE announced = 0
    AND position > :after ORDER BY position LIMIT {_BATCH_SIZE}"""
# A signal may have come before its run, which then needs no waking.
_MARK_ANNOUNCED = f"""WITH wanted AS (SELECT id FROM {{each wanted(id TEXT)}} AS w),
    free AS MATERIALIZED (
        SELECT id FROM {{jobs}} WHERE id {{in wanted}} AND {IS_UNCLAIMED} {{skip_locked}}),
    marked AS MATERIALIZED (
        SELECT position AS id FROM {{messages}} AS m
        WHERE job {{in wanted}} AND taken_at IS NULL AND announced + 0 = 0
        AND (job IN (SELECT id FROM free) OR (SELECT 1 FROM {{jobs}} WHERE id = m.job) IS NULL)
        {{skip_locked}})
    UPDATE {{messages}} SET announced = 1 WHERE position {{in marked}}"""
_STILL_UNANNOUNCED = """SELECT w.run FROM {each wanted(run TEXT)} AS w WHERE (SELECT 1
    FROM {messages} WHERE job = w.run AND taken_at IS NULL AND announced + 0 = 0 LIMIT 1) = 1"""


def read(jobs: Iterable[str], max_bytes: int) -> Operation[list[StoredMessage]]:
    """Reads the messages that these runs have not taken, by run and in order of arrival.

    The data of the first is always there, and that of the others up to `max_bytes` in all.
    """
    values = {"wanted": [(job,) for job in jobs], "max_bytes": max_bytes}
    return query(_READ, values, lambda rows: [StoredMessage(*row) for row in rows])


def waiting(jobs: Iterable[str]) -> Operation[set[str]]:
    """Finds those of these runs that have a message to take."""
    return query(
        _WAITING, {"wanted": [(job,) for job in jobs]}, lambda rows: {it for (it,) in rows}
    )


def send_signal(
    job: str, name: str, key: str | None, sender: str | None, data: str, *, may_lock: bool
) -> Operation[SignalResult]:
    """Adds a signal, unless its key is used or the run has `MAX_SIGNALS`.

    Without `may_lock`, the run is left for `announce` to wake. A lock in a caller's open
    transaction would hold up the run until that transaction ends.
    """
    values = {"job": job, "name": name, "key": key, "sender": sender, "data": data}
    parameters = {**values, "woken": [(job, 1)]}
    script = [_ADD_SIGNAL, *(_ANNOUNCE_IF_OPEN, _WAKE_IF_OPEN) * may_lock]

    def result(results: list[Rows]) -> SignalResult:
        [(has_key, status)] = results[-1]
        return SignalResult(bool(results[0]), bool(has_key and not results[0]), status)

    return Operation([(sql, parameters) for sql in (*script, _AFTER_SIGNAL)], result)


def lock_for_signal(job: str, name: str) -> Operation[tuple[int | None, int]]:
    """Locks a run. Returns its journal's length, and how many signals `name` it has not taken."""
    values = {"wanted": [(job,)], "job": job, "name": name}
    statements = [(LOCK, values), (_LENGTH_AND_UNTAKEN, values)]
    return Operation(statements, lambda results: (results[1][0][0], results[1][0][1]))


def find_unannounced(store: SqlStore) -> Iterator[set[str]]:
    """Yields the jobs of the messages whose senders did not wake their runs, some at a time."""
    after = 0
    while rows := store.read(_UNANNOUNCED, {"after": after}, timeout=WORKER_TIMEOUT):
        yield {job for _, job in rows}
        if len(rows) < _BATCH_SIZE:
            return
        after = rows[-1][0]


def announce(jobs: Collection[str]) -> Operation[set[str]]:
    """Wakes these runs, if they have messages. Returns those that are locked or claimed."""
    values = {"wanted": [(job,) for job in jobs], "woken": [(job, 1) for job in jobs]}
    statements = [(sql, values) for sql in (_MARK_ANNOUNCED, WAKE, _STILL_UNANNOUNCED)]
    return Operation(statements, lambda results: {job for (job,) in results[-1]})


def drop_expired(store: SqlStore) -> bool:
    """Deletes some signals whose runs never started. Returns whether there may be more."""
    if not store.read(_ALL_EXPIRED, timeout=WORKER_TIMEOUT):
        return False
    return len(store.execute(_DROP_ALL_EXPIRED, timeout=WORKER_TIMEOUT)) == _BATCH_SIZE
