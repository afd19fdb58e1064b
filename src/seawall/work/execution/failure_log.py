"""Logs the failed attempts of jobs and workflow steps, without the text of their errors.

An error's text may contain a secret. Error trackers such as Sentry read the error from the record's
`exc_info`, so that is set. A log formatter prints `exc_text` instead if it is set, so it is set to
an *outline*: a traceback with only frames and class names.
"""

import traceback
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice

from seawall.core.log import Throttle, fields, log
from seawall.core.redaction import type_name
from seawall.work.execution.attempt import WorkAttempt

#: An error that comes from another process has the `outline` from there in this attribute.
REMOTE_OUTLINE = "_seawall_outline"
_MAX_ERRORS = 5
_MAX_FRAMES = 30

_THROTTLE = Throttle(per_minute=1)


def log_mismatch(attempt: WorkAttempt, error: BaseException) -> None:
    """Log that stored values do not fit the annotations in this worker's code.

    The text of this kind of error never quotes a value, so it is safe to log.
    """
    if (suffix := _THROTTLE.admit((attempt.execution().queue, attempt.name))) is not None:
        message = "%s waits for a worker whose code accepts its stored values: %s%s"
        log.warning(message, attempt.title, error, suffix, extra=fields(**attempt.log_fields()))


def log_failed_attempt(
    level: int,
    error: BaseException | None,
    values: Mapping[str, object],
    message: str,
    *args: object,
) -> None:
    """Log `message % args` with the fields `values`. No error can make this raise."""
    if not log.isEnabledFor(level):
        return
    exc_info = None if error is None else (type(error), error, error.__traceback__)
    extra = fields(**values, error_type=None if error is None else type(error).__name__)
    path, line, function, _ = log.findCaller(stacklevel=2)
    record = log.makeRecord(log.name, level, path, line, message, args, exc_info, function, extra)
    with suppress(Exception):  # A handler may read the error, whose methods can raise.
        record.exc_text = None if error is None else outline(error)
        log.handle(record)


def outline(error: BaseException) -> str:
    """Return the frames and types of `error` and of its causes, with no text or source lines."""
    if (remote := vars(error).get(REMOTE_OUTLINE)) is not None:
        return str(remote)
    errors, parts = [error], []
    for each in islice(errors, _MAX_ERRORS):
        lines = [
            f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
            for frame, line in traceback.walk_tb(each.__traceback__)
        ]
        heading = ["Traceback (most recent call last):"] if lines else []
        parts.append("\n".join([*heading, *lines[-_MAX_FRAMES:], type_name(each)]))
        if isinstance(each, BaseExceptionGroup):
            errors += each.exceptions[:_MAX_ERRORS]
        elif (
            cause := each.__cause__ if each.__suppress_context__ else each.__context__
        ) is not None:
            errors.append(cause)
    return "\nIt was caused by:\n".join(parts)
