"""`standard`: the recommended pipeline, with defaults that suit most dependencies.

`seawall.standard("payments")` is the first thing that most users call. It combines time limits, a
retry and a circuit breaker, so that the user does not have to choose or order them. A failure is
*transient* if the same call may succeed later, as after a timeout or a 503.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from seawall.core.clock import Clock
from seawall.core.durations import DurationLike, describe, nanos
from seawall.core.errors import ConfigError
from seawall.core.matchers import TRANSIENT
from seawall.core.policy import Policy
from seawall.core.settings import Boolean, Duration, Integer
from seawall.policies.breaker.policy import CircuitBreaker
from seawall.policies.breaker.settings import CircuitBreakerKeywords
from seawall.policies.budget.policy import RetryBudget
from seawall.policies.fallback import FallbackLike
from seawall.policies.pipeline import Pipeline
from seawall.policies.responses import close_response, is_transient_response
from seawall.policies.retry.policy import Retry
from seawall.policies.retry.settings import RetryKeywords
from seawall.policies.timelimiter.affinity import AffinityTimeLimiter
from seawall.policies.timelimiter.policy import TimeLimiter

P = TypeVar("P", bound=Policy[Any])

DEFAULT_TIMEOUT = 30.0
DEFAULT_ATTEMPTS = 3


class PolicyHolder(Protocol):
    """The part of a `Registry` that `standard` uses."""

    def add(self, policy: P) -> P: ...
    def find(self, kind: str, name: str) -> Policy[Any] | None: ...


_RETRY: RetryKeywords = {
    "wait_duration": 0.5,
    "exponential_backoff_multiplier": 2,
    "exponential_max_wait_duration": 5,
    "enable_full_jitter": True,
    "retry_exceptions": [TRANSIENT],
    "result_predicate": is_transient_response,
    "consume_result_before_retry_attempt": close_response,
}
_CIRCUIT_BREAKER: CircuitBreakerKeywords = {
    "sliding_window_size": 50,
    "minimum_number_of_calls": 20,
    "wait_duration_in_open_state": 5,
    "enable_exponential_backoff": True,
    "exponential_backoff_multiplier": 2,
    "exponential_max_wait_duration_in_open_state": 60,
    "permitted_number_of_calls_in_half_open_state": 3,
    "record_exceptions": [TRANSIENT],
    "record_result_predicate": is_transient_response,
}


def standard(
    name: str,
    *,
    timeout: DurationLike | None = None,
    attempt_timeout: DurationLike | None = None,
    max_attempts: int = DEFAULT_ATTEMPTS,
    idempotent: bool = False,
    inline: bool | None = None,
    fallback: FallbackLike | None = None,
    retry: RetryKeywords | None = None,
    circuit_breaker: CircuitBreakerKeywords | None = None,
    store: object = None,
    registry: PolicyHolder | None = None,
    clock: Clock | None = None,
) -> Pipeline:
    """Return a pipeline that guards the calls to one dependency, and needs no settings.

    From the outside in, it has a total time limit, a retry of transient failures with jitter and a
    budget, a circuit breaker, and a time limit for each attempt. A returned HTTP response with a
    transient status is a failure too.

    - `timeout` defaults to 30 seconds, or to `max_attempts` times `attempt_timeout` if that is
      given and longer. `attempt_timeout` defaults to `timeout` divided by `max_attempts`, or by 3
      if there are more attempts.

    - `idempotent` lets an attempt start while one that timed out is still running.

    - `inline` chooses whether a plain function stays on the caller's thread. By default it stays
      only if it uses a database connection or session of that thread.

    - `retry` and `circuit_breaker` are dicts of further settings for those policies.

    - With a `store`, all processes share the breaker.

    - A `registry` holds the policies. Without one, they appear in the default registry's metrics.
    """
    if not isinstance(name, str) or not name:
        raise ConfigError('standard needs the name of a dependency, as in standard("payments")')
    try:
        retry_settings = _merged("retry", _RETRY, retry)
        breaker_settings = _merged("circuit_breaker", _CIRCUIT_BREAKER, circuit_breaker)
        attempts = Integer(1).check(
            "max_attempts", retry_settings.get("max_attempts", max_attempts)
        )
        total, each = _timeouts(timeout, attempt_timeout, attempts)
        if inline is not None:
            Boolean().check("inline", inline)
    except ConfigError as error:
        raise ConfigError(f"standard pipeline {name!r}: {error}") from None

    own_budget = [] if "budget" in retry_settings else [RetryBudget(name, clock=clock)]
    retry_settings = {"max_attempts": attempts, "idempotent": idempotent, **retry_settings}
    retry_settings.setdefault("budget", next(iter(own_budget), None))
    if retry_settings["result_predicate"] is not is_transient_response:
        # With the user's own predicate, a discarded result may not be a response.
        given = (retry or {}).get("consume_result_before_retry_attempt")
        retry_settings["consume_result_before_retry_attempt"] = given
    attempt_limiter = AffinityTimeLimiter if inline is None else TimeLimiter
    policies: list[Policy[Any]] = [
        # It only sets the deadline, which the inner limiter enforces. That saves a second thread.
        TimeLimiter(name, clock=clock, timeout_duration=total, inline=True),
        Retry(name, clock=clock, **retry_settings),
        CircuitBreaker(name, clock=clock, store=store, **breaker_settings),
        attempt_limiter(f"{name}-attempt", clock=clock, timeout_duration=each, inline=bool(inline)),
    ]
    pipeline = Pipeline(*policies, fallback=fallback)
    if registry is not None:
        _register(registry, [*policies, *own_budget])
    return pipeline


def _merged(keyword: str, defaults: Mapping[str, Any], given: object) -> dict[str, Any]:
    """Return `defaults`, updated with the dict that the user passed as `keyword`."""
    if given is None:
        return dict(defaults)
    if not isinstance(given, Mapping):
        raise ConfigError(f"{keyword} must be a dict of settings, not a {type(given).__name__}")
    for shared in ("name", "clock", "store"):
        if shared in given:
            raise ConfigError(f"pass {shared} to standard itself, not inside {keyword}")
    merged = {**defaults, **given}
    # An error matches if the list or the predicate does, so the default list would defeat a
    # stricter predicate.
    for predicate, errors in (
        ("retry_exception_predicate", "retry_exceptions"),
        ("record_failure_predicate", "record_exceptions"),
    ):
        if given.get(predicate) is not None and errors not in given:
            merged.pop(errors, None)
    return merged


def _timeouts(timeout: object, attempt_timeout: object, attempts: int) -> tuple[float, float]:
    """Return the total timeout and that of one attempt. A missing one is derived from the other."""
    check: Callable[[str, object], float] = Duration(1).check
    total = None if timeout is None else check("timeout", timeout)
    if attempt_timeout is None:
        total = total or DEFAULT_TIMEOUT
        return total, total / min(attempts, DEFAULT_ATTEMPTS)
    each = check("attempt_timeout", attempt_timeout)
    if total is None:
        return max(DEFAULT_TIMEOUT, each * attempts), each
    if each > total:
        raise ConfigError(
            f"attempt_timeout is {describe(nanos(each))}, but must be at most timeout, which is "
            f"{describe(nanos(total))} and covers all attempts"
        )
    return total, each


def _register(registry: PolicyHolder, policies: list[Policy[Any]]) -> None:
    """Add all of `policies` to the registry, or none if it has one of their names."""
    if not (hasattr(registry, "add") and hasattr(registry, "find")):
        raise ConfigError(f"registry must be a Registry, not a {type(registry).__name__}")
    for policy in policies:
        if registry.find(policy.kind, policy.name) is not None:
            raise ConfigError(
                f"the registry already has a {policy.title}. Call standard once for each "
                "dependency and reuse the pipeline, or choose another name"
            )
    for policy in policies:
        registry.add(policy)
