"""Who does an action, why, and from where. The audit trail records these with each action.

An action, such as `job.cancel`, takes `by=` and `reason=`. `Actor.checked` turns them into an
`Actor`.

- The *source* is where the action came from: the dashboard, the actuator (the HTTP API for
  operators), the command line or the application's code.
- A *bulk* action changes many jobs or workflow runs, and is listed as one entry.
"""

import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from typing import NamedTuple, Self, TypedDict

from seawall.core.context import using
from seawall.core.errors import ConfigError

CODE = "code"
SOURCES = ("dashboard", "actuator", "cli", CODE)
MAX_NAME_LENGTH, MAX_REASON_LENGTH = 500, 2000


class Author(TypedDict, total=False):
    """The keywords that say who does an action and why, for the audit trail."""

    by: str | None
    reason: str | None


class ActionKeywords(Author, total=False):
    """The keywords of an action on one object."""

    #: The object's `revision`, as the user saw it. If it has changed, `StateChanged` is raised.
    if_revision: str | None


class Bulk(NamedTuple):
    """A bulk action in progress. Its entry has this random `token` and these `details`."""

    token: str
    details: Mapping[str, str]


_source: ContextVar[str] = ContextVar("seawall_action_source", default=CODE)
_bulk: ContextVar[Bulk | None] = ContextVar("seawall_bulk_action", default=None)


class Actor(NamedTuple):
    """The author of an action. `by` names this process if the caller gave no name."""

    by: str
    reason: str
    source: str
    bulk: Bulk | None

    @classmethod
    def checked(cls, by: str | None, reason: str | None) -> Self:
        """Return the actor for a user's `by` and `reason`, or raise `ConfigError`."""
        _check_text("by", by, MAX_NAME_LENGTH)
        _check_text("reason", reason, MAX_REASON_LENGTH)
        by, reason = storable(by or "").strip(), storable(reason or "").strip()
        return cls(by or _this_process(), reason, _source.get(), _bulk.get())

    @property
    def is_operator(self) -> bool:
        """False for an application's own calls, which come from code and give no reason."""
        return self.source != CODE or bool(self.reason)


def acting_from(source: str) -> AbstractContextManager[None]:
    """Record `source` as the origin of the actions in the block."""
    return using(_source, source)


def bulk_action(details: Mapping[str, str] | None = None) -> AbstractContextManager[None]:
    """List the actions in a `with` block as one entry, which counts them.

    The actions must all be of one type, such as retrying a job. A nested block belongs to the outer
    one.
    """
    return using(_bulk, _bulk.get() or Bulk(os.urandom(12).hex(), details or {}))


def is_operator(reason: str | None) -> bool:
    """Return what `Actor.is_operator` would, without the cost of making an `Actor`."""
    return bool(reason) or _source.get() != CODE


def user_at_host() -> str:
    """Return `user@host` for this process."""
    import getpass
    import socket

    with suppress(OSError, KeyError, ImportError):  # A container's user may have no name.
        return f"{getpass.getuser()}@{socket.gethostname()}"
    return f"unknown@{socket.gethostname()}"


def storable(text: str) -> str:
    """Escape NUL and lone surrogates, which some stores reject."""
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def _check_text(label: str, text: object, limit: int) -> None:
    if text is not None and not (isinstance(text, str) and len(text) <= limit):
        raise ConfigError(f"{label} must be text of at most {limit} characters")


def _this_process() -> str:
    # Only the program's name, because its arguments may hold a secret.
    program = sys.argv[0].rpartition(os.sep)[2][:100] if sys.argv else ""
    if not program or program.startswith(("-", "__main__")):
        program = "python"
    return storable(f"{user_at_host()} ({program}, pid {os.getpid()})")
