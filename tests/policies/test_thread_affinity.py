"""`standard` finds a connection that belongs to the caller's thread, however a function gets it."""

import functools
import sqlite3
import sys
import threading
import types
from contextlib import closing

import pytest
import sqlalchemy
from sqlalchemy import orm

import seawall
from seawall.policies.timelimiter.affinity import MAX_ITEMS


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
