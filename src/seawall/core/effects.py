"""Tells whether a guarded call has succeeded inside a block.

A workflow step that fails after one of its calls has succeeded may have taken effect, whatever its
error says.
"""

import os
from contextvars import ContextVar
from typing import Self


class EffectWatch:
    """A `with` block. `succeeded` becomes true once a guarded call inside it has succeeded.

    That includes calls on threads and in tasks that inherit the block's context. A stream counts
    from its first item. A fallback's result does not count, and nor does an HTTP response with a
    4xx status other than 409, because the server turned that request down.
    """

    __slots__ = ("_outer", "succeeded")

    def __init__(self) -> None:
        self.succeeded = False

    def __enter__(self) -> Self:
        self._outer = _CURRENT.get()
        _CURRENT.set(self)
        WATCHES.add(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        WATCHES.discard(self)
        # The garbage collector can close a suspended coroutine in another context.
        if _CURRENT.get() is self:
            _CURRENT.set(self._outer)


# The blocks that are open in this process. While there is none, a call only tests this set.
WATCHES: set[EffectWatch] = set()

_CURRENT: ContextVar[EffectWatch | None] = ContextVar("seawall.effects", default=None)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=WATCHES.clear)


def note_success(result: object = None) -> None:
    """Record that a guarded call returned `result`, or that a guarded block ended normally."""
    watch = _CURRENT.get()
    if watch is None or _is_declined(result):
        return
    while watch is not None:
        watch.succeeded = True
        watch = watch._outer


def _is_declined(result: object) -> bool:
    if not type(result).__name__.endswith("Response"):
        return False
    try:
        status = getattr(result, "status_code", None) or getattr(result, "status", None)
    except Exception:
        return False
    return isinstance(status, int) and 400 <= status < 500 and status != 409
