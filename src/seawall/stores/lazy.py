"""Stores that forward every operation to another store, which is called the *target*.

There are two uses:
- `seawall.connect(function)` returns a `LazyStore`. It calls the function for its URL on first use,
  so a module can declare a queue before the application's settings are loaded.
- `seawall.testing` calls `redirect_stores`. During that block, every store in the process forwards
  to a temporary database, so a test cannot write to the real one.

Policies with `store=` do not use the store itself, but its `shared` attribute (a `SharedState`). So
that object has a forwarding version too.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from threading import RLock
from typing import Any, Self, cast
from weakref import WeakSet

from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.errors import SeawallError, StoreUnavailable
from seawall.core.fork import register_after_fork
from seawall.core.shared_state import SharedState, shared_state
from seawall.stores.base import Store
from seawall.stores.sql import Schema, SqlStore, require_durable


def _forwarded(name: str) -> Any:
    return property(lambda self: getattr(self.target(), name))


def _forwarded_to_sql(name: str) -> Any:
    return property(lambda self: getattr(self.resolve(), name))


class LazyStore(SqlStore):
    """A store that calls `open_store` when it is first used, and then forwards to the result.

    Declaring a queue, a workflow, an election or a shared policy is not a use. If `open_store`
    raises, the caller gets that error, and the next use calls it again.
    """

    def __init__(self, open_store: Callable[[], Store], namespace: str) -> None:
        self.namespace = namespace
        self._open_store = open_store
        self._opened: Store | None = None
        self._schemas: dict[str, Schema] = {}
        self.after_fork()
        register_after_fork(self)
        _stores.add(self)

    def target(self) -> Store:
        """Return the store to forward to now. It may be of any engine."""
        if _redirections:
            return _redirections[-1].replacement_for(self)
        return self.own_target()

    def own_target(self) -> Store:
        """Like `target`, when no test has redirected the stores."""
        if (store := self._opened) is None:
            with self._opening:
                if (store := self._opened) is None:
                    store = self._opened = self._with_schemas(self._open_store())
        return store

    def forget_target(self) -> None:
        """Close the store that was opened, so that the next use opens another."""
        with self._opening:
            store, self._opened = self._opened, None
        if store is not None:
            store.close()

    def _with_schemas(self, store: Store) -> Store:
        if isinstance(store, SqlStore):
            store.register_schemas(*self._schemas.values())
        return store

    def resolve(self) -> SqlStore:
        return require_durable(self.target(), "a queue, workflow or election")

    def shared_target(self) -> Store:
        """Like `target`, for shared policies. Django's store gives them another one in tests."""
        return self.target()

    @property
    def is_open(self) -> bool:
        """Whether the store has been used, outside a redirection."""
        return self._opened is not None

    @property
    def label(self) -> str:
        opened = self.target() if _redirections else self._opened
        return "a store that is not used yet" if opened is None else opened.description

    @property
    def is_redirected(self) -> bool:
        """Whether a test has redirected the stores."""
        return bool(_redirections)

    @property
    def clock(self) -> Clock:
        return self.resolve().clock if _redirections else SYSTEM_CLOCK

    @property
    def ignores_conn(self) -> bool:
        return bool(_redirections) or self.resolve().ignores_conn

    @cached_property
    def shared(self) -> SharedState:
        return cast(SharedState, _ForwardingState(self))

    def register_schemas(self, *schemas: Schema) -> None:
        self._schemas.update((schema.feature, schema) for schema in schemas)
        if self._opened is not None:
            self._with_schemas(self._opened)

    def close(self) -> None:
        if "shared" in vars(self):
            self.shared.before_close()
        if self._opened is not None:
            self._opened.close()

    def dedicated(self) -> Self:
        return cast(Self, self.resolve().dedicated())

    def after_fork(self) -> None:
        self._opening = RLock()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.label}>"

    # Not `__getattr__`: tools that inspect a module's objects would open the store.
    engine = _forwarded("engine")
    description = _forwarded("description")
    thread_pool = _forwarded("thread_pool")
    is_durable = _forwarded("is_durable")
    path = _forwarded("path")
    poll_interval = _forwarded_to_sql("poll_interval")
    send_ping = _forwarded("send_ping")
    read = _forwarded_to_sql("read")
    read_advisory = _forwarded_to_sql("read_advisory")
    read_batch = _forwarded_to_sql("read_batch")
    batch = _forwarded_to_sql("batch")
    transaction = _forwarded_to_sql("transaction")
    notify_statements = _forwarded_to_sql("notify_statements")
    listen = _forwarded_to_sql("listen")
    unblock = _forwarded_to_sql("unblock")
    ensure = _forwarded_to_sql("ensure")
    has = _forwarded_to_sql("has")
    has_table = _forwarded_to_sql("has_table")
    protect_older_releases = _forwarded_to_sql("protect_older_releases")
    migration_lock = _forwarded_to_sql("migration_lock")
    before_migration = _forwarded_to_sql("before_migration")
    after_migration = _forwarded_to_sql("after_migration")
    _compile = _forwarded_to_sql("_compile")
    _require_writable = _forwarded_to_sql("_require_writable")


