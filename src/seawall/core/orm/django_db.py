"""Manages Django's database connections for a call that runs on one of seawall's threads.

Django has one connection for each thread. Suppose that a call is made inside `atomic()` and moves
to another thread. It would not see the transaction's rows, and its own writes would survive a
rollback. It cannot borrow the caller's connection either, because a call that times out keeps
running while the caller rolls back. So those databases are blocked for the call.

A query on a *blocked* database raises `OutsideTransaction`. `threads/offload.py` finds those
databases with `open_transactions` on the caller's thread, and `cleanup.py` calls `run` on the other
thread.
"""

import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from seawall.core.log import log_failure
from seawall.core.orm import sessions
from seawall.core.orm.errors import raise_outside_transaction


class _ConnectBlocker:
    """Replaces the `connect` method of a blocked database's connection, and raises."""

    def __init__(self, alias: str) -> None:
        self._alias = alias

    def __call__(self) -> NoReturn:
        raise_outside_transaction(
            f"the database {self._alias!r} was used on one of seawall's threads, outside the "
            "atomic() block of the caller or of its TestCase. Give the time limiter inline=True, "
            "use a Bulkhead in place of a thread pool, or move the query out of the guarded "
            "function."
        )


def run(call: Callable[[], Any], blocked: Sequence[str], strict: bool) -> Any:
    """Run `call` without access to the databases in `blocked`, and clean up its connections.

    Uncommitted writes are rolled back. If `strict` is true, that raises `OutsideTransaction`.
    """
    if (connections := _connections()) is None:
        return call()
    # Django does this around each request. A reused thread would keep a broken connection.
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
    """Await `call()` with its own thread for Django's queries, as an ASGI request has."""
    import asyncio

    from asgiref.sync import SyncToAsync, ThreadSensitiveContext

    async with ThreadSensitiveContext() as context:
        has_returned = False
        try:
            result = await call()
            has_returned = True
            return result
        finally:
            # The thread starts at the first query, so a call without queries costs nothing.
            if (thread := SyncToAsync.context_to_thread_executor.get(context)) is not None:
                closed = asyncio.wrap_future(thread.submit(_close_all, has_returned))
                # A query of a cancelled call keeps running, and the call lasts until it ends.
                while not closed.done():
                    with suppress(asyncio.CancelledError):
                        await asyncio.shield(closed)


def open_transactions() -> list[str]:
    """Return the aliases of the databases on which this thread has a transaction open."""
    if (connections := _connections()) is None:
        return []
    return [
        each.alias for each in connections.all(initialized_only=True) if _is_in_transaction(each)
    ]


def _connections() -> Any:
    """Return `django.db.connections`, or `None` if Django is not imported and configured."""
    connections = getattr(sys.modules.get("django.db"), "connections", None)
    is_ready = connections is not None and sys.modules["django.conf"].settings.configured
    return connections if is_ready else None


def _is_in_transaction(connection: Any) -> bool:
    return bool(
        connection.in_atomic_block
        or (connection.connection is not None and not connection.autocommit)
        # A job that has borrowed the connection of a `TestCase`.
        or getattr(connection, "in_test_transaction", False)
        # This thread is itself running a call for which the database is blocked.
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
            # Django cannot reset an `atomic()` block that never ended, so replace the connection.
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
    """Whether the open transaction has written. True if the database cannot tell."""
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
