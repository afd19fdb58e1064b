"""Sends a signal to a run. `storage.messages` says how the run gets it."""

from functools import partial
from typing import Any, NamedTuple

from seawall.core.errors import ConfigError
from seawall.core.waits import Steps
from seawall.stores.base import TIMEOUT
from seawall.stores.caller_transaction import batch_in_transaction, connection_to_join
from seawall.stores.sql import SqlStore
from seawall.work.conversion import Converter
from seawall.work.ids import Id, check_id
from seawall.work.queues.settings import Name
from seawall.work.storage import messages
from seawall.work.storage.messages import MAX_SIGNALS, SignalResult
from seawall.work.storage.schema import SCHEMAS
from seawall.work.workflow import journal
from seawall.work.workflow.entries import RunStatus
from seawall.work.workflow.errors import RunConflict, RunEnded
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
            None if by is None else Name().check("by", by),
            converter.encode(data, f"the data of the signal {name!r}"),
        )


def require_known(title: str, outline: str, name: str) -> None:
    """Raise `ConfigError` unless a step of `outline` waits for the signal `name`."""
    known = dict.fromkeys(signals_in(outline).values())
    if Name().check("a signal's name", name) in known:
        return
    if name in approvals_in(outline).values():
        raise ConfigError(f"{title}: {name!r} is an approval; answer it with approve or reject")
    raise ConfigError(f"{title} has no signal {name!r}; it has {', '.join(known) or 'none'}")


def send(store: SqlStore, job: str, signal: NewSignal, conn: Any) -> Steps[None]:
    """Store `signal` for the run `job`, in the transaction of `conn` if there is one."""
    conn = yield from connection_to_join(store, conn)
    if conn is None:
        yield store.call(partial(_commit, store, job, signal))
        return
    # On SQLite, the caller's transaction locks every run anyway.
    may_lock = store.engine == "sqlite"
    topic = journal.queue_of(job) if may_lock else messages.UNANNOUNCED
    operation = messages.send_signal(job, *signal, may_lock=may_lock).notifying(store, topic)
    result = operation.result(
        (yield from batch_in_transaction(store, conn, SCHEMAS, operation.statements))
    )
    # A worker writes a late signal to the journal, if the caller commits.
    if (yield from store.steps(partial(_is_late, store, job, signal, result))):
        raise _too_late(job, signal, result)


def _commit(store: SqlStore, job: str, signal: NewSignal) -> None:
    for schema in SCHEMAS:
        store.ensure(schema)
    operation = messages.send_signal(job, *signal, may_lock=True)
    result = operation.notifying(store, journal.queue_of(job)).run(store, TIMEOUT)
    if _is_late(store, job, signal, result):
        journal.receive_messages(store, job)
        raise _too_late(job, signal, result)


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
