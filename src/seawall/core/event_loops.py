"""Hides the differences between asyncio and Trio, so that policies work under both.

Code that needs the running loop, a new task or a test for cancellation calls these functions, and
does not import asyncio. AnyIO needs nothing more, because it runs on one of the two. Neither
library is imported until a coroutine runs on it.
"""

import sys
from collections.abc import Awaitable
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


def in_trio() -> bool:
    """Return whether the caller runs in a Trio task."""
    if (trio := sys.modules.get("trio")) is None:
        return False
    # One library can run inside the other. A task of asyncio's is then the inner one.
    if _in_asyncio() and sys.modules["asyncio"].current_task() is not None:
        return False
    try:
        trio.lowlevel.current_task()
    except (RuntimeError, AttributeError):  # No task, or another thread is still importing Trio.
        return False
    return True


def in_event_loop() -> bool:
    """Return whether this thread runs an event loop, and so must not block."""
    return _in_asyncio() or in_trio()


def _in_asyncio() -> bool:
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and asyncio._get_running_loop() is not None


def async_library() -> Any:
    """Return the running one of `asyncio` and `trio`. Both have the same `sleep` and `Event`."""
    if in_trio():
        return sys.modules["trio"]
    import asyncio

    return asyncio


def running_loop() -> Any:
    """Return asyncio's running loop, or a `TrioLoop`."""
    if in_trio():
        from seawall.core.trio_loop import TrioLoop

        return TrioLoop()
    return async_library().get_running_loop()


def spawn(coroutine: Awaitable[Any], context: Context | None = None) -> Any:
    """Run `coroutine` in an asyncio task or a `TrioTask`, with a copy of the `context`."""
    context = copy_context() if context is None else context
    if in_trio():
        from seawall.core.trio_loop import TrioTask

        return TrioTask(coroutine, context)
    return context.run(async_library().ensure_future, coroutine)


def is_cancellation(error: BaseException) -> bool:
    """Return whether `error` is how the running library cancels a task."""
    if in_trio():
        from seawall.core.trio_loop import is_cancelled

        return is_cancelled(error)
    return isinstance(error, async_library().CancelledError)


def require_asyncio(feature: str) -> "AbstractEventLoop":
    """Return asyncio's running loop. Under Trio, raise an error that names the `feature`."""
    if in_trio():
        raise RuntimeError(f"{feature} needs asyncio, and cannot run under Trio")
    loop: AbstractEventLoop = async_library().get_running_loop()
    return loop
