"""The conditions that a search for jobs and a search for runs both have, and their checks."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self, TypedDict

from seawall.work import paging
from seawall.work.ids import Id, check_id
from seawall.work.paging import Time
from seawall.work.stored_errors import ErrorCondition
from seawall.work.text_condition import TextCondition


class SharedConditions(TypedDict, total=False):
    """What a job or a run must have to be found. `None` is the same as no condition."""

    id: Id | None
    partition: Id | None
    #: A part of its data, its partition or an error, in any case.
    text: str | None
    #: A part of the text of a job's last error, or of one of a run's `errors`, in any case.
    error: str | None
    #: The name of that error's class, as its text starts.
    error_type: str | None
    #: When a run was started. When a job finished or, if it has not, when it was enqueued.
    since: Time | None
    until: Time | None


class CheckedConditions(NamedTuple):
    """`SharedConditions` that have been checked. `period` is in nanoseconds since the epoch."""

    id: str | None
    partition: str | None
    text: TextCondition | None
    error: ErrorCondition | None
    period: tuple[int, int]

    @classmethod
    def of(cls, given: Mapping[str, Any], known: Iterable[str]) -> Self:
        """Check `given`, whose names must all be `known`. Raises `ConfigError`."""
        paging.check_names(given, known)
        return cls(
            optional_id("id", given.get("id")),
            optional_id("partition", given.get("partition")),
            TextCondition.checked(given.get("text")),
            ErrorCondition.checked(given.get("error"), given.get("error_type")),
            paging.check_period(given.get("since"), given.get("until")),
        )

    @property
    def reads_errors(self) -> bool:
        """Whether the search needs the text of errors."""
        return self.error is not None or self.text is not None


def optional_id(name: str, value: Id | None) -> str | None:
    """Check the condition `name`, which is an id or a name."""
    return None if value is None else check_id(name, value)
