"""`Store`: the base class of the SQLite, PostgreSQL and Redis stores, and their errors.

A *store* is a database that the processes of an application share. Users get one from
`seawall.connect`, and pass it to policies, queues, workflows and elections. Users call only `ping`
and `close`. The other methods are for seawall's own code.

An *engine* is one kind of database.

See `core/waits.py` for `Steps`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

from seawall.core.copies import SharedByCopies
from seawall.core.durations import SECOND, describe
from seawall.core.errors import StoreUnavailable
from seawall.core.threads.pool import BoundedThreadPool
from seawall.core.waits import Signal, Steps, wait
from seawall.stores.calls import StoreCall

T = TypeVar("T")

DEFAULT_NAMESPACE = "default"
# The default timeout of an operation, in nanoseconds.
TIMEOUT = 10 * SECOND
DEFAULT_POOL_SIZE = 8


class IncompatibleStore(StoreUnavailable):
    """The store cannot be used as it is. This error is permanent, so a retry does not help.

    For example, a newer release wrote the store, the database role lacks a privilege, or the file
    was deleted or is not a store.
    """

    transient = False


class LockTimeout(StoreUnavailable):
    """The server gave up waiting for a lock, and rolled the transaction back."""


# `ABC` is first, as in `SharedState`, so that `lazy.py` can change the class of a Redis store.
class Store(ABC, SharedByCopies):
    """A database that processes share. `seawall.connect` creates one.

    It may be used from any thread or event loop, and in a forked child. Its operations are written
    once, synchronously, and raise `StoreUnavailable` rather than a driver's error. One that raises
    may still have taken effect, since a reply can be lost.
    """

    #: `sqlite`, `postgresql` or `redis`.
    engine: ClassVar[str]

    def __init__(
        self, description: str, namespace: str, max_threads: int = DEFAULT_POOL_SIZE
    ) -> None:
        #: Where the store is, without any secret.
        self.description = description
        self.namespace = namespace
        self.thread_pool = BoundedThreadPool(max_threads=max_threads)

    @property
    def label(self) -> str:
        """The description, for a `repr`. It never opens a lazy store."""
        return self.description

    @property
    def is_durable(self) -> bool:
        """Whether it can keep queues, workflows and elections. Asking this opens a lazy store."""
        return False

    def ping(self) -> None:
        """Raise `StoreUnavailable` unless the store answers and can be written to."""
        self.send_ping(TIMEOUT)

    async def ping_async(self) -> None:
        """Like `ping`."""
        await wait(self.steps(lambda: self.send_ping(TIMEOUT)))

    @abstractmethod
    def close(self) -> None:
        """Close the connections. One that is in use closes when its call ends.

        The store can still be used afterwards, and then opens new connections.
        """

    def call(
        self,
        operation: Callable[[], T],
        *,
        timeout: int | None = None,
        abandoned: Callable[[T], object] | None = None,
        unless: Signal | None = None,
    ) -> StoreCall:
        """For seawall's features: return a `Wait` that runs `operation` and has its result.

        A thread runs the operation itself. A coroutine runs it on one of the store's threads, and
        gives up after `timeout` nanoseconds, which include the time in the queue. If the operation
        succeeds after that, `abandoned(result)` runs on the store's thread, to release what the
        operation acquired.

        With `unless`, a thread waits in the same way as a coroutine. Both give up within a second
        after that signal is set, so that a store that does not answer cannot delay a shutdown.
        """
        return StoreCall(
            self.thread_pool, operation, timeout, self.timeout_error, abandoned, unless
        )

    def steps(self, operation: Callable[[], T]) -> Steps[T]:
        """For seawall's features: steps that consist of one `call`."""
        result: T = yield self.call(operation)
        return result

    @abstractmethod
    def send_ping(self, timeout: int) -> None:
        """The engine's part of `ping`. `timeout` is in nanoseconds."""

    def unavailable_error(self, reason: str) -> StoreUnavailable:
        """Returns the error that says why this store is unavailable."""
        return StoreUnavailable(f"the store {self.description} is unavailable: {reason}")

    def timeout_error(self, timeout: int) -> StoreUnavailable:
        """Returns the error for no answer within `timeout` nanoseconds."""
        return self.unavailable_error(f"it did not answer within {describe(timeout)}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.description} namespace={self.namespace!r}>"


def redacted(url: str) -> str:
    """Return a URL that `connect` has accepted, without its password and its options."""
    return re.sub(r"(?s)(://[^:@/]*):.*@", r"\1:***@", url).partition("?")[0]
