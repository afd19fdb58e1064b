"""The shortcuts of the rate algorithms give the same answers as their general code."""

import random

import pytest

from seawall.core.rate_algorithms import FixedWindow, Rate, RateAlgorithm, TokenBucket

RATE = Rate(limit=10, period=100, origin=0)


@pytest.mark.parametrize("kind", [FixedWindow, TokenBucket])
@pytest.mark.parametrize("seed", range(5))
def test_taking_and_refunding(kind, seed):
    choose, now, held = random.Random(seed), 0, []
    short, general = kind(RATE), kind(RATE)
    for _ in range(2000):
        now += choose.choice([0, 0, 1, 7, 30, 150])
        permits, action = choose.randint(1, 12), choose.random()
        if action < 0.4:
            is_taken = short.take_if_free(RATE, now, permits)
            assert is_taken == RateAlgorithm.take_if_free(general, RATE, now, permits)
            held += [(now, permits)] * is_taken
        elif action < 0.6:
            wait, is_granted = short.reserve(RATE, now, permits, 300)
            assert (wait, is_granted) == general.reserve(RATE, now, permits, 300)
            held += [(now + wait, permits)] * is_granted
        elif action < 0.65:
            short.pause(now + 20), general.pause(now + 20)
        elif held:
            at, permits = held.pop(choose.randrange(-min(len(held), 3), 0))
            short.refund(RATE, now, at, permits)
            RateAlgorithm.refund(general, RATE, now, at, permits)
        else:
            assert short.available(RATE, now) == general.available(RATE, now)
        assert (short.spare or None) == (general.spare or None)
