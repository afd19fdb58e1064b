"""The default and the range of each numeric setting, on which programs and their files rely.

`make docs` rewrites the docs' tables from the code, so those would not show a change here.
"""

from contextlib import suppress

import pytest

import seawall
from tests.support.calls import Script

NANO, MILLI = 1e-9, 0.001
BACKOFF = {
    "exponential_backoff_multiplier": (1.5, 0.001, 1000),
    "randomized_wait_factor": (0.5, 0, 0.999),
}

# For each setting: its default, a lowest value that works, and a highest one if it has a maximum.
SETTINGS = {
    seawall.AdaptiveBulkhead: {
        "initial_limit": (20, 1, 100_000),
        "min_limit": (1, 1, 1000),
        "max_limit": (1000, 1, 100_000),
        "latency_tolerance": (1.5, 1.1, 10),
        "probe_interval": (30, 1),
        "max_wait_duration": (0, 0),
    },
    seawall.Bulkhead: {
        "max_concurrent_calls": (25, 0),
        "max_wait_duration": (0, 0),
        "lease": (10, 1),
    },
    seawall.Chaos: {"error_rate": (0, 0, 100), "latency_rate": (0, 0, 100), "latency": (1, 0)},
    seawall.CircuitBreaker: {
        "failure_rate_threshold": (50, 0.001, 100),
        "slow_call_rate_threshold": (100, 0.001, 100),
        "slow_call_duration_threshold": (60, NANO),
        "sliding_window_size": (100, 1),
        "minimum_number_of_calls": (100, 1),
        "consecutive_failures": (None, 1),
        "wait_duration_in_open_state": (60, MILLI),
        "permitted_number_of_calls_in_half_open_state": (10, 1),
        "max_wait_duration_in_half_open_state": (0, 0),
        "max_keys": (100_000, 1),
        "lease": (10, 1),
        **BACKOFF,
    },
    seawall.Hedge: {
        "delay_percentile": (95, 50, 99.9),
        "max_hedges": (1, 0, 10),
        "percent_of_calls": (10, 0, 1000),
        "max_abandoned_calls": (100, 1),
    },
    seawall.LastGood: {"max_age": (300, NANO), "max_entries": (1000, 1)},
    seawall.RateLimiter: {
        "limit_for_period": (50, 1),
        "timeout_duration": (5, 0),
        "max_keys": (1_000_000, 1),
    },
    seawall.Retry: {
        "max_attempts": (3, 1),
        "wait_duration": (0.5, 0),
        "max_retry_after": (60, 0),
        "max_total_duration": (None, NANO),
        **BACKOFF,
    },
    seawall.RetryBudget: {
        "percent_of_calls": (20, 0, 1000),
        "min_per_second": (1, 0, 1_000_000),
        "max_burst": (20, 1),
    },
    seawall.ThreadPoolBulkhead: {
        "max_thread_pool_size": (None, 1, 100_000),
        "queue_capacity": (100, 0),
        "keep_alive_duration": (0.02, 0),
    },
    seawall.TimeLimiter: {"timeout_duration": (1, 0), "max_abandoned_calls": (64, 1)},
}
REQUIRED = {
    seawall.LastGood: {"key": "arguments"},
    seawall.RateLimiter: {"limit_refresh_period": NANO},
}


def use(policy):
    """Makes a call that fails and one that succeeds. Only rejections and timeouts are expected."""
    if isinstance(policy, seawall.RetryBudget):
        policy = seawall.Retry("r", budget=policy, clock=policy.clock)
    for guard in (policy, *([policy.for_key("k")] if hasattr(policy, "for_key") else [])):
        for outcome in (ConnectionError(), None):
            with suppress(ConnectionError, seawall.Rejected, seawall.TimeLimitExceeded):
                guard.call(lambda outcome=outcome: Script(outcome)())
    if isinstance(policy, seawall.ThreadPoolBulkhead):
        policy.close()


@pytest.mark.parametrize("kind", SETTINGS)
def test_the_defaults(kind, clock):
    use(policy := kind("a", clock=clock, **REQUIRED.get(kind, {})))

    defaults = {name: getattr(policy.settings, name) for name in SETTINGS[kind]}
    assert defaults == {name: values[0] for name, values in SETTINGS[kind].items()}


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_policy_works_at_the_ends_of_each_range_and_refuses_more(kind, clock):
    def build(name, value):
        return kind("a", clock=clock, **REQUIRED.get(kind, {}), **{name: value})

    for name, (_, lowest, *highest) in SETTINGS[kind].items():
        for value in (lowest, *highest):
            use(build(name, value))
        for value in (lowest - 1, *(each + 1 for each in highest)):
            with pytest.raises(seawall.ConfigError, match=name):
                build(name, value)
