"""What every store has, whatever its engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

from seawall.core.durations import SECOND, describe
from seawall.core.errors import StoreUnavailable
from seawall.core.threads.pool import BoundedThreadPool
from seawall.core.waits import Signal, Steps, wait
from seawall.stores.calls import StoreCall

T = TypeVar("T")

DEFAULT_NAMESPACE = "default"
# The nanoseconds that an operation may take, unless its caller says otherwise.
TIMEOUT = 10 * SECOND
DEFAULT_POOL_SIZE = 8


class IncompatibleStore(StoreUnavailable):
    """The store cannot be used as it is, and waiting will not help.

    A newer release wrote it, the role lacks a right, or the file is no store or has gone.
    """

    transient = False


class LockTimeout(StoreUnavailable):
    """The server gave up waiting for a lock, and rolled the transaction back."""


class Store(ABC):
    """A place that processes share. `seawall.connect` makes one.

    It may be used from any thread or event loop, and in a forked child. Its operations are written
    once, synchronously, and raise `StoreUnavailable` rather than a driver's error. One that raises
    may still have taken effect, since a reply can be lost.
    """

    #: `sqlite`, `postgresql` or `redis`.
    engine: ClassVar[str]
    # Completes "... cannot be kept in this store, because". SQL stores never need it.
    _not_durable_because: ClassVar[str] = (
        "a failover or an eviction can repeat a fence and lose acknowledged work"
    )

    def __init__(self, description: str, namespace: str, max_threads: int = 8) -> None:
        #: Where the store is, without any secret.
        self.description = description
        self.namespace = namespace
        self.thread_pool = BoundedThreadPool(max_threads=max_threads)

    def ping(self) -> None:
        """Raise `StoreUnavailable` unless the store answers and can be written to."""
        self.send_ping(TIMEOUT)

    async def ping_async(self) -> None:
        """Like `ping`."""
        await wait(self.steps(lambda: self.send_ping(TIMEOUT)))

    @abstractmethod
    def close(self) -> None:
        """Close the connections, those in use when their call ends. A later use opens new ones."""

    def call(
        self,
        operation: Callable[[], T],
        *,
        timeout: int | None = None,
        abandoned: Callable[[T], object] | None = None,
        unless: Signal | None = None,
    ) -> StoreCall:
        """For seawall's features: a wait that runs `operation` and gives its result.

        A thread runs it directly. A coroutine has it run on one of the store's threads, and gives
        up after `timeout` nanoseconds, time in line included. If the coroutine has left when the
        operation succeeds, `abandoned(result)` runs on that thread, to give back what was taken.

        With `unless`, a thread waits as a coroutine does, and either gives up within a second of
        that signal, so that a silent store cannot hold up a shutdown.
        """
        return StoreCall(
            self.thread_pool, operation, timeout, self.timeout_error, abandoned, unless
        )

    def submit(self, work: Callable[[], None]) -> None:
        """For seawall's features: run `work`, which must not raise, on a thread of the store's."""
        self.thread_pool.submit(work)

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
