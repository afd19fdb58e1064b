"""The block form of a retry: `for attempt in retry: with attempt: ...`."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from seawall.core.clock import Clock
from seawall.core.gate import NO_RESULT
from seawall.core.streams import Block
from seawall.core.waiting import Sleep, Steps, block, ready, wait
from seawall.policies.budget import Credited
from seawall.policies.retry.series import Series


class Attempt(Block):
    """One attempt of a retried block. `number` counts from 1."""

    __slots__ = ("_credited", "_ended", "_pause", "_repeatable", "_result", "_series", "number")

    def __init__(self, series: Series) -> None:
        self.number = series.failures + 1
        self._series = series
        self._credited = Credited(series.budget)
        self._result: Any = NO_RESULT
        self._repeatable = True
        self._ended = False
        self._pause: int | None = None

    def set_result(self, result: Any) -> None:
        """Give the retry's result predicate something to judge when the block ends."""
        self._result = result

    def _started(self) -> None:
        self._repeatable = False

    def _open(self) -> Steps[None]:
        if self._ended:
            raise RuntimeError("an attempt serves one `with` block")
        self._credited.__enter__()
        return ready(None)

    def _close(self, error: BaseException | None) -> Steps[bool]:
        self._ended = True
        self._credited.__exit__()
        if error is None:
            self._pause = self._series.after_result(self._result)
        elif isinstance(error, Exception):
            self._pause = self._series.after_error(error, repeatable=self._repeatable)
        return ready(self._pause is not None)


class Attempts(Iterator[Attempt], AsyncIterator[Attempt]):
    """Hands out attempts, and waits between them, outside the block and all that it opened."""

    def __init__(self, series: Series, clock: Clock) -> None:
        self._series = series
        self._clock = clock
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
            if self._last._pause is None:
                return None
            yield Sleep(self._clock, self._last._pause)
        self._last = Attempt(self._series)
        return self._last


class StreamAttempt(Attempt):
    """An attempt at a generator. Its tries come from a plain iterator, so it waits on entry."""

    __slots__ = ("_sleep",)

    def __init__(self, series: Series, sleep: Sleep | None) -> None:
        super().__init__(series)
        self._sleep = sleep

    def _open(self) -> Steps[None]:
        if self._sleep is not None:
            yield self._sleep
