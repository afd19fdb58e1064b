"""Cleans up ORM connections around each attempt, as a web framework does around each request.

Threads are reused. Without this, one dropped connection would fail every later attempt on its
thread, and a pooled connection would never go back to its pool.
"""

import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from seawall.core.log import log, log_failure
from seawall.core.threads import sessions, transactions

_LOST_WRITES = (
    "a coroutine left uncommitted writes in a SQLAlchemy session that belongs to the thread of the "
    "worker's event loop, so they were rolled back. Commit inside the function. All coroutines "
    "share that session, so use an AsyncSession or a plain function"
)


def run(call: Callable[[], Any]) -> Any:
    return transactions.run_and_clean_up(call)


def run_async(call: Callable[[], Awaitable[Any]]) -> Awaitable[Any]:
    """Await `call()`, and then close the connections that Django's async ORM opened for it."""
    return _on_own_thread(call) if "django.db" in sys.modules else call()


class LoopSessions:
    """Closes the SQLAlchemy sessions that coroutines bind to the thread of the worker's own loop.

    They all share such a session, so it is closed only when the last of them ends.
    """

    def __init__(self) -> None:
        self._watch: sessions.SessionWatch | None = None
        self._running = self._started = 0

    async def run(self, call: Callable[[], Awaitable[Any]]) -> Any:
        if not self._running:
            self._watch, self._started = sessions.SessionWatch(is_long=True), 0
        self._running += 1
        self._started += 1
        try:
            result = await run_async(call)
        finally:
            self._running -= 1
            lost = not self._running and any(it.lost_writes for it in sessions.close(self._watch))
            if lost and self._started > 1:  # Nothing says whose writes they were.
                log.error(_LOST_WRITES)
        if lost and self._started == 1:
            raise transactions.OutsideTransaction(_LOST_WRITES)
        return result


async def _on_own_thread(call: Callable[[], Awaitable[Any]]) -> Any:
    """Django runs a coroutine's queries on a thread. Like an ASGI request, each gets its own."""
    import asyncio

    from asgiref.sync import SyncToAsync, ThreadSensitiveContext

    async with ThreadSensitiveContext() as context:
        has_returned = False
        try:
            result = await call()
            has_returned = True
            return result
        finally:
            # The thread starts at the first query, so an attempt that makes none pays for none.
            if (thread := SyncToAsync.context_to_thread_executor.get(context)) is not None:
                closed = asyncio.wrap_future(thread.submit(_close_all, has_returned))
                # A query of a cancelled attempt runs on, and the attempt lasts as long as it does.
                while not closed.done():
                    with suppress(asyncio.CancelledError):
                        await asyncio.shield(closed)


def _close_all(strict: bool) -> None:
    try:
        transactions.close_django_connections(strict=strict)
    except transactions.OutsideTransaction:
        raise
    except Exception as error:
        log_failure(error, "Django's connections could not be closed after an attempt")
