"""A Redis store follows its keys: to another node of a cluster, and by Sentinel."""

import contextlib
import socket
import threading

import pytest
import redis as redis_py

import seawall
from tests.support.fleet import LONG_STORE_TIMEOUT, admitted
from tests.support.servers import PASSWORD, Redis, free_port, until

REPLICATED = {"masterauth": PASSWORD, "repl_diskless_sync_delay": 0}
VERSION_KEY = "seawall:{default}:version"


class Sentinel(Redis):
    def __init__(self, primary, password=PASSWORD):
        super().__init__()
        self._lines = [
            f"bind 127.0.0.1\nport {self.port}",
            f"requirepass {password}" if password else "",
            f"sentinel monitor main 127.0.0.1 {primary.port} 1",
            f"sentinel auth-pass main {PASSWORD}",
            "sentinel failover-timeout main 3000",
        ]

    def _command(self):
        path = self.folder / "sentinel.conf"
        path.write_text("\n".join(self._lines))
        path.chmod(0o666)
        return [self._program, str(path), "--sentinel"]

    def _answers(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 5):
            return True


@pytest.fixture
def keep(redis):
    """Returns a function that enters a context until the test ends."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


def ask(server, *words):
    connection = redis_py.Connection(
        host="127.0.0.1", port=server.port, password=PASSWORD, protocol=2, decode_responses=True
    )
    try:
        connection.send_command(*words)
        return connection.read_response()
    finally:
        connection.disconnect()


def url(*servers, scheme="redis", path=""):
    hosts = ",".join(f"127.0.0.1:{getattr(each, 'port', each)}" for each in servers)
    return f"{scheme}://:{PASSWORD}@{hosts}{path}"


def by_sentinel(*sentinels, path="/main"):
    return url(*sentinels, scheme="redis+sentinel", path=path)


def limiter(store):
    return seawall.RateLimiter(
        "api",
        store=store,
        limit_for_period=5,
        limit_refresh_period="30d",
        algorithm="token_bucket",
        timeout_duration=0,
        on_store_error="reject",
        **LONG_STORE_TIMEOUT,
    )


def answers(store):
    with contextlib.suppress(seawall.StoreUnavailable):
        store.ping()
        return True


def permits_left(store):
    """Takes them all, once the limiter has noticed that the store is back."""
    quota = limiter(store)
    return until(lambda: admitted(quota, 1)) + admitted(quota, 5)


def replicated(primary, replica):
    until(lambda: ask(replica, "ROLE")[3] == "connected")
    ask(primary, "INCR", "{default}:mark")
    offset = ask(primary, "ROLE")[1]
    until(lambda: ask(replica, "ROLE")[4] >= offset)


def cluster(keep):
    """Returns a node that owns every slot, and one that owns none."""
    settings = {"cluster_enabled": "yes", **REPLICATED}
    owner, other = (keep(Redis(cluster_port=free_port(), **settings)) for _ in range(2))
    ask(owner, "CLUSTER", "ADDSLOTS", *range(16384))
    bus = ask(owner, "CONFIG", "GET", "cluster-port")[1]
    ask(other, "CLUSTER", "MEET", "127.0.0.1", owner.port, bus)
    for node in (owner, other):
        until(lambda node=node: "cluster_state:ok" in ask(node, "CLUSTER", "INFO"))
    until(lambda: ask(other, "CLUSTER", "MYID") in ask(owner, "CLUSTER", "NODES"))
    return owner, other


def watched_pair(keep):
    """Returns a primary, its replica, and a sentinel that knows both."""
    primary, replica = keep(Redis(**REPLICATED)), keep(Redis(**REPLICATED))
    ask(replica, "REPLICAOF", "127.0.0.1", primary.port)
    replicated(primary, replica)
    return primary, replica, keep(Sentinel(primary))


def fail_over(sentinel, replica):
    def has_begun():
        with contextlib.suppress(redis_py.ResponseError):  # It has yet to hear from the replica.
            return ask(sentinel, "SENTINEL", "FAILOVER", "main")

    until(has_begun)
    until(lambda: str(replica.port) in ask(sentinel, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main"))


def test_a_clusters_failover_is_followed_when_the_only_node_in_the_url_dies(keep):
    owner, replica = cluster(keep)
    ask(replica, "CLUSTER", "REPLICATE", ask(owner, "CLUSTER", "MYID"))
    replicated(owner, replica)
    until(lambda: len(ask(owner, "CLUSTER", "SLOTS")[0]) == 4)
    store = keep(seawall.connect(url(owner)))
    assert admitted(limiter(store), 2) == 2
    replicated(owner, replica)

    owner.kill()
    assert not answers(store)
    ask(replica, "CLUSTER", "FAILOVER", "TAKEOVER")

    until(lambda: answers(store))
    assert permits_left(store) == 3
    keep(seawall.connect(url(owner, replica))).ping()


def test_a_slot_that_moves_to_another_node_keeps_its_counts(keep):
    source, target = cluster(keep)
    store = keep(seawall.connect(url(source, scheme="redis+cluster")))
    quota = limiter(store)
    assert admitted(quota, 2) == 2
    slot = ask(source, "CLUSTER", "KEYSLOT", VERSION_KEY)
    source_id, target_id = (ask(each, "CLUSTER", "MYID") for each in (source, target))

    ask(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    ask(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    keys = ask(source, "CLUSTER", "GETKEYSINSLOT", slot, 100)
    options = ["AUTH", PASSWORD, "KEYS", *keys]
    ask(source, "MIGRATE", "127.0.0.1", target.port, "", 0, 10_000, *options)
    counts = []
    caller = threading.Thread(target=lambda: counts.append(admitted(quota, 5)))
    caller.start()
    until(lambda: "errorstat_ASK" in ask(source, "INFO", "errorstats"))
    for node in (target, source):
        ask(node, "CLUSTER", "SETSLOT", slot, "NODE", target_id)
    caller.join()

    assert counts == [3]


def test_servers_that_are_no_cluster_are_refused_untouched(keep):
    first, second = keep(Redis()), keep(Redis())

    with pytest.raises(seawall.IncompatibleStore, match="not part of one"):
        keep(seawall.connect(url(first, second))).ping()

    assert ask(first, "DBSIZE") == ask(second, "DBSIZE") == 0


@pytest.mark.parametrize("is_planned", [False, True], ids=["killed", "planned"])
def test_a_failover_by_sentinel_is_followed(keep, is_planned):
    primary, replica, sentinel = watched_pair(keep)
    store = keep(seawall.connect(by_sentinel(free_port(), sentinel, path="/main/3")))
    assert admitted(limiter(store), 2) == 2
    replicated(primary, replica)

    if not is_planned:
        primary.kill()
        assert not answers(store)
    fail_over(sentinel, replica)

    # After a planned one the old primary still answers, so only the new one can tell.
    ask(replica, "CONFIG", "RESETSTAT")
    until(lambda: answers(store) and "cmdstat_evalsha" in ask(replica, "INFO", "commandstats"))
    assert permits_left(store) == 3
    assert "db3:" in ask(replica, "INFO", "keyspace")


def test_the_primary_stays_in_use_while_no_sentinel_answers(keep):
    primary = keep(Redis())
    sentinel = keep(Sentinel(primary))
    store = keep(seawall.connect(by_sentinel(sentinel)))
    store.ping()

    sentinel.kill()
    ask(primary, "CLIENT", "KILL", "TYPE", "normal")

    assert admitted(limiter(store), 7) == 5
    with pytest.raises(seawall.StoreUnavailable, match="no sentinel named the primary"):
        keep(seawall.connect(by_sentinel(sentinel))).ping()


def test_unresponsive_sentinels_are_skipped_across_calls(keep):
    unresponsive = [keep(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]
    sentinel = keep(Sentinel(keep(Redis())))
    store = keep(
        seawall.connect(by_sentinel(*unresponsive, sentinel, path="/main?socket_timeout=0.2"))
    )

    def outcome():
        with contextlib.suppress(seawall.StoreUnavailable):
            return store.shared.read("collection", None, timeout=100_000_000)

    assert outcome() is None
    until(outcome)


@pytest.mark.parametrize(
    ("password", "options"), [(None, ""), (PASSWORD, ""), ("own", "?sentinel_password=own")]
)
def test_sentinels_may_have_no_password_the_servers_or_their_own(keep, redis, password, options):
    sentinel = keep(Sentinel(redis, password))
    store = keep(seawall.connect(by_sentinel(sentinel, path=f"/main{options}")))

    store.ping()

    assert "=own" not in repr(store)
    with pytest.raises(seawall.StoreUnavailable, match="no primary of that name"):
        keep(seawall.connect(by_sentinel(sentinel, path=f"/other{options}"))).ping()


def test_a_password_for_tls_is_not_offered_to_a_sentinel_without_tls(keep, redis):
    sentinel = keep(Sentinel(redis))
    address = url(sentinel, scheme="rediss+sentinel", path="/main?sentinel_ssl=false")

    with pytest.raises(seawall.StoreUnavailable, match=r"no sentinel .* Authentication required"):
        keep(seawall.connect(address)).ping()
