"""A pool of connections to the Redis primary, and commands sent through them.

redis-py opens the connections and reads the replies. Its client is not used: it has no timeout for
a single command, retries by itself, and costs as much as the round trip.

`RedisStore` sends all its scripts through a `RedisPool`. The *primary* is the server that takes
writes, and `discovery.py` finds it. After any error the idle connections are closed, because a
failover may have replaced the primary. The *handshake* is the store's check of each new connection,
which also loads the scripts.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND
from seawall.core.fork import register_after_fork
from seawall.stores.redis.discovery import has_not_run, is_migrating, locator_for
from seawall.stores.redis.url import Address, RedisUrl, exceptions

MAX_IDLE_CONNECTIONS = 32
_MAX_REDIRECTS = 3
_MIGRATION_PAUSE = 0.02


class NoReply(exceptions.TimeoutError):
    """The caller's timeout passed, as opposed to one of the socket's."""


def pack(*words: bytes) -> bytes:
    """Encodes a command in Redis's protocol."""
    return b"*%d\r\n%b" % (len(words), b"".join([b"$%d\r\n%b\r\n" % (len(w), w) for w in words]))


class RedisPool:
    """Connections to the primary, each of which has passed `handshake`.

    It raises redis-py's errors. `submit` runs a function in the background.
    """

    def __init__(
        self,
        url: RedisUrl,
        handshake: Callable[[Any], None],
        submit: Callable[[Callable[[], None]], None],
    ) -> None:
        self._locator = locator_for(url, handshake)
        self._submit = submit
        self._refresh_at: float = math.inf
        self.after_fork()
        register_after_fork(self)

    def exchange(self, commands: Sequence[bytes], timeout: int, repeatable: bool) -> list[Any]:
        """Sends `commands` together, and returns their replies.

        One that the server redirected is sent again. After a lost reply, all are sent again only
        if they are `repeatable`, which means that running twice does no harm.
        """
        now = SYSTEM_CLOCK.now()
        if now >= self._refresh_at:
            self._start_refresh(now)
        deadline, redirects, may_reconnect = now + timeout, 0, True
        replies: list[Any] = [None] * len(commands)
        unsent = list(range(len(commands)))
        while True:
            try:
                connection = self._acquire(deadline)
            except exceptions.ResponseError as error:
                if not _waited_for_migration(error, deadline):
                    raise
                continue
            except exceptions.ConnectionError as error:
                # A failover closes every connection, also one that is just being opened.
                is_refused = isinstance(error, exceptions.AuthenticationError)
                if is_refused or not may_reconnect or SYSTEM_CLOCK.now() >= deadline:
                    raise
                may_reconnect = False
                continue
            try:
                request = b"".join([commands[index] for index in unsent])
                answers, errors = self._round_trip(connection, request, len(unsent), timeout)
            except exceptions.ConnectionError:
                if not repeatable:
                    raise
                repeatable = False
                continue
            for index, answer in zip(unsent, answers, strict=True):
                replies[index] = answer
            if not errors:
                return replies
            if fatal := [each for each in errors if not has_not_run(each)]:
                raise fatal[0]
            if not _waited_for_migration(errors[0], deadline):
                redirects += 1
            if redirects > _MAX_REDIRECTS:
                raise errors[0]
            unsent = [each for each in unsent if isinstance(replies[each], Exception)]

    def exchange_if_connected(self, command: bytes, timeout: int) -> Any:
        """Returns the reply to `command`, or `None` for an error or if no connection is idle.

        It opens no connection, because that could take longer than `timeout`.
        """
        try:
            connection = self._idle.pop()
        except IndexError:
            return None
        answers, errors = self._round_trip(connection, command, 1, timeout)
        return None if errors else answers[0]

    def close(self) -> None:
        """Closes the idle connections. A later command opens a new one."""
        self._close_idle()
        self._locator.close()

    def _round_trip(
        self, connection: Any, request: bytes, count: int, timeout: int
    ) -> tuple[list[Any], list[Exception]]:
        """Returns `count` replies, and those among them that are errors."""
        answers: list[Any] = []
        errors: list[Exception] = []
        try:
            connection.send_packed_command((request,), False)
            if not connection.can_read(timeout / SECOND):
                raise NoReply
            while len(answers) < count:
                try:
                    answers.append(connection.read_response())
                except exceptions.ResponseError as error:
                    answers.append(error)
                    errors.append(error)
        except BaseException as error:
            self._discard(connection, error)
            raise
        if errors:
            # A new connection finds the primary again, and loads the scripts.
            self._discard(connection, errors[0])
        elif (connection.host, connection.port) == self._locator.primary:
            self._idle.append(connection)
        else:
            connection.disconnect()
        return answers, errors

    def _discard(self, connection: Any, error: BaseException) -> None:
        connection.disconnect()
        self._locator.failed(Address(connection.host, connection.port), error)
        # After a failover, the others lead to the wrong server too.
        self._close_idle()

    def _acquire(self, deadline: int) -> Any:
        """Return an idle connection that still leads to the primary, or else a new one."""
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                break
            address = Address(connection.host, connection.port)
            with suppress(exceptions.ConnectionError):  # The server closed it while it was idle.
                if address == self._locator.primary and not connection.can_read(0):
                    return connection
            connection.disconnect()
            self._locator.failed(address, None)
        before = self._locator.primary
        try:
            return self._locator.connect(deadline)
        finally:
            if self._locator.primary != before:
                self._close_idle()
                self._schedule_refresh()

    def _start_refresh(self, now: int) -> None:
        self._refresh_at = math.inf
        try:
            self._submit(self._refresh)
        except RuntimeError:  # No thread can be started at the moment.
            self._refresh_at = now + SECOND

    def _refresh(self) -> None:
        before = self._locator.primary
        # If it matters, the next command gets the same error, and reports it.
        with suppress(Exception):
            self._locator.refresh()
        if self._locator.primary != before:
            self._close_idle()
        self._schedule_refresh()

    def _schedule_refresh(self) -> None:
        every = self._locator.refresh_every
        self._refresh_at = math.inf if every is None else SYSTEM_CLOCK.now() + every

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().disconnect()

    def after_fork(self) -> None:
        self._idle: deque[Any] = deque(maxlen=MAX_IDLE_CONNECTIONS)
        self._schedule_refresh()


def _waited_for_migration(error: Exception, deadline: int) -> bool:
    """Pauses while a slot moves. ASK is not followed: a script may need keys of both nodes."""
    if not is_migrating(error) or SYSTEM_CLOCK.now() >= deadline:
        return False
    time.sleep(_MIGRATION_PAUSE)
    return True
