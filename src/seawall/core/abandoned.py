"""Tracks abandoned work: calls that still run although nobody waits for them.

Python cannot stop a thread. So when a time limiter gives up on a call, the call continues. The
policies around the time limiter must know this: a bulkhead keeps its permit until the call really
ends, and a retry delays its next attempt.

- A time limiter, a thread pool or a hedge reports such a call with `abandon`.
- A bulkhead or a retry calls `watch` before a call, and `find_abandoned` after it.

The report travels in context variables. The error alone would not be enough, because a fallback or
the user's own code may catch it.

Tracking costs nothing while `RUNNING` is empty: all work that the call's context has abandoned when
the call ends must then belong to that call. A call that starts while `RUNNING` is not empty opens
an `AbandonScope`, to separate its own work from older work.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from contextvars import Context, ContextVar
from typing import Any

from seawall.core.completion import Completion
from seawall.core.context import using
from seawall.core.deadline import CURRENT
from seawall.core.errors import TimeLimitExceeded
from seawall.core.fork import call_after_fork

MAX_ERRORS_SEARCHED = 1000
_WORK_ATTRIBUTE = "seawall_abandoned"


class AbandonScope:
    """Collects the work that is abandoned inside one call, or in tasks that the call starts."""

    __slots__ = ("is_open", "outer", "work")

    def __init__(self, outer: "AbandonScope | None") -> None:
        self.outer = outer
        self.is_open = True
        self.work: set[AbandonedWork] = set()


class AbandonedWork(Completion):
    """One abandoned call. It is done when its `future` and all of its `parts` are done.

    `parts` is the work that this call has itself abandoned. `may_overlap` is true if the user has
    said that two such calls can safely run at once.
    """

    __slots__ = ("future", "may_overlap", "parts")

    def __init__(
        self, future: Any, parts: set["AbandonedWork"], *, may_overlap: bool = False
    ) -> None:
        super().__init__()
        self.future = future
        self.parts = parts
        self.may_overlap = may_overlap

    def _finish_after_parts(self, _: object = None) -> None:
        """End this work if all its parts are done. Otherwise run again when one of them ends."""
        for part in tuple(self.parts):
            if not part.done():
                part.add_done_callback(self._finish_after_parts)
                return
        self._is_done = True
        # Contexts still refer to this object, and must not keep the call's outcome alive.
        future, self.future = self.future, None
        RUNNING.pop(future, None)
        NEEDS_STATE.discard(self)
        self.mark_done()


# All abandoned work of this process, by its future. Never rebound, so it may be imported by name.
RUNNING: dict[Any, AbandonedWork] = {}
# While this is not empty, a retry's first attempt may need state. It holds the work in `RUNNING`
# and each active `AttemptNumber`, so that the hot path tests for both at once.
NEEDS_STATE: set[object] = set()

_SCOPE: ContextVar[AbandonScope | None] = ContextVar("seawall.abandoned.scope", default=None)
_ABANDONED_IN_CONTEXT: ContextVar[tuple[AbandonedWork, ...]] = ContextVar(
    "seawall.abandoned.here", default=()
)
_RESTRICTED_TO: ContextVar[tuple[Any, ...] | None] = ContextVar(
    "seawall.abandoned.only", default=None
)


def track(context: Context) -> AbandonScope:
    """Collect what a call abandons when it runs in `context`, on another thread or task.

    Store the result as `seawall_scope` on the call's future, where `abandon` looks for it.
    """
    scope = AbandonScope(None)
    context.run(_SCOPE.set, scope)
    return scope


def abandon(
    future: Any, interruption: BaseException | None = None, *, may_overlap: bool = False
) -> None:
    """Report that the current call has stopped waiting for `future`.

    Call it for a finished future too, since its call may have abandoned work of its own.
    `interruption` is the cancellation that ended the wait, if one did.
    """
    scope: AbandonScope | None = getattr(future, "seawall_scope", None)
    if not future.done():
        _record(work := _work_of(future, may_overlap=may_overlap))
        if interruption is not None:
            # The caller of `asyncio.wait_for` is in another task, and sees only this error.
            vars(interruption)[_WORK_ATTRIBUTE] = work
    elif scope is not None and scope.work:
        for part in tuple(scope.work):
            _record(part)


def track_early(future: Any) -> None:
    """Start to track `future` from outside the call that will abandon it. `abandon` follows."""
    _work_of(future)


def watch() -> AbandonScope | None:
    """Start watching a call, in its own thread or task. Pass the result to `find_abandoned`."""
    if not RUNNING:
        return None
    outer = _SCOPE.get()
    # A scope is closed and not unset, because a generator may end in another context.
    while outer is not None and not outer.is_open:
        outer = outer.outer
    scope = AbandonScope(outer)
    _SCOPE.set(scope)
    return scope


def find_abandoned(
    scope: AbandonScope | None, error: BaseException | None = None, *, exclusive: bool = False
) -> AbandonedWork | None:
    """Stop watching a call that has ended. Returns the work that it left running, if any.

    `scope` is from `watch`, and `error` is what the call raised. With `exclusive`, work that may
    overlap is left out.
    """
    if scope is not None:
        scope.is_open = False
    if not RUNNING:
        return None
    found: Iterable[AbandonedWork | None]
    if (futures := _RESTRICTED_TO.get()) is not None:
        found = [_work_of(each) for each in futures if not each.done()]
    else:
        # An error also finds work that was abandoned in another task or thread of the user's.
        by_error = [_work_of_error(each) for each in _with_causes(error)]
        found = (*(_ABANDONED_IN_CONTEXT.get() if scope is None else scope.work), *by_error)
        if error is not None and not isinstance(error, Exception):
            found = (*found, *_threads_of_cancelled_task())
    parts = {it for it in found if it and not it.done() and not (exclusive and it.may_overlap)}
    if not parts:
        return None
    combined = AbandonedWork(None, parts)
    combined._finish_after_parts()
    return combined


def restrict_to(*futures: Any) -> AbstractContextManager[None]:
    """Make `find_abandoned` find only these futures, for the length of a block.

    The web middleware uses it, so that a hung call which the application has abandoned does not
    keep the request's permits.
    """
    return using(_RESTRICTED_TO, futures)


def timeouts_in(error: BaseException | None) -> list[TimeLimitExceeded]:
    """Return the timeouts that abandoned work: `error`, its causes, or members of a group."""
    errors = _with_causes(error)
    return [it for it in errors if isinstance(it, TimeLimitExceeded) and it.abandoned is not None]


def _with_causes(error: BaseException | None) -> list[BaseException]:
    """Return `error`, the errors that caused it, and the members of any group among them."""
    # Not `__context__`: a call made in an `except` block has an earlier call's error there.
    found = [] if error is None else [error]
    for each in found:
        if len(found) >= MAX_ERRORS_SEARCHED:  # Causes can form a cycle.
            break
        if isinstance(each, BaseExceptionGroup):
            found += each.exceptions
        elif each.__cause__ is not None:
            found.append(each.__cause__)
    return found


def _work_of_error(error: BaseException) -> AbandonedWork | None:
    if isinstance(error, TimeLimitExceeded):
        return RUNNING.get(error.abandoned)
    return vars(error).get(_WORK_ATTRIBUTE)


def _threads_of_cancelled_task() -> Iterator[AbandonedWork | None]:
    """Yield the work of the threads that this task was waiting for when it was cancelled.

    The policies inside a time limiter see the cancellation before the time limiter can call
    `abandon`, so they find the threads through the deadline.
    """
    deadline = CURRENT.get()
    while deadline is not None:
        yield from map(RUNNING.get, deadline.threads)
        deadline = deadline.outer


def _work_of(future: Any, *, may_overlap: bool = False) -> AbandonedWork:
    """Return the `AbandonedWork` of `future`, and start to track it if it is new."""
    scope: AbandonScope | None = getattr(future, "seawall_scope", None)
    new = AbandonedWork(future, set() if scope is None else scope.work, may_overlap=may_overlap)
    work = RUNNING.setdefault(future, new)
    if work is new:
        NEEDS_STATE.add(work)
        future.add_done_callback(work._finish_after_parts)
    return work


def _record(work: AbandonedWork) -> None:
    """Add `work` to the current context, and to every open scope around the current call."""
    _ABANDONED_IN_CONTEXT.set(
        (*(each for each in _ABANDONED_IN_CONTEXT.get() if not each.done()), work)
    )
    scope = _SCOPE.get()
    while scope is not None:
        if scope.is_open:
            scope.work.add(work)
            work.add_done_callback(scope.work.discard)
        scope = scope.outer


@call_after_fork
def _after_fork() -> None:
    RUNNING.clear()
    NEEDS_STATE.clear()
    _ABANDONED_IN_CONTEXT.set(())
    _SCOPE.set(None)
