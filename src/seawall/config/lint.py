"""The warnings of `seawall check`: settings that are valid, but have no effect or conflict.

For example, a breaker that calls 5 s "slow" never sees a slow call if its time limiter stops at 2
s. `report.py` calls these functions.

- An `InstanceConfig` has the settings of one named policy. Its `values` are those that the user
  wrote, and its `settings` include the defaults.
- A *chain* is all the policies that have one name, in the order in which they wrap a call.
"""

import math
from collections.abc import Iterator, Sequence

from seawall.config.configuration import InstanceConfig
from seawall.config.names import NOTHING
from seawall.config.problems import ConfigProblem, camel
from seawall.config.worst_case import worst_case
from seawall.core.durations import describe, nanos
from seawall.core.errors import TimeLimitExceeded
from seawall.core.matchers import TRANSIENT, matches
from seawall.policies import Algorithm
from seawall.policies.backoff import FLAG_OF
from seawall.policies.kinds import BUDGET

# Settings that act only while a flag is on.
_NEEDS = {**FLAG_OF, "allow_health_indicator_to_fail": "register_health_indicator"}
_CAPS = {
    "exponential_max_wait_duration": "wait_duration",
    "exponential_max_wait_duration_in_open_state": "wait_duration_in_open_state",
}


def lint_instance(instance: InstanceConfig) -> Iterator[ConfigProblem]:
    """Warnings about the settings of one policy."""
    settings, values = instance.settings, instance.values
    for name, flag in _NEEDS.items():
        is_idle = name in values and values[name].value and not getattr(settings, flag, True)
        if is_idle and flag not in values:
            message = f"it has no effect on {instance.title}, because {camel(flag)} is not set"
            fix = f"Add {camel(flag)}: true."
            if name == "exponential_backoff_multiplier":
                fix += " Unlike the keyword, a file needs it, as in Resilience4j."
            yield _warning(instance, name, message, fix)
    for cap, base in _CAPS.items():
        first, most = getattr(settings, base, 0), getattr(settings, cap, None)
        if most is not None and most < first and settings.enable_exponential_backoff:
            message = f"it is below the {camel(base)} of {_time(first)}, so waits never grow"
            yield _warning(instance, cap, message, "Raise it.")
    if "interval_bi_function" in values and "wait_duration" in values:
        message = f"it has no effect on {instance.title}, whose intervalBiFunction gives the waits"
        yield _warning(instance, "wait_duration", message, "Remove one of the two.")
    if instance.kind.name == "time_limiter" and not settings.timeout_duration:
        yield _warning(instance, "timeout_duration", "every call will time out", "Raise it.")
    if instance.kind.name == "bulkhead" and not settings.max_concurrent_calls:
        yield _warning(instance, "max_concurrent_calls", "every call will be rejected", "Raise it.")
    if instance.kind.name == "chaos" and settings.enabled:
        message = f"{instance.title} is on, and will fail or delay real calls"
        yield _warning(instance, "enabled", message, "Keep it to a profile for testing.")
    if instance.kind.name == "circuit_breaker" and "minimum_number_of_calls" in values:
        size = settings.calls_needed
        if size < settings.minimum_number_of_calls:
            message = f"the window of {instance.title} holds {size} calls, so {size} are enough"
            yield _warning(instance, "minimum_number_of_calls", message, f"Lower it to {size}.")
    yield from _ignored_anyway(instance)


def lint_chain(chain: Sequence[InstanceConfig]) -> Iterator[ConfigProblem]:
    """Warnings about the policies of one name, outermost first."""
    for index, outer in enumerate(chain):
        inside = chain[index + 1 :]
        for inner in inside:
            yield from _pair(outer, inner)
        if outer.kind.name == "time_limiter":
            yield from _waits_exceed_timeout(outer, inside)


def unused_budgets(
    instances: Sequence[InstanceConfig], configs: Sequence[InstanceConfig]
) -> Iterator[ConfigProblem]:
    """Yield a warning for each budget in `instances` that no instance or config uses."""
    used = {each.budget for each in (*instances, *configs)}
    for each in instances:
        if each.kind is BUDGET and each.name not in used:
            message = f"no retry or hedge uses {each.title}"
            yield _warning(each, "", message, f"Add budget: {each.name} to them.")


def _pair(outer: InstanceConfig, inner: InstanceConfig) -> Iterator[ConfigProblem]:
    kinds = outer.kind.name, inner.kind.name
    if kinds == ("circuit_breaker", "time_limiter"):
        yield from _never_slow(outer, inner)
        yield from _timeouts_not_recorded(outer)
    if kinds == ("circuit_breaker", "rate_limiter"):
        yield from _never_enough_calls(outer, inner)
    if kinds == ("rate_limiter", "circuit_breaker"):
        yield from _never_enough_calls(inner, outer)


