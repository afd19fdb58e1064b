"""The errors that `Workflow` and `Run` raise to their users."""

from seawall.core.audit import StateChanged
from seawall.core.errors import ConfigError, SeawallError
from seawall.work.workflow.entries import RunStatus


class RunNotFound(SeawallError, LookupError):
    """The store has no such run, or its retention has ended."""


class RunConflict(SeawallError):
    """The request is not possible in the run's current state. Nothing was changed."""


class RunChanged(RunConflict, StateChanged):
    """An action was rejected, because the run has changed since `if_revision`."""


class WorkflowChanged(ConfigError):
    """The store has runs of this workflow and version, but with other steps."""


class RunEnded(SeawallError):
    """A signal came for a run that has ended or is being undone, so no step will take it.

    The signal is in the run's journal. `status` is the run's.
    """

    def __init__(self, message: str = "", *, status: RunStatus | None = None) -> None:
        super().__init__(message)
        self.status = status
