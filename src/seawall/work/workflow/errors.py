"""The errors of workflows."""

from seawall.core.errors import ConfigError, SeawallError


class RunNotFound(SeawallError, LookupError):
    """The store has no such run, or its retention has ended."""


class RunConflict(SeawallError):
    """What was asked does not fit the state of the run. Nothing was changed."""


class WorkflowChanged(ConfigError):
    """The store has runs of this workflow and version, but with other steps."""
