"""Cancels an asyncio task without damaging the connection pool of httpx.

httpcore, which httpx and the LLM SDKs use, shields its clean-up from anyio's cancellation but not
from asyncio's. A task that is cancelled between two of its steps leaves a connection in the pool
that is never used or closed again, and after a hundred of those the client is dead. So a task that
is inside httpcore is cancelled only while it waits for the network, which is a few turns of the
loop later at most.
"""

import gc
import sys
from collections.abc import Iterator
from types import AsyncGeneratorType, CoroutineType, FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import Future

# After this many turns of the loop, the task is cancelled wherever it is.
MAX_TURNS = 1000

_PACKAGES = ("httpcore", "httpcore2")
_CLEAN_UP = ("aclose", "_response_closed", "_close_connections")


def cancel(task: "Future[Any]", turns_left: int = MAX_TURNS) -> None:
    """Like `task.cancel()`, at the first safe moment. Call it on the task's loop."""
    if turns_left and not prepare_to_cancel(task):
        task.get_loop().call_soon(cancel, task, turns_left - 1)
    else:
        task.cancel()


def prepare_to_cancel(task: "Future[Any]") -> bool:
    """Return true if `task` may be cancelled now, which the caller must then do.

    Otherwise ask again on the loop's next turn, up to `MAX_TURNS` times.
    """
    if task.done() or not any(package in sys.modules for package in _PACKAGES):
        return True
    frames = [
        frame
        for frame in _suspended_frames(task)
        if frame.f_globals.get("__name__", "").partition(".")[0] in _PACKAGES
    ]
    if not frames:
        return True
    waiter = getattr(task, "_fut_waiter", None)
    if waiter is None or waiter.done() or any(it.f_code.co_name in _CLEAN_UP for it in frames):
        return False
    if frames[-1].f_code.co_name == "wait":
        for frame in frames:
            if frame.f_code.co_name == "wait_for_connection":
                # Until the task wakes, the pool would still reserve a connection for its request.
                frame.f_locals["self"].is_queued = lambda: False
    return True


def _suspended_frames(task: Any) -> Iterator[FrameType]:
    """The frames of what `task` awaits, from the outermost inwards."""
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
