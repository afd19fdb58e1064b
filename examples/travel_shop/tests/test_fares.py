"""Policies on a manual clock: ten minutes pass in no time."""

import httpx
import pytest
from shop import fake_partners
from shop.partners import fare

import seawall


def test_the_last_fare_is_shown_for_ten_minutes_of_an_outage(clock):
    known = fare("Lisbon")
    fake_partners.down.add("airline")

    assert fare("Lisbon") == known
    assert clock.sleeps == [0.1]

    clock.advance("11m")
    with pytest.raises(httpx.HTTPStatusError, match="503"):
        fare("Lisbon")


def test_a_failing_airline_is_left_alone_and_then_tried_again(clock, policies):
    fare("Lisbon")
    fake_partners.down.add("airline")
    for _ in range(5):
        fare("Lisbon")
    fake_partners.down.clear()

    assert policies.circuit_breaker("airline").state == "OPEN"
    with pytest.raises(seawall.CallNotPermitted):
        fare("Oslo")

    clock.advance("6s")
    assert fare("Oslo") > 0


def test_calls_beyond_the_quota_wait_for_the_next_second(clock):
    for _ in range(50):
        fare("Lisbon")
    assert clock.elapsed == 0

    fare("Lisbon")
    assert clock.elapsed == 1
