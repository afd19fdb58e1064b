"""Finds the classification of an error, by looking through groups, wrappers and causes.

`predicates.py` calls `findings`. For example, requests raises a `ConnectionError` that wraps
urllib3's `MaxRetryError`, which wraps a `NewConnectionError`. `findings` follows that path, and
returns the classification of the last one: nothing was sent.

A *leaf* is an error that is not an `ExceptionGroup`.

See `classification.py` for *rule*.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from seawall.core.classify import database_rules, framework_rules, http_rules, sdk_rules
from seawall.core.classify.classification import (
    MALFORMED,
    NEITHER,
    Classification,
    Rule,
    Wrapper,
    for_status,
)
from seawall.core.classify.custom import REGISTERED, Registration
from seawall.core.classify.frames import package_of, raised_while_checking_a_request
from seawall.core.errors import PermanentError
from seawall.core.log import log

# How many wrappers and causes are followed. Real chains are under ten long, but one can be a cycle.
MAX_DEPTH = 32

_RULES = {**http_rules.RULES, **sdk_rules.RULES, **database_rules.RULES, **framework_rules.RULES}
_NAMED_TIMEOUT = Classification(timeout=True, lost_reply=True)


class ClassifiedError(NamedTuple):
    """The `meaning` of one error, and the `path` of wrappers and causes that led to it."""

    meaning: Classification
    path: tuple[BaseException, ...]


def leaves(error: BaseException) -> Iterator[BaseException]:
    """The errors inside a group and its subgroups, in order, or `error` if it is not a group."""
    pending, seen = [error], set()
    while pending:
        each = pending.pop()
        if not isinstance(each, BaseExceptionGroup):
            yield each
        elif id(each) not in seen:
            seen.add(id(each))
            pending.extend(reversed(each.exceptions))


def findings(error: BaseException) -> list[ClassifiedError]:
    """Classify each leaf of `error`. The list is never empty.

    A leaf whose cause is a group adds one item for each leaf of that group.
    """
    # A retry asks several questions about each error, and in an outage most errors are this simple.
    rule = _rule_for(type(error))
    if isinstance(rule, Classification) and not isinstance(error, BaseExceptionGroup):
        return [ClassifiedError(rule, (error,))]
    found = []
    seen: set[int] = set()
    # An error to look at, the path to it, and what its wrappers mean if it is unknown.
    pending: list[tuple[BaseException, tuple[BaseException, ...], Classification]] = [
        (error, (), NEITHER)
    ]
    while pending:
        error, path, otherwise = pending.pop()
        if isinstance(error, BaseExceptionGroup) and id(error) not in seen:
            seen.add(id(error))
            pending.extend((leaf, path, otherwise) for leaf in leaves(error))
            continue
        path = (*path, error)
        answer = _apply_rule(error)
        if answer is None:
            answer = _unknown(error)
        if isinstance(answer, Classification):
            found.append(ClassifiedError(answer, path))
            continue
        if answer.otherwise is not NEITHER:
            otherwise = answer.otherwise
        if isinstance(answer.inner, BaseException) and len(path) < MAX_DEPTH:
            pending.append((answer.inner, path, otherwise))
        else:
            found.append(ClassifiedError(otherwise, path))
    return found


def registration_of(error: BaseException) -> Registration | None:
    """The application's rule for `error`, unless seawall knows a more specific class."""
    rule = _rule_for(type(error))
    return rule if isinstance(rule, Registration) else None


def _apply_rule(error: BaseException) -> Classification | Wrapper | None:
    """Return what the rule for this error's class says, or `None` if no rule knows it."""
    rule = _rule_for(type(error))
    if rule is None or isinstance(rule, Classification):
        return rule
    try:
        return rule(error)
    except Exception as fault:
        # An error that was built by hand may lack what its library always sets.
        if isinstance(rule, Registration):
            names = type(error).__name__, type(fault).__name__
            log.warning("a function given to register_error for %s raised %s", *names)
        return None


def _unknown(error: BaseException) -> Classification | Wrapper:
    """Classify an error that has no rule, by its HTTP status, its name or its cause."""
    if isinstance(error, ValueError) and raised_while_checking_a_request(error):
        return MALFORMED
    cause, status = error.__cause__, _carried_status(error)
    if status is None:
        named = any("Timeout" in each.__name__ for each in type(error).__mro__)
        return Wrapper(cause, _NAMED_TIMEOUT if named else NEITHER)
    meaning = for_status(status, remote=False) or NEITHER
    # Only the cause can show that the status came from another service.
    return Wrapper(cause, meaning) if cause and _carried_status(cause) == status else meaning


def _carried_status(error: BaseException) -> int | None:
    try:
        for holder in (error, getattr(error, "response", None)):
            for attribute in ("status_code", "status"):
                status = getattr(holder, attribute, None)
                if isinstance(status, int) and 400 <= status <= 599:
                    return status
    except Exception:
        return None
    return None


def _rule_for(error_class: type) -> Rule | None:
    rule, more_specific = _built_in_rule(error_class)
    if REGISTERED:
        for each in more_specific:
            if (registration := REGISTERED.get(each)) is not None:
                return registration
    return rule


@functools.lru_cache(maxsize=512)
def _built_in_rule(error_class: type) -> tuple[Rule | None, tuple[type, ...]]:
    """Return seawall's rule for a class, and the classes for which a user's rule overrides it."""
    if issubclass(error_class, PermanentError):
        return framework_rules.permanent_error, ()
    ancestors = error_class.__mro__
    for index, each in enumerate(ancestors):
        rule = _RULES.get(f"{package_of(each.__module__)}.{each.__name__}")
        if rule is not None:
            return rule, ancestors[: index + 1]
    return None, ancestors
