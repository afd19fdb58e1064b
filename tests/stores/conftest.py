import sqlite3
from types import SimpleNamespace

import pytest

from tests.support.frozen import freeze


@pytest.fixture
def frozen(site, monkeypatch):
    frozen = freeze(site, monkeypatch)
    with frozen.store:
        yield frozen


@pytest.fixture
def local_clock(clock, monkeypatch):
    """A manual clock, by which shared state in SQL times its sweeps and its counts."""
    clock.advance("1h")
    for module in ("shared_sql", "shared_postgres"):
        monkeypatch.setattr(f"seawall.stores.{module}.SYSTEM_CLOCK", clock)
    return clock


@pytest.fixture
def trace(monkeypatch):
    """The `connections` to SQLite that are opened from now on, and their `statements`."""
    connect, trace = sqlite3.connect, SimpleNamespace(connections=[], statements=[])

    def traced(*args, **kwargs):
        trace.connections.append(connection := connect(*args, **kwargs))
        connection.set_trace_callback(trace.statements.append)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    return trace
