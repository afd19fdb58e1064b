"""Keeps a function on its caller's thread if it uses something that belongs to that thread.

A time limiter normally runs a plain function on another thread, so that the caller can stop
waiting. `AffinityTimeLimiter` first searches the objects that the function can reach. If one is
bound to the thread, the function runs *inline*: on the caller's thread, where it cannot be
interrupted. The `standard` pipeline uses this by default. These things cannot move:

- A sqlite3 connection rejects other threads, and a SQLAlchemy session is not thread-safe.

- A Django transaction, a `threading.local` and a held lock do not follow the call.

- An abandoned call could write on the caller's psycopg connection, and the caller would commit it.

The search covers the function's arguments, its closure, and the globals and attributes that its
code names. If it misses a sqlite3 connection or an ORM's session, the call fails with a clear
error, and later calls of the function stay on the caller's thread.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from seawall.core.error_notes import add_note
from seawall.core.introspection import SCALAR_TYPES, class_names
from seawall.core.orm import django_db
from seawall.core.orm.attempt_writes import run_attempt
from seawall.core.orm.errors import OutsideTransaction
from seawall.core.shapes import Args, Fn, Kwargs, Link
from seawall.policies.repeatable import repeatable
from seawall.policies.timelimiter.policy import TimeLimiter

# How many objects are inspected for one call, and how many items of one list or dict.
MAX_OBJECTS, MAX_ITEMS = 300, 16
MAX_INLINE_FUNCTIONS = 1024


class _Binding(Enum):
    """When an object belongs to one thread."""

    ALWAYS = "belongs to one thread"
    IN_ATOMIC = "belongs to one thread inside Django's atomic()"


_BINDINGS = {
    "sqlalchemy.Session": _Binding.ALWAYS,
    "sqlalchemy.scoped_session": _Binding.ALWAYS,
    "sqlalchemy.Connection": _Binding.ALWAYS,
    "sqlalchemy.Query": _Binding.ALWAYS,
    "sqlalchemy.SingletonThreadPool": _Binding.ALWAYS,  # Each thread has a database of its own.
    "flask_sqlalchemy.Model": _Binding.ALWAYS,
    "django.BaseDatabaseWrapper": _Binding.ALWAYS,
    "django.CursorWrapper": _Binding.ALWAYS,
    "django.Model": _Binding.IN_ATOMIC,
    "django.QuerySet": _Binding.IN_ATOMIC,
    "django.BaseManager": _Binding.IN_ATOMIC,
    "django.ConnectionHandler": _Binding.IN_ATOMIC,
    "django.ConnectionProxy": _Binding.IN_ATOMIC,
    "django.Atomic": _Binding.IN_ATOMIC,
}
_DRIVERS = ("sqlite3", "psycopg", "psycopg2")
# A thread-local that holds only these caches a client for each thread, so the call can move.
_HTTP_CLIENTS = ("boto3", "botocore", "httplib2", "httpx", "httpx2", "requests", "urllib3")
_RLOCK = type(threading.RLock())
# These names also reveal a function that imports Django inside its own body.
_DJANGO_NAMES = frozenset({"django.db", "objects", "atomic", "on_commit"})


class AffinityTimeLimiter(TimeLimiter):
    """A time limiter that runs a thread-bound function inline, and only sets its deadline."""

    __slots__ = ("_inline_functions",)

    def __init__(self, name: str, **keywords: Any) -> None:
        super().__init__(name, **keywords)
        self._inline_functions: set[object] = set()

    def _call_on_thread(self, inner: Link, fn: Fn, args: Args, kwargs: Kwargs) -> Any:
        """Run the call inline if it is bound to this thread, and otherwise on another."""
        search = _ReachableObjects()
        if (repeatable(fn).may_hold_connection and search.is_bound(fn, args, kwargs)) or (
            self._inline_functions and _code_of(fn) in self._inline_functions
        ):
            return run_attempt(functools.partial(inner, fn, args, kwargs), search.connections)
        del search
        try:
            return super()._call_on_thread(inner, fn, args, kwargs)
        except Exception as error:
            # The function is not run again here, because it may have done part of its work.
            if _is_wrong_thread(error) and len(self._inline_functions) < MAX_INLINE_FUNCTIONS:
                self._inline_functions.add(_code_of(fn))
                add_note(
                    error,
                    f"{self.title} ran the function on another thread, and will keep it on its "
                    "caller's from now on. Pass inline=True to seawall.standard to do so always.",
                )
            raise


def _code_of(fn: Any) -> object:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(inspect.unwrap(fn), "__code__", type(fn))


def _is_wrong_thread(error: BaseException) -> bool:
    return isinstance(error, OutsideTransaction) or (
        type(error).__name__ in ("ProgrammingError", "DatabaseError")
        and "can only be used in that same thread" in str(error)
    )


class _ReachableObjects:
    """A breadth-first search of what a call can reach. It runs none of the application's code."""

    def __init__(self) -> None:
        #: The names in the code that has been reached.
        self.names: set[str] = set()
        #: The sqlite3 and psycopg connections and the SQLAlchemy sessions that have been reached.
        self.connections: list[Any] = []
        self._has_reached_installed_code = False
        self._found: list[Any] = []
        self._seen: set[int] = set()
        # The attributes of each object, class and module, and the names that were looked up there.
        self._namespaces: list[tuple[Any, set[str]]] = []

    def is_bound(self, fn: Fn, args: Args, kwargs: Kwargs) -> bool:
        """Whether the call can reach something that belongs to this thread."""
        found: set[_Binding] = set()
        with suppress(Exception):  # An unusual object must not keep the call from running.
            found.update(self.bindings(fn, *args, *kwargs.values()))
        if _Binding.ALWAYS in found:
            return True
        uses_django = bool(found) or not _DJANGO_NAMES.isdisjoint(self.names)
        return uses_django and bool(django_db.open_transactions())

    def bindings(self, *roots: Any) -> Iterator[_Binding]:
        """Search from `roots`, and yield a binding for each thread-bound object that is found."""
        self._add(*roots)
        position = 0
        while position < len(self._found):
            for value in self._found[position:]:
                position += 1
                if (binding := self._visit(value)) is not None:
                    yield binding
            # Code that is reached later may name an attribute of an object that was reached before.
            for namespace, used in self._namespaces:
                new = self.names - used
                used |= new
                self._add(*[namespace.get(name) for name in new])

    def _add(self, *values: Any) -> None:
        for value in values:
            is_new = type(value) not in SCALAR_TYPES and id(value) not in self._seen
            if is_new and len(self._found) < MAX_OBJECTS:
                self._seen.add(id(value))
                self._found.append(value)

    def _visit(self, value: Any) -> _Binding | None:
        """Queue the objects that `value` refers to. Returns its binding, if it has one."""
        # `isinstance` would read `__class__`, which makes a lazy object load.
        cls: Any = type(value)
        if cls is FunctionType:
            self._visit_function(value)
        elif cls is MethodType:
            self._add(value.__func__, value.__self__)
        elif cls is type(len):
            self._add(value.__self__)
        elif cls is functools.partial:
            self._add(value.func, *value.args, *value.keywords.values())
        elif cls in (list, tuple, dict):
            self._add(*[*islice(value.values() if cls is dict else value, MAX_ITEMS)])
        elif cls is property:
            self._add(value.fget)
        elif cls in (staticmethod, classmethod):
            self._add(value.__func__)
        elif issubclass(cls, type):
            if _is_application(value.__module__):
                self._namespaces += [(vars(each), set()) for each in value.__mro__[:-1]]
                self._add(vars(value).get("__call__"))
                return _binding_of(value)
            return _Binding.IN_ATOMIC if _binding_of(value) is _Binding.IN_ATOMIC else None
        elif (driver := _driver_of(cls)) is not None:
            return self._visit_connection(value, *driver)
        elif (binding := _binding_of(cls)) is not None:
            self._note_session(value, cls)
            return binding
        elif cls is _RLOCK:
            return _Binding.ALWAYS if value._is_owned() else None
        elif issubclass(cls, threading.local):
            return self._visit_local(value)
        else:
            return self._visit_object(value, cls)
        return None

    def _visit_connection(self, value: Any, package: str, is_cursor: bool) -> _Binding | None:
        connection = value.connection if is_cursor else value
        self.connections.append(connection)
        is_shareable = (
            package != "sqlite3"
            and connection.autocommit
            and (connection.closed or not connection.info.transaction_status)
        )
        return None if is_shareable else _Binding.ALWAYS

    def _note_session(self, value: Any, cls: type) -> None:
        names = class_names(cls)
        with suppress(Exception):  # A scoped session may have no scope here.
            if "sqlalchemy.Session" in names:
                self.connections.append(value)
            elif "sqlalchemy.scoped_session" in names and value.registry.has():
                self.connections.append(value.registry())

    def _visit_local(self, local: Any) -> _Binding | None:
        values = list(vars(local).values())
        self._add(*values)
        if values:
            packages = (str(type(each).__module__).partition(".")[0] for each in values)
            return None if all(each in _HTTP_CLIENTS for each in packages) else _Binding.ALWAYS
        # The call may store a value there for its caller. A library's local may never be used.
        return None if self._has_reached_installed_code else _Binding.ALWAYS

    def _visit_function(self, function: FunctionType) -> None:
        """Queue a function's closure and, for the application's code, its globals."""
        self._add(vars(function).get("__wrapped__"))
        for cell in function.__closure__ or ():
            try:
                self._add(cell.cell_contents)
            except ValueError:  # The variable has no value yet.
                continue
        if _is_application(function.__globals__.get("__name__")):
            self._has_reached_installed_code |= "-packages" in function.__code__.co_filename
            names = _names_in(function.__code__)
            self.names.update(names)
            self._add(*map(function.__globals__.get, names), *(function.__defaults__ or ()))

    def _visit_object(self, value: Any, cls: type) -> _Binding | None:
        """Queue the attributes of any other object. Returns its binding, if it has one."""
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            attributes = {}
        if cls is ModuleType:
            # A connection that the function opens and keeps would belong to one of our threads.
            if attributes.get("__name__") == "sqlite3":
                return _Binding.ALWAYS
        elif _is_application(cls.__module__):
            self._add(cls)
            for name in _slots_of(cls):
                try:
                    attributes = {**attributes, name: object.__getattribute__(value, name)}
                except AttributeError:
                    continue
        elif cls.__name__ in ("Engine", "sessionmaker"):
            self._add(attributes.get("pool"), attributes.get("kw"))
        elif cls.__name__ == "_lru_cache_wrapper":
            self._add(attributes.get("__wrapped__"))
        # A row that is attached to a session loads its relations through it.
        if getattr(attributes.get("_sa_instance_state"), "session_id", None):
            return _Binding.ALWAYS
        if attributes:
            self._namespaces.append((attributes, set()))
        return None


