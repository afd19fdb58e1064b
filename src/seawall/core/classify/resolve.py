"""Finds the classification of an error, by looking through groups, wrappers and causes.

`predicates.py` calls `findings`. For example, requests raises a `ConnectionError` that wraps
urllib3's `MaxRetryError`, which wraps a `NewConnectionError`. `findings` follows that path, and
returns the classification of the last one: nothing was sent.

A *leaf* is an error that is not an `ExceptionGroup`.

See `classification.py` for *rule*.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

from seawall.core.classify import database_rules, framework_rules, http_rules, sdk_rules
from seawall.core.classify.classification import (
    MALFORMED,
    NEITHER,
    Classification,
    Rule,
    Wrapper,
    combined,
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

#: The meaning of one error, and the *path* of wrappers and causes that led to it.
Finding: TypeAlias = tuple[Classification, tuple[BaseException, ...]]


def leaves(error: BaseException) -> list[BaseException]:
    """The errors inside a group and its subgroups, in order, or `error` if it is not a group."""
    if not isinstance(error, BaseExceptionGroup):
        return [error]
    found, seen = [], set()
    pending: list[BaseException] = [error]
    while pending:
        each = pending.pop()
        if not isinstance(each, BaseExceptionGroup):
            found.append(each)
        elif id(each) not in seen:
            seen.add(id(each))
            pending.extend(reversed(each.exceptions))
    return found


def meaning_of(error: BaseException) -> Classification:
    """Classify `error` as a whole. The leaves of a group are combined, as `combined` describes."""
    rule = _rule_for(type(error), REGISTERED.version)
    if type(rule) is Classification:
        return rule
    found = findings(error)
    return found[0][0] if len(found) == 1 else combined([meaning for meaning, _ in found])


def findings(error: BaseException) -> list[Finding]:
    """Classify each leaf of `error`. The list is never empty.

    A leaf whose cause is a group adds one item for each leaf of that group.
    """
    rule = _rule_for(type(error), REGISTERED.version)
    if type(rule) is Classification:
        return [(rule, (error,))]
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
            found.append((answer, path))
            continue
        if answer.otherwise is not NEITHER:
            otherwise = answer.otherwise
        if isinstance(answer.inner, BaseException) and len(path) < MAX_DEPTH:
            pending.append((answer.inner, path, otherwise))
        else:
            found.append((otherwise, path))
    return found


def registration_of(error: BaseException) -> Registration | None:
    """The application's rule for `error`, unless seawall knows a more specific class."""
    rule = _rule_for(type(error), REGISTERED.version)
    return rule if isinstance(rule, Registration) else None


def _apply_rule(error: BaseException) -> Classification | Wrapper | None:
    """Return what the rule for this error's class says, or `None` if no rule knows it."""
    rule = _rule_for(type(error), REGISTERED.version)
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


def _find_rule(error_class: type, _version: object) -> Rule | None:
    """Return the rule of the nearest class that has one. The application's comes before seawall's.

    `_version` is `REGISTERED.version`. It is only a part of the key in the cache of `_rule_for`.
    """
    if issubclass(error_class, BaseExceptionGroup):
        return None  # Its leaves decide.
    if issubclass(error_class, PermanentError):
        return framework_rules.permanent_error
    for each in error_class.__mro__:
        name = f"{package_of(each.__module__)}.{each.__name__}"
        if (rule := REGISTERED.by_class.get(each) or _RULES.get(name)) is not None:
            return rule
    return None


_rule_for: Callable[[type, object], Rule | None] = functools.lru_cache(maxsize=512)(_find_rule)