def _never_slow(breaker: InstanceConfig, limiter: InstanceConfig) -> Iterator[ConfigProblem]:
    """Warn if the time limiter ends a call before the breaker would count it as slow."""
    names = ("slow_call_duration_threshold", "slow_call_rate_threshold")
    written = [name for name in names if name in breaker.values]
    slow, limit = breaker.settings.slow_call_duration_threshold, limiter.settings.timeout_duration
    if written and slow >= limit and not limiter.settings.inline:
        message = (
            f"a call is slow after {_time(slow)}, but {limiter.title} ends it after "
            f"{_time(limit)}, so the dependency is never counted as slow"
        )
        fix = f"Set slowCallDurationThreshold below the timeoutDuration of {_time(limit)}."
        yield _warning(breaker, written[0], message, fix)


def _timeouts_not_recorded(breaker: InstanceConfig) -> Iterator[ConfigProblem]:
    """Warn if the breaker's list of failures leaves out the time limiter's error."""
    settings, timeout = breaker.settings, TimeLimitExceeded()
    if breaker.problems or settings.record_failure_predicate or not settings.record_exceptions:
        return
    entries = [*settings.record_exceptions, *settings.ignore_exceptions]
    # An application's own matchers are not run here.
    known = [each for each in entries if each is TRANSIENT or isinstance(each, type)]
    if not matches(timeout, known):
        message = f"{breaker.title} counts a call that its time limiter ended as a success"
        fix = "Add java.util.concurrent.TimeoutException to the list."
        yield _warning(breaker, "record_exceptions", message, fix)


def _never_enough_calls(
    breaker: InstanceConfig, limiter: InstanceConfig
) -> Iterator[ConfigProblem]:
    """Warn if the rate limiter admits fewer calls than the breaker needs to open."""
    if not breaker.settings.counts_seconds:
        return
    window, needed = breaker.settings.sliding_window_size, breaker.settings.minimum_number_of_calls
    limit, period = limiter.settings.limit_for_period, limiter.settings.limit_refresh_period
    steady = limit * math.ceil(window / period)
    if needed > steady:
        # A window that straddles two cycles can hold one more cycle's calls, once.
        is_strict = limiter.settings.algorithm is Algorithm.SLIDING_WINDOW
        verdict = "never open" if is_strict or needed > steady + limit else "open only on a burst"
        message = (
            f"{breaker.title} needs {needed} calls within {window}s, but {limiter.title} admits "
            f"{steady}, so the breaker can {verdict}"
        )
        fix = f"Lower minimumNumberOfCalls to {steady} or less, or raise slidingWindowSize."
        yield _warning(breaker, "minimum_number_of_calls", message, fix)


def _waits_exceed_timeout(
    limiter: InstanceConfig, inside: Sequence[InstanceConfig]
) -> Iterator[ConfigProblem]:
    """Warn if the policies inside a time limiter can spend all of its time waiting."""
    waiting, limit = worst_case(inside).waiting, limiter.settings.timeout_duration
    if limit <= waiting < math.inf and waiting:
        labels = " and ".join(each.kind.label for each in inside if worst_case([each]).waiting)
        message = (
            f"the {labels} inside {limiter.title} may wait for {_time(waiting)}, which leaves the "
            f"call none of its {_time(limit)}"
        )
        yield _warning(limiter, "timeout_duration", message, "Raise it, or shorten the waits.")


def _ignored_anyway(instance: InstanceConfig) -> Iterator[ConfigProblem]:
    """Warn of an error that is listed to be retried or recorded, and is also ignored."""
    ignored = getattr(instance.settings, "ignore_exceptions", ())
    classes = tuple(each for each in ignored if isinstance(each, type))
    for name in ("retry_exceptions", "record_exceptions"):
        for entry in getattr(instance.settings, name, ()):
            cls = entry if isinstance(entry, type) else Exception
            if entry is not NOTHING and (entry in ignored or issubclass(cls, classes)):
                shown = getattr(entry, "__name__", entry)
                message = f"the ignoreExceptions of {instance.title} cover {shown}, and they win"
                yield _warning(instance, name, message, "Take it out of one of the lists.")


def _time(seconds: float) -> str:
    return describe(nanos(seconds))


def _warning(instance: InstanceConfig, setting: str, message: str, fix: str) -> ConfigProblem:
    where = instance.values.get(setting, instance.block)
    return ConfigProblem(where.origin, where.key, message, fix, "warning")
