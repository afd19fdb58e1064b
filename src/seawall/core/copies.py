"""`SharedByCopies`: the base class of stores, and of what an application declares on them."""

from typing import Any, Self


class SharedByCopies:
    """An object that `copy.deepcopy` returns as it is, as it does a function or a class.

    So a deep copy of a `Job` or a `Run` uses the same store. Django makes such copies of a test's
    `setUpTestData`.
    """

    __slots__ = ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
