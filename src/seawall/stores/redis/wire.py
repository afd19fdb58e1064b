"""Connections to one Redis server, and commands sent through them.

redis-py opens the connections and reads the replies. Its client is not used: it has no timeout for
a single command, retries by itself, and costs as much as the round trip.
"""

import re
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from seawall.core.durations import SECOND
from seawall.core.errors import ConfigError
from seawall.core.extras import needs_extra
from seawall.core.forking import renew_after_fork

with needs_extra("redis", "a Redis store"):
    from redis import exceptions as exceptions
    from redis.connection import Connection, parse_url

MOST_IDLE_CONNECTIONS = 32
_DEFAULTS = {"socket_connect_timeout": 2, "socket_timeout": 2, "socket_keepalive": True}
_FORM = "Its form is redis://user:password@host:port/database?option=value"


def pack(*words: bytes) -> bytes:
    """A command as it is sent."""
    return b"*%d\r\n%b" % (len(words), b"".join([b"$%d\r\n%b\r\n" % (len(w), w) for w in words]))


class Wire:
    """A pool of connections, each of which `greet` has approved. It raises redis-py's errors."""

    def __init__(self, url: str, greet: Callable[[Connection], None]) -> None:
        self._greet = greet
        if not re.fullmatch(r"[^/]*//[^/?]*(/\d*)?(\?.*)?", url, re.DOTALL):
            raise ConfigError(f"the database in the store's URL is not a number. {_FORM}")
        try:
            given = parse_url(url.replace("valkey://", "redis://", 1))  # type: ignore[no-untyped-call]
            self._kind: type[Connection] = given.pop("connection_class", Connection)
            self._options = {**_DEFAULTS, **given, "protocol": 2, "decode_responses": False}
            self._kind(**self._options)
        except (ValueError, TypeError, exceptions.RedisError):
            # The message may quote a part of the URL.
            raise ConfigError(f"the store's URL is not one that Redis accepts. {_FORM}") from None
        # Where a cluster has said that the keys are.
        self._moved_to: dict[str, Any] = {}
        self._after_fork()
        renew_after_fork(self)

    def exchange(self, commands: Sequence[bytes], timeout: int) -> list[Any]:
        """Send `commands` together, and give their replies."""
        try:
            return self._exchange(commands, timeout)
        except exceptions.MovedError as moved:
            self._moved_to = {"host": moved.host or self._options["host"], "port": moved.port}
            return self._exchange(commands, timeout)

    def exchange_if_connected(self, command: bytes, timeout: int) -> Any:
        """The reply to `command`, or `None`. Opening a connection could outlast any timeout."""
        try:
            connection = self._idle.pop()
        except IndexError:
            return None
        return self._use(connection, command, 1, timeout)[0]

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().disconnect()  # type: ignore[no-untyped-call]

    def _exchange(self, commands: Sequence[bytes], timeout: int) -> list[Any]:
        return self._use(self._take(), b"".join(commands), len(commands), timeout)

    def _use(self, connection: Any, request: bytes, replies: int, timeout: int) -> list[Any]:
        try:
            connection.send_packed_command((request,), False)
            if not connection.can_read(timeout / SECOND):
                raise exceptions.TimeoutError
            answers = [connection.read_response()]
            while len(answers) < replies:
                answers.append(connection.read_response())
        except BaseException:
            connection.disconnect()
            # After a failover, the others lead to the wrong server too.
            self.close()
            raise
        self._idle.append(connection)
        return answers

    def _take(self) -> Connection:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return self._open()
            try:
                if not connection.can_read(0):
                    return connection
            except exceptions.ConnectionError:
                pass  # The server closed it while it was idle.
            connection.disconnect()  # type: ignore[no-untyped-call]

    def _open(self) -> Connection:
        connection = self._kind(**{**self._options, **self._moved_to})
        try:
            connection.connect()  # type: ignore[no-untyped-call]
            self._greet(connection)
        except BaseException:
            connection.disconnect()  # type: ignore[no-untyped-call]
            self._moved_to = {}
            raise
        return connection

    def _after_fork(self) -> None:
        self._idle: deque[Connection] = deque(maxlen=MOST_IDLE_CONNECTIONS)