def _on_target(name: str) -> Any:
    return lambda self, *args: getattr(self.target(), name)(*args)


class _ForwardingState(SharedState):
    """The shared state of a `LazyStore`. A store that cannot be opened yet is unavailable."""

    def __init__(self, store: LazyStore) -> None:
        self._lazy_store = store
        self._last: SharedState | None = None

    def target(self) -> SharedState:
        try:
            self._last = shared_state(self._lazy_store.shared_target(), "a shared policy")
        except StoreUnavailable:
            raise
        except Exception as error:
            # The text of the user's error may quote the URL.
            reason = error if isinstance(error, SeawallError) else type(error).__name__
            raise StoreUnavailable(f"the store cannot be opened: {reason}") from error
        return self._last

    @property
    def is_deferred(self) -> bool:
        return self._last is None and not (self._lazy_store.is_open or _redirections)

    @property
    def clock(self) -> Clock:  # type: ignore[override]
        return self.target().clock if _redirections else SYSTEM_CLOCK

    @property
    def answered_at(self) -> int:  # type: ignore[override]
        return 0 if self._last is None else self._last.answered_at

    def active_at(self) -> int:
        return 0 if self._last is None else self._last.active_at()

    apply_limiter_ops = _on_target("apply_limiter_ops")
    reserve_at_once = _on_target("reserve_at_once")
    count_keys = _on_target("count_keys")
    lease_permits = _on_target("lease_permits")
    heartbeat = _on_target("heartbeat")
    read = _on_target("read")
    compare_and_swap = _on_target("compare_and_swap")
    add_audit = _on_target("add_audit")
    read_audit = _on_target("read_audit")
    put = _on_target("put")


class _ForwardingRedis(_ForwardingState, Store):
    """A redirected Redis store. It is its own shared state. Queues and workflows reject it."""

    engine = "redis"

    @property
    def shared(self) -> SharedState:
        return self

    def send_ping(self, timeout: int) -> None:
        self._lazy_store.send_ping(timeout)

    def close(self) -> None:
        self.before_close()


class _Redirection:
    """One `redirect_stores` block."""

    def __init__(self, replace: Callable[[str], SqlStore]) -> None:
        self._replace = replace
        self._replacements: dict[str, SqlStore] = {}
        self._lock = RLock()

    def replacement_for(self, store: LazyStore) -> SqlStore:
        if store.namespace not in self._replacements:
            with self._lock:
                if store.namespace not in self._replacements:
                    self._replacements[store.namespace] = self._replace(store.namespace)
        return self._replacements[store.namespace]


_redirections: list[_Redirection] = []
_stores: WeakSet[Store] = WeakSet()


def redirectable(open_store: Callable[[], Store], namespace: str) -> Store:
    """Open a store, and register it so that `redirect_stores` can redirect it.

    Inside a `redirect_stores` block, it returns a `LazyStore`, so the real database is not opened.
    """
    if _redirections:
        return LazyStore(open_store, namespace)
    store = open_store()
    _stores.add(store)
    return store


@contextmanager
def redirect_stores(replace: Callable[[str], SqlStore]) -> Iterator[None]:
    """For tests: make every store of `seawall.connect` forward to `replace(its namespace)`.

    `replace` is called once for each namespace, and the caller closes what it returns. `conn=` is
    ignored meanwhile, since the replacement is another database.
    """
    with ExitStack() as undo:
        _suspend_shared_policies()
        _redirections.append(redirection := _Redirection(replace))
        undo.callback(_redirections.remove, redirection)
        for store in list(_stores):
            if not isinstance(store, LazyStore | _ForwardingState):
                _make_lazy(store, undo)
        undo.callback(_suspend_shared_policies)
        yield


def _suspend_shared_policies() -> None:
    """Make shared policies send their pending updates now, before the target changes."""
    for store in list(_stores):
        state = store if isinstance(store, SharedState) else vars(store).get("shared")
        if state is not None:
            state.before_close()


def _make_lazy(store: Any, undo: ExitStack) -> None:
    """Make a plain store forward its operations, until `undo` closes.

    This changes the store's class, so that forwarding costs no time outside tests. The store keeps
    its attributes. Those that are forwarded are properties, which take precedence.
    """
    lazy = LazyStore(lambda: store, store.namespace)
    # Policies keep the shared state, not the store.
    state: Any = shared_state(store, "a test")
    vars(state).update(_lazy_store=lazy, _last=None)
    classes: list[tuple[Any, type]] = [(store, _ForwardingRedis)]
    if isinstance(store, SqlStore):
        vars(store).update(_opened=None, _schemas=lazy._schemas)
        undo.callback(lambda: store.register_schemas(*lazy._schemas.values()))
        classes = [(store, LazyStore), (state, _ForwardingState)]
    for instance, cls in classes:
        undo.callback(setattr, instance, "__class__", type(instance))
        instance.__class__ = cls
