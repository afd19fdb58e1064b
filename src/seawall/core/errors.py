"""The errors that seawall raises.

Each takes its message as the only positional argument and keeps the rest in attributes, which is
the shape that `pickle` restores without help.
"""

from typing import Any


class SeawallError(Exception):
    """The base of every error that seawall itself raises."""


class ConfigError(SeawallError, ValueError):
    """A setting, a configuration source or an argument is not valid."""


class MissingExtra(SeawallError, ImportError):
    """A feature needs a package that comes with one of seawall's extras."""


class StoreUnavailable(SeawallError):
    """The store cannot be reached or cannot do what was asked."""

    #: Whether waiting may help. `seawall.is_transient` reads it.
    transient = True


class PermanentError(SeawallError):
    """Raise this, or a subclass, for a failure that another attempt cannot mend."""


class Rejected(SeawallError):
    """A policy refused a call, so the call did not run.

    `policy` is the name of the policy. `retry_after` is the number of seconds after which it
    would accept the call, or `None` if it cannot tell.
    """

    def __init__(
        self, message: str = "", *, policy: str = "", retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.policy = policy
        self.retry_after = retry_after


class CallNotPermitted(Rejected):
    """A circuit breaker is open, or has handed out all of its half-open probes."""


class RequestNotPermitted(Rejected):
    """A rate limiter has no permit within its timeout."""


class BulkheadFull(Rejected):
    """As many calls are running as a bulkhead, a pool or a time limiter allows."""


class QueueFull(Rejected):
    """A queue holds as many jobs as its `max_depth` allows."""


class TimeLimitExceeded(SeawallError, TimeoutError):
    """A call took longer than the `limit`, in seconds, of the time limiter named `policy`.

    `abandoned` is the future of the work, if it could not be stopped and may still be running.
    """

    # A slot, so that pickling leaves the future behind.
    __slots__ = ("abandoned",)

    def __init__(self, message: str = "", *, policy: str = "", limit: float | None = None) -> None:
        super().__init__(message)
        self.policy = policy
        self.limit = limit
        self.abandoned: Any = None


class MaxRetriesExceeded(SeawallError):
    """Every attempt was used, and the last `result` still matched the retry's result predicate."""

    def __init__(
        self, message: str = "", *, policy: str = "", attempts: int = 0, result: Any = None
    ) -> None:
        super().__init__(message)
        self.policy = policy
        self.attempts = attempts
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        # The result is often an open response, which would make the error unpicklable.
        return type(self), self.args, {**vars(self), "result": None}


# Tracebacks and stored errors then show the name that users import.
for _error in (SeawallError, *SeawallError.__subclasses__(), *Rejected.__subclasses__()):
    _error.__module__ = "seawall"
