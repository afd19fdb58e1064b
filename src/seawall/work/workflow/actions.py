"""Lists what a person can do to a run, and checks that the run has not changed since they looked.

`Run` and the HTTP API use this, so that two operators do not act on the same problem twice.

A run's *revision* is a position in its journal. An action that names one is rejected only if a
later entry matters to that action. Otherwise nobody could cancel a busy run. This file does no I/O.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from seawall.core.audit.conditions import who_and_why
from seawall.core.durations import SECOND
from seawall.work.workflow import commands
from seawall.work.workflow.entries import APPROVAL, CHILDREN, RUN, SIGNAL, JournalEntry, RunStatus
from seawall.work.workflow.errors import RunChanged
from seawall.work.workflow.state import RunState

_BOOKKEEPING = ("started", "recovered", "reported")
# The events that people cause, and how a message names each.
_ALREADY = {
    "granted": "answered",
    "refused": "answered",
    "received": "sent",
    **{event: event for event in ("cancelled", "retried", "resolved")},
}


@dataclass(frozen=True, slots=True)
class RunAction:
    """An action that applies to a run now. `action` is the name of a method of `Run`.

    `name` is the approval or the signal. `steps` are the steps that wait for it, or that are stuck.
    `takes_result` says whether `resolve` accepts a result. `undos` are those of `steps` whose undo
    is stuck, and not the step itself.
    """

    action: str
    name: str | None = None
    steps: list[str] = field(default_factory=list)
    takes_result: bool = False
    undos: list[str] = field(default_factory=list)


def applicable(state: RunState, now: int) -> list[RunAction]:
    """Return the actions that would change the run. The actions themselves use the same tests.

    An answer or a signal for a step that does not wait yet is accepted too, but is not listed.
    """
    actions: list[RunAction] = []
    waiting: dict[tuple[str, str], list[str]] = {}
    if state.cause is None and state.ended is not RunStatus.COMPLETED:
        for step, wait in state.waits.requests.items():
            if wait.is_open(now):
                waiting.setdefault((wait.subject, wait.signal), []).append(step)
    for (subject, name), steps in waiting.items():
        verbs = ("approve", "reject") if subject == APPROVAL else ("signal",)
        actions += [RunAction(verb, name, steps) for verb in verbs]
    if state.ended is RunStatus.NEEDS_ATTENTION:
        stuck = list(dict.fromkeys(step for _, _, step in state.stuck))
        undos = [step for step in stuck if step not in commands.stuck_steps(state)]
        takes_result = commands.takes_result(state)
        actions += [
            RunAction("retry", steps=stuck, undos=undos),
            RunAction("resolve", steps=stuck, takes_result=takes_result, undos=undos),
        ]
    if state.cause is None:
        # The two do the same to an unfinished run, so only one is listed.
        is_completed = state.ended is RunStatus.COMPLETED
        if commands.why_not_undo(state, even_if_completed=is_completed) is None:
            actions.append(RunAction("compensate" if is_completed else "cancel"))
    if state.ended in (RunStatus.COMPLETED, RunStatus.COMPENSATED) and "parent" not in state.start:
        actions.append(RunAction("delete"))
    return actions


def revision_of(state: RunState) -> str:
    """Return the run's revision. It includes a time, because a run's id can be used again."""
    return f"{state.length}-{state.latest}"


def while_in(revision: str, statuses: Iterable[RunStatus]) -> str:
    """Return a revision that also requires the run to still have one of `statuses`."""
    return ":".join([revision, *statuses])


def require_unchanged(
    entries: Sequence[JournalEntry], state: RunState, revision: str | None, action: str, name: str
) -> None:
    """Raise `RunChanged` if an entry after `revision` matters to `action`.

    `entries` is the whole journal. `name` is the approval or the signal, if the action has one.
    """
    if revision is None:
        return
    revision, *statuses = revision.split(":")
    position, _, at = revision.partition("-")
    length = int(position) if position.isascii() and position.isdecimal() else 0
    if not 0 < length <= len(entries) or str(entries[length - 1].at) != at:
        raise RunChanged(f"Already changed: the run is {state.status}, and has no such revision")
    changes = [each for each in entries[length:] if _matters(each, action, name)]
    if not changes and (not statuses or state.status in statuses):
        return
    # A cancellation that has a cause of its own comes from the run's parent.
    by_people = [it for it in changes if it.event in _ALREADY and "cause" not in it.data]
    if not by_people:
        raise moved_on(state)
    entry = by_people[0]
    subject = entry.data.get("approval") or entry.data.get("signal")
    what = "the run" if subject is None else f"the {entry.subject} {subject!r}"
    who = who_and_why(entry.by, entry.data.get("reason"), entry.at / SECOND)
    raise RunChanged(f"Already {_ALREADY[entry.event]}: {what} was {entry.event}{who}")


def moved_on(state: RunState) -> RunChanged:
    """Return the error for a run that a worker has changed since the action's revision."""
    return RunChanged(f"Already changed: the run has moved on, and is {state.status} now")


def _matters(entry: JournalEntry, action: str, name: str) -> bool:
    """Whether `entry` could change a person's mind about `action`."""
    if entry.subject == RUN:
        return entry.event not in _BOOKKEEPING
    if entry.subject in (APPROVAL, SIGNAL):
        if name:
            return name in (entry.data.get("approval"), entry.data.get("signal"))
        return action in ("cancel", "compensate") and entry.event != "requested"
    # These two act on whatever is stuck, which a child's report or a late result changes.
    return action in ("retry", "resolve") and (entry.subject == CHILDREN or entry.event == "late")
