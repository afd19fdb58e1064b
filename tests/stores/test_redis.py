"""What is particular to the Redis store."""

import contextlib
import socket
import threading
import traceback

import pytest
import redis as redis_py

import seawall
from seawall.events import StoreLost
from seawall.stores.redis.store import VERSION
from tests.support.calls import record
from tests.support.fleet import PATIENT, admitted
from tests.support.servers import PASSWORD, Redis, free_port, until
from tests.support.stores import on

ON_REDIS = on("redis")


@pytest.fixture
def client(redis):
    with redis_py.Redis.from_url(redis.url) as client:
        yield client


def limiter(store, limit=3):
    return seawall.RateLimiter(
        "api",
        store=store,
        limit_for_period=limit,
        limit_refresh_period="1h",
        timeout_duration=0,
        **PATIENT,
    )


def use_everything(store):
    quota = limiter(store)
    quota.for_key("sk-secret").acquire()
    seawall.CircuitBreaker("api", store=store, **PATIENT).transition_to("OPEN")
    block = seawall.Bulkhead("api", store=store, **PATIENT).guard()
    assert admitted(quota, 5) == 3
    return block


def told(error):
    return "".join(traceback.format_exception(error.type, error.value, None))


@ON_REDIS
def test_every_key_expires_is_in_one_slot_and_hides_the_users_keys(store, client):
    with use_everything(store):
        keys = client.keys(f"*{store.namespace}*")
        lifetimes = {key: client.pttl(key) for key in keys}

    assert len(keys) >= 8
    assert all(key.startswith(b"seawall:{%b}:" % store.namespace.encode()) for key in keys)
    assert -1 not in lifetimes.values()
    assert not any(b"secret" in key for key in keys)


@ON_REDIS
def test_a_decision_is_one_command_and_a_closed_breaker_sends_none(store, client):
    quota = limiter(store, limit=10_000)
    breaker = seawall.CircuitBreaker("api", store=store, **PATIENT)
    quota.acquire()

    def commands_for(guard):
        before = client.info("commandstats")["cmdstat_evalsha"]["calls"]
        assert admitted(guard, 1000) == 1000
        return client.info("commandstats")["cmdstat_evalsha"]["calls"] - before

    # The rest is the background beat, of this test's policies and of any still alive.
    assert 1000 <= commands_for(quota) < 1500
    assert commands_for(breaker) < 500


@ON_REDIS
@pytest.mark.parametrize("command", ["SCRIPT FLUSH", "CLIENT KILL TYPE normal"])
def test_lost_scripts_and_closed_connections_are_no_outage(store, client, command):
    quota = limiter(store)
    events = record(quota, StoreLost)
    quota.acquire()

    client.execute_command(*command.split())

    assert (admitted(quota, 5), events) == (2, [])


@ON_REDIS
def test_keys_of_a_newer_release_are_refused_untouched(store, client):
    client.set(f"seawall:{{{store.namespace}}}:version", VERSION + 1)

    with pytest.raises(seawall.IncompatibleStore, match="newer release"):
        store.ping()
    assert admitted(limiter(store), 1) == 0
    assert len(client.keys(f"*{store.namespace}*")) == 1


@ON_REDIS
def test_a_full_server_is_a_clear_error(store, client):
    client.config_set("maxmemory", 1)
    try:
        with pytest.raises(seawall.StoreUnavailable, match="maxmemory"):
            store.ping()
    finally:
        client.config_set("maxmemory", 0)


def test_valkey_urls_work(redis):
    with seawall.connect(redis.url.replace("redis:", "valkey:")) as store:
        store.ping()
        assert PASSWORD not in repr(store)


def test_a_wrong_password_or_port_is_a_clear_error_without_the_password(redis):
    wrong = {
        "invalid username-password": redis.url.replace(PASSWORD, f"{PASSWORD}x"),
        "refused": redis.url.replace(str(redis.port), str(free_port())),
    }
    for cause, url in wrong.items():
        with pytest.raises(seawall.StoreUnavailable, match=cause) as error:
            seawall.connect(url).ping()
        assert PASSWORD not in told(error)


def test_a_server_that_quotes_the_password_back_is_not_quoted():
    def answer(listener):
        with listener.accept()[0] as link:
            link.recv(4096)
            link.sendall(
                f"-ERR unknown command 'AUTH', with args beginning with: '{PASSWORD}'\r\n".encode()
            )
            link.recv(4096)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, args=(listener,), daemon=True).start()
        with pytest.raises(seawall.StoreUnavailable, match="unknown command") as error:
            seawall.connect(f"redis://:{PASSWORD}@127.0.0.1:{listener.getsockname()[1]}").ping()

    assert PASSWORD not in told(error)


@pytest.mark.parametrize("rest", [":port/0", "/zero", "/0?colour=red", "/0?socket_timeout=soon"])
def test_a_bad_url_is_refused_without_the_password(rest):
    with pytest.raises(seawall.ConfigError, match="Its form is") as error:
        seawall.connect(f"redis://:{PASSWORD}@127.0.0.1{rest}")

    assert PASSWORD not in told(error)


def test_a_cluster_is_reached_through_any_node(redis):
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(Redis(cluster_enabled="yes", cluster_port=free_port()))
            for _ in range(2)
        ]
        owner, other = (stack.enter_context(redis_py.Redis.from_url(each.url)) for each in nodes)
        owner.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
        bus = owner.config_get("cluster-port")["cluster-port"]
        other.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, bus)
        for node in (owner, other):
            until(lambda node=node: node.cluster("INFO")["cluster_state"] == "ok")

        with seawall.connect(nodes[1].url) as store, use_everything(store):
            assert (owner.dbsize() >= 8, other.dbsize()) == (True, 0)
