"""Fixtures that run a test over every store. A pytest plugin.

| Fixture | Gives |
|---|---|
| `store`, `site` | a `Store`, or its `Site`, on SQLite, PostgreSQL and Redis |
| `sql_store`, `sql_site` | the same on SQLite and PostgreSQL |
| `postgres`, `pgbouncer`, `redis` | the `Server` itself |
| `role` | a PostgreSQL `Role` that is no superuser, with a schema of its own |

`@on("postgres", "pgbouncer")` chooses other stores for `site` and `store`. Each test has a
namespace of its own. A pytest process has one server of each kind, which a test may kill or pause:
it is running again for the next.
"""

import os
import uuid
from contextlib import ExitStack

import pytest

import seawall
from tests.support.servers import PASSWORD, MissingServer, PgBouncer, Postgres, Redis


class Site:
    """Where a test's store is. `server` is `None` for SQLite."""

    def __init__(self, kind, url, server):
        self.kind, self.url, self.server = kind, url, server
        self.namespace = f"t{uuid.uuid4().hex[:12]}"
        self._stores = []

    @property
    def env(self):
        """An environment in which `seawall.connect()` and the commands find this store."""
        return {**os.environ, "SEAWALL_STORE": self.url, "SEAWALL_NAMESPACE": self.namespace}

    def connect(self):
        """A new `Store`, as another process would have. It is closed after the test."""
        self._stores.append(seawall.connect(self.url, namespace=self.namespace))
        return self._stores[-1]

    def close(self):
        for store in self._stores:
            store.close()


class Role:
    """A role, and a schema that is its whole search path but that it may only look into.

    `admin_url` is the superuser's way to the same schema.
    """

    def __init__(self, server):
        self.server, self.name = server, f"r{uuid.uuid4().hex[:12]}"
        self.schema = f"{self.name}_app"
        server.sql(f"""CREATE ROLE {self.name} LOGIN PASSWORD '{PASSWORD}';
            CREATE SCHEMA {self.schema}; GRANT USAGE ON SCHEMA {self.schema} TO {self.name};
            ALTER ROLE {self.name} SET search_path = {self.schema}""")
        self.url = server.url.replace("//seawall:", f"//{self.name}:")
        self.admin_url = f"{server.url}?options=-csearch_path%3D{self.schema}"

    def let_create(self):
        self.server.sql(f"GRANT CREATE ON SCHEMA {self.schema} TO {self.name}")

    def limit_connections(self, limit):
        self.server.sql(f"ALTER ROLE {self.name} CONNECTION LIMIT {limit}")


def on(*kinds):
    return pytest.mark.parametrize("site", kinds, indirect=True)


@pytest.fixture(scope="session")
def _running_server():
    servers = {}
    builders = {
        # Killing a process loses nothing that it has written, flushed or not.
        "postgres": lambda: Postgres(fsync="off"),
        "redis": Redis,
        "pgbouncer": lambda: PgBouncer(running("postgres")),
    }

    def running(kind):
        if kind == "pgbouncer":
            running("postgres")
        if kind in servers:
            try:
                servers[kind].start()
            except RuntimeError:
                # Another process may have taken its port while it was down. Use a new server.
                del servers[kind]
                if kind == "postgres":
                    servers.pop("pgbouncer", None)
        if kind not in servers:
            try:
                servers[kind] = stack.enter_context(builders[kind]())
            except MissingServer as missing:
                (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(missing))
        return servers[kind]

    with ExitStack() as stack:
        yield running


@pytest.fixture
def postgres(_running_server):
    return _running_server("postgres")


@pytest.fixture
def pgbouncer(_running_server):
    return _running_server("pgbouncer")


@pytest.fixture
def redis(_running_server):
    return _running_server("redis")


@pytest.fixture
def role(postgres):
    role = Role(postgres)
    yield role
    # A store in another schema refuses to start beside tables that it might have lost.
    postgres.start()
    postgres.sql(f"DROP SCHEMA IF EXISTS {role.schema}, {role.name} CASCADE")


def _site(request, tmp_path):
    server = None if request.param == "sqlite" else request.getfixturevalue(request.param)
    site = Site(request.param, server.url if server else f"sqlite:///{tmp_path}/store.db", server)
    yield site
    if server:
        server.resume()
    site.close()


@pytest.fixture(params=["sqlite", "postgres", "redis"])
def site(request, tmp_path):
    yield from _site(request, tmp_path)


@pytest.fixture(params=["sqlite", "postgres"])
def sql_site(request, tmp_path):
    yield from _site(request, tmp_path)


@pytest.fixture
def store(site):
    return site.connect()


@pytest.fixture
def sql_store(sql_site):
    return sql_site.connect()
