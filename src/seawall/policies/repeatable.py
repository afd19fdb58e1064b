"""How a call tells the policies that guard it whether, and when, it may be made again.

The function that reaches a link can be a `Repeatable`. It speaks only to the policies that it is
handed to: those around its caller, and those of calls that it makes, know nothing of it.
"""

from typing import Any


class Repeatable:
    """A callable that stands for one call. These answers are those of an ordinary function."""

    __slots__ = ()

    def may_repeat(self) -> bool:
        """Whether another attempt may follow those made so far, whatever they ended in."""
        return True

    def may_overlap(self) -> bool:
        """Whether an attempt may start while another is running. Asked before the first."""
        return True

    def asked_wait(self, outcome: Any) -> float | None:
        """The seconds that the other side asked to be left alone for, in an error or a result."""
        return None


ORDINARY = Repeatable()


def repeatable(fn: object) -> Repeatable:
    """What the function that a link received has to say about repeating it."""
    return fn if isinstance(fn, Repeatable) else ORDINARY
