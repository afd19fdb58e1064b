"""The errors of workflows."""

from seawall.core.errors import ConfigError, SeawallError


class RunNotFound(SeawallError, LookupError):
    """The store has no such run, or its retention has ended."""


class RunConflict(SeawallError):
    """The request is not possible in the run's current state. Nothing was changed."""


class WorkflowChanged(ConfigError):
    """The store has runs of this workflow and version, but with other steps."""
