"""Retries a block of code, or a generator, in place of a function.

    for attempt in retry:
        with attempt:
            send(order)

`Attempts` is the iterator of that loop, and `Attempt` is the context manager. If the block fails
and may be retried, `Attempt` suppresses the error, and the loop continues. `RetryState` makes the
decisions.

See `core/streams.py` for `Block`, and `core/waits.py` for `Steps`.
"""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from seawall.core.gate import NO_RESULT
from seawall.core.streams import Block
from seawall.core.waits import Steps, block, ready, wait
from seawall.policies.budget.policy import CreditScope
from seawall.policies.retry.state import RetryState


class Attempt(Block):
    """One attempt of a retried block, used as `with attempt:`. `number` counts from 1."""

    __slots__ = (
        "_credit_scope",
        "_repeatable",
        "_result",
        "_state",
        "has_ended",
        "number",
        "should_retry",
    )

    def __init__(self, state: RetryState) -> None:
        self.number = state.failures + 1
        self._state = state
        self._credit_scope = CreditScope(state.budget)
        self._result: Any = NO_RESULT
        self._repeatable = True
        self.has_ended = False
        self.should_retry = False

    def set_result(self, result: Any) -> None:
        """Set the result that the retry's `result_predicate` checks when the block ends."""
        self._result = result

    def on_first_item(self) -> None:
        self._repeatable = False

    def on_enter(self) -> Steps[None]:
        if self.has_ended:
            raise RuntimeError("an attempt serves one `with` block")
        self._credit_scope.__enter__()
        self._state.start_attempt()
        return ready(None)

    def on_exit(self, error: BaseException | None) -> Steps[bool]:
        """Report the attempt's outcome, and suppress its error if another attempt follows."""
        self.has_ended = True
        self._credit_scope.__exit__()
        state = self._state
        if error is None:
            self.should_retry = state.after_result(self._result)
        elif isinstance(error, Exception):
            self.should_retry = state.after_error(error, repeatable=self._repeatable)
        else:
            state.interrupt(error)
        if state.has_replacement:
            state.final_outcome()
        return ready(self.should_retry)


class Attempts(Iterator[Attempt], AsyncIterator[Attempt]):
    """The iterator of a retried block. It waits between attempts, outside the `with` block."""

    def __init__(self, state: RetryState) -> None:
        self._state = state
        self._last: Attempt | None = None

    def __next__(self) -> Attempt:
        attempt = block(self._advance())
        if attempt is None:
            raise StopIteration
        return attempt

    async def __anext__(self) -> Attempt:
        attempt = await wait(self._advance())
        if attempt is None:
            raise StopAsyncIteration
        return attempt

    def _advance(self) -> Steps[Attempt | None]:
        """Wait, and return the next attempt. Returns `None` if no attempt follows."""
        if self._last is not None:
            if not self._last.has_ended:
                raise RuntimeError("put the work of each attempt inside `with attempt:`")
            if not self._last.should_retry:
                return None
            if not (yield from self._state.wait()):
                self._last.should_retry = False
                self._state.final_outcome()
                return None
        self._last = Attempt(self._state)
        return self._last


class StreamAttempt(Attempt):
    """An attempt at a generator. It waits on entry, because a plain iterator yields it."""

    __slots__ = ("_waits",)

    def __init__(self, state: RetryState, *, waits: bool) -> None:
        super().__init__(state)
        self._waits = waits

    def on_enter(self) -> Steps[None]:
        if self._waits and not (yield from self._state.wait()):
            self._state.final_outcome()
        self._state.start_attempt()
