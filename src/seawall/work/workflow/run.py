"""`Run`: the handle with which a user reads, waits for and manages one run of a workflow.

`Workflow.start` and `Workflow.get` return one, and `seawall runs` and the HTTP API use it too. A
handle holds only the run's id. Each method reads or changes the run in the store.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, Unpack

from seawall.core.audit import ActionKeywords, Actor, NewEntry, check_revision
from seawall.core.durations import SECOND, DurationLike, describe
from seawall.core.errors import SeawallError, TimeLimitExceeded
from seawall.core.settings import Choice
from seawall.core.waits import Steps, block, wait
from seawall.stores import audit_sql
from seawall.stores.base import TIMEOUT
from seawall.stores.joined import JoinedKeywords, call_joined
from seawall.stores.sql import SqlStore
from seawall.work.conversion import UNTYPED, Converter
from seawall.work.execution import without_slot
from seawall.work.ids import NAME, Id
from seawall.work.payloads import encode
from seawall.work.poll import max_wait, poll_until
from seawall.work.storage import plans, run_deletion, run_search, runs
from seawall.work.storage.schema import RUNS, is_used
from seawall.work.workflow import commands, descendants, journal, signals
from seawall.work.workflow.actions import moved_on, require_unchanged, revision_of
from seawall.work.workflow.base import BaseWorkflow
from seawall.work.workflow.entries import EntryEvent, RunStatus
from seawall.work.workflow.errors import RunConflict
from seawall.work.workflow.plan import last_step, signals_in
from seawall.work.workflow.records import HistoryEntry, RunRecord, record_of, steps_of_run
from seawall.work.workflow.state import JournalDraft, RunState

T = TypeVar("T")


class RunFailed(SeawallError):
    """A run ended without a result. `record` has its status, its errors and its history."""

    def __init__(self, message: str = "", *, record: RunRecord | None = None) -> None:
        super().__init__(message)
        self.record = record


class Run:
    """A handle on a run, to wait for it, signal it, cancel it or repair it.

    It needs only the store, and none of the workflow's code. Each action is written to the journal
    and the audit trail with `by` and `reason`, or returns false if it was done already. An action
    that is not possible in the run's state raises `RunConflict` and changes nothing. So does one
    whose `if_revision` is out of date: that error is also a `StateChanged`. With `conn`, an action
    commits or rolls back with that connection's transaction.

    A handle that comes from a `Workflow` converts data and results by their declared types. With
    any other, they are plain JSON.
    """

    __slots__ = ("_definition", "_job", "id", "store", "workflow")

    def __init__(
        self, store: SqlStore, workflow: str, id: str, definition: BaseWorkflow | None = None
    ) -> None:
        self._definition = definition
        self.store, self.workflow, self.id = store, workflow, id
        self._job = journal.job_of(workflow, id)

    @property
    def status(self) -> RunStatus:
        """The run's current status. This queries the store, so a coroutine uses `record_async`."""
        return block(self._joined(lambda run: run._status(TIMEOUT)))

    def record(self) -> RunRecord:
        """Read everything that the store has about the run, or raise `RunNotFound`."""
        return block(self._joined(Run._record))

    async def record_async(self) -> RunRecord:
        """Like `record`, for a coroutine."""
        return await wait(self._joined(Run._record))

    def history(self) -> list[HistoryEntry]:
        """Read the run's journal, oldest entry first."""
        return self.record().history

    def children(
        self, step: str | None = None, status: RunStatus | str | None = None
    ) -> list["Run"]:
        """Return the child runs and the items that this run has started, oldest first."""
        self._status(TIMEOUT)
        only = None if status is None else str(Choice(*RunStatus).check("status", status))
        step = None if step is None else NAME.check("step", step)
        plan = self._definition and self._definition.plan_version.plan
        known: dict[str, Any] = {each.name: each for each in plan.child_workflows} if plan else {}
        known[self.workflow] = self._definition
        found = map(journal.run_of, run_search.children_of(self.store, self._job, step, only))
        return [Run(self.store, workflow, id, known.get(workflow)) for workflow, id in found]

    async def children_async(
        self, step: str | None = None, status: RunStatus | str | None = None
    ) -> list["Run"]:
        """Like `children`, for a coroutine."""
        return await wait(self.store.steps(partial(self.children, step, status)))

    def wait(self, timeout: DurationLike | None = None) -> RunStatus:
        """Wait, through store outages, for `completed`, `compensated` or `needs_attention`.

        Raises `TimeoutError` after `timeout`, and the run goes on.
        """
        return block(self._wait(timeout))

    async def wait_async(self, timeout: DurationLike | None = None) -> RunStatus:
        """Like `wait`, for a coroutine."""
        return await wait(self._wait(timeout))

    def result(self, timeout: DurationLike | None = None) -> Any:
        """Wait like `wait`, and return the result of the last declared step that ran, or `None`.

        Raises `RunFailed` if the run was undone or needs attention.
        """
        return block(self._result(timeout))

    async def result_async(self, timeout: DurationLike | None = None) -> Any:
        """Like `result`, for a coroutine."""
        return await wait(self._result(timeout))

    def delete(self, **who: Unpack[JoinedKeywords]) -> None:
        """Delete a completed or compensated run, with its journal, tags, signals and children.

        Its id can then be used again. Any other run raises `RunConflict`.
        """
        block(self._joined(lambda run: run._delete(who), who.get("conn")))

    async def delete_async(self, **who: Unpack[JoinedKeywords]) -> None:
        """Like `delete`, for a coroutine."""
        await wait(self._joined(lambda run: run._delete(who), who.get("conn")))

    def signal(
        self,
        name: str,
        data: Any = None,
        *,
        key: Id | None = None,
        conn: Any = None,
        **who: Unpack[ActionKeywords],
    ) -> bool:
        """Send a signal to this run, as `Workflow.signal` does. Returns false for a used `key`."""
        return block(self._signal(name, data, key, conn, **who))

    async def signal_async(
        self,
        name: str,
        data: Any = None,
        *,
        key: Id | None = None,
        conn: Any = None,
        **who: Unpack[ActionKeywords],
    ) -> bool:
        """Like `signal`, for a coroutine."""
        return await wait(self._signal(name, data, key, conn, **who))

    def approve(self, approval: str, data: Any = None, **who: Unpack[JoinedKeywords]) -> bool:
        """Let the step that needs `approval` run, with `data` as its `ctx.signal`.

        An answer that comes early is kept for the step. One that no step can take any more raises
        `RunConflict`.
        """
        return block(self._answer("approve", approval, "granted", data, who))

    def reject(self, approval: str, data: Any = None, **who: Unpack[JoinedKeywords]) -> bool:
        """Refuse `approval`: the next alternative is tried or, with none, the step has failed."""
        return block(self._answer("reject", approval, "refused", data, who))

    def cancel(self, **who: Unpack[JoinedKeywords]) -> bool:
        """Stop and undo an unfinished run. A running step gets the workflow's `lease` to end."""
        return block(self._undo("cancel", who))

    def compensate(self, **who: Unpack[JoinedKeywords]) -> bool:
        """Like `cancel`, but also for a run that has completed."""
        return block(self._undo("compensate", who))

    def retry(self, **who: Unpack[JoinedKeywords]) -> bool:
        """For a run that needs attention: give whatever is stuck a new set of attempts."""
        return block(self._retry(who))

    def resolve(self, *, result: Any = None, **who: Unpack[JoinedKeywords]) -> bool:
        """For a run that needs attention: record that the stuck work was done by hand, and go on.

        `result` becomes the result of a stuck step.
        """
        return block(self._resolve(result, who))

    async def approve_async(
        self, approval: str, data: Any = None, **who: Unpack[JoinedKeywords]
    ) -> bool:
        """Like `approve`, for a coroutine."""
        return await wait(self._answer("approve", approval, "granted", data, who))

    async def reject_async(
        self, approval: str, data: Any = None, **who: Unpack[JoinedKeywords]
    ) -> bool:
        """Like `reject`, for a coroutine."""
        return await wait(self._answer("reject", approval, "refused", data, who))

    async def cancel_async(self, **who: Unpack[JoinedKeywords]) -> bool:
        """Like `cancel`, for a coroutine."""
        return await wait(self._undo("cancel", who))

    async def compensate_async(self, **who: Unpack[JoinedKeywords]) -> bool:
        """Like `compensate`, for a coroutine."""
        return await wait(self._undo("compensate", who))

    async def retry_async(self, **who: Unpack[JoinedKeywords]) -> bool:
        """Like `retry`, for a coroutine."""
        return await wait(self._retry(who))

    async def resolve_async(self, *, result: Any = None, **who: Unpack[JoinedKeywords]) -> bool:
        """Like `resolve`, for a coroutine."""
        return await wait(self._resolve(result, who))

    def _joined(self, action: Callable[["Run"], T], conn: Any = None) -> Steps[T]:
        """Call `action` with a handle that is in the caller's transaction, if there is one.

        A write locks the run until the caller commits, so no pivot starts after a `cancel`.
        """
        return call_joined(
            self.store,
            lambda store: action(Run(store, self.workflow, self.id, self._definition)),
            conn,
        )

    def _record(self) -> RunRecord:
        stored = journal.require(self.store, self._job)
        return record_of(self.workflow, self.id, *self._plan(), stored.entries, stored.now)

    def _signal(
        self,
        name: str,
        data: Any,
        key: Id | None,
        conn: Any,
        *,
        by: str | None = None,
        reason: str | None = None,
        if_revision: str | None = None,
    ) -> Steps[bool]:
        # With its own code, the run need not be committed yet: it may be in `conn`'s transaction.
        plan = self._definition and self._definition.plan_version.plan
        if not (plan and name in signals_in(plan.outline).values()):
            _, outline = yield self.store.call(self._plan)
            signals.require_known(self._title, outline, name)
        signal = signals.NewSignal.checked(name, data, self._converter(name), key, by)
        return (yield from signals.send(self.store, self._job, signal, conn, reason, if_revision))

    def _converter(self, signal: str) -> Converter:
        return UNTYPED if self._definition is None else self._definition.signal_converter(signal)

    def _delete(self, who: JoinedKeywords) -> None:
        store, (entry, revision) = self.store, self._entry("delete", {}, **who)
        if not is_used(store, RUNS, TIMEOUT):
            raise journal.not_found(self._job)
        if run_deletion.delete(store, self._job, revision, entry):
            return
        if revision is not None:
            state = RunState.of(journal.require(store, self._job).entries)
            if revision != revision_of(state):
                raise moved_on(state)
        if (found := run_deletion.status_and_parent(store, self._job)) is None:
            raise journal.not_found(self._job)
        status, parent = found
        if parent:
            why = "it is a child of run {1!r} of workflow {0!r}, and is deleted with that run"
            why = why.format(*journal.run_of(parent))
        elif status in (RunStatus.COMPLETED, RunStatus.COMPENSATED):
            why = "a worker still has to handle a late signal or a late result; try again later"
        else:
            why = f"it is {status}. Only a completed or compensated run can be deleted"
        raise RunConflict(f"cannot delete {self._title}: {why}")

    def _undo(self, verb: str, who: JoinedKeywords) -> Steps[bool]:
        decide = partial(commands.cancel, even_if_completed=verb == "compensate")
        return self._joined(lambda run: run._command(verb, who, decide), who.get("conn"))

    def _retry(self, who: JoinedKeywords) -> Steps[bool]:
        return self._joined(lambda run: run._command("retry", who, commands.retry), who.get("conn"))

    def _resolve(self, result: Any, who: JoinedKeywords) -> Steps[bool]:
        decide = partial(commands.resolve, result=json.loads(encode(result, "result")))
        return self._joined(lambda run: run._command("resolve", who, decide), who.get("conn"))

    def _answer(
        self, verb: str, approval: str, event: EntryEvent, data: Any, who: JoinedKeywords
    ) -> Steps[bool]:
        return self._joined(
            lambda run: run._write_answer(verb, approval, event, data, who), who.get("conn")
        )

    def _write_answer(
        self, verb: str, approval: str, event: EntryEvent, data: Any, who: JoinedKeywords
    ) -> bool:
        outline, converter = self._plan()[1], self._converter(approval)
        if data is not None:
            data = converter.dump(data, f"the data of the approval {approval!r}")

        def decide(draft: JournalDraft, reason: str | None) -> None:
            commands.answer(draft, outline, approval, event, reason, data, converter)

        return self._command(verb, who, decide, approval)

    def _command(
        self,
        verb: str,
        who: JoinedKeywords,
        decide: Callable[[JournalDraft, str | None], None],
        approval: str = "",
    ) -> bool:
        """Write the entries that `decide` adds, with an audit entry. Returns whether it added any.

        If a worker writes to the journal first, `decide` is called again with the new state.
        """
        entry, revision = self._entry(verb, {"approval": approval} if approval else {}, **who)
        for stored, state in journal.latest_states(self.store, self._job):
            require_unchanged(stored.entries, state, revision, verb, approval)
            draft = JournalDraft(state, stored.now, who.get("by"))
            try:
                decide(draft, who.get("reason"))
            except RunConflict as conflict:
                raise RunConflict(f"cannot {verb} {self._title}: {conflict}") from None
            self.store.ensure(audit_sql.SCHEMA)
            if verb in ("cancel", "compensate") and state.children:
                if descendants.append_cancel(self.store, self._job, draft, entry):
                    break
            elif not draft.entries or journal.append_draft(self.store, self._job, draft, entry):
                break
        return bool(draft.entries)

    def _entry(
        self,
        verb: str,
        details: dict[str, str],
        *,
        by: str | None = None,
        reason: str | None = None,
        if_revision: str | None = None,
        conn: Any = None,
        **unknown: object,
    ) -> tuple[NewEntry, str | None]:
        """Check an action's keywords. Returns its audit entry and its `if_revision`."""
        if unknown:
            raise TypeError(
                f"{verb} takes by=, reason=, if_revision= and conn=, but not {min(unknown)}="
            )
        actor = Actor.checked(None if by is None else NAME.check("by", by), reason)
        entry = NewEntry(actor, verb, "run", self.workflow, self.id, details)
        return entry, check_revision(if_revision)

    @property
    def _title(self) -> str:
        return f"run {self.id!r} of workflow {self.workflow!r}"

    def _status(self, timeout: int) -> RunStatus:
        store = self.store
        status = runs.status(store, self._job, timeout) if is_used(store, RUNS, timeout) else None
        if status is None:
            raise journal.not_found(self._job)
        return RunStatus(status)

    def _plan(self) -> tuple[int, str]:
        """Return the run's version and outline, or raise `RunNotFound`."""
        if (plan := stored_plan(self.store, self._job)) is None:
            raise journal.not_found(self._job)
        return plan

    def _wait(self, timeout: DurationLike | None) -> Steps[RunStatus]:
        limit = max_wait(timeout)
        status = yield from without_slot(
            poll_until(self.store, self._status, lambda each: each.is_final, limit)
        )
        if not status.is_final:
            raise TimeLimitExceeded(
                f"{self._title} is still {status} after {describe(limit)}",
                policy=self.workflow,
                limit=limit / SECOND,
            )
        return status

    def _result(self, timeout: DurationLike | None) -> Steps[Any]:
        yield from self._wait(timeout)
        return (yield self.store.call(self._read_result))

    def _read_result(self) -> Any:
        """Return the result of a run that has ended, or raise `RunFailed`."""
        entries, (version, outline) = journal.require(self.store, self._job).entries, self._plan()
        state = RunState.of(entries)
        if state.status is not RunStatus.COMPLETED:
            record = record_of(self.workflow, self.id, version, outline, entries)
            # The errors' text may hold a secret, so it stays in the record.
            raise RunFailed(f"{self._title} did not complete: it is {state.status}", record=record)
        if state.is_item:
            name = state.sources(steps_of_run(outline, state)).get(state.start["parent"]["step"])
        else:
            name = last_step(outline, state)
        if name is None:
            return None
        definition, result = self._definition, state.result_of(name)
        if definition is None or definition.plan_version.row[2:4] != (version, outline):
            return result
        return definition.plan_version.plan.for_run(state).load_result(name, result)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other._job == self._job

    def __hash__(self) -> int:
        return hash(self._job)

    def __repr__(self) -> str:
        return f"<Run {self.id!r} of workflow {self.workflow!r}>"


def stored_plan(store: SqlStore, job: str) -> tuple[int, str] | None:
    """Return the version and the outline of a run, if it exists."""
    return plans.plan_of(store, job) if is_used(store, RUNS, TIMEOUT) else None
