"""Writes the journal entries that start, cancel and undo a run's children. It does no I/O.

`Decision` (`decider.py`) calls these functions, and `outbox.py` turns the entries into new runs and
messages. A parent sends *commands* to its children, and a child sends *reports* of its status. The
cost depends on how many children change, and not on how many there are.
"""

from itertools import islice

from seawall.work.workflow.children import Children, ChildStatus
from seawall.work.workflow.entries import CHILDREN, RUN, STEP, RunStatus
from seawall.work.workflow.plan import ChildSpec, Plan
from seawall.work.workflow.state import JournalDraft, RunState

#: Ends the error about a child for which only `resolve` helps.
PAST_PIVOT = "is past its pivot, and cannot be undone"
_MAX_DESCRIBED = 3
_MAX_ERROR_LENGTH = 2000


def follow_up(draft: JournalDraft, plan: Plan) -> None:
    """Pass a person's commands on, and finish each step whose children have all completed."""
    state = draft.state
    for name, children in state.children.items():
        if children.pending is not None:
            command, result = children.pending
            numbers = children.stuck
            draft.write(CHILDREN, "told", name, command=command, numbers=numbers, result=result)
        if children.is_complete and (STEP, name) not in state.step_states and not state.cause:
            draft.write(CHILDREN, "succeeded", name, each=plan.child_specs[name].each)


def start(draft: JournalDraft, name: str, spec: ChildSpec) -> None:
    """Start as many children of the step `name` as its `max_running` allows."""
    children = draft.state.children[name]
    first, count = len(children.started), min(children.unstarted, _free(children, spec))
    if count > 0:
        draft.write(CHILDREN, "started", name, numbers=list(range(first, first + count)))


def cancel_unfinished(draft: JournalDraft) -> None:
    """Tell every child that is still going forward to stop and undo itself."""
    for name, children in draft.state.children.items():
        forward = children.having(ChildStatus.RUNNING, ChildStatus.STUCK)
        if numbers := [each for each in forward if not children.started[each].is_cancelled]:
            draft.write(CHILDREN, "told", name, command="undo", numbers=numbers)


def undo_completed(draft: JournalDraft, name: str, spec: ChildSpec) -> None:
    """Tell completed children to undo themselves, latest first, as `max_running` allows."""
    children = draft.state.children[name]
    completed = reversed(children.by_status[ChildStatus.COMPLETED])
    if numbers := list(islice(completed, _free(children, spec))):
        draft.write(CHILDREN, "told", name, command="undo", numbers=numbers)


def forbids_undo(children: Children) -> bool:
    """Whether a child is past its pivot or may be, so that its parent must not be undone."""
    return bool(children.past_pivot or children.count(ChildStatus.STUCK))


def report(draft: JournalDraft) -> None:
    """In a child run: write a report, if its status has changed or a command needs an answer."""
    state = draft.state
    status, past_pivot = _status_of(state), state.past_pivot
    if state.reported == (status, past_pivot, state.command):
        return
    if past_pivot:
        draft.write(RUN, "reported", status=status.value, past_pivot=True)
    else:
        draft.write(RUN, "reported", status=status.value)


def describe(state: RunState, name: str, spec: ChildSpec, numbers: list[int]) -> str:
    """Return what is wrong with these children of the step `name`."""
    children, parts = state.children[name], []
    for number in sorted(numbers)[:_MAX_DESCRIBED]:
        child = children.started[number]
        if spec.workflow is None:
            who = f"item {child.index}"
        else:
            who = f"run {state.child_id(name, number)!r} of {spec.workflow.name!r}"
        why = "; ".join(child.errors)[:_MAX_ERROR_LENGTH]
        if child.status is ChildStatus.COMPLETED:
            parts.append(f"{who} {PAST_PIVOT}")
        elif child.status in (ChildStatus.STUCK, ChildStatus.STUCK_UNDOING):
            parts.append(f"{who} needs attention: {why}")
        else:
            parts.append(f"{who} failed: {why}")
    if len(numbers) > _MAX_DESCRIBED:
        parts.append(f"and {len(numbers) - _MAX_DESCRIBED} more")
    return f"step {name!r}: " + "; ".join(parts)


def _free(children: Children, spec: ChildSpec) -> int:
    """Return how many more children may run, or be undone, at the same time."""
    return max(spec.max_running - children.active, 0)


def _status_of(state: RunState) -> ChildStatus:
    if state.ended is RunStatus.NEEDS_ATTENTION and state.cause is not None:
        return ChildStatus.STUCK_UNDOING
    if state.ended is not None:
        return ChildStatus(state.ended.value)
    return ChildStatus.RUNNING if state.cause is None else ChildStatus.UNDOING
