"""Keeps a call that moves to another thread from losing writes, or escaping a transaction.

Django has one connection for each thread. On another thread, a call made inside `atomic()` would
not see the transaction's rows, and its own writes would survive a rollback. Lending it the caller's
connection is no answer, because a call that times out runs on while the caller rolls back. So the
call may do anything but use those databases.

SQLAlchemy's thread-bound sessions are closed after the call, which fails if that loses a write.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from seawall.core.errors import PermanentError
from seawall.core.log import log
from seawall.core.threads import sessions
from seawall.core.unfinished import UnfinishedResult

T = TypeVar("T")


class OutsideTransaction(PermanentError):
    """A call that a policy moved to another thread could not take part in its transaction."""


class _ConnectBlocker:
    """Takes the place of a connection's `connect` method."""

    def __init__(self, alias: str) -> None:
        self._alias = alias

    def __call__(self) -> NoReturn:
        _refuse(
            f"the database {self._alias!r} was used on one of seawall's threads, outside the "
            "atomic() block of the caller. Give the time limiter inline=True, use a Bulkhead in "
            "place of a thread pool, or move the query out of the guarded function."
        )


class MovedCall:
    """A call for another thread, which it leaves with no open session or broken connection.

    It is barred from the Django databases in `barred`. If it is `strict`, it raises
    `OutsideTransaction` instead of returning when it has left writes uncommitted.
    """

    __slots__ = ("_barred", "_call", "_strict", "leftovers")

    def __init__(self, call: Callable[[], Any], barred: Sequence[str], strict: bool) -> None:
        self._call, self._barred, self._strict = call, barred, strict
        self.leftovers: Sequence[sessions.ClosedSession] = ()

    def run(self) -> Any:
        call = self._call
        del self._call  # The future keeps this object, and need not keep the arguments.
        watch = sessions.SessionWatch() if "sqlalchemy.orm" in sys.modules else None
        try:
            connections = _django_connections() if "django.db" in sys.modules else None
            result = call() if connections is None else self._run_in_django(call, connections)
        except UnfinishedResult as unfinished:
            self._close(watch, unfinished)
            raise
        except BaseException:
            sessions.close(watch)
            raise
        if "sqlalchemy.orm" in sys.modules:
            self._close(watch, None)
        return result

    def _run_in_django(self, call: Callable[[], Any], connections: Any) -> Any:
        # As Django does around a request. A thread that is reused would keep a broken connection.
        _close_old_connections(connections)
        outer = [each for each in connections.all(initialized_only=True) if each.in_atomic_block]
        own = {alias: connections[alias] for alias in self._barred}
        for alias in own:
            # A real connection object that cannot connect, so code that asks for its vendor works.
            stand_in = connections[alias] = connections.create_connection(alias)
            stand_in.connect = _ConnectBlocker(alias)
        try:
            result = call()
        finally:
            for alias, connection in own.items():
                connections[alias] = connection
            lost = _roll_back_transactions(connections, outer)
            _close_old_connections(connections)
        if lost and self._strict:
            _refuse_lost_writes(lost[0])
        return result

    def _close(
        self, watch: sessions.SessionWatch | None, unfinished: UnfinishedResult | None
    ) -> None:
        self.leftovers = sessions.close(watch)
        if self._strict and any(each.lost_writes for each in self.leftovers):
            if unfinished is not None:
                unfinished.discard()
            _refuse(
                "a function left uncommitted writes in a SQLAlchemy session that belongs to one of "
                "seawall's threads, where nobody could commit them, so they were rolled back. "
                "Commit inside the function. To commit in the caller, give the time limiter "
                "inline=True, or use a Bulkhead in place of a thread pool."
            )

    def hand_over(self, result: Any) -> Any:
        """On the caller's thread, move the rows that the call loaded to the caller's sessions."""
        leftovers, self.leftovers = self.leftovers, ()
        if not all(map(sessions.adopt, leftovers)):
            _refuse(
                "a function committed a SQLAlchemy session on one of seawall's threads, which did "
                "not commit the writes in the caller's own session. Commit those first, give the "
                "time limiter inline=True, or use a Bulkhead in place of a thread pool."
            )
        return sessions.with_own_copies(result, leftovers)


def run_and_clean_up(call: Callable[[], T]) -> T:
    """Run `call` on this reused thread, and end its database connections as after a request.

    Raises `OutsideTransaction` if it returns with uncommitted writes in a thread-bound session.
    """
    result: T = MovedCall(call, (), strict=True).run()
    return result


def close_django_connections(*, strict: bool) -> None:
    """Close this thread's connections. If `strict`, lost writes raise `OutsideTransaction`."""
    if (connections := _django_connections()) is not None:
        lost = _roll_back_transactions(connections, ())
        connections.close_all()
        if lost and strict:
            _refuse_lost_writes(lost[0])


def open_django_transactions() -> list[str]:
    """The aliases of the Django databases on which this thread has a transaction open."""
    if (connections := _django_connections()) is None:
        return []
    return [each.alias for each in connections.all(initialized_only=True) if _is_taken(each)]


def _django_connections() -> Any:
    connections = getattr(sys.modules.get("django.db"), "connections", None)
    is_ready = connections is not None and sys.modules["django.conf"].settings.configured
    return connections if is_ready else None


def _refuse(message: str) -> NoReturn:
    # Logged as well, because a fallback would hide the error.
    log.error("%s", message)
    raise OutsideTransaction(message)


def _refuse_lost_writes(alias: str) -> NoReturn:
    _refuse(
        f"a function left uncommitted writes in the database {alias!r}, which has autocommit off "
        "or an open atomic() block, on one of seawall's threads, so they were rolled back. Commit "
        "inside the function, or give the time limiter inline=True."
    )


def _is_taken(connection: Any) -> bool:
    return bool(
        connection.in_atomic_block
        or (connection.connection is not None and not connection.autocommit)
        # This thread is itself running a barred call.
        or isinstance(connection.connect, _ConnectBlocker)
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
