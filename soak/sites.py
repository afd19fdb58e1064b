"""The stores of a soak. Each gives the processes their URLs, and measures itself with plain SQL."""

import sqlite3
from contextlib import closing

import psycopg
from click.testing import CliRunner

from seawall.cli import main
from soak.plan import PATIENCE
from tests.support.relay import Relay
from tests.support.servers import PASSWORD, Postgres, Standby

BASE_RTT = 0.002
_SESSIONS = "SELECT usename, pid FROM pg_stat_activity WHERE backend_type = 'client backend'"
_SIZE = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"


def _migrate(url):
    result = CliRunner().invoke(main, ["migrate", "--store", url])
    if result.exit_code:
        raise RuntimeError(result.output)


class SqliteSite:
    """A SQLite file. It has no server and no network."""

    def __init__(self, folder, stack):
        self.path = folder / "store.db"
        _migrate(str(self.path))

    def admit(self, name):
        """Returns the URL and the relay of a new process."""
        return f"sqlite:///{self.path}", None

    def connect(self):
        return closing(sqlite3.connect(self.path, timeout=120, isolation_level=None))

    def sql(self, statement):
        with self.connect() as db:
            return db.execute(statement).fetchall()

    def sessions(self):
        return []

    def size(self):
        return sum(file.stat().st_size for file in self.path.parent.glob("store.db*"))


class PostgresSite:
    """A primary with a synchronous standby. Each process has a relay and a role of its own."""

    def __init__(self, folder, stack):
        self._stack, self.standby, self._reader = stack, None, None
        # No machine loses power here, so a flush would prove nothing. Autovacuum looks often, so
        # that the tables can level off within minutes.
        server = Postgres(
            fsync="off",
            autovacuum_naptime="5s",
            wal_keep_size="512MB",
            wal_retrieve_retry_interval="200ms",
        )
        stack.callback(lambda: self._reader and self._reader.close())
        server.patience = PATIENCE
        self.primary = stack.enter_context(server)
        self.sql("""CREATE ROLE app; GRANT ALL ON SCHEMA public TO app;
            ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO app""")
        _migrate(server.url)

    def admit(self, name):
        self.sql(f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}' IN ROLE app")
        relay = self._stack.enter_context(Relay(self.primary.port, rtt=BASE_RTT))
        return relay.url(self.primary.url).replace("//seawall:", f"//{name}:"), relay

    def require_standby(self):
        if self.standby is None:
            self.replication = self._stack.enter_context(Relay(self.primary.port))
            url = self.replication.url(self.primary.url)
            self.standby = self._stack.enter_context(Standby(self.primary, url, synchronous=True))

    def sql(self, statement):
        return self.primary.sql(statement)

    def sessions(self):
        """Returns the role and the process id of each of the server's sessions."""
        return self._measure(_SESSIONS)

    def size(self):
        return int(self._measure(_SIZE)[0][0])

    def _measure(self, query):
        """Keeps its connection, because a new one costs as much as a hundred jobs."""
        for is_last_try in (False, True):
            if self._reader is None or self._reader.closed:
                self._reader = psycopg.connect(self.primary.url, autocommit=True)
            try:
                return self._reader.execute(query).fetchall()
            except psycopg.OperationalError:
                if is_last_try:
                    raise


SITES = {"postgres": PostgresSite, "sqlite": SqliteSite}
