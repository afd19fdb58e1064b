"""`standard` finds a connection that belongs to the caller's thread, however a function gets it."""

import functools
import sqlite3
import sys
import threading
import types
from contextlib import closing

import psycopg
import pytest
import requests
import sqlalchemy
from django.db import models
from sqlalchemy import orm

import seawall
from seawall.core.orm import django_db
from seawall.policies.repeatable import Repeatable
from seawall.policies.timelimiter import affinity
from seawall.policies.timelimiter.affinity import MAX_ITEMS
from tests.support.calls import Script


def is_inline(fn, *args, **kwargs):
    """Whether `standard` runs `fn`, which returns the id of its thread, on the caller's."""
    return seawall.standard("a").call(fn, *args, **kwargs) == threading.get_ident()


def ident(*args, **kwargs):
    return threading.get_ident()


def routes(held):
    def use(default=held):
        return ident()

    class Slotted:
        __slots__ = ("db", "unset")

        def __init__(self):
            self.db = held

        def method(self):
            return ident(self.db)

    class Owner:
        static = staticmethod(use)
        of_class = classmethod(lambda cls: use())
        attribute = property(lambda self: held)

    class Child(Owner):
        pass

    class Callable:
        def __call__(self):
            return use()

    module = types.ModuleType("shop")
    module.db, cached = held, functools.cache(use)
    return {
        "default": use,
        "slot": Slotted().method,
        "static method": lambda: Owner.static(),
        "class method": lambda: Child.of_class(),
        "property": lambda: ident(Child().attribute),
        "callable": Callable(),
        "partial": functools.partial(ident, held),
        "keyword of a partial": functools.partial(ident, db=held),
        "list": functools.partial(ident, [0, {"db": (held,)}]),
        "module": lambda: ident(module.db),
        "cache": lambda: cached(),
        "wrapped": functools.wraps(use)(lambda: ident()),
        "inner function": lambda: (lambda: ident(module.db))(),
        "global": types.FunctionType((lambda: ident(sys)).__code__, globals() | {"sys": held}),
    }


@pytest.mark.parametrize("route", routes(None))
def test_each_route_to_a_connection(route):
    with closing(sqlite3.connect(":memory:")) as db:
        assert is_inline(routes(db)[route])
    assert not is_inline(routes(object())[route])


def test_an_argument_a_bound_method_and_the_driver_itself():
    with closing(sqlite3.connect(":memory:")) as db:
        assert is_inline(ident, db=db.cursor())
        assert is_inline(ident, db.execute)
    assert is_inline(lambda: ident(sqlite3.connect))


def test_a_variable_without_a_value_hides_no_other():
    with closing(sqlite3.connect(":memory:")) as later:

        def use():
            return ident(later, lambda: a_result)

        a_result = is_inline(use)

    assert a_result


def test_a_row_is_bound_while_it_has_a_session():
    class Base(orm.DeclarativeBase):
        pass

    class Order(Base):
        __tablename__ = "orders"
        id = sqlalchemy.Column(sqlalchemy.Integer, primary_key=True)

    order = Order()
    assert not is_inline(ident, order)
    with orm.Session() as session:
        session.add(order)
        assert is_inline(ident, order)


def test_an_engine_is_bound_if_each_thread_has_a_database_of_its_own(tmp_path):
    in_memory, on_disk = map(sqlalchemy.create_engine, ["sqlite://", f"sqlite:///{tmp_path}/a.db"])

    assert is_inline(ident, orm.sessionmaker(in_memory))
    assert not is_inline(ident, orm.sessionmaker(on_disk))


def test_a_function_that_opens_a_session_of_its_own_keeps_its_time_limit():
    assert not is_inline(lambda: ident(orm.Session))
    assert not is_inline(ident, sqlalchemy.Connection)


def test_a_cycle_hides_no_connection():
    cycle = []
    cycle.append(cycle)

    assert not is_inline(ident, cycle)
    with closing(sqlite3.connect(":memory:")) as db:
        assert is_inline(ident, cycle, [[[db]]])


