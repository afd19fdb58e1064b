"""What is written into a run from outside: by a person, a late agent or the supervisor.

These are decisions without I/O, and need none of the workflow's code. Each writes entries, or
nothing if what it asks is already so, or raises `RunConflict`.
"""

from collections.abc import Mapping
from typing import Any

from seawall.work.workflow.agent import StepOutcome
from seawall.work.workflow.entries import APPROVAL, RUN, UNDO, RunStatus
from seawall.work.workflow.errors import RunConflict
from seawall.work.workflow.state import JournalDraft


def answer(
    draft: JournalDraft, approvals: Mapping[str, str], approval: str, event: str, reason: str | None
) -> None:
    """Grant or refuse. `approvals` gives the approval that each step needs."""
    progress = draft.progress
    if approval not in approvals.values():
        known = ", ".join(dict.fromkeys(approvals.values())) or "none"
        raise RunConflict(f"it has no approval {approval!r}; it has {known}")
    if progress.cause is not None or progress.ended is RunStatus.COMPLETED:
        raise RunConflict(f"it is {progress.status}, so the approval {approval!r} is too late")
    asked = {name: each for name, each in progress.requests.items() if each.approval == approval}
    unanswered = [name for name, request in asked.items() if request.answer is None]
    in_time = [name for name in unanswered if (asked[name].until or draft.now + 1) > draft.now]
    data = {"approval": approval, "reason": reason}
    for name in in_time:
        draft.write(APPROVAL, event, name, **data)
    if in_time:
        return
    if approval in progress.early:
        given = progress.early[approval].event
    elif asked:
        given = [*asked.values()][-1].answer or "expired"
    else:
        draft.write(APPROVAL, event, **data)
        return
    if given != event:
        verb = "has" if given == "expired" else "was"
        raise RunConflict(f"the approval {approval!r} {verb} already {given}")
    # A second click must not count as the answer to a later step that uses the same name.
    if approval not in progress.early and len(asked) < [*approvals.values()].count(approval):
        raise RunConflict(f"the approval {approval!r} was already {given}, and not asked for again")


def cancel(draft: JournalDraft, reason: str | None, *, even_if_completed: bool) -> None:
    progress = draft.progress
    if progress.cause is not None:
        return
    if progress.committed:
        raise RunConflict("it has reached its pivot, and only moves forward")
    if progress.ended is RunStatus.COMPLETED and not even_if_completed:
        raise RunConflict("it has completed; compensate it to undo it")
    draft.write(RUN, "cancelled", reason=reason)


def retry(draft: JournalDraft, reason: str | None) -> None:
    _require_attention(draft)
    draft.write(RUN, "retried", reason=reason)


def resolve(draft: JournalDraft, reason: str | None, result: Any) -> None:
    _require_attention(draft)
    steps = {step for subject, _, step in draft.progress.stuck if subject != UNDO}
    if result is not None and len(steps) != 1:
        raise RunConflict(f"a result needs one step that is stuck, and it has {len(steps)}")
    draft.write(RUN, "resolved", reason=reason, result=result)


def _require_attention(draft: JournalDraft) -> None:
    if draft.progress.ended is not RunStatus.NEEDS_ATTENTION:
        raise RunConflict(f"it is {draft.progress.status}, and does not need attention")


def record_late_outcome(draft: JournalDraft, outcome: StepOutcome, nonce: str) -> None:
    """Keep an outcome that no scheduler has taken. The step's undo, if begun, starts over."""
    progress, action = draft.progress, outcome.action
    # After a run's retention, another may have taken its id.
    if progress.start["nonce"] != nonce:
        return
    effort = progress.running.get((action.subject, action.name))
    if effort is not None and effort.fence == outcome.fence:
        draft.write(action.subject, "interrupted", action.name)
    if progress.gave_up_on(action.subject, action.name, outcome.fence):
        kept = {key: outcome.data[key] for key in ("result", "error") if key in outcome.data}
        if "ran" in outcome.data:
            kept["result"] = None
        draft.write(action.subject, "late", action.name, fence=outcome.fence, **kept)


def revoke_claim(draft: JournalDraft, worker: str, lapsed: bool, *, stand_in: bool = False) -> None:
    """The supervisor's verdict on a run whose worker is silent, or does not end an overdue step.

    It closes every running attempt. Whether each is retried or the run is undone follows from the
    attempts that are left, when the next scheduler takes its first turn.
    """
    why = "died, froze or lost the store" if lapsed else "did not end an overdue step"
    reason = f"the worker {worker} {why}"
    if not lapsed:
        draft.time_out_overdue()
    for subject, name in list(draft.progress.running):
        draft.write(subject, "lost", name, error=reason)
    draft.write(RUN, "recovered", reason=reason, stand_in=stand_in)