@functools.lru_cache(maxsize=1024)
def _binding_of(cls: type) -> _Binding | None:
    return next(filter(None, map(_BINDINGS.get, class_names(cls))), None)


@functools.lru_cache(maxsize=1024)
def _driver_of(cls: type) -> tuple[str, bool] | None:
    """For a driver's blocking connection or cursor, its package and whether it is a cursor."""
    for each in class_names(cls):
        package, _, name = each.lower().partition(".")
        if package in _DRIVERS and name in ("connection", "cursor"):
            return package, name == "cursor"
    return None


@functools.lru_cache(maxsize=1024)
def _slots_of(cls: type) -> tuple[str, ...]:
    members = (it for each in cls.__mro__ for it in vars(each).items())
    return tuple(name for name, it in members if type(it).__name__ == "member_descriptor")


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return tuple(dict.fromkeys((*code.co_names, *(name for each in inner for name in each))))


@functools.lru_cache(maxsize=1024)
def _is_application(module_name: object) -> bool:
    """Whether to search a module's code. The application may be installed like a library."""
    package = str(module_name).partition(".")[0]
    return package not in sys.stdlib_module_names and package not in _LIBRARIES


# These are not searched: their code is large, and holds none of the application's connections.
_LIBRARIES = frozenset(
    """aiohttp anthropic boto3 botocore celery django flask google grpc httpcore httpx httpx2 numpy
    openai pandas psycopg psycopg2 psycopg_pool pydantic redis requests seawall sqlalchemy urllib3
    werkzeug""".split()  # noqa: SIM905
)
