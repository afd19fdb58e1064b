"""What is particular to the Redis store."""

import contextlib
import re
import socket
import threading
import traceback
from pathlib import Path

import pytest
import redis as redis_py
import trustme

import seawall
from seawall.core.durations import SECOND
from seawall.core.shared_state import AlgorithmCode, LimiterOp, LimitSpec, OpCode, SharedRecord
from seawall.events import StoreLost
from seawall.stores.redis.store import PING, SCRIPTS, VERSION
from tests.support.calls import record
from tests.support.fleet import LONG_STORE_TIMEOUT, admitted
from tests.support.relay import Relay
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
        **LONG_STORE_TIMEOUT,
    )


def use_everything(store):
    quota = limiter(store)
    quota.for_key("sk-secret").acquire()
    seawall.CircuitBreaker("api", store=store, **LONG_STORE_TIMEOUT).transition_to("OPEN")
    block = seawall.Bulkhead("api", store=store, **LONG_STORE_TIMEOUT).guard()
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
    breaker = seawall.CircuitBreaker("api", store=store, **LONG_STORE_TIMEOUT)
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


def test_a_connection_that_is_closed_while_it_opens_is_no_outage(redis):
    with Relay(redis.port) as relay, seawall.connect(relay.url(redis.url)) as store:
        relay.cut_replies("OK")

        store.ping()

        assert relay.counts().cuts == 1


def test_after_a_lost_reply_only_an_unconditional_write_is_sent_again(redis):
    timeout = 30 * SECOND
    with Relay(redis.port) as relay, seawall.connect(relay.url(redis.url)) as store:
        seen = store.shared.read("lost", None, timeout)
        record = SharedRecord("text", seen.now + 60_000_000)
        relay.cut_replies("lost-", times=1)
        store.shared.put("lost", "lost-put", record, timeout)
        relay.cut_replies("lost-", times=1)

        with pytest.raises(seawall.StoreUnavailable):
            store.shared.compare_and_swap("lost", seen, {"lost-swap": record}, timeout)

        assert relay.counts().cuts == 2
        assert len(store.shared.read("lost", None, timeout).records) == 2


@ON_REDIS
def test_keys_of_a_newer_release_are_refused_untouched(store, client):
    client.set(f"seawall:{{{store.namespace}}}:version", VERSION + 1)

    with pytest.raises(seawall.IncompatibleStore, match="newer release"):
        store.ping()
    assert store.answered_at > 0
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


@pytest.mark.parametrize(
    ("scheme", "rest"),
    [
        ("redis", ":port/0"),
        ("redis", "/zero"),
        ("redis", "/0?colour=red"),
        ("redis", "/0?socket_timeout=soon"),
        ("redis", "/0?socket_timeout=-1"),
        ("redis", "/0?max_connections=10"),
        ("redis", "/0?ssl=perhaps"),
        ("redis", "/0?ssl_cert_reqs=required"),
        ("redis", "/0?sentinel_password=x"),
        ("redis", ":1,127.0.0.1:2/1"),
        ("rediss", "/0?ssl=false"),
        ("rediss", "/0?ssl_cert_reqs=perhaps"),
        ("redis+secure", "/0"),
        ("redis+sentinel", ""),
        ("redis+sentinel", "/main/zero"),
    ],
)
def test_a_bad_url_is_refused_without_the_password(scheme, rest):
    with pytest.raises(seawall.ConfigError, match="Its form is") as error:
        seawall.connect(f"{scheme}://:{PASSWORD}@127.0.0.1{rest}")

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


@pytest.fixture
def secure(redis):
    """A server whose TLS port has a certificate for 127.0.0.1, that port, and the CA's file."""
    authority, port = trustme.CA(), free_port()
    certificate = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    with certificate.tempfile() as own, authority.cert_pem.tempfile() as trusted:
        Path(own).chmod(0o644)
        with Redis(tls_port=port, tls_cert_file=own, tls_key_file=own, tls_auth_clients="no"):
            yield port, trusted


@pytest.mark.parametrize(
    ("scheme", "option"),
    [
        *((each, "") for each in ("rediss", "valkeys", "redis+ssl", "redis+tls", "REDIS+SSL")),
        ("redis", "&ssl=true"),
        ("rediss", "&ssl_cert_reqs=CERT_REQUIRED"),
    ],
)
def test_every_way_to_ask_for_tls_gets_it(secure, scheme, option):
    port, trusted = secure
    url = f"{scheme}://:{PASSWORD}@127.0.0.1:{port}/0?ssl_ca_certs={trusted}{option}"

    with seawall.connect(url) as store:
        store.ping()


