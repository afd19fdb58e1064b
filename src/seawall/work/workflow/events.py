"""The events of workflows, which users receive with `workflow.subscribe`.

A worker emits each one after the database has recorded it. An event's `policy` is the workflow's
name, and `type` is its name in the HTTP API. `routine` marks an event that every successful run
emits.
"""

from dataclasses import dataclass

from seawall.core.events import Event


@dataclass(frozen=True)
class RunCompleted(Event):
    """Every step of a run is done."""

    kind, type, routine = "workflow", "RUN_COMPLETED", True
    run_id: str


@dataclass(frozen=True)
class RunCompensating(Event):
    """A run began to be undone, because of `cause`."""

    kind, type = "workflow", "RUN_COMPENSATING"
    run_id: str
    cause: str


@dataclass(frozen=True)
class RunCompensated(Event):
    """Every step that a run had started is undone."""

    kind, type = "workflow", "RUN_COMPENSATED"
    run_id: str


@dataclass(frozen=True)
class RunNeedsAttention(Event):
    """A run can neither continue nor be undone, so a person must act.

    `errors` has the reason why it was being undone, if any, and then whatever gave up.
    """

    kind, type = "workflow", "RUN_NEEDS_ATTENTION"
    run_id: str
    errors: tuple[str, ...]


@dataclass(frozen=True)
class RunRecovered(Event):
    """This worker took over a run that the supervisor had taken from another, for `reason`."""

    kind, type = "workflow", "RUN_RECOVERED"
    run_id: str
    reason: str


@dataclass(frozen=True)
class RunsStranded(Event):
    """Runs of `version` are ready, and no worker has that version."""

    kind, type = "workflow", "RUNS_STRANDED"
    version: int


@dataclass(frozen=True)
class ApprovalRequested(Event):
    """`step` waits for `approval`, for up to `timeout` seconds."""

    kind, type = "workflow", "APPROVAL_REQUESTED"
    run_id: str
    step: str
    approval: str
    timeout: float | None


@dataclass(frozen=True)
class SignalUnused(Event):
    """A run has a `signal` that no step will take, because the run has ended or is being undone.

    It may also be an approval that was rejected before any step asked for it.
    """

    kind, type = "workflow", "SIGNAL_UNUSED"
    run_id: str
    signal: str


@dataclass(frozen=True)
class StepSucceeded(Event):
    """An attempt succeeded. `phase` is `step`, `undo`, `condition`, `delay` or `items`."""

    kind, type, routine = "workflow", "STEP_SUCCEEDED", True
    run_id: str
    step: str
    phase: str


@dataclass(frozen=True)
class StepFailed(Event):
    """An attempt raised or timed out, as the text `error` says. Another may follow."""

    kind, type = "workflow", "STEP_FAILED"
    run_id: str
    step: str
    phase: str
    error: str


@dataclass(frozen=True)
class StepLate(Event):
    """An abandoned attempt ended after all. Its result is in the journal, and is not used."""

    kind, type = "workflow", "STEP_LATE"
    run_id: str
    step: str
    phase: str