def test_only_the_first_items_of_a_long_list_are_searched():
    with closing(sqlite3.connect(":memory:")) as db:
        assert is_inline(ident, [*range(MAX_ITEMS - 1), db])
        assert not is_inline(ident, [*range(MAX_ITEMS), db])


def test_the_search_does_not_load_a_lazy_object():
    loads = []

    class Lazy:
        def __getattr__(self, name):
            loads.append(name)
            raise AttributeError(name)

        @property
        def db(self):
            loads.append("db")

    assert not is_inline(lambda lazy, use: lazy.db if use else ident(), Lazy(), False)
    assert loads == []


def nested(depth, value, filler=lambda number: ()):
    for number in range(depth):
        value = [value, *filler(number)]
    return value


def test_the_search_is_bounded_and_does_not_count_scalars_or_repeats():
    shared = []
    with closing(sqlite3.connect(":memory:")) as db:
        assert is_inline(ident, nested(250, db, lambda number: (str(number), shared)))
        assert not is_inline(ident, nested(300, db))


def test_what_only_looks_like_a_connection_keeps_the_time_limit():
    class Connection:
        pass

    class Request(Repeatable):
        may_hold_connection = False
        __call__ = staticmethod(ident)

    with closing(sqlite3.connect(":memory:")) as db:
        names = {"__name__": "requests", "ident": ident, "sys": db}
        assert not is_inline(types.FunctionType((lambda: ident(sys)).__code__, names))
        assert not is_inline(ident, types.SimpleNamespace(pool=db, __wrapped__=db))
        assert not is_inline(Request(), db)
    assert not is_inline(ident, Connection(), sqlite3.Error(), threading.RLock())


def test_a_postgres_connection_in_autocommit_mode_is_bound_only_in_a_transaction(postgres):
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        assert not is_inline(ident, connection)
        with connection.transaction():
            assert is_inline(ident, connection)
    assert not is_inline(ident, connection)


@pytest.mark.parametrize("in_atomic", [False, True])
def test_djangos_orm_is_bound_only_inside_atomic(monkeypatch, in_atomic):
    class Orders(models.Manager):
        pass

    def imports_its_model():
        return ident(lambda model: model.objects)

    monkeypatch.setattr(django_db, "open_transactions", lambda: ["default"] * in_atomic)
    calls = [(ident, Orders), (ident, models.QuerySet), (imports_its_model,)]

    assert [is_inline(*call) for call in calls] == [in_atomic] * 3
    assert not is_inline(ident, orm.Session)


def test_the_search_starts_no_scoped_session():
    scoped = orm.scoped_session(orm.sessionmaker())

    assert (is_inline(ident, scoped), scoped.registry.has()) == (True, False)


def test_a_thread_local_is_bound_unless_it_holds_only_clients_or_is_a_librarys_and_empty():
    local = threading.local()
    code = ident.__code__.replace(co_filename="/lib/site-packages/shop.py")
    installed = types.FunctionType(code, globals())

    assert (is_inline(ident, local), is_inline(installed, local)) == (True, False)
    with requests.Session() as local.session:
        local.tenant = "alice"
        assert is_inline(installed, local)


@pytest.mark.parametrize(
    ("error", "stays"),
    [
        (sqlite3.ProgrammingError("objects can only be used in that same thread"), True),
        (seawall.OutsideTransaction(), True),
        (sqlite3.ProgrammingError("wrong number of bindings"), False),
        (ValueError("objects can only be used in that same thread"), False),
    ],
)
def test_only_the_functions_that_failed_on_the_wrong_thread_stay_inline(monkeypatch, error, stays):
    def first(error=None):
        return ident(Script(error)())

    def second(error=None):
        return ident(Script(error)())

    monkeypatch.setattr(affinity, "MAX_INLINE_FUNCTIONS", 1)
    guard = seawall.standard("a")
    for fn in (first, second):
        with pytest.raises(type(error)):
            guard.call(functools.partial(fn, error))

    assert [guard.call(fn) == ident() for fn in (first, second)] == [stays, False]
