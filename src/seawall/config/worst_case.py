"""Computes how long one call can take, and how often it can be attempted, from its settings.

`seawall check` shows these bounds for each *chain*: all the policies that have one name. For
example, 3 attempts with a time limit of 2 s and waits of 0.5 s take at most 7 s. The computation
starts at the innermost policy and works outwards.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from seawall.config.configuration import InstanceConfig
from seawall.core.durations import SECOND
from seawall.policies import Algorithm
from seawall.policies.backoff import backoff

# Waits after this many are not worked out one by one, but taken at their ceiling.
_EXACT_WAITS = 100


class WorstCase(NamedTuple):
    """Upper bounds for one call: its `attempts`, total `seconds`, and seconds of `waiting`.

    Waiting is the time spent waiting for permits and between attempts. A value with no known
    bound is infinite.
    """

    attempts: float = 1
    seconds: float = math.inf
    waiting: float = 0.0


def worst_case(chain: Sequence[InstanceConfig], *, with_retry_after: bool = False) -> WorstCase:
    """The bounds for `chain`, outermost first.

    `with_retry_after` assumes that each failure asks for the longest wait that a retry accepts.
    """
    case, limiter = WorstCase(), None
    for layer in reversed(chain):
        settings, kind = layer.settings, layer.kind.name
        if kind == "retry":
            case = _retried(case, settings, limiter, with_retry_after)
        elif kind == "rate_limiter":
            case, limiter = _delayed(case, settings.timeout_duration), settings
        elif kind == "time_limiter":
            limit = settings.timeout_duration
            seconds = case.seconds if settings.inline else min(case.seconds, limit)
            case = WorstCase(case.attempts, seconds, min(case.waiting, limit))
        elif kind == "hedge":
            case = _hedged(case, settings)
        else:
            case = _delayed(case, getattr(settings, "max_wait_duration", 0.0))
    return case


def _delayed(case: WorstCase, wait: float) -> WorstCase:
    return WorstCase(case.attempts, case.seconds + wait, case.waiting + wait)


def _hedged(once: WorstCase, hedge: Any) -> WorstCase:
    # The last hedge starts while the first attempt still runs.
    delay = math.inf if hedge.delay is None else hedge.delay
    last_start = min(delay * hedge.max_hedges, once.seconds) if hedge.max_hedges else 0.0
    attempts = once.attempts * (1 + hedge.max_hedges)
    return WorstCase(attempts, last_start + once.seconds, once.waiting)


def _retried(once: WorstCase, retry: Any, limiter: Any, with_retry_after: bool) -> WorstCase:
    """Return the bounds with a retry around `once`. `limiter` is a rate limiter inside it."""
    asked = before_refusal = 0.0
    if limiter is not None:
        # A refused attempt never runs, but is repeated no sooner than the limiter has a permit.
        asked = limiter.timeout_duration + limiter.limit_refresh_period
        asked = min(asked, retry.max_retry_after)
        if limiter.algorithm is Algorithm.SEMAPHORE:
            before_refusal = limiter.timeout_duration
    if with_retry_after or retry.retry_after is not None:
        waits = [(max(wait, retry.max_retry_after), times) for wait, times in _waits(retry)]
    else:
        waits = _waits(retry)

    def total(attempt: float) -> float:
        rounds = (times * max(attempt + wait, before_refusal + asked) for wait, times in waits)
        return min(sum(rounds, attempt), (retry.max_total_duration or math.inf) + attempt)

    return WorstCase(once.attempts * retry.max_attempts, total(once.seconds), total(once.waiting))


def _waits(retry: Any) -> list[tuple[float, int]]:
    """The longest that each wait can be, and how many waits are that long."""
    count, cap = retry.max_attempts - 1, retry.exponential_max_wait_duration
    if retry.interval_bi_function is not None:
        return [(math.inf, count)] if count else []

    def highest() -> float:
        return 1 - 1e-12

    waits = [
        (backoff(retry, retry.wait_duration, cap, number, highest) / SECOND, 1)
        for number in range(1, min(count, _EXACT_WAITS) + 1)
    ]
    if count > _EXACT_WAITS:
        grows = retry.enable_exponential_backoff and retry.exponential_backoff_multiplier > 1
        waits.append(((cap or math.inf) if grows else waits[-1][0], count - _EXACT_WAITS))
    return waits
