"""`using`: gives a context variable a value for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def using(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set `variable` to `value` in the block, and restore its previous value afterwards."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
