"""Finds the threads that a task is waiting for, for example in `asyncio.to_thread`.

A time limiter calls `awaited_threads` just before it cancels a task. Cancelling does not stop those
threads, nor a task behind `asyncio.shield`. The time limiter reports them as still running, so that
a retry does not start the same work a second time.

asyncio has no public way to find them, so this reads its private attributes.
"""

from concurrent.futures import Future
from typing import Any

_NAME_LOOKUPS = ("getaddrinfo", "_resolve_host_with_throttle")  # The second is aiohttp's.


def awaited_threads(task: Any) -> list[Future[Any]]:
    """Return the executor futures that `task` awaits, also through other tasks and `gather`."""
    found: list[Future[Any]] = []
    waiters, seen = [task], set()
    for waiter in waiters:
        if waiter in seen:  # Tasks can wait for one another.
            continue
        seen.add(waiter)
        if hasattr(waiter, "get_coro"):
            if (inner := getattr(waiter, "_fut_waiter", None)) and not _resolves_a_name(waiter):
                waiters.append(inner)
            continue
        waiters += getattr(waiter, "_children", ())
        # asyncio keeps the executor's future only in the callback that would cancel it.
        for callback, _ in getattr(waiter, "_callbacks", None) or ():
            if getattr(callback, "__name__", None) == "_call_check_cancel":
                held = (cell.cell_contents for cell in callback.__closure__)
                found += [each for each in held if isinstance(each, Future)]
            elif getattr(callback, "__name__", None) == "_outer_done_callback":
                held = (cell.cell_contents for cell in callback.__closure__)
                shielded = [each for each in held if hasattr(each, "get_loop")]
                # asgiref cancels the future that it has shielded, but the thread runs on.
                waiters += shielded
                found += [
                    it for it in shielded if hasattr(it, "get_coro") and not _resolves_a_name(it)
                ]
    return found


def _resolves_a_name(task: Any) -> bool:
    """Whether `task` waits for a DNS lookup, which runs on a thread but has no side effect."""
    awaited = task.get_coro()
    while awaited is not None:
        if getattr(awaited, "__name__", None) in _NAME_LOOKUPS:
            return True
        awaited = getattr(awaited, "cr_await", None)
    return False
