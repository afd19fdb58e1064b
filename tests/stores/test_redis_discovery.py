"""Which Redis servers are asked, and which connections are kept, on a made-up network.

`test_redis_failover.py` has real clusters and sentinels.
"""

from types import SimpleNamespace

import pytest
from redis import exceptions

from seawall.core.durations import SECOND
from seawall.stores.redis.discovery import request
from seawall.stores.redis.pool import NoReply, RedisPool
from seawall.stores.redis.url import read_url
from tests.support.calls import Script, holds_after_fork

PRIMARY = "SENTINEL GET-MASTER-ADDR-BY-NAME main"
PEERS = "SENTINEL SENTINELS main"
SENTINELS = "redis+sentinel://s:1,t:1/main"
MOVING = exceptions.TryAgainError("later")


def moved(host):
    return exceptions.MovedError(f"1 {host}:1")


def slots(*hosts):
    return [[0, 16383, *([host.encode(), 1, b"id"] for host in hosts)]]


class Network:
    """`servers` has each host's replies, by command. A host that is missing is down.

    Each connection takes a second. `dialled` has their hosts, and `asked` the commands.
    """

    def __init__(self, clock):
        self.clock, self.servers, self.dialled, self.asked, self.open = clock, {}, [], [], []
        self.background = []
        self.submit = self.background.append

    def pool(self, url):
        url, kind = read_url(url), lambda **options: Connection(self, **options)
        url = url._replace(
            server=url.server._replace(kind=kind), sentinel=url.sentinel._replace(kind=kind)
        )
        return RedisPool(url, lambda it: request(it, "HELLO"), lambda work: self.submit(work))

    def run(self, pool, seconds=1000):
        """Returns the hosts that a command dialled, and the host that ran it or its error."""
        self.dialled.clear()
        self.asked.clear()
        try:
            [outcome] = pool.exchange([b"RUN"], round(seconds * SECOND), False)
        except exceptions.RedisError as error:
            outcome = type(error)
        return "".join(self.dialled), outcome

    @property
    def open_hosts(self):
        return "".join(sorted(each.host for each in self.open))


class Connection:
    has_input = False

    def __init__(self, network, host, port, password=None, **_):
        self.network, self.host, self.port, self.password = network, host, port, password

    def connect(self):
        if self not in self.network.open:
            self.network.dialled.append(self.host)
            self.network.clock.advance(1)
            self.network.open.append(self)
            assert len(self.network.dialled) < 200

    def disconnect(self):
        self.network.open[:] = [each for each in self.network.open if each is not self]

    def send_command(self, *words):
        self.connect()
        self.command = " ".join(words)
        self.network.asked.append(self.command)

    def send_packed_command(self, commands, _):
        self.send_command(commands[0].decode())

    def can_read(self, seconds):
        self.network.timeout = seconds
        return self.command == "RUN" if seconds else self.has_input

    def read_response(self):
        server, command, self.command = self.network.servers.get(self.host), self.command, None
        assert command, "no reply is due"
        if server is None:
            raise exceptions.ConnectionError(self.host)
        if server.get("password", self.password) != self.password:
            raise exceptions.AuthenticationError
        reply = server.get(command, self.host if command == "RUN" else [])
        return Script(reply() if callable(reply) else reply)()


@pytest.fixture
def network(clock, monkeypatch):
    for module in ("pool", "discovery"):
        monkeypatch.setattr(f"seawall.stores.redis.{module}.SYSTEM_CLOCK", clock)
    sleep = SimpleNamespace(sleep=lambda seconds: clock.sleep(round(seconds * SECOND)))
    monkeypatch.setattr("seawall.stores.redis.pool.time", sleep)
    return Network(clock)


def test_a_search_stops_at_its_deadline_and_the_next_goes_on_with_the_other_nodes(network):
    pool, network.servers["d"] = network.pool("redis://a:1,b:1,c:1,d:1"), {}

    assert network.run(pool, seconds=2) == ("ab", exceptions.ConnectionError)
    assert network.run(pool) == ("cd", "d")
    assert (network.run(pool), network.open_hosts) == (("", "d"), "d")
    pool.close()
    assert (network.run(pool), network.asked) == (("d", "d"), ["HELLO", "RUN"])


@pytest.mark.parametrize(
    ("replies", "outcome"),
    [
        ({"a": moved("c"), "b": [], "c": []}, ("ac", "c")),
        ({"a": moved("b"), "b": exceptions.ResponseError(), "c": []}, ("abc", "c")),
        (
            {"a": exceptions.ResponseError(), "b": moved("a"), "c": []},
            ("ab", exceptions.ResponseError),
        ),
    ],
    ids=["followed", "not asked twice", "to a node that has failed"],
)
def test_a_redirect_at_the_handshake(network, replies, outcome):
    network.servers = {host: {"HELLO": reply} for host, reply in replies.items()}

    assert network.run(network.pool("redis://a:1,b:1,c:1")) == outcome


