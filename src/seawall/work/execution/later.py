"""Recognizes `Later` in what an attempt has raised."""

from seawall.core.classify.resolve import findings
from seawall.core.clock import Clock
from seawall.core.durations import MAX_DURATION, SECOND, nanos
from seawall.core.errors import Later

#: `run_until_idle` does not wait for a longer `Later`, since a job may come back for ever.
MAX_AWAITED_LATER = 5 * SECOND


def later_wait(error: BaseException, clock: Clock) -> int | None:
    """Return the nanoseconds that `error` asks to wait, or `None` if it is not a `Later`.

    A group counts if it has nothing else, and then its longest wait applies.
    """
    wait = 0
    for finding in findings(error):
        later = finding.path[-1]
        if not isinstance(later, Later):
            return None
        wait = max(wait, nanos(later.seconds_from(clock.wall() / SECOND)))
    return min(wait, MAX_DURATION)


def without_later(error: BaseException) -> BaseException:
    """Return a group without its `Later`s, so that its real errors decide about a retry."""
    if isinstance(error, BaseExceptionGroup):
        return error.split(Later)[1] or error
    return error
