"""Runs a call on another thread or task, and waits for it until the deadline.

The time limiter, the hedge, the thread pool, the web middleware and health checks use this. Work
that is still running at the deadline is reported to `core.abandoned`.

The usual sequence is: build an `OffloadedCall`, pass its future and a function that starts it to
`block_within_deadline` or `await_within_deadline`, and read the result with `outcome_of`.

- The *deadline* is the time at which an enclosing time limiter ends the call.
- A `MovedCall` cleans up the ORM's sessions and connections on the other thread.

See `core/waits.py` for `Steps`, and `core/unfinished.py` for `UnfinishedResult`.
"""

import inspect
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any, Protocol

from seawall.core import abandoned, cancellation
from seawall.core.clock import Clock
from seawall.core.completion import Completion
from seawall.core.deadline import CURRENT, Deadline, earliest
from seawall.core.errors import TimeLimitExceeded
from seawall.core.event_loops import spawn
from seawall.core.orm import django_db
from seawall.core.orm.cleanup import MovedCall
from seawall.core.threads.framework_state import carry
from seawall.core.unfinished import UnfinishedResult
from seawall.core.waits import Park, Signal, Steps, block, in_event_loop


class FutureLike(Protocol):
    """What a `concurrent.futures.Future` and an `asyncio.Task` have in common."""

    def add_done_callback(self, fn: Callable[[Any], object], /) -> None: ...
    def cancel(self) -> bool: ...
    def cancelled(self) -> bool: ...
    def done(self) -> bool: ...
    def exception(self) -> BaseException | None: ...
    def result(self) -> Any: ...


class Promise(Completion):
    """A minimal `Future` that cannot be cancelled, for a call that starts at once.

    It costs a tenth of a `Future`.
    """

    __slots__ = ("_error", "_result", "seawall_call", "seawall_scope")

    seawall_call: MovedCall
    seawall_scope: abandoned.AbandonScope

    def __init__(self) -> None:
        Completion.__init__(self)
        self._error: BaseException | None = None

    def set_result(self, result: Any) -> None:
        self._result = result
        self.mark_done()

    def set_exception(self, error: BaseException) -> None:
        self._error = error
        self.set_result(None)

    def cancel(self) -> bool:
        return False

    cancelled = cancel

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> Any:
        return self._result


class OffloadedCall:
    """A call to run on another thread, with the context of the thread that created this object.

    An `independent` call is not made for that thread: it gets an empty context, and ignores that
    thread's database transaction.

    Writes that the call leaves uncommitted in a thread-bound session are rolled back. That raises
    `OutsideTransaction`, unless the call is independent or `strict` is false.
    """

    __slots__ = ("__weakref__", "_call", "_context", "future")

    def __init__(
        self,
        call: Callable[[], Any],
        future: Any = None,
        *,
        independent: bool = False,
        strict: bool = True,
    ) -> None:
        # The caller's open Django transactions, which the other thread cannot join.
        blocked = (
            () if independent or "django.db" not in sys.modules else django_db.open_transactions()
        )
        self._call = MovedCall(
            call if independent else carry(call), blocked, strict and not independent
        )
        self._context = Context() if independent else copy_context()
        self.future: Any = Promise() if future is None else future
        self.future.seawall_scope = abandoned.track(self._context)
        self.future.seawall_call = self._call

    def run(self) -> Callable[[], None]:
        """Make the call, and return the function that publishes its outcome.

        A thread marks itself free between the two, so the caller's next call finds it free.
        """
        try:
            return partial(self.future.set_result, self._context.run(self._call.run))
        except BaseException as error:
            return partial(self.future.set_exception, error)
        finally:
            del self  # An error's traceback holds this frame, which must not hold the error.


