"""Finds the Redis server to write to: a single server, a cluster's node, or Sentinel's primary.

`RedisPool` asks a `Locator` whenever it needs a new connection, and tells it about failures. All of
an application's keys are in one hash slot, so a single *primary* holds them. The primary changes at
a failover, or when a cluster moves the slot.

redis-py's `RedisCluster` and `Sentinel` take no deadline, and wait for each failed node in turn.
Here a search stops at its deadline, and the next one goes on with the nodes that were not asked.
"""

import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND
from seawall.core.fork import register_after_fork
from seawall.stores.redis.url import Address, Connector, RedisUrl, exceptions

MAX_NODES = 64
# What one node's failure raises. Another node may still answer.
NODE_ERRORS = (exceptions.RedisError, OSError)


class NotACluster(Exception):
    """The URL names a cluster, but a server refused `CLUSTER SLOTS`."""


class Locator(ABC):
    """Opens connections to the primary, each of which has passed `handshake`.

    `handshake` writes a key, so it fails on a replica and on a node that does not own the keys.
    Any thread may call any method: the attributes are replaced whole, and are only hints.
    """

    #: The nanoseconds between calls of `refresh` while the store is in use, or `None` for never.
    refresh_every: int | None = None

    def __init__(self, url: RedisUrl, handshake: Callable[[Any], None]) -> None:
        self._url, self._handshake = url, handshake
        #: Where the keys were last known to be.
        self.primary: Address | None = None
        # The nodes to ask, the most promising first. Those of the URL are never dropped.
        self._nodes = url.hosts
        self.after_fork()
        register_after_fork(self)

    @abstractmethod
    def connect(self, deadline: int) -> Any:
        """Returns an open connection to the primary. It stops searching at `deadline`."""

    @abstractmethod
    def failed(self, address: Address, error: BaseException | None) -> None:
        """Notes that a connection to the primary broke or got an error."""

    @abstractmethod
    def refresh(self) -> None:
        """Learns of changes that no reply would show. It runs in the background."""

    def close(self) -> None:
        """Closes the connection that is kept for questions about the topology."""
        with suppress(IndexError):
            self._spare.pop().disconnect()

    @contextmanager
    def _borrow(self, address: Address, connector: Connector) -> Iterator[Any]:
        """Lends the connection for questions about the topology, which is kept open."""
        try:
            connection = self._spare.pop()
        except IndexError:
            connection = connector.build(address)
        if (connection.host, connection.port) != address:
            connection.disconnect()
            connection = connector.build(address)
        with _closed_on_error(connection):
            yield connection
        self._spare.append(connection)

    def _set_nodes(self, first: Address, others: Iterable[Address]) -> None:
        learned = list(others)[:MAX_NODES]
        self._nodes = tuple(dict.fromkeys([first, *self._url.hosts, *learned]))

    def _put_last(self, address: Address) -> None:
        self._nodes = tuple(sorted(self._nodes, key=address.__eq__))

    def after_fork(self) -> None:
        self._spare: deque[Any] = deque(maxlen=1)


class NodeLocator(Locator):
    """For one server or a cluster. Any node of a cluster names the owner in a MOVED reply."""

    def connect(self, deadline: int) -> Any:
        """Try each known node in turn, and follow MOVED replies, until one owns the keys."""
        waiting, errors = list(self._nodes), dict[Address, BaseException]()
        while True:
            address = waiting.pop(0)
            try:
                return self._connect_to(address)
            except NODE_ERRORS as error:
                self.failed(address, error)
                owner, errors[address] = moved_to(error, address), error
                if owner in errors:
                    # MOVED names a node that just failed. Until a failover, every node names it.
                    raise errors[owner] from None
                waiting = [each for each in waiting if each not in errors]
                if owner is not None and len(errors) <= MAX_NODES:
                    waiting.insert(0, owner)
                elif is_migrating(error) or not waiting or SYSTEM_CLOCK.now() >= deadline:
                    raise

    def failed(self, address: Address, error: BaseException | None) -> None:
        if error is not None and not is_migrating(error):
            self._put_last(address)

    def refresh(self) -> None:
        if (address := self.primary) is not None:
            with self._borrow(address, self._url.server) as connection:
                if nodes := self._cluster_nodes(connection, address):
                    self._set_nodes(self._nodes[0], nodes)

    def _connect_to(self, address: Address) -> Any:
        """Connect to one node. If it passes the handshake, it is the primary."""
        connection = self._url.server.build(address)
        with _closed_on_error(connection):
            connection.connect()
            # Check for a cluster before the handshake writes. If the URL named unrelated servers,
            # each would keep its own counters, and limits would not be shared.
            if address != self.primary and (nodes := self._cluster_nodes(connection, address)):
                self._set_nodes(address, nodes)
            self._handshake(connection)
        self.primary = address
        self._nodes = tuple(dict.fromkeys([address, *self._nodes]))
        return connection

    def _cluster_nodes(self, connection: Any, asked: Address) -> list[Address]:
        """Ask a node for all nodes of its cluster. A single server has none."""
        try:
            ranges = request(connection, "CLUSTER", "SLOTS")
        except exceptions.ResponseError:
            # It is a single server, a proxy, or a user who may not ask. MOVED is followed anyway.
            if self._url.is_cluster:
                raise NotACluster(asked) from None
            ranges = []
        if ranges:
            self.refresh_every = 10 * SECOND
        # A node that does not know its own address leaves it empty.
        nodes = (node for each in ranges for node in each[2:] if node[0] != b"?")
        found = (Address((host or b"").decode() or asked.host, port) for host, port, *_ in nodes)
        return list(dict.fromkeys(found))


