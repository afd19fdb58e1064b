"""How a breaker's settings judge the end of a call."""

from enum import Enum, auto
from typing import Any, cast

from seawall.core import classify
from seawall.core.errors import BulkheadFull, Rejected, RequestNotPermitted
from seawall.core.gate import NO_RESULT
from seawall.core.matchers import matches, matches_all, names_class_of
from seawall.core.shapes import UnguardedResult
from seawall.policies.breaker.settings import CircuitBreakerSettings

_OUR_OWN_LIMITS = (RequestNotPermitted, BulkheadFull)


class CallOutcome(Enum):
    SUCCESS = auto()
    FAILURE = auto()
    IGNORED = auto()


def judge_error(settings: CircuitBreakerSettings, error: Exception) -> CallOutcome:
    """A group fails if any leaf does, and is ignored if every leaf is."""
    if matches_all(error, settings.ignore_exceptions, settings.ignore_exception_predicate):
        return CallOutcome.IGNORED
    if not isinstance(error, ExceptionGroup):
        return _judge_leaf(settings, error)
    if names_class_of(error, settings.record_exceptions, BaseExceptionGroup):
        return CallOutcome.FAILURE
    outcomes = {judge_error(settings, cast(Exception, leaf)) for leaf in classify.leaves(error)}
    if CallOutcome.FAILURE in outcomes:
        return CallOutcome.FAILURE
    return CallOutcome.SUCCESS if CallOutcome.SUCCESS in outcomes else CallOutcome.IGNORED


def _judge_leaf(settings: CircuitBreakerSettings, error: Exception) -> CallOutcome:
    if isinstance(error, _OUR_OWN_LIMITS):
        # The dependency was never called, so the refusal says nothing about its health.
        named = names_class_of(error, settings.record_exceptions, Rejected)
        return CallOutcome.FAILURE if named else CallOutcome.IGNORED
    if isinstance(error, UnguardedResult):
        return CallOutcome.IGNORED
    if not settings.record_exceptions and settings.record_failure_predicate is None:
        return CallOutcome.SUCCESS if classify.is_definite(error) else CallOutcome.FAILURE
    recorded = matches(error, settings.record_exceptions, settings.record_failure_predicate)
    return CallOutcome.FAILURE if recorded else CallOutcome.SUCCESS


def judge_result(settings: CircuitBreakerSettings, result: Any) -> CallOutcome:
    is_bad = settings.record_result_predicate
    if is_bad is None or result is None or result is NO_RESULT or not is_bad(result):
        return CallOutcome.SUCCESS
    return CallOutcome.FAILURE
