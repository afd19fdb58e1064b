"""Closes the SQLAlchemy sessions that a call leaves bound to one of seawall's threads.

A `scoped_session` gives each thread its own session. The caller cannot commit the session of our
thread, and the next call on that thread would commit it by accident. So it is closed after each
call. A session that is passed to the call, or whose scope is not the thread, is not touched.

`cleanup.py` opens a `SessionWatch` before the call and closes it afterwards. Back on the caller's
thread, `adopt` attaches the rows that the call loaded to the caller's own session. A *holder* is a
`scoped_session` or a `threading.local` that keeps a session.
"""

import gc
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakSet, ref

from seawall.core.orm.session_events import CURRENT, is_loaded, listen

# In PostgreSQL, this is null until the transaction has written or locked a row.
ASSIGNED_TRANSACTION_ID = "select txid_current_if_assigned()"

# The `scoped_session` and `threading.local` objects of the process.
_HOLDERS: list[ref[Any]] = []
# The classes of session whose holders have been searched for. Each `sessionmaker` has its own.
_SEARCHED: WeakSet[type] = WeakSet()


class ClosedSession(NamedTuple):
    """What was in a session that has been closed. `registry` is its `ScopedRegistry`, if any."""

    registry: Any
    lost_writes: bool
    committed: bool
    rows: list[Any]


class SessionWatch:
    """Records the sessions that this thread uses, from its creation until `close`.

    `is_late` means that the call has already run, so no events were recorded. A `weak` watch may
    stay open for ever, so it keeps no session or connection alive.
    """

    __slots__ = ("_is_listening", "_outer", "committed", "sessions", "written")

    def __init__(self, *, is_late: bool = False, weak: bool = False) -> None:
        new_set: Any = WeakSet if weak else set
        self.sessions: set[Any] = new_set()
        self.committed: set[Any] = new_set()
        self.written: set[Any] = new_set()
        self._is_listening = not is_late and is_loaded() and listen()
        self._outer = CURRENT.watch
        CURRENT.watch = self

    def close(self) -> list[ClosedSession]:
        """Roll back and close the sessions that are bound to this thread."""
        CURRENT.watch = self._outer
        if not self._is_listening and is_loaded():
            # The call itself has imported SQLAlchemy.
            self.sessions.update(sys.modules["sqlalchemy.orm.session"]._sessions.values())
        if not self.sessions:
            return []
        bound = _bound_sessions()
        unknown = [each for each in self.sessions if each not in bound]
        if any(type(each) not in _SEARCHED for each in unknown):
            _search_for_holders()
            _SEARCHED.update(map(type, unknown))
            bound = _bound_sessions()
        return [self._end(each, bound[each]) for each in self.sessions if each in bound]

    def _end(self, session: Any, registry: Any) -> ClosedSession:
        lost_writes = has_uncommitted_writes(session, self.written if self._is_listening else None)
        rows = list(session.identity_map.values())
        try:
            session.close()
        except Exception:  # The connection is broken, and the server has rolled back.
            session.invalidate()
        if registry is not None:
            registry.clear()
        return ClosedSession(registry, lost_writes, session in self.committed, rows)


def close(watch: SessionWatch | None) -> list[ClosedSession]:
    """Close `watch`, which is `None` if SQLAlchemy was not imported when the call began."""
    return (watch or SessionWatch(is_late=True)).close()


def has_uncommitted_writes(session: Any, written: set[Any] | None = None) -> bool:
    """Whether a rollback of `session` would lose writes.

    `written` has the connections that have run a write, or is `None` if that was not recorded.
    """
    if session.new or session.deleted or any(map(session.is_modified, session.dirty)):
        return True
    transaction = session.get_transaction()
    # After a failed flush, SQLAlchemy has rolled back and told the function so.
    if transaction is None or not transaction.is_active:
        return False
    connections = {each[0] for each in transaction._connections.values()}
    return any(_has_written(each, written) for each in connections)


