"""Django."""

import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from seawall.core.log import log_failure
from seawall.core.orm import sessions
from seawall.core.orm.errors import raise_outside_transaction


class _ConnectBlocker:
    """Takes the place of a connection's `connect` method."""

    def __init__(self, alias: str) -> None:
        self._alias = alias

    def __call__(self) -> NoReturn:
        raise_outside_transaction(
            f"the database {self._alias!r} was used on one of seawall's threads, outside the "
            "atomic() block of the caller. Give the time limiter inline=True, use a Bulkhead in "
            "place of a thread pool, or move the query out of the guarded function."
        )


def run(call: Callable[[], Any], blocked: Sequence[str], strict: bool) -> Any:
    if (connections := _connections()) is None:
        return call()
    # As Django does around a request. A thread that is reused would keep a broken connection.
    _close_old_connections(connections)
    outer = [each for each in connections.all(initialized_only=True) if each.in_atomic_block]
    own = {alias: connections[alias] for alias in blocked}
    for alias in own:
        # A real connection object that cannot connect, so code that asks for its vendor works.
        blocked_connection = connections[alias] = connections.create_connection(alias)
        blocked_connection.connect = _ConnectBlocker(alias)
    try:
        result = call()
    finally:
        for alias, connection in own.items():
            connections[alias] = connection
        lost = _roll_back_transactions(connections, outer)
        _close_old_connections(connections)
    if lost and strict:
        _raise_lost_writes(lost[0])
    return result


async def run_async(call: Callable[[], Awaitable[Any]]) -> Any:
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


def open_transactions() -> list[str]:
    """The aliases of the Django databases on which this thread has a transaction open."""
    if (connections := _connections()) is None:
        return []
    return [
        each.alias for each in connections.all(initialized_only=True) if _is_in_transaction(each)
    ]


def _connections() -> Any:
    connections = getattr(sys.modules.get("django.db"), "connections", None)
    is_ready = connections is not None and sys.modules["django.conf"].settings.configured
    return connections if is_ready else None


def _is_in_transaction(connection: Any) -> bool:
    return bool(
        connection.in_atomic_block
        or (connection.connection is not None and not connection.autocommit)
        # This thread is itself running a barred call.
        or isinstance(connection.connect, _ConnectBlocker)
    )


def _raise_lost_writes(alias: str) -> NoReturn:
    raise_outside_transaction(
        f"a function left uncommitted writes in the database {alias!r}, which has autocommit off "
        "or an open atomic() block, on one of seawall's threads, so they were rolled back. Commit "
        "inside the function, or give the time limiter inline=True."
    )


def _roll_back_transactions(connections: Any, outer: Sequence[Any]) -> list[str]:
    """Roll back open transactions, but not those of `outer`. Returns aliases that lose writes."""
    lost = []
    for each in connections.all(initialized_only=True):
        if each.in_atomic_block and each not in outer:
            # Nothing resets a block that was never left, so the thread gets a new connection.
            with suppress(Exception):  # The transaction or the connection had already failed.
                if each.connection is not None and _has_written(each):
                    lost.append(each.alias)
            with suppress(Exception):
                each.close()
            del connections[each.alias]
        elif each.connection is not None and not each.autocommit and not each.in_atomic_block:
            try:
                if _has_written(each):
                    lost.append(each.alias)
                each.rollback()
            except Exception:  # The transaction or the connection had already failed.
                each.close()
    return lost


def _has_written(connection: Any) -> bool:
    """For a database that cannot tell, any open transaction counts."""
    if connection.vendor != "postgresql":
        return bool(getattr(connection.connection, "in_transaction", True))
    with connection.cursor() as cursor:
        cursor.execute(sessions.ASSIGNED_TRANSACTION_ID)
        return cursor.fetchone()[0] is not None


def _close_old_connections(connections: Any) -> None:
    for each in connections.all(initialized_only=True):
        # A test may run a job on its own thread, inside the test's transaction.
        if not each.in_atomic_block:
            each.close_if_unusable_or_obsolete()


def _close_all(strict: bool) -> None:
    """Close this thread's connections. If `strict`, lost writes raise `OutsideTransaction`."""
    lost = []
    try:
        if (connections := _connections()) is not None:
            lost = _roll_back_transactions(connections, ())
            connections.close_all()
    except Exception as error:
        log_failure(error, "Django's connections could not be closed after an attempt")
    if lost and strict:
        _raise_lost_writes(lost[0])
