"""Conditional actions, which keep two operators from acting on the same object by accident.

A *revision* is text that names the state of an object, such as a job. An operator's tool reads it
with the object, and passes it to an action as `if_revision`. If the object has changed in between,
the action raises `StateChanged`. This file has that error, and builds its message from the *audit
trail*: the list of past actions.
"""

import time
from collections.abc import Sequence

from seawall.core.audit.entries import AuditEntry
from seawall.core.errors import ConfigError, SeawallError

_MAX_REVISION_LENGTH = 100


class StateChanged(SeawallError):
    """An action was rejected, because its object has changed since `if_revision`.

    Nothing was done. The message says what has changed and, if it is known, who acted last.
    """


def with_last_action(message: str, latest: Sequence[AuditEntry]) -> str:
    """Add who acted last to `message`. `latest` is audit entries, newest first, or empty."""
    if not latest:
        return message
    entry = latest[0]
    who = who_and_why(entry.by, entry.reason, entry.time)
    return f"{message}. The last action: {entry.text}{who}"


def who_and_why(by: str | None, reason: str | None, seconds: float) -> str:
    """Return the end of a sentence about an action: its time, and its author and reason if any."""
    return f" at {utc_text(seconds)}" + f", by {by!r}" * bool(by) + f": {reason!r}" * bool(reason)


def check_revision(revision: str | None) -> str | None:
    """Return a user's `if_revision`, or raise `ConfigError`."""
    if revision is None or (
        isinstance(revision, str)
        and 0 < len(revision) <= _MAX_REVISION_LENGTH
        and revision.isprintable()
    ):
        return revision
    raise ConfigError("the revision must be the text that the object's `revision` had")


def utc_text(seconds: float) -> str:
    """Format seconds since the epoch for a person."""
    return time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime(seconds))