def _has_written(connection: Any, written: set[Any] | None) -> bool:
    """Whether the connection's open transaction has written. True if that is unknown."""
    try:
        driver = connection.connection.dbapi_connection
        if getattr(driver, "autocommit", None) is True:
            return False
        if not getattr(driver, "in_transaction", True):
            return False
        if written is not None and connection in written:
            return True
        if connection.dialect.name == "postgresql":
            # Only the server knows whether a SELECT has called a function that writes.
            return connection.exec_driver_sql(ASSIGNED_TRANSACTION_ID).scalar() is not None
    except Exception:
        pass  # The transaction is broken, so use the recorded statements.
    return written is None or connection in written


def adopt(closed: ClosedSession) -> bool:
    """On the caller's thread, attach the rows that a call has loaded to the caller's session.

    They then load their relations, and changes to them are committed, as if the call had not
    moved. Returns false if the call committed while the caller's session has uncommitted writes.
    """
    registry = closed.registry
    if registry is None:
        return True
    if closed.committed and registry.has() and has_uncommitted_writes(registry()):
        return False
    for row in closed.rows:
        state = row._sa_instance_state
        if state.detached and state.key not in registry().identity_map:
            # `add` would also add related rows, of which the caller may have its own copies.
            registry()._update_impl(state)
    return True


def with_own_copies(result: Any, leftovers: Sequence[ClosedSession]) -> Any:
    """Return `result`, with the caller's own object for each row that it had already loaded.

    Only a single row or a list of rows is handled.
    """
    copies = {
        id(row): each.registry().identity_map.get(row._sa_instance_state.key, row)
        for each in leftovers
        if each.registry is not None
        for row in each.rows
        if row._sa_instance_state.detached
    }
    if copies and type(result) is list:
        return [copies.get(id(each), each) for each in result]
    return copies.get(id(result), result)


def _bound_sessions() -> dict[Any, Any]:
    """Return the sessions of this thread, each with its `ScopedRegistry` or `None`."""
    session_class = sys.modules["sqlalchemy.orm"].Session
    found: dict[Any, Any] = {}
    for reference in list(_HOLDERS):
        holder = reference()
        if isinstance(holder, threading.local):
            for value in vars(holder).values():
                if issubclass(type(value), session_class):
                    found.setdefault(value, None)
        elif (registry := getattr(holder, "registry", None)) and _has_thread_session(registry):
            found[registry()] = registry
    return found


def _has_thread_session(registry: Any) -> bool:
    """Whether `registry` is scoped by thread, and has a session for this one."""
    if isinstance(registry.registry, threading.local):
        return bool(registry.has())
    try:
        key = registry.scopefunc()
    except Exception:  # For example, outside a request.
        return False
    thread = threading.current_thread()
    own = [thread, thread.ident, thread.native_id, thread.name, id(thread)]
    if (greenlet := sys.modules.get("greenlet")) is not None:
        own += [greenlet.getcurrent(), id(greenlet.getcurrent())]
    return key in own and bool(registry.has())


def _search_for_holders() -> None:
    """Fill `_HOLDERS` by scanning the heap.

    SQLAlchemy keeps no list of its scoped sessions, and a session does not know its holder.
    """
    scoped_session = sys.modules["sqlalchemy.orm"].scoped_session
    objects = gc.get_objects()
    if gc.get_freeze_count():  # The collector does not list what a preloading server has frozen.
        objects += _members_of_modules()
    _HOLDERS[:] = [
        ref(each)
        for each in objects
        if issubclass(type(each), scoped_session) or type(each) is threading.local
    ]


def _members_of_modules() -> list[Any]:
    """Return the globals of all modules, and their attributes."""
    modules = [each for each in list(sys.modules.values()) if type(each) is type(sys)]
    outer = _distinct([it for each in modules for it in list(vars(each).values())])
    # Every function refers to its module's globals and to the builtins. Each dict is read once.
    held = _distinct(gc.get_referents(*outer))
    return outer + held + [it for each in held if type(each) is dict for it in list(each.values())]


def _distinct(objects: list[Any]) -> list[Any]:
    return list(dict(zip(map(id, objects), objects, strict=True)).values())