def test_up_to_64_redirects_are_followed(network):
    network.servers = {str(n): {"HELLO": moved(n + 1)} for n in range(100)}

    _, error = network.run(network.pool("redis://0:1"))

    assert (len(network.dialled), error) == (1 + 64, exceptions.MovedError)


@pytest.mark.parametrize(("command", "tries"), [("HELLO", 3), ("RUN", 3 + 3)])
def test_a_node_whose_slot_is_moving_is_waited_for_until_the_deadline(
    network, clock, command, tries
):
    network.servers = {"a": {command: MOVING}, "b": {}}

    assert network.run(network.pool("redis://a:1,b:1"), 3.04) == (
        "a" * tries,
        exceptions.TryAgainError,
    )
    assert clock.sleeps == [0.02] * 2


def test_after_an_error_the_idle_connections_close_and_another_node_goes_first(network):
    pool = network.pool("redis://a:1,b:1")
    network.servers = {"a": {}, "b": {}}
    hold_idle(network, pool, "a", 2)
    network.servers["a"]["RUN"] = exceptions.ResponseError()

    assert (network.run(pool), network.open_hosts) == (("", exceptions.ResponseError), "")
    assert network.run(pool) == ("b", "b")


def hold_idle(network, pool, host, count):
    """Runs `count` commands at once, and so leaves that many connections."""
    left = iter(range(count - 1, -1, -1))
    network.servers[host]["RUN"] = lambda: next(left) and network.run(pool)
    network.run(pool)
    del network.servers[host]["RUN"]


def test_up_to_32_connections_stay_idle_and_a_forked_child_has_none(network):
    pool, network.servers["a"] = network.pool("redis://a:1"), {}
    hold_idle(network, pool, "a", 40)
    before = len(network.open)

    assert holds_after_fork(lambda: pool.exchange_if_connected(b"RUN", SECOND) is None)
    pool.close()
    assert before - len(network.open) == 32


def test_an_idle_connection_that_has_input_is_replaced(network):
    pool, network.servers["a"] = network.pool("redis://a:1,b:1"), {}
    network.run(pool)
    network.open[0].has_input = True

    assert (network.run(pool), network.open_hosts) == (("a", "a"), "a")


