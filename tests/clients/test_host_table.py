"""With a `hosts=` function, only idle hosts are forgotten."""

import gc
from contextlib import suppress

import pytest

import seawall
from seawall import Bulkhead, CircuitBreaker, Pipeline, RateLimiter
from seawall.clients import host_table
from seawall.clients.host_table import HostTable


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(host_table, "MAX_IDLE_HOSTS", 8)
    monkeypatch.setattr(host_table, "MAX_HOSTS", 64)


@pytest.fixture
def registry():
    return seawall.Registry()


def request(table, host, call=lambda: None):
    guard = table.acquire(host)
    try:
        with suppress(ConnectionError):
            guard.call(call)
    finally:
        table.release(host)
    return guard


def visit(table, count):
    for number in range(count):
        table.acquire(f"{number}.test")
        table.release(f"{number}.test")


def refuse():
    raise ConnectionRefusedError


def one_a_minute(host, clock, **settings):
    limit = {"limit_for_period": 1, "limit_refresh_period": 60, "timeout_duration": 0}
    return RateLimiter(host, clock=clock, **limit, **settings)


@pytest.mark.parametrize("algorithm", ["atomic", "token_bucket", "sliding_window", "semaphore"])
@pytest.mark.parametrize("view", [lambda it: it, lambda it: it.keyed_by(lambda: "tenant")])
def test_a_limiter_is_kept_until_it_has_refilled(clock, registry, algorithm, view):
    table = HostTable(lambda host: view(one_a_minute(host, clock, algorithm=algorithm)), registry)
    first = request(table, "a.test")

    visit(table, 100)
    with pytest.raises(seawall.RequestNotPermitted):
        request(table, "a.test")

    clock.advance(300)
    visit(table, 100)
    assert request(table, "a.test") is not first


def test_a_paused_limiter_is_kept(clock, registry):
    table = HostTable(lambda host: one_a_minute(host, clock), registry)
    table.acquire("a.test").pause("1h")
    table.release("a.test")

    clock.advance(300)
    visit(table, 100)

    assert table.acquire("a.test").metrics.seconds_to_wait > 0


def test_an_open_breaker_is_kept_for_its_wait_and_a_forced_one_for_good(clock, registry):
    table = HostTable(
        lambda host: CircuitBreaker(host, sliding_window_size=1, clock=clock), registry
    )
    opened, forced = request(table, "a.test", refuse), request(table, "b.test")
    forced.transition_to(seawall.State.FORCED_OPEN)

    clock.advance(59)
    visit(table, 100)
    assert registry.find(CircuitBreaker, "a.test") is opened

    clock.advance(2)
    visit(table, 100)
    assert table.acquire("a.test") is not opened
    assert table.acquire("b.test") is forced


def test_a_host_is_kept_while_a_request_or_its_work_runs(registry):
    table = HostTable(Bulkhead, registry)
    between_attempts, with_work = table.acquire("a.test"), request(table, "b.test")

    with with_work.guard():
        visit(table, 100)

    assert table.acquire("a.test") is between_attempts
    assert table.acquire("b.test") is with_work


def test_a_policy_that_all_hosts_share_keeps_none_of_them(clock, registry):
    everyone = one_a_minute("all", clock)
    everyone.acquire()
    table = HostTable(lambda host: Pipeline(everyone, CircuitBreaker(host)), registry)

    visit(table, 1000)

    assert len(registry.policies()) == 8


def test_past_the_bound_new_hosts_are_refused_until_some_are_idle(clock, registry):
    table = HostTable(lambda host: one_a_minute(host, clock), registry)
    for number in range(64):
        request(table, f"{number}.test")

    with pytest.raises(seawall.Rejected, match="64 other hosts"):
        request(table, "new.test")

    clock.advance(60)
    request(table, "new.test")


def test_a_hosts_policies_are_in_the_registry_while_the_client_lives(http, server, registry):
    http.protect(hosts=lambda host: CircuitBreaker(f"hooks {host}"), registry=registry)

    http.get(server.url)

    assert registry.find(CircuitBreaker, f"hooks {server.host}").metrics.successful_calls == 1


def test_a_collected_table_leaves_no_policies_behind(registry):
    request(HostTable(CircuitBreaker, registry), "a.test")
    gc.collect()

    request(HostTable(CircuitBreaker, registry), "b.test")

    assert [each.name for each in registry.policies()] == ["b.test"]


def visit_other_hosts(table):
    for number in range(60):
        table.acquire(f"other-{number}")
        table.release(f"other-{number}")


@pytest.mark.parametrize("state", ["OPEN", "FORCED_OPEN"])
def test_a_host_is_kept_while_a_key_of_its_breaker_is_open(monkeypatch, clock, state):
    monkeypatch.setattr(host_table, "MAX_IDLE_HOSTS", 4)
    table = host_table.HostTable(
        lambda _: seawall.CircuitBreaker("paths", clock=clock).for_key("/"), None
    )
    guard = table.acquire("first")
    guard.transition_to(state)
    table.release("first")

    visit_other_hosts(table)
    assert table.acquire("first") is guard
    table.release("first")

    clock.advance(61)
    visit_other_hosts(table)
    assert (table.acquire("first") is guard) == (state == "FORCED_OPEN")


def test_a_host_is_kept_while_a_key_of_its_bulkhead_is_in_use(monkeypatch):
    monkeypatch.setattr(host_table, "MAX_IDLE_HOSTS", 4)
    table = host_table.HostTable(lambda _: seawall.Bulkhead("paths").for_key("/"), None)
    guard = table.acquire("first")
    with guard.guard():
        table.release("first")
        visit_other_hosts(table)
        assert table.acquire("first") is guard
