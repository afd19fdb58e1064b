"""Carries a result whose work has not ended, such as a stream, from a function to its wrapper.

A plain function may return a stream or a future. If the policies saw an ordinary return, a breaker
would record a success and a bulkhead would free its permit, before the work was done.

So the code that calls the function also calls `inspect_result`, which raises `UnfinishedResult` for
such a result. No policy counts that as a failure, because it is not an `Exception`. On the way out,
each gate stores its ticket in it, as a `HeldPermit`. The function's wrapper catches it, and
`returned_work.py` guards the rest of the work with those tickets.

See `gate_hooks.py` for *gate* and *ticket*, and `shapes.py` for *link*.
"""

import sys
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from typing import Any

from seawall.core.effects import SKIPPED_TYPES, WATCHES, note_success, skip_type
from seawall.core.event_loops import in_event_loop, spawn
from seawall.core.gate_hooks import GateHooks
from seawall.core.results import ResultKind, kind_of, kind_of_type
from seawall.core.shapes import NO_RESULT, UNTRACKED, Args, Fn, Kwargs
from seawall.core.streams import Block
from seawall.core.waits import Steps, block, wait

_ALREADY_STARTED = (ResultKind.FUTURE, ResultKind.STREAM, ResultKind.ASYNC_STREAM)
# The event loop holds tasks weakly.
_BACKGROUND_TASKS: set[Any] = set()


class HeldPermit(Block):
    """A gate's ticket for work that continues after its call returned.

    It is released exactly once, at the latest when it is garbage-collected.
    """

    __slots__ = ("_last", "_tickets", "gate")

    def __init__(self, gate: GateHooks, ticket: Any) -> None:
        self.gate = gate
        self._last: Any = NO_RESULT
        # A list, because only one of two threads can pop its item.
        self._tickets = [] if ticket is UNTRACKED else [ticket]

    def release(self, error: BaseException | None, result: Any = NO_RESULT) -> Steps[None] | None:
        """Report the outcome to the gate, unless that has been done. Returns steps to wait for."""
        try:
            ticket = self._tickets.pop()
        except IndexError:
            return None
        return (
            self.gate.on_success(ticket, result)
            if error is None
            else self.gate.on_error(ticket, error)
        )

    def on_exhausted(self, last: Any) -> None:
        self._last = last

    def on_exit(self, error: BaseException | None) -> Steps[bool]:
        try:
            if error is None and self._last is not NO_RESULT and self._tickets:
                yield from self.gate.on_stream_end(self._tickets[0], self._last) or ()
        finally:
            yield from self.release(error) or ()
        return False

    def __del__(self) -> None:
        if self._tickets and not sys.is_finalizing():
            release_all([self], GeneratorExit())


def release_all(
    permits: Iterable[HeldPermit], error: BaseException | None, result: Any = NO_RESULT
) -> None:
    """Release permits from a callback. On an event loop, a new task does any waiting."""
    for permit in permits:
        if (steps := permit.release(error, result)) is None:
            continue
        if not start_in_background(waiting := wait(steps)):
            waiting.close()
            block(steps)


def start_in_background(coroutine: Coroutine[Any, Any, Any]) -> bool:
    """Run `coroutine` on this thread's event loop. Returns false if there is none."""
    if not in_event_loop():
        return False
    _BACKGROUND_TASKS.add(task := spawn(coroutine))
    task.add_done_callback(_BACKGROUND_TASKS.discard)
    return True


class UnfinishedResult(BaseException):
    """Signals that the function returned `result`, which is unfinished work of this `kind`."""

    def __init__(self, result: Any, kind: ResultKind) -> None:
        self.result, self.kind = result, kind
        # Innermost first.
        self.permits: list[HeldPermit] = []
        # What other layers, such as a retry, need in order to continue the same call.
        self.states: dict[object, Any] = {}

    def keep(self, gate: GateHooks, ticket: Any) -> None:
        """Store a gate's ticket until the work ends."""
        self.permits.append(HeldPermit(gate, ticket))

    def discard(self) -> Any:
        """Release the permits, because nobody waits for the result any more. Returns the result."""
        result, self.result = self.result, None
        release_all(self.permits, GeneratorExit())
        return result

    def close(self) -> None:
        """Discard the result, and close it if it is a stream, which frees its connection."""
        result = self.discard()
        with suppress(Exception):
            closing = (getattr(result, "aclose", None) or result.close)()
            if isinstance(closing, Coroutine) and not start_in_background(closing):
                closing.close()


def inspect_result(result: Any, *, awaited: bool = False) -> None:
    """Raise `UnfinishedResult` if the work behind a function's result has not ended.

    Inside a workflow step, it also reports that the call has succeeded; see `effects.py`.
    """
    kind = kind_of(result)
    if not WATCHES and kind_of_type(type(result)) is None:
        skip_type(type(result))
    if awaited and kind is ResultKind.AWAITABLE and not isinstance(result, Coroutine):
        kind = None  # Some async ORMs return rows that are awaitable, but already loaded.
    if WATCHES and (kind is None or kind in _ALREADY_STARTED):
        note_success(result)
    if kind is not None:
        raise UnfinishedResult(result, kind)


def call_function(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
    """The innermost link of a plain function."""
    result = fn(*args, **kwargs)
    if type(result) not in SKIPPED_TYPES:
        inspect_result(result)
    return result


async def await_function(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
    """The innermost link of a coroutine function."""
    result = await fn(*args, **kwargs)
    if type(result) not in SKIPPED_TYPES:
        inspect_result(result, awaited=True)
    return result
