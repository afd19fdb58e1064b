"""A store gives a policy another backend. The policy's class stays the same."""

import subprocess
import sys

import pytest

from seawall import Bulkhead, BulkheadFull, CallNotPermitted, CircuitBreaker, RateLimiter
from seawall.policies.overrides import set_override
from tests.support.fleet import LONG_STORE_TIMEOUT, admitted
from tests.support.stores import on


def counting(base):
    """A user's subclass, with its own constructor and a hook that counts the calls that fail."""

    class Counting(base):
        def __init__(self, name, database, **settings):
            self.errors = 0
            super().__init__(name, store=database, **LONG_STORE_TIMEOUT, **settings)

        def on_error(self, ticket, error):
            self.errors += 1
            return super().on_error(ticket, error)

    return Counting


def fail():
    raise OSError


@on("sqlite")
def test_a_subclass_of_a_limiter_shares_its_limit(store, mode):
    settings = {"limit_for_period": 3, "limit_refresh_period": "1h", "timeout_duration": 0}
    a, b = (counting(RateLimiter)("api", store, **settings) for _ in "ab")

    with pytest.raises(OSError):
        mode.call(a, fail)

    assert (a.errors, admitted(b, 5)) == (1, 2)


@on("sqlite")
def test_a_subclass_of_a_bulkhead_shares_its_permits(store, mode):
    a, b = (counting(Bulkhead)("db", store, max_concurrent_calls=1) for _ in "ab")

    with a.guard(), pytest.raises(BulkheadFull, match="in all processes"):
        mode.call(b, int)
    with pytest.raises(OSError):
        mode.call(b, fail)

    assert (b.errors, admitted(a, 1)) == (1, 1)


@on("sqlite")
def test_a_subclass_of_a_breaker_shares_its_state_and_follows_overrides(store, mode):
    kind = counting(CircuitBreaker)
    first = kind("db", store, sliding_window_size=1)
    set_override(store, "held")

    with pytest.raises(OSError):
        mode.call(first, fail)

    assert (first.errors, kind("db", store).state) == (1, "OPEN")
    with pytest.raises(CallNotPermitted, match="FORCED_OPEN"):
        mode.call(kind("held", store), int)


def test_a_local_policy_loads_no_store_code():
    program = """if True:
        import sys, seawall
        limiter = seawall.RateLimiter("a", limit_refresh_period=1)
        seawall.Pipeline(seawall.CircuitBreaker("a"), limiter, seawall.Bulkhead("a")).call(int)
        parts = (".stores", ".shared.", ".shared_state", ".overrides")
        print(*(name for name in sys.modules if any(part in name for part in parts)))
    """

    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    assert set(loaded) <= {"seawall.policies.shared.settings", "seawall.policies.shared.events"}