def test_a_certificate_must_be_trusted_and_for_the_host(secure):
    port, trusted = secure
    for rest in (f"127.0.0.1:{port}", f"localhost:{port}?ssl_ca_certs={trusted}"):
        with pytest.raises(seawall.StoreUnavailable, match="certificate verify failed"):
            seawall.connect(f"rediss://:{PASSWORD}@{rest}").ping()

    with seawall.connect(f"rediss://:{PASSWORD}@localhost:{port}?ssl_cert_reqs=none") as store:
        store.ping()


@pytest.mark.parametrize(
    "option",
    [
        "decode_responses=True",
        "protocol=3",
        "retry_on_timeout=true",
        "health_check_interval=30",
        "client_name=shop",
    ],
)
def test_a_url_that_is_shared_with_redis_py_works(redis, option):
    with seawall.connect(f"{redis.url}?{option}", namespace=option.split("=")[0]) as store:
        assert admitted(limiter(store), 5) == 3


def commands_in(source):
    return {each.decode() for each in re.findall(rb"(?:call\(|\{)'([A-Z]+)'", source)}


def test_ping_tries_every_command_that_a_script_uses():
    assert commands_in(b"".join(SCRIPTS.values())) <= commands_in(PING)


@ON_REDIS
def test_ping_passes_only_for_a_user_who_may_do_everything(store, redis, client):
    needed = sorted(commands_in(PING) | {"EVALSHA", "SCRIPT|LOAD"})

    def connect_with(commands):
        rules = ["reset", "on", ">pw", "~seawall:*", *(f"+{each}" for each in commands)]
        client.execute_command("ACL", "SETUSER", "app", *rules)
        url = f"redis://app:pw@127.0.0.1:{redis.port}"
        return seawall.connect(url, namespace=store.namespace)

    for lacking in needed:
        with (
            connect_with(set(needed) - {lacking}) as limited,
            pytest.raises(seawall.StoreUnavailable, match=f"(?i){re.escape(lacking)}"),
        ):
            limited.ping()
    with connect_with(needed) as allowed, use_everything(allowed):
        allowed.ping()


@ON_REDIS
def test_keys_of_the_last_release_are_kept_and_marked(store, client):
    key = f"seawall:{{{store.namespace}}}:version"
    client.set(key, 1)

    store.ping()

    assert int(client.get(key)) == VERSION


@ON_REDIS
def test_ping_leaves_no_keys_of_its_own(store, client):
    store.ping()

    until(lambda: not client.keys(f"seawall:{{{store.namespace}}}:ping*"), 10)
    assert client.keys(f"seawall:{{{store.namespace}}}:*")


@ON_REDIS
def test_after_a_lost_reply_a_batch_is_sent_again_unless_it_frees_permits(site, redis):
    spec, timeout = LimitSpec(site.namespace, AlgorithmCode.FIXED_WINDOW, 9, 10**10, 1), 30 * SECOND
    reserve, refund = LimiterOp("", OpCode.RESERVE, 1), LimiterOp("", OpCode.REFUND, 1)
    with Relay(redis.port) as relay, seawall.connect(relay.url(redis.url)) as store:
        store.ping()
        relay.cut_replies(r"^\$40\r\n\x01")
        assert store.apply_limiter_ops(spec, [reserve], timeout)[0].available == 7

        relay.cut_replies(r"^\$40\r\n\x01")
        with pytest.raises(seawall.StoreUnavailable):
            store.apply_limiter_ops(spec, [reserve, refund], timeout)

        store.ping()
        store.close()
        until(lambda: relay.counts().open == 0, 10)


@ON_REDIS
def test_a_frozen_server_is_said_not_to_answer_in_time(site, store):
    store.ping()
    site.server.pause()

    with pytest.raises(seawall.StoreUnavailable, match="did not answer within 10ms"):
        store.count_keys("api", SECOND // 100)


def test_a_server_of_another_kind_is_a_permanent_error():
    def answer(listener):
        with listener.accept()[0] as link:
            link.recv(4096)
            link.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            link.recv(4096)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, args=(listener,), daemon=True).start()
        with pytest.raises(seawall.IncompatibleStore, match="does not speak Redis's protocol"):
            seawall.connect(f"redis://127.0.0.1:{listener.getsockname()[1]}").ping()
