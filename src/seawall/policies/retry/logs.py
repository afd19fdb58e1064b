"""The log records of a retry. They name an error by its type, as its text may hold a secret.

`RetryState` calls these functions after a failed attempt. `error` is `None` if the attempt returned
a result that counts as a failure. The `extra=` fields are for structured logs.
"""

import logging

from seawall.core.durations import SECOND, describe
from seawall.core.events import Emitter
from seawall.core.log import fields, log
from seawall.core.shapes import Fn, name_of


def log_retry(
    retry: Emitter, fn: Fn | None, attempt: int, error: BaseException | None, wait: int
) -> None:
    """Log at INFO that `attempt` failed, and that the next follows in `wait` nanoseconds."""
    if log.isEnabledFor(logging.INFO):
        log.info(
            "%s got %s at attempt %d, and tries again in %s",
            *(retry.title, _cause(error), attempt, describe(wait)),
            extra=_fields(fn, attempt, error, wait / SECOND),
        )


def log_giving_up(
    retry: Emitter, fn: Fn | None, attempt: int, error: BaseException | None, reason: str
) -> None:
    """Log at WARNING that `attempt` failed, and why it is the last."""
    if log.isEnabledFor(logging.WARNING):
        log.warning(
            "%s gave up on %s at attempt %d: %s",
            *(retry.title, _cause(error), attempt, reason),
            extra=_fields(fn, attempt, error, None),
        )


def _cause(error: BaseException | None) -> str:
    return "a bad result" if error is None else type(error).__name__


def _fields(
    fn: Fn | None, attempt: int, error: BaseException | None, wait: float | None
) -> dict[str, object]:
    return fields(
        function=None if fn is None else name_of(fn),
        attempt=attempt,
        error_type=None if error is None else type(error).__name__,
        wait=wait,
    )
