"""Cancels an asyncio task without damaging the connection pool of httpx.

Time limiters, hedges and workers call `cancel(task)` in place of `task.cancel()`.

httpx and the LLM SDKs use httpcore. It shields its clean-up from anyio's cancellation, but not from
asyncio's. If a task is cancelled between two of httpcore's steps, one connection stays in the pool
and is never used or closed again. After a hundred of those, the client stops working. So a task
inside httpcore is cancelled only while it waits for the network. That is at most a few iterations
of the event loop later.
"""

import gc
import sys
from collections.abc import Iterator
from types import AsyncGeneratorType, CoroutineType, FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import Future

# After this many iterations of the event loop, the task is cancelled wherever it is.
MAX_ITERATIONS = 1000

_HTTPCORE_PACKAGES = ("httpcore", "httpcore2")
_CLEANUP_FUNCTIONS = ("aclose", "_response_closed", "_close_connections")


def cancel(task: "Future[Any]", iterations_left: int = MAX_ITERATIONS) -> None:
    """Like `task.cancel()`, at the first safe moment. Call it on the task's loop."""
    if iterations_left and not prepare_to_cancel(task):
        task.get_loop().call_soon(cancel, task, iterations_left - 1)
    else:
        task.cancel()


def prepare_to_cancel(task: "Future[Any]") -> bool:
    """Return true if `task` may be cancelled now. The caller must then cancel it.

    Otherwise, ask again on the next iteration of the loop, up to `MAX_ITERATIONS` times.
    """
    if task.done() or not any(package in sys.modules for package in _HTTPCORE_PACKAGES):
        return True
    frames = [
        frame
        for frame in _suspended_frames(task)
        if frame.f_globals.get("__name__", "").partition(".")[0] in _HTTPCORE_PACKAGES
    ]
    if not frames:
        return True
    waiter = getattr(task, "_fut_waiter", None)
    if (
        waiter is None
        or waiter.done()
        or any(it.f_code.co_name in _CLEANUP_FUNCTIONS for it in frames)
    ):
        return False
    if frames[-1].f_code.co_name == "wait":
        for frame in frames:
            if frame.f_code.co_name == "wait_for_connection":
                # Until the task wakes, the pool would still reserve a connection for its request.
                frame.f_locals["self"].is_queued = lambda: False
    return True


def _suspended_frames(task: Any) -> Iterator[FrameType]:
    """Yield the frames of what `task` awaits, outermost first."""
    awaited = task.get_coro() if hasattr(task, "get_coro") else None
    while awaited is not None:
        if isinstance(awaited, CoroutineType):
            frame, awaited = awaited.cr_frame, awaited.cr_await
        elif isinstance(awaited, AsyncGeneratorType):
            frame, awaited = awaited.ag_frame, awaited.ag_await
        else:
            # One step of an async generator, or a wrapped coroutine, does not show what it runs.
            inner = gc.get_referents(awaited)
            kinds = (CoroutineType, AsyncGeneratorType)
            frame, awaited = None, next((each for each in inner if isinstance(each, kinds)), None)
        if frame is not None:
            yield frame
