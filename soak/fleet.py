"""The shop's processes and its store, and the ways in which each is made to fail."""

import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import psycopg

from tests.support.servers import Postgres

SHOP = Path(__file__).parents[1] / "examples/travel_shop"
# Longer than a lease, and than any operation waits for the store.
LONG = 17


class Process:
    """One of the shop's processes, with its log file."""

    def __init__(self, name, arguments, env, folder):
        self.name = name
        self.log = folder / f"{name}.log"
        self._command = [sys.executable, "-m", *arguments.split()]
        self._env = os.environ | env

    def __enter__(self):
        with self.log.open("ab") as log:
            self._child = psutil.Popen(
                self._command,
                cwd=SHOP,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return self

    def __exit__(self, *_):
        if self._child.poll() is None:
            self._child.kill()
            self._child.wait()

    def require_running(self):
        if self._child.poll() is not None:
            raise RuntimeError(f"{self.name} ended by itself; see {self.log}")

    def kill(self):
        self._replace(signal.SIGKILL)

    def redeploy(self):
        self._replace(signal.SIGTERM)

    def freeze(self):
        self._child.suspend()
        time.sleep(LONG)
        self._child.resume()

    def _replace(self, number):
        self.require_running()
        self._child.send_signal(number)
        self._child.wait(60)
        time.sleep(2)
        self.__enter__()

    def usage(self):
        return {
            f"{self.name} MB": self._child.memory_info().rss / 1e6,
            f"{self.name} threads": self._child.num_threads(),
            f"{self.name} files and sockets": self._child.num_fds(),
        }


class SqliteSite:
    """A SQLite store. Its outage is a writer that holds the lock, as there is no server."""

    def __init__(self, folder):
        self._path = folder / "shop.db"
        self.url = f"sqlite:///{self._path}"
        self.faults = [self.lock]

    def lock(self):
        with closing(sqlite3.connect(self._path, timeout=60, isolation_level=None)) as db:
            db.execute("BEGIN IMMEDIATE")
            time.sleep(LONG)

    def usage(self):
        files = self._path.parent.glob("shop.db*")
        return {"store MB": sum(file.stat().st_size for file in files) / 1e6}


class PostgresSite:
    """A PostgreSQL store on its own server."""

    def __init__(self, server):
        self._server = server
        self.url = server.url
        self.faults = [self.kill, self.kill, self.freeze]

    def kill(self):
        self._server.kill()
        time.sleep(5)
        self._server.start()

    def freeze(self):
        self._server.pause()
        time.sleep(LONG)
        self._server.resume()

    def usage(self):
        with psycopg.connect(self.url) as db:
            size, connections = db.execute("""
                SELECT (SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables),
                       (SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend')
            """).fetchone()
        return {"store MB": float(size) / 1e6, "store connections": connections}


@contextmanager
def site(engine, folder):
    if engine == "sqlite":
        yield SqliteSite(folder)
    else:
        with Postgres(autovacuum_naptime="5s") as server:
            yield PostgresSite(server)
