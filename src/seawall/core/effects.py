"""Records the outcomes of the guarded calls inside a workflow step.

When a step fails, the workflow must know whether the step may have changed something. The step's
error is not enough. For example, a step charges a card and then fails to connect to the mail
server. The error says that nothing was sent, but the card was charged.

So a step runs inside an `EffectWatch`, and guarded calls (calls through any policy) report to it
with the `note_*` functions. The step may have taken effect if one of its calls succeeded, if it
caught the error of a call whose reply was lost, or if it left a call running.

Guarded calls test `WATCHES` first, so they pay almost nothing when no step is running.
"""

import sys
from contextvars import ContextVar
from threading import RLock
from typing import Any, Self

from seawall.core import classify
from seawall.core.fork import call_after_fork

_MAX_SKIPPED_TYPES = 1024
_MAX_FAILURES = 100
_GUARD_MODULES = ("seawall.core.wrappers", "seawall.core.guard")


class EffectWatch:
    """A `with` block. `succeeded` becomes true once a guarded call inside it has succeeded.

    That includes calls on threads and in tasks that inherit the block's context. A stream counts
    from its first item. An HTTP response that is a definite answer, such as a 404, does not count.
    A fallback's result counts only if the error that it hides may have taken effect.

    An error that leaves the block is marked as "may have taken effect" if another guarded call
    failed and may have taken effect, or still runs in a task. A `PermanentError` ignores the mark.
    """

    __slots__ = ("_failures", "_outer", "succeeded")

    def __init__(self) -> None:
        self.succeeded = False
        self._failures: list[BaseException] = []

    def __enter__(self) -> Self:
        self._outer = _CURRENT.get()
        _CURRENT.set(self)
        with _lock:
            WATCHES.add(self)
            SKIPPED_TYPES.clear()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        WATCHES.discard(self)
        failures, self._failures = self._failures, []
        if isinstance(error, Exception) and (
            _has_other_failure(failures, error) or _has_running_call(self)
        ):
            classify.add_doubt(error)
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
    """Stop inspecting results of this type, until the next `EffectWatch` is entered."""
    with _lock:
        if not WATCHES:
            if len(SKIPPED_TYPES) >= _MAX_SKIPPED_TYPES:  # Some programs keep creating classes.
                SKIPPED_TYPES.clear()
            SKIPPED_TYPES.add(cls)


def note_success(result: object = None) -> None:
    """Record that a guarded call returned `result`, or that a guarded block ended normally."""
    if _CURRENT.get() is not None and not _is_definite_answer(result):
        note_possible_effect()


def note_hidden_error(error: BaseException) -> None:
    """Record that a policy returned a result in place of `error`, which the caller never sees."""
    if _CURRENT.get() is not None and classify.may_have_taken_effect(error):
        note_possible_effect()


def note_failure(error: BaseException) -> None:
    """Record that a guarded call raised `error` or was cancelled. Its caller may catch that."""
    watch = _CURRENT.get()
    is_outcome = isinstance(error, Exception) or type(error).__name__ == "CancelledError"
    if watch is not None and is_outcome and classify.may_have_taken_effect(error):
        while watch is not None:
            if len(watch._failures) < _MAX_FAILURES:
                watch._failures.append(error)
            watch = watch._outer


def note_possible_effect() -> None:
    """Set `succeeded` on every watch around the current call: its step may have taken effect."""
    watch = _CURRENT.get()
    while watch is not None:
        watch.succeeded = True
        watch = watch._outer


def _has_other_failure(failures: list[BaseException], error: BaseException) -> bool:
    """Return whether one of `failures` is neither `error` nor one of its causes."""
    seen: set[int] = set()
    each: BaseException | None = error
    while each is not None and id(each) not in seen:
        seen.add(id(each))
        each = each.__cause__
    return any(id(failure) not in seen for failure in failures)


def _has_running_call(watch: EffectWatch) -> bool:
    """Return whether a task is still in a guarded call, as after `gather` raised an error."""
    asyncio = sys.modules.get("asyncio")
    if asyncio is None or asyncio._get_running_loop() is None:
        return False
    return any(_watch_of(task) is watch and _is_in_guard(task) for task in asyncio.all_tasks())


def _watch_of(task: Any) -> EffectWatch | None:
    if hasattr(task, "get_context"):
        contexts = [task.get_context()]
    else:  # Python 3.11 shows a task's context only beside the callback that will wake it.
        callbacks = getattr(getattr(task, "_fut_waiter", None), "_callbacks", None) or ()
        contexts = [it for wake, it in callbacks if getattr(wake, "__self__", None) is task]
    return contexts[0].get(_CURRENT) if contexts else None


def _is_in_guard(task: Any) -> bool:
    awaited = task.get_coro()
    while (frame := getattr(awaited, "cr_frame", None)) is not None:
        if frame.f_globals.get("__name__") in _GUARD_MODULES:
            return True
        awaited = awaited.cr_await
    return False


def _is_definite_answer(result: object) -> bool:
    return classify.is_definite_status(classify.response_status(result))


@call_after_fork
def _after_fork() -> None:
    global _lock
    _lock = RLock()
    # Only the thread that forked exists in the child, so only its watches are kept.
    kept, watch = set(), _CURRENT.get()
    while watch is not None:
        kept.add(watch)
        watch = watch._outer
    WATCHES.intersection_update(kept)
