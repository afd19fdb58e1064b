"""Commands: changes to a workflow run that are made without holding a claim on the run.

A worker *claims* a run while it works on it. A command instead comes from a person (through `Run`),
from the supervisor, or from an attempt that ended after it had been recorded as timed out or lost.
They do no I/O, and need none of the workflow's code.

A command adds entries to a `JournalDraft`, which its caller then stores. It adds nothing if the run
is already in the requested state. It raises `RunConflict` if the run's state does not allow it.

`state.cause` is the reason why a run is being undone, or `None` if it is not being undone.
"""

from typing import Any

from seawall.work.conversion import UNTYPED, Converter
from seawall.work.workflow.agent import StepOutcome
from seawall.work.workflow.entries import (
    APPROVAL,
    CHILDREN,
    CONDITION,
    RUN,
    STEP,
    UNDO,
    EntryData,
    EntryEvent,
    RunStatus,
)
from seawall.work.workflow.errors import RunConflict
from seawall.work.workflow.plan import approvals_in, steps_in
from seawall.work.workflow.state import JournalDraft, RunState

_PARENT_CAUSE = "its parent is being undone: "


def answer(
    draft: JournalDraft,
    outline: str,
    approval: str,
    event: EntryEvent,
    reason: str | None,
    data: Any = None,
    converter: Converter = UNTYPED,
) -> None:
    """Grant or refuse `approval`, as `event` says. `outline` is that of the run's plan.

    If no step has asked for the approval yet, the answer is kept for the next that does.
    `data` is JSON, and `converter` compares it with that of an earlier answer.
    """
    state, approvals = draft.state, approvals_in(outline)
    if approval not in approvals.values():
        known = ", ".join(dict.fromkeys(approvals.values())) or "none"
        raise RunConflict(f"it has no approval {approval!r}; it has {known}")
    if state.cause is not None or state.ended is RunStatus.COMPLETED:
        raise RunConflict(f"it is {state.status}, so the approval {approval!r} is too late")
    if follows_parent(state):
        raise RunConflict(f"its parent is being undone, so the approval {approval!r} is too late")
    requests, kept = state.waits.requests, state.waits.kept
    asked = {name: each for name, each in requests.items() if each.signal == approval}
    in_time = [name for name, request in asked.items() if request.is_open(draft.now)]
    fields: EntryData = {"approval": approval, "reason": reason}
    if data is not None:
        fields["data"] = data
    for name in in_time:
        draft.write(APPROVAL, event, name, **fields)
    if in_time:
        return
    may_ask = any(approvals[name] == approval for name in _may_ask(state, outline))
    if not (asked or may_ask):
        raise RunConflict(
            f"no step that is left needs the approval {approval!r}, so the answer has no effect"
        )
    if not (approval in kept or asked):
        draft.write(APPROVAL, event, **fields)
        return
    last = kept[approval][0] if approval in kept else [*asked.values()][-1].answer
    earlier = "expired" if last is None else last.event
    if earlier != event:
        verb = "has" if earlier == "expired" else "was"
        raise RunConflict(f"the approval {approval!r} {verb} already {earlier}")
    where = None if last is None or data is None else converter.compare(last.data, data)
    if where is not None:
        raise RunConflict(
            f"the approval {approval!r} was already {earlier}, with other data{where}"
        )
    # A repeated answer must not count as the answer to a later step that uses the same name.
    if approval not in kept and may_ask:
        raise RunConflict(
            f"the approval {approval!r} was already {earlier}, and not asked for again"
        )


def _may_ask(state: RunState, outline: str) -> list[str]:
    """Return the options that have not asked for their approval, and still can."""
    if state.is_item:  # Its parent has asked for all the items.
        return []
    step_of = steps_in(outline)
    ended = set(state.sources(step_of))
    for (subject, step), step_state in state.step_states.items():
        if subject == CONDITION and step_state.result is False:
            ended.add(step)
    unasked = [name for name in approvals_in(outline) if name not in state.waits.requests]
    return [name for name in unasked if step_of[name] not in ended]


def cancel(draft: JournalDraft, reason: str | None, *, even_if_completed: bool) -> None:
    """Start to undo the run, unless it has reached its pivot: a step that forbids undoing."""
    state = draft.state
    if state.cause is not None:
        return
    if (why := why_not_undo(state, even_if_completed=even_if_completed)) is not None:
        raise RunConflict(why)
    draft.write(RUN, "cancelled", reason=reason)


def cancel_for_parent(draft: JournalDraft, parent_cause: str) -> None:
    """Start to undo a child run, because its parent is being undone for `parent_cause`."""
    draft.write(RUN, "cancelled", cause=_PARENT_CAUSE + parent_cause.removeprefix(_PARENT_CAUSE))