class SentinelLocator(Locator):
    """Asks the sentinels for the primary."""

    # After a planned failover, the old primary takes writes until the sentinels demote it.
    refresh_every = SECOND

    def __init__(self, url: RedisUrl, handshake: Callable[[Any], None]) -> None:
        super().__init__(url, handshake)
        self._connector = url.sentinel
        self._must_locate = True

    def connect(self, deadline: int) -> Any:
        """Connect to the primary. After a failure, first ask the sentinels where it is."""
        if self._must_locate or self.primary is None:
            try:
                self._locate(deadline)
            except NODE_ERRORS:
                # With no sentinel there is no failover either, so the last primary is still right.
                if self.primary is None:
                    raise
        address = self.primary
        assert address is not None
        connection = self._url.server.build(address)
        try:
            with _closed_on_error(connection):
                connection.connect()
                self._handshake(connection)
        except NODE_ERRORS:
            self._must_locate = True
            # This sentinel may be the one that is cut off from the rest.
            self._put_last(self._nodes[0])
            raise
        self._must_locate = False
        return connection

    def failed(self, address: Address, error: BaseException | None) -> None:
        self._must_locate = True

    def refresh(self) -> None:
        self._locate(SYSTEM_CLOCK.now() + SECOND)

    def _locate(self, deadline: int) -> None:
        """Ask each sentinel in turn, until one names the primary."""
        nodes = self._nodes
        for address in nodes:
            try:
                self.primary = self._ask_sentinel(address)
            except NODE_ERRORS as error:
                self._put_last(address)
                if address == nodes[-1] or SYSTEM_CLOCK.now() >= deadline:
                    message = f"no sentinel named the primary. The last, {address}, failed: {error}"
                    raise exceptions.ConnectionError(message) from None
            else:
                return

    def _ask_sentinel(self, address: Address) -> Address:
        """Return the primary that one sentinel names, and learn the other sentinels from it."""
        try:
            with self._borrow(address, self._connector) as connection:
                found = request(
                    connection, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._url.service
                )
                if found is None:
                    raise exceptions.ResponseError("it monitors no primary of that name")
                with suppress(exceptions.ResponseError):
                    peers = request(connection, "SENTINEL", "SENTINELS", self._url.service)
                    fields = (dict(zip(each[::2], each[1::2], strict=True)) for each in peers)
                    self._set_nodes(address, (_address(it[b"ip"], it[b"port"]) for it in fields))
        except exceptions.AuthenticationError:
            # Sentinels often have the password of the servers that they watch.
            (kind, options), server = self._connector, self._url.server
            if options["password"] is not None or not server.options.get("password"):
                raise
            if kind is not server.kind:  # Never send a TLS server's password without TLS.
                raise
            login = {name: server.options.get(name) for name in ("username", "password")}
            self._connector = Connector(kind, options | login)
            return self._ask_sentinel(address)
        return _address(*found)


def locator_for(url: RedisUrl, handshake: Callable[[Any], None]) -> Locator:
    """Returns the kind of locator that the URL needs."""
    return (NodeLocator if url.service is None else SentinelLocator)(url, handshake)


def moved_to(error: BaseException, asked: Address) -> Address | None:
    """Returns the node that a MOVED reply names."""
    match = re.fullmatch(r"MOVED \d+ (.*):(\d+)", _with_code(error))
    return match and Address(match[1] or asked.host, int(match[2]))


def is_migrating(error: BaseException) -> bool:
    """Whether the keys' slot is on its way to another node."""
    return _with_code(error).startswith(("ASK ", "TRYAGAIN "))


def has_not_run(error: BaseException) -> bool:
    """Whether a script changed nothing, and may succeed on a new connection."""
    text = _with_code(error)
    return text.startswith(("MOVED ", "ASK ", "TRYAGAIN ", "NOSCRIPT ")) or "READONLY " in text


def _with_code(error: BaseException) -> str:
    """Returns the error reply with its code, which some versions of redis-py remove."""
    codes = {
        exceptions.MovedError: "MOVED ",
        exceptions.AskError: "ASK ",
        exceptions.TryAgainError: "TRYAGAIN ",
        exceptions.NoScriptError: "NOSCRIPT ",
        exceptions.ReadOnlyError: "READONLY ",
    }
    return codes.get(type(error), "") + str(error)


def request(connection: Any, *words: object) -> Any:
    """Sends one command, and returns its reply."""
    connection.send_command(*words)
    return connection.read_response()


def _address(host: bytes, port: bytes) -> Address:
    return Address(host.decode(), int(port))


@contextmanager
def _closed_on_error(connection: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:
        connection.disconnect()
        raise
