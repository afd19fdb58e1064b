"""Shared state in a store whose clock stands still until the test sets it.

Times are the store's, in microseconds.
"""

import json

import redis as redis_py

from seawall.stores import shared_sql
from seawall.stores.redis import store as redis_store
from seawall.stores.schema import Schema
from seawall.stores.sqlite import SqliteStore
from seawall.testing import ManualClock

EPOCH = 1_800_000_000_000_000
#: Redis drops keys by its real clock, so here they stay this many seconds after their last use.
SPARE_LIFETIME = 600


class Frozen:
    """`shared` is the store's `SharedState`, and `now` its time."""

    now = None

    def set(self, now):
        if now != self.now:
            self.now = now
            self._set_time(now)

    def advance(self, duration):
        self.set(self.now + duration)


class FrozenSqlite(Frozen):
    def __init__(self, site, monkeypatch):
        self._clock = ManualClock()
        self._clock.wall = lambda: 0
        self.store = SqliteStore(site.url.removeprefix("sqlite:///"), clock=self._clock)
        self.shared = self.store.shared

    def _set_time(self, now):
        self._clock.wall = lambda: now * 1000


class FrozenRedis(Frozen):
    def __init__(self, site, monkeypatch):
        for name, source in redis_store.SCRIPTS.items():
            assert b"redis.call('TIME')" in source and b"+ 1000\n" in source
            source = source.replace(b"redis.call('TIME')", b"{0, redis.call('GET', 'frozen-time')}")
            source = source.replace(b"+ 1000\n", b"+ %d000\n" % SPARE_LIFETIME)
            monkeypatch.setitem(redis_store.SCRIPTS, name, source)
        self.client, self.prefix = (
            redis_py.Redis.from_url(site.url),
            f"seawall:{{{site.namespace}}}:",
        )
        self.store = self.shared = site.connect()

    def _set_time(self, now):
        self.client.set("frozen-time", now)

    def limiter_times(self, name, key):
        """When the key's record was written and when it is idle, or `None`."""
        read = """local record = redis.call('GET', KEYS[1])
            return record and {unpack({cmsgpack.unpack(record)}, 4, 5)}"""
        return self.client.eval(
            read, 1, self.prefix + (f"key:{name}:{key}" if key else f"limiter:{name}")
        )

    def holders(self, name):
        read = """local holders = redis.call('HGETALL', KEYS[1])
            for n = 2, #holders, 2 do holders[n] = cmsgpack.unpack(holders[n]) end
            return holders"""
        found = self.client.eval(read, 1, f"{self.prefix}bulkhead:{name}")
        return dict(zip(map(bytes.decode, found[::2]), found[1::2], strict=True))


class FrozenPostgres(Frozen):
    """Only the PL/pgSQL functions see this time."""

    def __init__(self, site, monkeypatch):
        real, fake = "date_part('epoch', clock_timestamp()) * 1000000", "(SELECT t FROM {frozen})"
        tables, functions = shared_sql.SCHEMA.migrations
        functions = [each._replace(sql=each.sql.replace(real, fake)) for each in functions]
        monkeypatch.setattr(shared_sql, "SCHEMA", Schema("shared", [tables, functions]))
        monkeypatch.setattr(shared_sql.SqlSharedState, "_sweep_if_due", lambda *_: None)
        self.store = site.connect()
        self.store.execute("CREATE TABLE {frozen} AS SELECT CAST(0 AS BIGINT) AS t")
        self.shared = self.store.shared

    def _set_time(self, now):
        self.store.execute("UPDATE {frozen} SET t = :t", {"t": now})

    def limiter_times(self, name, key):
        for text, expires in self._rows(f"meters:{name}", key):
            written, idle_at = json.loads(text)[3:5]
            assert expires == idle_at
            return [written, idle_at]

    def holders(self, name):
        for text, expires in self._rows("bulkheads", name):
            holders = json.loads(text)
            assert all(entry[-1] <= expires for entry in holders.values())
            return holders
        return {}

    def _rows(self, collection, name):
        find = "SELECT text, expires FROM {shared} WHERE board = :board AND name = :name"
        return self.store.read(find, {"board": collection, "name": name})


def freeze(site, monkeypatch):
    kinds = {"sqlite": FrozenSqlite, "redis": FrozenRedis, "postgres": FrozenPostgres}
    frozen = kinds[site.kind](site, monkeypatch)
    frozen.set(EPOCH)
    return frozen
