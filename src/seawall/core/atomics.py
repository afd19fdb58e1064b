"""Thread-safe counters that take no lock. Policies use them to count calls and permits.

Under the GIL, `next()` on an iterator that is written in C is atomic, and costs a tenth of
`with lock`. So each counter here is such an iterator: `next(calls)` adds one, and `count_of(calls)`
reads the value. On a Python build without the GIL, the iterator gets a lock.
"""

import itertools
import sys
from collections.abc import Iterator
from threading import RLock
from typing import Any, TypeAlias

from seawall.core.fork import register_after_fork

# With the GIL, CPython switches threads only at calls and backward jumps, so `self.total += n`
# loses no update. Code that relies on that must test this flag, and otherwise take its lock.
HAS_GIL: bool = (
    sys.implementation.name == "cpython" and getattr(sys, "_is_gil_enabled", lambda: True)()
)

# What `counter`, `fast_counter` and `tokens` return, in that order.
Counter: TypeAlias = Iterator[int]
Tally: TypeAlias = Iterator[object]
Tokens: TypeAlias = Iterator[bool]


class _LockedIterator(Iterator[Any]):
    """A C iterator behind a lock of its own."""

    __slots__ = ("__weakref__", "_items", "_lock")

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = RLock()

    def __next__(self) -> Any:
        with self._lock:
            return next(self._items)

    def __repr__(self) -> str:
        with self._lock:
            return repr(self._items)


def counter() -> Counter:
    """Return a counter. `next()` adds one to it and returns the previous count."""
    numbers = itertools.count()
    if HAS_GIL:
        return numbers
    locked = _LockedIterator(numbers)
    register_after_fork(locked)
    return locked


def fast_counter() -> Tally:
    """Return a counter for the hot path. Its `next()` returns no count, so creates no `int`."""
    never_runs_out = HAS_GIL and sys.maxsize > 2**32
    return itertools.repeat(None, sys.maxsize) if never_runs_out else counter()


def count_of(numbers: Counter | Tally) -> int:
    """Return a counter's value. `itertools.count` shows its value only in its repr."""
    if isinstance(numbers, itertools.repeat):
        return sys.maxsize - numbers.__length_hint__()
    return int(repr(numbers)[len("count(") : -1])


def tokens(amount: int) -> Tokens:
    """Return an iterator for which `next(tokens, False)` is true exactly `amount` times.

    A rate limiter hands out permits with it. `sum(tokens)` takes all that remain. A forked child
    must not use its parent's tokens, because their lock, if any, is not reset after a fork.
    """
    supply = itertools.repeat(True, amount)
    return supply if HAS_GIL else _LockedIterator(supply)
