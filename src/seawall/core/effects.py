"""Tells whether a guarded call has succeeded inside a block.

A workflow step that fails after one of its calls has succeeded may have taken effect, whatever its
error says.
"""

import os
from contextvars import ContextVar
from threading import RLock
from typing import Self

from seawall.core import classify

_MAX_SKIPPED_TYPES = 1024


class EffectWatch:
    """A `with` block. `succeeded` becomes true once a guarded call inside it has succeeded.

    That includes calls on threads and in tasks that inherit the block's context. A stream counts
    from its first item. An HTTP response that is a definite answer, such as a 404, does not count.
    A fallback's result counts only if the error that it hides may have taken effect.
    """

    __slots__ = ("_outer", "succeeded")

    def __init__(self) -> None:
        self.succeeded = False

    def __enter__(self) -> Self:
        self._outer = _CURRENT.get()
        _CURRENT.set(self)
        with _lock:
            WATCHES.add(self)
            SKIPPED_TYPES.clear()
        return self

    def __exit__(self, *exc_info: object) -> None:
        WATCHES.discard(self)
        # The garbage collector can close a suspended coroutine in another context.
        if _CURRENT.get() is self:
            _CURRENT.set(self._outer)


# The blocks that are open in this process.
WATCHES: set[EffectWatch] = set()
# The types of results that a guarded call returns without inspecting them. It is empty while a
# watch is open, so that one lookup on the hot path covers both reasons to inspect a result.
SKIPPED_TYPES: set[type] = set()

_CURRENT: ContextVar[EffectWatch | None] = ContextVar("seawall.effects", default=None)
_lock = RLock()


def skip_type(cls: type) -> None:
    """Let results of this type go uninspected until a watch is next opened."""
    with _lock:
        if not WATCHES:
            if len(SKIPPED_TYPES) >= _MAX_SKIPPED_TYPES:  # Some programs make classes without end.
                SKIPPED_TYPES.clear()
            SKIPPED_TYPES.add(cls)


def note_success(result: object = None) -> None:
    """Record that a guarded call returned `result`, or that a guarded block ended normally."""
    if _CURRENT.get() is not None and not _is_declined(result):
        note_possible_effect()


def note_hidden_error(error: BaseException) -> None:
    """Record that a policy has answered in place of `error`, which the caller will never see."""
    if _CURRENT.get() is not None and classify.may_have_taken_effect(error):
        note_possible_effect()


def note_possible_effect() -> None:
    """Mark every watch that the current call is inside."""
    watch = _CURRENT.get()
    while watch is not None:
        watch.succeeded = True
        watch = watch._outer


def _is_declined(result: object) -> bool:
    return classify.is_definite_status(classify.response_status(result))


def _after_fork() -> None:
    global _lock
    _lock = RLock()
    # Only the thread that forked lives on, and with it the watches that it is inside.
    kept, watch = set(), _CURRENT.get()
    while watch is not None:
        kept.add(watch)
        watch = watch._outer
    WATCHES.intersection_update(kept)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
