"""Exception lists, whose entries are classes or matchers."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True, slots=True)
class ExceptionMatcher:
    """An entry of an exception list that no single class can express, such as "any HTTP 5xx"."""

    name: str
    test: Callable[[BaseException], bool]

    def __repr__(self) -> str:
        return self.name


ExceptionEntry: TypeAlias = type[BaseException] | ExceptionMatcher
ExceptionList: TypeAlias = ExceptionEntry | Iterable[ExceptionEntry]
ErrorPredicate: TypeAlias = Callable[[Exception], object]


def matches(
    error: Exception, entries: Iterable[ExceptionEntry], predicate: ErrorPredicate | None = None
) -> bool:
    """Whether any entry, or the predicate, accepts `error`."""
    for entry in entries:
        if isinstance(error, entry) if isinstance(entry, type) else entry.test(error):
            return True
    return predicate is not None and bool(predicate(error))


def names_class_of(error: Exception, entries: Collection[ExceptionEntry], family: type) -> bool:
    """Whether the list asks for `error` by a class within `family`, not by a catch-all."""
    return bool(entries) and any(
        isinstance(entry, type) and issubclass(entry, family) and isinstance(error, entry)
        for entry in entries
    )
