"""Applies a breaker's settings to the end of a call: is it a success, a failure or ignored?

`gate.py` asks these functions after each call. Failures count toward opening the breaker, and
ignored calls do not count at all. By default every error is a failure, except a *definite* one,
such as a 404, which shows that the dependency works. A *leaf* is an error inside an
`ExceptionGroup` that is not itself a group.
"""

from enum import Enum, auto
from typing import Any, cast

from seawall.core import classify
from seawall.core.errors import BulkheadFull, Rejected, RequestNotPermitted
from seawall.core.gate import NO_RESULT
from seawall.core.matchers import matches, matches_all, names_class_of
from seawall.core.shapes import UnguardedResult
from seawall.policies.breaker.settings import CircuitBreakerSettings

_LOCAL_REJECTIONS = (RequestNotPermitted, BulkheadFull)


class CallOutcome(Enum):
    """How a breaker counts a call."""

    SUCCESS = auto()
    FAILURE = auto()
    IGNORED = auto()


# Reading an enum's member is slow.
SUCCESS, FAILURE, IGNORED = CallOutcome.SUCCESS, CallOutcome.FAILURE, CallOutcome.IGNORED


def classify_error(settings: CircuitBreakerSettings, error: Exception) -> CallOutcome:
    """Classify a call that raised.

    An exception group is a failure if any leaf is, and is ignored if every leaf is.
    """
    listed, predicate = settings.ignore_exceptions, settings.ignore_exception_predicate
    if (listed or predicate is not None) and matches_all(error, listed, predicate):
        return IGNORED
    if not isinstance(error, ExceptionGroup):
        return _classify_leaf(settings, error)
    if names_class_of(error, settings.record_exceptions, BaseExceptionGroup):
        return FAILURE
    outcomes = {classify_error(settings, cast(Exception, leaf)) for leaf in classify.leaves(error)}
    if FAILURE in outcomes:
        return FAILURE
    return SUCCESS if SUCCESS in outcomes else IGNORED


def _classify_leaf(settings: CircuitBreakerSettings, error: Exception) -> CallOutcome:
    """Classify one error that is not a group, and that the settings do not ignore."""
    if isinstance(error, _LOCAL_REJECTIONS):
        # The dependency was never called, so the rejection says nothing about its health.
        named = names_class_of(error, settings.record_exceptions, Rejected)
        return FAILURE if named else IGNORED
    if isinstance(error, UnguardedResult):
        return IGNORED
    if not settings.record_exceptions and settings.record_failure_predicate is None:
        return SUCCESS if classify.is_definite(error) else FAILURE
    recorded = matches(error, settings.record_exceptions, settings.record_failure_predicate)
    return FAILURE if recorded else SUCCESS


def classify_result(settings: CircuitBreakerSettings, result: Any) -> CallOutcome:
    """Classify a call that returned. Only `record_result_predicate` can make it a failure."""
    is_failure = settings.record_result_predicate
    if is_failure is None or result is None or result is NO_RESULT or not is_failure(result):
        return SUCCESS
    return FAILURE
