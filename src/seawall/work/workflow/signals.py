"""Sends a *signal* to a workflow run: a named message, with data, that one of its steps waits for.

`Workflow.signal` and `Run.signal` call `send`. The signal is stored as a message, and a worker
later writes it to the run's journal (`storage/messages.py`). A signal's `key` makes a repeated call
harmless.
"""

from functools import partial
from typing import Any, NamedTuple

from seawall.core.audit import Actor, NewEntry, check_revision, is_operator, with_last_action
from seawall.core.errors import ConfigError
from seawall.core.waits import Steps
from seawall.stores import audit_sql
from seawall.stores.audit import audit_trail
from seawall.stores.base import TIMEOUT
from seawall.stores.caller_transaction import batch_in_transaction, connection_to_join
from seawall.stores.dialect import Execute
from seawall.stores.joined import call_joined
from seawall.stores.sql import SqlStore
from seawall.work.conversion import Converter
from seawall.work.ids import NAME, Id, check_id
from seawall.work.storage import messages
from seawall.work.storage.messages import MAX_SIGNALS, SignalResult
from seawall.work.storage.operations import Operation
from seawall.work.storage.schema import SCHEMAS
from seawall.work.workflow import journal
from seawall.work.workflow.actions import require_unchanged
from seawall.work.workflow.entries import RunStatus
from seawall.work.workflow.errors import RunChanged, RunConflict, RunEnded
from seawall.work.workflow.plan import approvals_in, signals_in
from seawall.work.workflow.state import RunState

_TOO_LATE = (RunStatus.COMPLETED, RunStatus.COMPENSATING, RunStatus.COMPENSATED)


class NewSignal(NamedTuple):
    """A signal that is checked and not yet stored. `data` is JSON."""

    name: str
    key: str | None
    sender: str | None
    data: str

    @classmethod
    def checked(
        cls, name: str, data: Any, converter: Converter, key: Id | None, by: str | None
    ) -> "NewSignal":
        """Return the signal for a user's arguments, or raise `ConfigError`."""
        return cls(
            name,
            None if key is None else check_id("key", key),
            None if by is None else NAME.check("by", by),
            converter.encode(data, f"the data of the signal {name!r}"),
        )


def require_known(title: str, outline: str, name: str) -> None:
    """Raise `ConfigError` unless a step of `outline` waits for the signal `name`."""
    known = dict.fromkeys(signals_in(outline).values())
    if NAME.check("a signal's name", name) in known:
        return
    if name in approvals_in(outline).values():
        raise ConfigError(f"{title}: {name!r} is an approval; answer it with approve or reject")
    raise ConfigError(f"{title} has no signal {name!r}; it has {', '.join(known) or 'none'}")


def send(
    store: SqlStore,
    job: str,
    signal: NewSignal,
    conn: Any,
    reason: str | None = None,
    if_revision: str | None = None,
) -> Steps[bool]:
    """Store `signal` for the run `job`, in the transaction of `conn` if there is one.

    Returns false if its key was used before. An application's own signal, with no sender and no
    reason, gets no audit entry: there can be one for every run, and the journal has it.
    """
    entry = None
    if signal.sender is not None or is_operator(reason):
        actor = Actor.checked(signal.sender, reason)
        entry = NewEntry(actor, "signal", "run", *journal.run_of(job), {"signal": signal.name})
    commit = partial(_commit, job=job, signal=signal, entry=entry, revision=if_revision)
    if check_revision(if_revision) is not None:
        return (yield from call_joined(store, commit, conn))
    if (conn := (yield from connection_to_join(store, conn))) is None:
        is_new: bool = yield store.call(partial(commit, store))
        return is_new
    # On SQLite, the caller's transaction locks every run anyway.
    may_lock = store.engine == "sqlite"
    topic = journal.queue_of(job) if may_lock else messages.UNANNOUNCED
    operation = messages.send_signal(job, *signal, may_lock=may_lock).notifying(store, topic)
    schemas = SCHEMAS if entry is None else (*SCHEMAS, audit_sql.SCHEMA)
    result = operation.result(
        (yield from batch_in_transaction(store, conn, schemas, operation.statements))
    )
    # A worker writes a late signal to the journal, if the caller commits.
    if (yield from store.steps(partial(_is_late, store, job, signal, result))):
        raise _too_late(job, signal, result)
    if entry is not None and result.is_new:
        yield from batch_in_transaction(store, conn, schemas, audit_sql.record(entry).statements)
    return result.is_new


def _commit(
    store: SqlStore, job: str, signal: NewSignal, entry: NewEntry | None, revision: str | None
) -> bool:
    """Store the signal, with the run locked. Raises `RunEnded` if it comes too late."""
    for schema in SCHEMAS if entry is None else (*SCHEMAS, audit_sql.SCHEMA):
        store.ensure(schema)
    operation = messages.send_signal(job, *signal, may_lock=True)
    operation = operation.notifying(store, journal.queue_of(job))
    if entry is None and revision is None:
        result = operation.run(store, TIMEOUT)
    else:
        result = _commit_checked(store, job, signal.name, operation, entry, revision)
    if _is_late(store, job, signal, result):
        journal.receive_messages(store, job)
        raise _too_late(job, signal, result)
    return result.is_new


def _commit_checked(
    store: SqlStore,
    job: str,
    name: str,
    operation: Operation[SignalResult],
    entry: NewEntry | None,
    revision: str | None,
) -> SignalResult:
    """Run `operation` and write `entry` in one transaction, if the run still has `revision`."""

    def add(execute: Execute) -> SignalResult:
        result = operation.run_in(execute)
        if entry is not None and result.is_new and result.status not in _TOO_LATE:
            for statement in audit_sql.record(entry).statements:
                execute(*statement)
        return result

    def add_if_at(length: int, execute: Execute) -> SignalResult | int:
        found, untaken = messages.lock_for_signal(job, name).run_in(execute)
        return add(execute) if found == length and not untaken else untaken

    if revision is None:
        return store.transaction(add)
    for stored, state in journal.latest_states(store, job):
        require_unchanged(stored.entries, state, revision, "signal", name)
        result = store.transaction(partial(add_if_at, state.length))
        if isinstance(result, SignalResult):
            return result
        if result:
            break
    workflow, run_id = journal.run_of(job)
    latest = audit_trail(store, kind="run", name=workflow, id=run_id, action="signal", limit=1)
    message = f"Already sent: the signal {name!r} waits for a worker to take it"
    raise RunChanged(with_last_action(message, latest))


def _is_late(store: SqlStore, job: str, signal: NewSignal, result: SignalResult) -> bool:
    """Whether the signal is new, and no step can take it. Raises if it was not stored."""
    if result.is_repeat:
        return False
    if not result.is_new:
        raise RunConflict(f"{_cannot(job, signal)}: a run takes at most {MAX_SIGNALS:,} signals")
    if result.status != RunStatus.NEEDS_ATTENTION:
        return result.status in _TOO_LATE
    # Such a run goes forward again once it is repaired, unless it is being undone.
    return RunState.of(journal.require(store, job).entries).cause is not None


def _too_late(job: str, signal: NewSignal, result: SignalResult) -> RunEnded:
    status = RunStatus(result.status or "")
    how = "is being undone" if status is RunStatus.NEEDS_ATTENTION else f"is {status}"
    return RunEnded(f"{_cannot(job, signal)}: the run {how}, so no step takes it", status=status)


def _cannot(job: str, signal: NewSignal) -> str:
    workflow, run_id = journal.run_of(job)
    return f"cannot signal {signal.name!r} to run {run_id!r} of workflow {workflow!r}"
