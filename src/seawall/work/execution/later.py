"""Recognizes `Later`, the exception with which a job or a step asks to be called again later.

Queues and workflows call these functions when a user's function has raised. A `Later` is not a
failure, and uses up none of the function's attempts.
"""

from seawall.core.classify.resolve import findings
from seawall.core.durations import MAX_DURATION, SECOND, nanos
from seawall.core.errors import Later

#: `run_until_idle` does not wait for a longer `Later`, since a job may come back for ever.
MAX_AWAITED_LATER = 5 * SECOND


def later_wait(error: BaseException, now: int) -> int | None:
    """Return the nanoseconds that `error` asks to wait, or `None` if it is not a `Later`.

    `now` is the time on the store's clock. An exception group counts if it has only `Later`s, and
    then its longest wait applies.
    """
    wait = 0
    for _, path in findings(error):
        later = path[-1]
        if not isinstance(later, Later):
            return None
        wait = max(wait, nanos(later.seconds_from(now / SECOND)))
    return min(wait, MAX_DURATION)


def is_later(error: BaseException) -> bool:
    """Whether `error` is a `Later`, or an exception group that has nothing else."""
    return later_wait(error, 0) is not None


def without_later(error: BaseException) -> BaseException:
    """Return a group without its `Later`s, so that its real errors decide about a retry."""
    if isinstance(error, BaseExceptionGroup):
        return error.split(Later)[1] or error
    return error