def start_task(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run `coroutine` as a task, and track the work that the task itself abandons."""
    context = copy_context()
    scope = abandoned.track(context)
    task = spawn(coroutine, context)
    task.seawall_scope = scope
    return task


def await_within_deadline(
    pending: FutureLike, start: Callable[[], object], clock: Clock
) -> Steps[None]:
    """Call `start()`, then wait for `pending`. Raises `TimeLimitExceeded` if it is late."""
    innermost, on_time = CURRENT.get(), Signal()
    pending.add_done_callback(partial(_set_if_on_time, on_time, innermost))
    start()
    yield from _await_started(pending, on_time, innermost, clock)


def block_within_deadline(pending: FutureLike, start: Callable[[], object], clock: Clock) -> None:
    """The blocking form of `await_within_deadline`. It is faster for a call that ends in time."""
    innermost, on_time = CURRENT.get(), Signal()
    pending.add_done_callback(partial(_set_if_on_time, on_time, innermost))
    deadline = earliest(innermost)
    start()
    try:
        is_on_time = deadline is not None and on_time.block(deadline.clock, deadline.at)
    except BaseException as interruption:
        _interrupted(pending, deadline, interruption)
        raise
    if is_on_time:
        abandoned.abandon(pending)
    else:
        block(_await_started(pending, on_time, innermost, clock))


def _await_started(
    pending: FutureLike, on_time: Signal, innermost: Deadline | None, clock: Clock
) -> Steps[None]:
    """Wait until `pending` ends or the deadline passes. `on_time` is set if it ends first."""
    deadline = None
    try:
        # An inherited deadline may become inactive during the wait.
        while (deadline := earliest(innermost)) is not None:
            if (yield Park(deadline.clock, on_time, deadline.at)):
                deadline = None
                break
            if deadline.active:
                break
        else:
            if not pending.done():
                yield Park(clock, on_time)
    except BaseException as interruption:
        _interrupted(pending, deadline, interruption)
        raise
    if deadline is not None and deadline.cancels and isinstance(pending, Future):
        pending.cancel()
    abandoned.abandon(pending)
    if deadline is not None:
        pending.add_done_callback(_discard_stream)
        raise _timeout(deadline, pending)


def _interrupted(
    pending: FutureLike, deadline: Deadline | None, interruption: BaseException
) -> None:
    """Give up on `pending`, because the waiting caller was cancelled or interrupted."""
    _cancel(pending)
    pending.add_done_callback(_discard_stream)
    if deadline is not None and deadline.left() <= 0:
        deadline.keep_active_until_done(pending)
    # The garbage collector closes a coroutine in the context of some unrelated call.
    if not isinstance(interruption, GeneratorExit):
        abandoned.abandon(pending, interruption)


def _set_if_on_time(signal: Signal, deadline: Deadline | None, _: object) -> None:
    """Set `signal` when the call ends, unless an active deadline has already passed."""
    while deadline is not None:
        if deadline.active and deadline.at <= deadline.clock.now():
            return
        deadline = deadline.outer
    signal.set()


def _cancel(pending: Any) -> None:
    if isinstance(pending, Promise | Future):
        pending.cancel()
    else:
        with suppress(RuntimeError):  # Its loop is closed.
            cancellation.cancel(pending)


def _discard_stream(pending: FutureLike) -> None:
    """Free the permits and the connection of a stream that opened after its caller had left."""
    # Reading the error also keeps asyncio from reporting it as never retrieved.
    if not pending.cancelled() and isinstance(error := pending.exception(), UnfinishedResult):
        stream = error.discard()
        with suppress(Exception):
            if not inspect.iscoroutinefunction(stream.close):
                stream.close()


def _timeout(deadline: Deadline, pending: FutureLike) -> TimeLimitExceeded:
    error = deadline.error()
    # This is set even if the work has just ended, so that a retry does not repeat a late success.
    if not pending.cancelled():
        error.abandoned = pending
        deadline.keep_active_until_done(pending)
    return error


def outcome_of(pending: FutureLike) -> Any:
    """Return the result of a finished call, or raise its own exception object."""
    error = pending.exception()
    if error is None:
        call: MovedCall | None = getattr(pending, "seawall_call", None)
        # All tasks of a loop would share its thread's session, so rows stay detached there.
        if call is None or not call.leftovers or in_event_loop():
            return pending.result()
        return call.hand_over(pending.result())
    try:
        raise error
    finally:
        # The traceback holds this frame, which must not hold the error.
        del error, pending