def test_the_fast_path_uses_only_an_idle_connection_and_hides_an_error_reply(network):
    pool, network.servers["a"] = network.pool("redis://a:1"), {}
    assert (pool.exchange_if_connected(b"RUN", SECOND), network.dialled) == (None, [])
    network.run(pool)
    assert (pool.exchange_if_connected(b"RUN", SECOND // 2), network.timeout) == ("a", 0.5)

    with pytest.raises(NoReply):
        pool.exchange_if_connected(b"SILENCE", SECOND)
    assert (network.run(pool), network.open_hosts) == (("a", "a"), "a")
    network.servers["a"]["RUN"] = exceptions.NoScriptError()
    assert pool.exchange_if_connected(b"RUN", SECOND) is None


def dialled_when_all_are_down(network, pool):
    network.servers.clear()
    pool.close()
    network.run(pool)
    return list(dict.fromkeys(network.dialled))


def test_up_to_64_of_a_clusters_nodes_are_learned(network):
    others = [f"n{n}" for n in range(70)]
    network.servers["a"] = {"CLUSTER SLOTS": slots("", "?", "n0", *others)}
    network.servers["a"]["CLUSTER SLOTS"][0].insert(2, [None, 1, b"id"])
    network.run(pool := network.pool("redis://u:1,a:1"))

    assert dialled_when_all_are_down(network, pool) == ["a", "u", *others[:63]]


def test_a_cluster_in_use_is_asked_for_its_nodes_every_10_seconds(network, clock):
    network.servers["a"] = {"CLUSTER SLOTS": slots("a", "b")}
    network.run(pool := network.pool("redis://a:1"))

    for passed, due, reply in [
        (9.999, 0, None),
        (0.001, 1, slots("a", "c")),
        (9, 0, None),
        (1, 1, []),
    ]:
        clock.advance(passed)
        network.run(pool), network.run(pool)
        assert len(network.background) == due
        if due:
            network.servers["a"]["CLUSTER SLOTS"] = reply
            network.background.pop()()

    assert (network.dialled, network.open_hosts) == ([], "aa")
    assert holds_after_fork(lambda: pool.close() or network.open_hosts == "aa")
    assert dialled_when_all_are_down(network, pool) == ["a", "c"]
    assert network.open_hosts == ""


def test_a_single_server_is_never_asked_in_the_background(network, clock):
    network.servers["a"] = {"CLUSTER SLOTS": exceptions.ResponseError()}
    network.run(pool := network.pool("redis://a:1"))
    clock.advance("1d")

    assert (network.run(pool), network.background) == (("", "a"), [])


@pytest.fixture
def watched(network):
    """A pool whose sentinels s and t name the primary a."""
    network.servers = {"a": {}, "b": {}, **{host: {PRIMARY: [b"a", b"1"]} for host in "st"}}
    pool = network.pool(SENTINELS)
    assert network.run(pool) == ("sa", "a")
    return pool


def test_the_sentinels_are_asked_again_only_after_a_failure(network, watched):
    hold_idle(network, watched, "a", 2)
    assert PRIMARY not in network.asked

    for each in network.open:
        each.has_input = True
    network.servers["s"][PRIMARY] = [b"b", b"1"]

    assert (network.run(watched), network.open_hosts) == (("b", "b"), "bs")


def test_a_sentinel_that_names_a_dead_primary_is_asked_last(network, watched):
    network.servers["t"][PRIMARY] = [b"b", b"1"]
    del network.servers["a"]
    watched.close()

    assert (network.run(watched), network.open_hosts) == (("atb", "b"), "bt")


@pytest.mark.parametrize("when", ["idle", "in use"])
def test_connections_to_a_primary_that_has_been_replaced_are_closed(network, watched, clock, when):
    clock.advance(1)
    network.run(watched)
    network.servers["s"][PRIMARY] = [b"b", b"1"]
    if when == "idle":
        network.background.pop()()
    else:
        network.servers["a"]["RUN"] = network.background.pop()
        network.run(watched)

    assert network.open_hosts == "s"
    assert network.run(watched) == ("b", "b")


def test_a_refresh_asks_for_a_second_and_the_next_goes_on_with_the_learned_sentinels(
    network, clock
):
    network.servers = {"a": {}, "s": {PRIMARY: [b"a", b"1"], PEERS: [[b"ip", b"u", b"port", b"1"]]}}
    network.run(pool := network.pool(SENTINELS))
    network.servers = {"a": {}, "u": {PRIMARY: [b"a", b"1"]}}

    for dialled, still_open in [(["t"], "a"), (["u"], "au")]:
        clock.advance(1)
        assert network.run(pool) == ("", "a")
        network.background.pop()()
        assert (network.dialled, network.open_hosts) == (dialled, still_open)


def test_a_refresh_that_got_no_thread_is_tried_a_second_later(network, watched, clock):
    network.submit = Script(RuntimeError())

    for passed, tries in [(1, 1), (0.999, 1), (0.001, 2)]:
        clock.advance(passed)
        assert (network.run(watched), network.submit.calls) == (("", "a"), tries)


@pytest.mark.parametrize(
    ("login", "options", "dialled"),
    [(":pw@", "", "ss"), (":pw@", "?sentinel_password=own", "s"), ("", "", "s")],
)
def test_a_sentinel_gets_the_servers_password_only_if_it_has_none_of_its_own(
    network, login, options, dialled
):
    network.servers["s"] = {"password": "another"}
    pool = network.pool(f"redis+sentinel://{login}s:1/main{options}")

    assert network.run(pool, seconds=1) == (dialled, exceptions.ConnectionError)


def test_a_node_that_was_redirected_to_is_dialled_first_from_then_on(network):
    network.servers = {"a": {"HELLO": moved("b")}, "b": {}}
    pool = network.pool("redis://a:1")
    assert network.run(pool) == ("ab", "b")

    pool.close()

    assert network.run(pool) == ("b", "b")


def test_after_a_failover_the_new_primary_is_asked_for_the_nodes(network, clock):
    network.servers = {host: {"CLUSTER SLOTS": slots("a", "b")} for host in "ab"}
    pool = network.pool("redis://a:1")

    for primary in "ab":
        assert network.run(pool)[1] == primary
        clock.advance(10)
        network.run(pool)
        network.background.pop()()
        assert network.open_hosts == primary * 2
        network.servers["a"] |= dict.fromkeys(["RUN", "HELLO"], moved("b"))


def test_a_forked_child_goes_on_asking_the_sentinels(network, watched, clock):
    def asks_again():
        clock.advance(1)
        return network.run(watched) and len(network.background) == 2

    clock.advance(1)
    network.run(watched)  # The thread of this refresh does not exist in the child.

    assert holds_after_fork(asks_again)
