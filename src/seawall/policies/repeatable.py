"""Lets a call tell the policies that guard it whether, and when, it may be repeated.

The HTTP clients pass a `Repeatable` in place of a function. Only the policies that receive it read
it. Policies around its caller, and policies of the calls that it makes, do not.

For example, a POST without an idempotency key must not be retried once it may have been sent, and
must never be hedged. `Retry` and `Hedge` call `repeatable(fn)` to ask.
"""

from typing import Any


class Repeatable:
    """A callable that represents one call. The defaults are those of an ordinary function."""

    __slots__ = ()

    #: Whether an attempt is sure to end by itself at the deadline. A time limiter then needs no
    #: thread for it. A timeout on each read is not enough, because a reply can arrive byte by byte.
    ends_at_deadline = False
    #: Whether `standard` searches the call for a database connection of the caller's thread.
    may_hold_connection = True

    def may_repeat(self) -> bool:
        """Whether another attempt may follow the attempts so far, whatever their outcome."""
        return True

    def may_overlap(self) -> bool:
        """Whether an attempt may start while another is running. Asked before the first."""
        return True

    def asked_wait(self, outcome: Any) -> float | None:
        """Return the seconds that the server asked to wait, in an error or a result."""
        return None


ORDINARY = Repeatable()


def repeatable(fn: object) -> Repeatable:
    """Return `fn` if it is a `Repeatable`, and otherwise the defaults."""
    return fn if isinstance(fn, Repeatable) else ORDINARY