def tell_of_cancel(draft: JournalDraft, parent_cause: str) -> None:
    """Tell an unfinished child run that its parent is being undone, ahead of the parent's worker.

    One that needs attention is cancelled by its own worker, which first takes any `retry` or
    `resolve` that the parent has sent. So is one whose pivot turns out not to have happened.
    """
    state = draft.state
    if state.cause is not None or state.ended is RunStatus.COMPLETED:
        return
    if state.parent_cause is None:
        # It keeps its number, because the parent has not counted this command.
        draft.write(RUN, "told", command="undo", number=state.command, cause=parent_cause)
    if state.ended is None and follows_parent(state):
        cancel_for_parent(draft, parent_cause)


def follows_parent(state: RunState) -> bool:
    """Whether the run's parent is being undone, and no pivot keeps the run from being undone."""
    if state.parent_cause is None or state.committed:
        return False
    return not any(each.doubt and not each.undoable for each in state.pivots.values())


def why_not_undo(state: RunState, *, even_if_completed: bool) -> str | None:
    """Return why a person may not start to undo the run, or `None` if they may."""
    if state.committed:
        return "it has reached its pivot, and only moves forward"
    if state.has_completed and (parent := state.start.get("parent")):
        return (
            f"it has completed a step of run {parent['id']!r} of workflow {parent['workflow']!r}; "
            "cancel or compensate that run to undo it"
        )
    if state.ended is RunStatus.COMPLETED and not even_if_completed:
        return "it has completed; compensate it to undo it"
    return None


def retry(draft: JournalDraft, reason: str | None) -> None:
    """Give each stuck step or undo a new set of attempts."""
    _require_attention(draft)
    draft.write(RUN, "retried", reason=reason)


def resolve(draft: JournalDraft, reason: str | None, result: Any) -> None:
    """Record that a person has manually done the work of each stuck step or undo."""
    _require_attention(draft)
    if result is not None and not takes_result(draft.state):
        count = len(stuck_steps(draft.state))
        raise RunConflict(f"a result needs one step that is stuck, and it has {count}")
    draft.write(RUN, "resolved", reason=reason, result=result)


def takes_result(state: RunState) -> bool:
    """Whether a person who resolves the run may give a result."""
    return len(stuck_steps(state)) == 1


def stuck_steps(state: RunState) -> set[str]:
    """Return the steps that are stuck themselves, and not in their undo."""
    undos = (UNDO,) if state.cause is None else (UNDO, CHILDREN)
    return {step for subject, _, step in state.stuck if subject not in undos}


def _require_attention(draft: JournalDraft) -> None:
    if draft.state.ended is not RunStatus.NEEDS_ATTENTION:
        raise RunConflict(f"it is {draft.state.status}, and does not need attention")


def record_late_outcome(draft: JournalDraft, outcome: StepOutcome, nonce: str) -> None:
    """Record an outcome that came after its attempt was recorded as ended.

    If the step's undo has begun, the undo starts again: the step may have taken effect after it.
    """
    state, action = draft.state, outcome.action
    # The run may have been deleted, and its id used again. `nonce` is different for each run.
    if state.start["nonce"] != nonce:
        return
    step_state = state.running.get((action.subject, action.name))
    if step_state is not None and step_state.fence == outcome.fence:
        draft.write(action.subject, "interrupted", action.name)
    if state.gave_up_on(action.subject, action.name, outcome.fence):
        kept: EntryData = {"fence": outcome.fence}
        if "result" in outcome.data or "ran" in outcome.data:
            kept["result"] = outcome.data.get("result")
        if "error" in outcome.data:
            kept["error"] = outcome.data["error"]
        draft.write(action.subject, "late", action.name, **kept)


def record_leftover_call(draft: JournalDraft, name: str, nonce: str) -> None:
    """Record the end of a call that the step `name` left running, as its own time limiter does.

    It matters only if the step's undo has begun. The undo then starts again.
    """
    if draft.state.start["nonce"] == nonce and (UNDO, name) in draft.state.step_states:
        draft.write(STEP, "late", name, leftover=True)


def revoke_claim(
    draft: JournalDraft, worker: str, expired: bool, *, stand_in: bool = False
) -> None:
    """Record that the supervisor takes the run from `worker`.

    With `expired`, the worker's lease has expired. Otherwise the worker did not end an overdue
    step. Every running attempt is closed. The next scheduler decides, from the attempts that are
    left, whether to retry them or to undo the run.

    `stand_in` is true if a worker that is not the elected supervisor does this in its place.
    """
    why = "died, froze or lost the store" if expired else "did not end an overdue step"
    reason = f"the worker {worker} {why}"
    for key, step_state in list(draft.state.running.items()):
        if not expired and step_state.due <= draft.now:
            draft.time_out(*key)
    for subject, name in list(draft.state.running):
        draft.write(subject, "lost", name, error=reason)
    draft.write(RUN, "recovered", reason=reason, stand_in=stand_in)
