"""Cleans up ORM connections around each attempt, as a web framework does around each request.

Threads are reused. Without this, one dropped connection would fail every later attempt on its
thread, and a pooled connection would never go back to its pool.
"""

import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from seawall.core.log import log_failure
from seawall.policies import transactions


def run(call: Callable[[], Any]) -> Any:
    return transactions.run_and_clean_up(call)


def run_async(call: Callable[[], Awaitable[Any]]) -> Awaitable[Any]:
    """Await `call()`, and then close the connections that Django's async ORM opened for it."""
    return _on_own_thread(call) if "django.db" in sys.modules else call()


async def _on_own_thread(call: Callable[[], Awaitable[Any]]) -> Any:
    """Django runs a coroutine's queries on a thread. Like an ASGI request, each gets its own."""
    import asyncio

    from asgiref.sync import SyncToAsync, ThreadSensitiveContext

    async with ThreadSensitiveContext() as context:
        try:
            return await call()
        finally:
            # The thread starts at the first query, so an attempt that makes none pays for none.
            if (thread := SyncToAsync.context_to_thread_executor.get(context)) is not None:
                closed = asyncio.wrap_future(thread.submit(_close_all))
                # A query of a cancelled attempt runs on, and the attempt lasts as long as it does.
                while not closed.done():
                    with suppress(asyncio.CancelledError):
                        await asyncio.shield(closed)


def _close_all() -> None:
    try:
        if sys.modules["django.conf"].settings.configured:
            sys.modules["django.db"].connections.close_all()
    except Exception as error:
        log_failure(error, "Django's connections could not be closed after an attempt")
