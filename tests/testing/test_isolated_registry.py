import pytest

import seawall
from seawall import testing

SHARED = {
    "seawall.ratelimiter.instances.quota": {
        "limitForPeriod": 1,
        "limitRefreshPeriod": "2s",
        "shared": True,
    }
}


def test_a_shared_policy_counts_alone_on_the_clock_of_the_test(clock):
    with testing.isolated_registry(SHARED, clock=clock) as registry:
        registry.rate_limiter("quota").acquire()
        assert registry.reload() == []
        registry.rate_limiter("quota").acquire()

    assert clock.sleeps == [2]


def test_a_store_that_is_given_is_used(tmp_path):
    with (
        seawall.connect(tmp_path / "store.db") as store,
        testing.isolated_registry(SHARED, store=store) as registry,
    ):
        assert registry.rate_limiter("quota").store is store


@pytest.mark.parametrize("sources", [[], [SHARED]])
def test_an_application_that_forgets_its_store_is_still_told(sources):
    with testing.isolated_registry(*sources), pytest.raises(seawall.ConfigError, match="a store"):
        seawall.configure(SHARED).rate_limiter("quota")
