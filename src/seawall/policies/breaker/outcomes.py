"""How a breaker's settings judge the end of a call."""

from enum import Enum, auto
from typing import Any, cast

from seawall.core import classify
from seawall.core.errors import BulkheadFull, Rejected, RequestNotPermitted
from seawall.core.gate import NO_RESULT
from seawall.core.matching import matches, matches_all, names_class_of
from seawall.core.shapes import UnguardedResult
from seawall.policies.breaker.settings import CircuitBreakerSettings

_OUR_OWN_LIMITS = (RequestNotPermitted, BulkheadFull)


class Outcome(Enum):
    SUCCESS = auto()
    FAILURE = auto()
    IGNORED = auto()


def judge_error(settings: CircuitBreakerSettings, error: Exception) -> Outcome:
    """A group fails if any leaf does, and is ignored if every leaf is."""
    if matches_all(error, settings.ignore_exceptions, settings.ignore_exception_predicate):
        return Outcome.IGNORED
    if not isinstance(error, ExceptionGroup):
        return _judge_leaf(settings, error)
    if names_class_of(error, settings.record_exceptions, BaseExceptionGroup):
        return Outcome.FAILURE
    outcomes = {judge_error(settings, cast(Exception, leaf)) for leaf in classify.leaves(error)}
    if Outcome.FAILURE in outcomes:
        return Outcome.FAILURE
    return Outcome.SUCCESS if Outcome.SUCCESS in outcomes else Outcome.IGNORED


def _judge_leaf(settings: CircuitBreakerSettings, error: Exception) -> Outcome:
    if isinstance(error, _OUR_OWN_LIMITS):
        # The dependency was never called, so the refusal says nothing about its health.
        named = names_class_of(error, settings.record_exceptions, Rejected)
        return Outcome.FAILURE if named else Outcome.IGNORED
    if isinstance(error, UnguardedResult):
        return Outcome.IGNORED
    if not settings.record_exceptions and settings.record_failure_predicate is None:
        return Outcome.SUCCESS if classify.is_definite(error) else Outcome.FAILURE
    recorded = matches(error, settings.record_exceptions, settings.record_failure_predicate)
    return Outcome.FAILURE if recorded else Outcome.SUCCESS


def judge_result(settings: CircuitBreakerSettings, result: Any) -> Outcome:
    is_bad = settings.record_result_predicate
    if is_bad is None or result is None or result is NO_RESULT or not is_bad(result):
        return Outcome.SUCCESS
    return Outcome.FAILURE
