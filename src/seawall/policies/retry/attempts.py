"""The block form of a retry: `for attempt in retry: with attempt: ...`."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from seawall.core.gate import NO_RESULT
from seawall.core.streams import Block
from seawall.core.waits import Steps, block, ready, wait
from seawall.policies.budget.policy import CreditScope
from seawall.policies.retry.state import RetryState


class Attempt(Block):
    """One attempt of a retried block. `number` counts from 1."""

    __slots__ = ("_again", "_credited", "_ended", "_repeatable", "_result", "_series", "number")

    def __init__(self, series: RetryState) -> None:
        self.number = series.failures + 1
        self._series = series
        self._credited = CreditScope(series.budget)
        self._result: Any = NO_RESULT
        self._repeatable = True
        self._ended = False
        self._again = False

    def set_result(self, result: Any) -> None:
        """Give the retry's result predicate something to judge when the block ends."""
        self._result = result

    def on_first_item(self) -> None:
        self._repeatable = False

    def on_enter(self) -> Steps[None]:
        if self._ended:
            raise RuntimeError("an attempt serves one `with` block")
        self._credited.__enter__()
        self._series.start_attempt()
        return ready(None)

    def on_exit(self, error: BaseException | None) -> Steps[bool]:
        self._ended = True
        self._credited.__exit__()
        series = self._series
        if error is None:
            self._again = series.after_result(self._result)
        elif isinstance(error, Exception):
            self._again = series.after_error(error, repeatable=self._repeatable)
        else:
            series.interrupt(error)
        if series.has_replacement:
            series.conclude()
        return ready(self._again)


class Attempts(Iterator[Attempt], AsyncIterator[Attempt]):
    """Hands out attempts, and waits between them, outside the block and all that it opened."""

    def __init__(self, series: RetryState) -> None:
        self._series = series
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
        if self._last is not None:
            if not self._last._ended:
                raise RuntimeError("put the work of each attempt inside `with attempt:`")
            if not self._last._again:
                return None
            if not (yield from self._series.wait()):
                self._last._again = False
                self._series.conclude()
                return None
        self._last = Attempt(self._series)
        return self._last


class StreamAttempt(Attempt):
    """An attempt at a generator. Its tries come from a plain iterator, so it waits on entry."""

    __slots__ = ("_waits",)

    def __init__(self, series: RetryState, *, waits: bool) -> None:
        super().__init__(series)
        self._waits = waits

    def on_enter(self) -> Steps[None]:
        if self._waits and not (yield from self._series.wait()):
            self._series.conclude()
        self._series.start_attempt()
