"""The errors that several packages of seawall use. Users import them from `seawall`.

Each error takes one positional argument, and keeps other data in attributes, so that `pickle` can
restore it. That argument is the message, except in `Later`.
"""

from datetime import datetime
from typing import Any

from seawall.core.durations import SECOND, DurationLike, to_nanos


class SeawallError(Exception):
    """The base of seawall's errors. Misuse of its API may also raise a plain `TypeError`."""


class ConfigError(SeawallError, ValueError):
    """A setting, a configuration source or an argument is not valid."""


class MissingExtra(SeawallError, ImportError):
    """A feature needs an optional package that is not installed."""


class StoreUnavailable(SeawallError):
    """The store cannot be reached or cannot do what was asked."""

    #: Whether a retry may help. `seawall.is_transient` reads it.
    transient = True


class PermanentError(SeawallError):
    """Raise this, or a subclass, for a failure that a retry cannot fix."""


class Later(SeawallError):
    """Raise this in a job or a step to run it again later. It does not count as an attempt.

    `when` is a duration, or a datetime with a time zone. A time in the past means at once.
    """

    def __init__(self, when: DurationLike | datetime) -> None:
        super().__init__(when)
        try:
            if isinstance(when, datetime) and when.utcoffset() is not None:
                self.when: float | datetime = when
            else:
                self.when = max(to_nanos(when), 0) / SECOND
        except ValueError:
            raise ConfigError(
                f"Later takes a duration such as '10s', or a datetime with a time zone, "
                f"not {when!r:.80}"
            ) from None

    def seconds_from(self, now: float) -> float:
        """Return the seconds to wait, if the Unix time is `now`."""
        return max(self.when.timestamp() - now, 0) if isinstance(self.when, datetime) else self.when


class Rejected(SeawallError):
    """A policy rejected a call, so the call did not run.

    `policy` is the name of the policy. `retry_after` is the number of seconds after which the
    policy would admit the call, or `None` if that is unknown. If a shared policy rejected the call
    because its store did not answer, `__cause__` is a `StoreUnavailable`.
    """

    def __init__(
        self, message: str = "", *, policy: str = "", retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.policy = policy
        self.retry_after = retry_after


class CallNotPermitted(Rejected):
    """A circuit breaker is open, or is half-open and has no trial calls left."""


class RequestNotPermitted(Rejected):
    """A rate limiter has no permit within its timeout."""


class BulkheadFull(Rejected):
    """A bulkhead, a pool or a time limiter already runs as many calls as it allows."""


class QueueFull(Rejected):
    """A queue already holds as many jobs as its `max_depth` allows."""


class TimeLimitExceeded(SeawallError, TimeoutError):
    """A call took longer than the `limit`, in seconds, of the time limiter named `policy`.

    `abandoned` is the future of the work, if it could not be stopped and may still be running.
    """

    # A slot, so that the future is not pickled.
    __slots__ = ("abandoned",)

    def __init__(self, message: str = "", *, policy: str = "", limit: float | None = None) -> None:
        super().__init__(message)
        self.policy = policy
        self.limit = limit
        self.abandoned: Any = None


class ProcessDied(SeawallError):
    """The process of a job with `isolation="process"` ended before the job did."""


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
