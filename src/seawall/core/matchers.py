"""Matches errors against exception lists such as `retry_exceptions`.

An entry of such a list is an exception class or an `ExceptionMatcher`.

Retries, circuit breakers and fallbacks use these functions, so they all treat an `ExceptionGroup`
alike. The *leaves* of a group are the errors in it and in its subgroups.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from seawall.core.classify import is_transient, leaves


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


#: An entry of an exception list that matches every transient error.
TRANSIENT = ExceptionMatcher("seawall.is_transient", is_transient)


def matches(
    error: Exception, entries: Collection[ExceptionEntry], predicate: ErrorPredicate | None = None
) -> bool:
    """Return whether an entry or the predicate accepts `error`, or any leaf of a group.

    Use it for lists of errors to retry or to record.
    """
    if not isinstance(error, ExceptionGroup):
        return _accepts(error, entries, predicate)
    return _names_group(error, entries) or any(
        _accepts(leaf, entries, predicate) for leaf in leaves(error)
    )


def matches_all(
    error: Exception, entries: Collection[ExceptionEntry], predicate: ErrorPredicate | None = None
) -> bool:
    """Like `matches`, but every leaf of a group has to match. This is the test for ignore lists."""
    if not isinstance(error, ExceptionGroup):
        return _accepts(error, entries, predicate)
    return _names_group(error, entries) or all(
        _accepts(leaf, entries, predicate) for leaf in leaves(error)
    )


def names_class_of(error: Exception, entries: Collection[ExceptionEntry], family: type) -> bool:
    """Return whether an entry that is a subclass of `family` matches `error`.

    A broader entry, such as `Exception`, does not count.
    """
    if not entries:
        return False
    named = [entry for entry in entries if isinstance(entry, type) and issubclass(entry, family)]
    return bool(named) and matches(error, named)


def _accepts(
    error: Any, entries: Iterable[ExceptionEntry], predicate: ErrorPredicate | None
) -> bool:
    for entry in entries:
        if isinstance(error, entry) if isinstance(entry, type) else entry.test(error):
            return True
    return predicate is not None and bool(predicate(error))


def _names_group(group: Exception, entries: Iterable[ExceptionEntry]) -> bool:
    return any(isinstance(entry, type) and isinstance(group, entry) for entry in entries)
