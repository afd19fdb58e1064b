"""Lets code that waits be written once, for both threads and event loops.

A policy that has to wait does not call `time.sleep` or `await`. It is a generator, of the type
`Steps`, which yields what it waits for:

    def pause(clock) -> Steps[str]:
        yield Sleep(clock, SECOND)
        return "done"

`block(pause(clock))` runs that on a thread, and `await wait(pause(clock))` runs it in a task.
`Sleep` waits for a duration. `Park` waits until another thread sets a `Signal`.

Whatever interrupts a wait, such as cancellation, is thrown into the generator. So its clean-up is
written once too, and may itself wait.
"""

import threading
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from seawall.core.clock import Clock
from seawall.core.event_loops import async_library, in_trio, is_cancellation, running_loop
from seawall.core.event_loops import in_event_loop as in_event_loop

T = TypeVar("T")


class Wait(Protocol):
    """One thing to wait for. Its result is the value of the `yield`."""

    def block(self) -> Any: ...

    async def wait(self) -> Any: ...


Steps: TypeAlias = Generator[Wait, Any, T]


def block(steps: Steps[T]) -> T:
    """Run `steps` to the end on this thread."""
    try:
        step = next(steps)
        while True:
            try:
                outcome = step.block()
            except BaseException as error:
                step = steps.throw(error)
            else:
                step = steps.send(outcome)
    except StopIteration as stop:
        result: T = stop.value
        return result


async def wait(steps: Steps[T]) -> T:
    """Run `steps` to the end without blocking the event loop."""
    is_cleaning_up = False
    try:
        step = next(steps)
        while True:
            try:
                outcome = await (_Shielded(step) if is_cleaning_up else step).wait()
            except BaseException as error:
                is_cleaning_up = is_cleaning_up or (in_trio() and is_cancellation(error))
                step = steps.throw(error)
            else:
                step = steps.send(outcome)
    except StopIteration as stop:
        result: T = stop.value
        return result


class _Shielded(NamedTuple):
    """A wait that Trio does not cancel. Unlike asyncio, it would cancel each wait of a clean-up."""

    step: Wait

    async def wait(self) -> Any:
        with async_library().CancelScope(shield=True):
            return await self.step.wait()


def ready(value: T) -> Steps[T]:
    """Return steps that wait for nothing, and result in `value`."""
    yield from ()
    return value


class Sleep(NamedTuple):
    """A pause of `duration` nanoseconds."""

    clock: Clock
    duration: int

    def block(self) -> None:
        """Pause this thread."""
        self.clock.sleep(self.duration)

    async def wait(self) -> None:
        """Pause this task."""
        await self.clock.sleep_async(self.duration)


class Signal:
    """A flag that any thread sets once, and that one thread or task waits for."""

    __slots__ = ("_wake", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._wake: Callable[[], object] | None = None

    def set(self) -> bool:
        """Wake the waiter. Returns false if it can never wake, because its loop is closed."""
        self.is_set = True
        wake = self._wake
        if wake is not None:
            try:
                wake()
            except RuntimeError:
                return False
        return True

    def block(self, clock: Clock, until: int | None) -> bool:
        """Wait on this thread, as `Park` does. Returns whether the flag is set."""
        latch = threading.Lock()
        latch.acquire()
        self._wake = partial(release, latch)
        if not self.is_set:
            clock.block(latch, until)
        return self.is_set


class Park(NamedTuple):
    """A wait for `signal`, until the time `until` at most. Its result is whether it was set.

    No wake-up is lost. The waiter stores its wake function and then reads the flag. `Signal.set`
    writes the flag and then reads the wake function. So one of the two always sees the other.
    """

    clock: Clock
    signal: Signal
    until: int | None = None

    def block(self) -> bool:
        """Wait on this thread."""
        return self.signal.block(self.clock, self.until)

    async def wait(self) -> bool:
        """Wait in this task."""
        loop = running_loop()
        if in_trio():
            event = async_library().Event()
            woken, wake = event.wait, event.set
        else:
            future = loop.create_future()
            woken, wake = lambda: future, lambda: future.done() or future.set_result(None)
        self.signal._wake = lambda: loop.call_soon_threadsafe(wake)
        if not self.signal.is_set:
            timer = None if self.until is None else self.clock.call_at(loop, self.until, wake)
            try:
                await woken()
            finally:
                if timer is not None:
                    timer.cancel()
        return self.signal.is_set


def release(latch: "threading.Lock") -> None:
    """Release a lock that a signal and a timer may both try to release."""
    try:
        latch.release()
    except RuntimeError:
        return
