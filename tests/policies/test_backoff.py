"""The waits of a retry and of an open breaker, which are Resilience4j's to the millisecond."""

import pytest

from seawall import Retry
from seawall.core.durations import MILLISECOND
from seawall.policies.backoff import backoff

JITTER = {"randomized_wait_factor": 0.5}


def times(multiplier):
    return {"exponential_backoff_multiplier": multiplier}


@pytest.mark.parametrize(
    ("settings", "base", "cap", "number", "draw", "millis"),
    [
        ({}, 1.5, None, 3, 0, 1.5),
        (times(1.5), 5.9, None, 3, 0, 10),  # 5, 7 and 10: each step rounds down.
        (times(0.5), 800, 200, 4, 0, 100),
        (times(1), 800, None, 10**12, 0, 800),
        (times(2), 800, 5000, 10**12, 0, 5000),
        (JITTER, 800, 200, 1, 0, 400),  # The cap is only for backoff.
        (JITTER, 800, None, 1, 0.9999, 1200),
        (JITTER, 1, None, 1, 0, 1),
        (times(2) | JITTER, 800, 1000, 9, 0, 1000),
    ],
)
def test_one_wait(settings, base, cap, number, draw, millis):
    settings, cap = Retry("r", **settings).settings, cap and cap / 1000

    assert backoff(settings, base / 1000, cap, number, lambda: draw) == millis * MILLISECOND


@pytest.mark.parametrize("cap", [None, 5])
def test_a_cap_turns_backoff_on(cap):
    settings = Retry("r", exponential_max_wait_duration=cap).settings

    assert settings.enable_exponential_backoff == (cap is not None)
