"""Keeps a call that moves to another thread from slipping out of a Django transaction.

Django has one connection for each thread. On another thread, a call made inside `atomic()` would
not see the transaction's rows, and its own writes would survive a rollback. Lending it the caller's
connection is no answer, because a call that times out runs on while the caller rolls back. So the
call may do anything but use those databases.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from seawall.core.errors import PermanentError
from seawall.core.log import log


class OutsideTransaction(PermanentError):
    """A call that a policy moved to another thread used a database that is in a transaction."""


class _Barrier:
    """Takes the place of a connection's `connect` method."""

    def __init__(self, alias: str) -> None:
        self._alias = alias

    def __call__(self) -> NoReturn:
        message = (
            f"the database {self._alias!r} was used on one of seawall's threads, outside the "
            "atomic() block of the caller. Give the time limiter inline=True, use a Bulkhead in "
            "place of a thread pool, or move the query out of the guarded function."
        )
        # Logged as well, because a fallback would hide the error.
        log.error("%s", message)
        raise OutsideTransaction(message)


def for_another_thread(call: Callable[[], Any]) -> Callable[[], Any]:
    """`call`, barred from the databases on which this thread has a transaction open."""
    connections = getattr(sys.modules.get("django.db"), "connections", None)
    if connections is None or not sys.modules["django.conf"].settings.configured:
        return call
    barred = [each.alias for each in connections.all(initialized_only=True) if _is_taken(each)]
    return partial(_run, call, connections, barred)


def _is_taken(connection: Any) -> bool:
    return bool(
        connection.in_atomic_block
        or (connection.connection is not None and not connection.autocommit)
        # This thread is itself running a barred call.
        or isinstance(connection.connect, _Barrier)
    )


def _run(call: Callable[[], Any], connections: Any, barred: list[str]) -> Any:
    own = {alias: connections[alias] for alias in barred}
    for alias in barred:
        # A real connection object that cannot connect: code that only asks for its vendor works.
        stand_in = connections[alias] = connections.create_connection(alias)
        stand_in.connect = _Barrier(alias)
    try:
        return call()
    finally:
        for alias, connection in own.items():
            connections[alias] = connection
        # As Django does after a request. A thread that is reused would keep a broken connection.
        sys.modules["django.db"].close_old_connections()
