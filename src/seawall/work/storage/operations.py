"""`Operation` and `Batch`, which let unrelated SQL statements share one round trip.

Most functions in this package return an `Operation` and run nothing. The caller can run it alone,
or add it to a `Batch`. A worker sends all the reads or writes of its queues and workflows as one
batch. Times are in nanoseconds.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND
from seawall.core.errors import StoreUnavailable
from seawall.stores.dialect import Execute
from seawall.stores.sql import Parameters, Rows, SqlStore, Statement

T = TypeVar("T")

#: The timeout of a worker's round trips. A user's own calls have the store's `TIMEOUT`.
WORKER_TIMEOUT = 5 * SECOND
#: The bytes of arguments, results and journals that one round trip may carry.
MAX_BYTES = 2**20
#: The jobs that one round trip may claim, and those that it may complete.
MAX_JOBS = 1000
_MIN_BYTES = 2**14
_MAX_TIMEOUT = 16 * WORKER_TIMEOUT


class Operation(NamedTuple, Generic[T]):
    """Statements for one transaction, and the function that makes a result of their rows."""

    statements: Sequence[Statement]
    result: Callable[[list[Rows]], T]
    writes: bool = True

    def run(self, store: SqlStore, timeout: int = WORKER_TIMEOUT) -> T:
        """Runs the operation in a round trip of its own."""
        send = store.batch if self.writes else store.read_batch
        return self.result(send(self.statements, timeout=timeout))

    def run_in(self, execute: Execute) -> T:
        """Runs the operation within a `store.transaction`."""
        return self.result([execute(*statement) for statement in self.statements])

    def notifying(self, store: SqlStore, *queues: str) -> "Operation[T]":
        """Return this operation, followed by a notification to the workers of `queues`."""
        hints = [each for queue in queues for each in store.notify_statements(queue)]
        if not hints:
            return self
        return Operation([*self.statements, *hints], lambda rows: self.result(rows[: -len(hints)]))


def last_rows(results: list[Rows]) -> Rows:
    """Return the rows of an operation's last statement."""
    return results[-1]


def query(sql: str, parameters: Parameters, read: Callable[[Rows], T]) -> Operation[T]:
    """An operation of one statement that changes nothing. `read` makes its result from the rows."""
    return Operation([(sql, parameters)], lambda results: read(results[0]), writes=False)


def size_of(*texts: str | None) -> int:
    """The bytes that `texts` take in UTF-8."""
    return sum([len(text if text.isascii() else text.encode()) for text in texts if text])


class _Merged(NamedTuple):
    """The items of several `Batch.merge` calls, and the function that builds their operation."""

    build: Callable[..., Operation[Any]]
    items: list[Any]
    arguments: tuple[Any, ...]


class Batch:
    """Operations that share one transaction and one round trip, in the order they were added."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self.max_bytes = max_bytes
        #: The items and the bytes that have been counted, and whether one has been rejected.
        self.items = self.size = 0
        self.full = False
        #: Set for a reply whose size is not known beforehand.
        self.may_be_large = False
        self._parts: list[tuple[Operation[Any] | _Merged, list[Callable[[Any], object]]]] = []
        self._merged: dict[object, tuple[_Merged, list[Callable[[Any], object]]]] = {}

    def __bool__(self) -> bool:
        return bool(self._parts)

    def admit(self, size: int) -> bool:
        """Counts an item of `size` bytes, unless it does not fit. The first always fits."""
        if self.items and (self.size + size > self.max_bytes or self.items >= MAX_JOBS):
            self.full = True
            return False
        self.items += 1
        self.size += size
        return True

    def add(self, operation: Operation[T], then: Callable[[T], object] | None = None) -> None:
        """Adds `operation`. `then` gets its result after the commit."""
        self._parts.append((operation, [] if then is None else [then]))

    def add_first(self, operation: Operation[T], then: Callable[[T], object]) -> None:
        """Like `add`, ahead of the operations that the batch has."""
        self._parts.insert(0, (operation, [then]))

    def merge(
        self,
        build: Callable[..., Operation[T]],
        items: Iterable[Any],
        then: Callable[[T], object],
        *arguments: Any,
    ) -> None:
        """Adds `items` to the one operation `build(items, *arguments)` that all callers share.

        Every `then` gets the whole result.
        """
        if (part := self._merged.get(build)) is None:
            part = self._merged[build] = (_Merged(build, [], arguments), [])
            self._parts.append(part)
        part[0].items.extend(items)
        part[1].append(then)

    def send(self, store: SqlStore, timeout: int = WORKER_TIMEOUT) -> Callable[[], None]:
        """Runs the operations. Returns the function that hands out their results."""
        operations = [
            part.build(part.items, *part.arguments) if isinstance(part, _Merged) else part
            for part, _ in self._parts
        ]
        statements = [each for operation in operations for each in operation.statements]
        send = store.batch if any(each.writes for each in operations) else store.read_batch
        results = send(statements, timeout=timeout)

        def deliver() -> None:
            end = 0
            for operation, (_, receivers) in zip(operations, self._parts, strict=True):
                start, end = end, end + len(operation.statements)
                result = operation.result(results[start:end])
                for receive in receivers:
                    receive(result)

        return deliver


class BatchLimits:
    """The size and the timeout of batches. They adapt, so that work continues on a slow network.

    After a timeout, batches get smaller. A single item cannot shrink, so a large batch also gets
    more time.
    """

    def __init__(self) -> None:
        self._max_bytes = MAX_BYTES
        self._timeout = WORKER_TIMEOUT

    def new_batch(self) -> Batch:
        """Return an empty batch with the current size limit."""
        return Batch(self._max_bytes)

    def send(self, batch: Batch, store: SqlStore) -> Callable[[], None]:
        """Like `Batch.send`, and adapt the limits to how long it took."""
        is_large, began = batch.may_be_large or batch.size > _MIN_BYTES, SYSTEM_CLOCK.now()
        timeout = self._timeout if is_large else WORKER_TIMEOUT
        try:
            deliver = batch.send(store, timeout)
        except StoreUnavailable:
            if SYSTEM_CLOCK.now() - began >= timeout // 2:
                self._max_bytes = max(self._max_bytes // 8, _MIN_BYTES)
                if is_large:
                    self._timeout = min(timeout * 4, _MAX_TIMEOUT)
            raise
        is_good_sample = batch.may_be_large or batch.size > self._max_bytes // 4
        if is_good_sample and SYSTEM_CLOCK.now() - began < WORKER_TIMEOUT // 8:
            self._max_bytes, self._timeout = min(self._max_bytes * 2, MAX_BYTES), WORKER_TIMEOUT
        return deliver
