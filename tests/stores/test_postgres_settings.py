"""What the user has set, in the URL, the environment and the role, and what seawall makes of it."""

import pytest
import sqlalchemy

import seawall
from seawall.stores.postgres_options import connection_options
from seawall.stores.schema import Schema
from tests.support.servers import PASSWORD, free_port

FIRST = ["CREATE TABLE {notes} (n BIGINT)"]
NOTES = Schema("notes", [FIRST])


@pytest.fixture
def used(role):
    """`role`, with three jobs and one past term in its schema."""
    role.let_create()
    with seawall.connect(role.url) as store:
        seawall.Queue("q", store).task(name="t")(lambda n: n).enqueue_many(range(3))
        with seawall.LeaderElection("e", store).lead():
            pass
    return role


def put_ahead(role, *, keep=True):
    path = f"{role.name}, {role.schema}" if keep else role.name
    role.server.sql(f"""CREATE SCHEMA {role.name} AUTHORIZATION {role.name};
        ALTER ROLE {role.name} SET search_path = {path}""")


def tables_in(role, schema):
    return role.server.sql(f"SELECT tablename FROM pg_tables WHERE schemaname = '{schema}'")


def test_a_schema_that_comes_ahead_on_the_path_hides_nothing(used):
    put_ahead(used)

    with seawall.connect(used.url) as store:
        store.ensure(NOTES)
    with seawall.connect(used.url) as store:
        store.ensure(Schema("notes", [FIRST, ["CREATE TABLE {more_notes} (n BIGINT)"]]))
        assert seawall.Queue("q", store).stats().ready == 3
        with seawall.LeaderElection("e", store).lead() as term:
            assert term.fence == 2

    assert tables_in(used, used.name) == []


def test_a_path_that_has_lost_the_tables_is_refused(used):
    with seawall.connect(used.url) as running:
        queue = seawall.Queue("q", running)
        queue.stats()
        put_ahead(used, keep=False)
        running.close()
        assert queue.stats().ready == 3

    with seawall.connect(used.url) as store:
        with pytest.raises(seawall.IncompatibleStore, match=f"'{used.schema}', which is not on"):
            seawall.Queue("q", store).task(name="t")(lambda: None).enqueue()
        assert tables_in(used, used.name) == []


def test_a_path_in_the_url_gives_separate_tables_and_two_sets_on_one_path_are_refused(used):
    put_ahead(used)

    with seawall.connect(f"{used.url}?options=-csearch_path%3D{used.name}") as store:
        store.ensure(NOTES)
        assert seawall.Queue("q", store).stats().ready == 0

    with seawall.connect(used.url) as store:
        with pytest.raises(seawall.IncompatibleStore, match="one set would hide the other"):
            seawall.Queue("q", store).stats()
        assert ("seawall_notes",) in tables_in(used, used.name)


def test_the_tables_of_another_role_are_no_obstacle(used, role, postgres):
    other = type(role)(postgres)
    other.let_create()

    with seawall.connect(other.url) as store:
        store.ensure(NOTES)
        assert seawall.Queue("q", store).stats().ready == 0
    postgres.sql(f"DROP SCHEMA {other.schema} CASCADE")


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [("lock_timeout", "1min", "7s"), ("tcp_keepalives_idle", "30", "70")],
)
@pytest.mark.parametrize("source", ["nowhere", "url", "environment", "role"])
def test_a_limit_that_the_user_set_is_kept(role, source, name, ours, theirs, monkeypatch):
    url = role.url + f"?options=-c{name}%3D{theirs}" * (source == "url")
    if source == "environment":
        monkeypatch.setenv("PGOPTIONS", f"-c {name}={theirs}")
    if source == "role":
        role.server.sql(f"ALTER ROLE {role.name} SET {name} = '{theirs}'")

    with seawall.connect(url) as store:
        assert store.read(f"SHOW {name}") == [(ours if source == "nowhere" else theirs,)]


def test_the_environment_comes_between_the_url_and_the_defaults(monkeypatch):
    url = "postgresql://127.0.0.1,127.0.0.2/db"
    assert connection_options(url)["connect_timeout"] == 5
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "30")
    monkeypatch.setenv("PGTARGETSESSIONATTRS", "primary")

    assert connection_options(url)["connect_timeout"] == "30"
    assert connection_options(url)["target_session_attrs"] == "primary"
    assert connection_options(f"{url}?connect_timeout=9")["connect_timeout"] == "9"


def test_a_service_file_is_honoured(tmp_path, monkeypatch):
    (tmp_path / "services").write_text("[app]\nhost=127.0.0.1\nconnect_timeout=30\n")
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))

    assert connection_options("postgresql://?service=app")["connect_timeout"] == "30"
    monkeypatch.setenv("PGSERVICE", "app")
    assert connection_options("postgresql://")["connect_timeout"] == "30"


@pytest.mark.parametrize(
    "form",
    [
        "postgres://{login}@{address}/postgres",
        "postgis://{login}@{address}/postgres",
        "postgresql+asyncpg://{login}@{address}/postgres?ssl=disable",
        "postgresql+asyncpg://{login}@{address}/postgres?prepared_statement_cache_size=0",
        "postgresql+psycopg2://{login}@{address}/postgres?options=-c+lock_timeout%3D1s",
        "postgresql+psycopg://{login}@/postgres?host=127.0.0.1:{dead}&host={address}",
        "postgresql://{login}@127.0.0.1:{dead},{address}/postgres",
    ],
)
def test_the_urls_of_other_libraries_work(postgres, form):
    address = f"127.0.0.1:{postgres.port}"
    url = form.format(login=f"seawall:{PASSWORD}", address=address, dead=free_port())

    with seawall.connect(url) as store:
        assert store.read("SELECT current_database()") == [("postgres",)]


def test_an_engines_url_works_with_its_password(postgres):
    url = f"postgresql+psycopg://seawall:{PASSWORD}@127.0.0.1:{postgres.port}/postgres"
    engine = sqlalchemy.create_engine(url)

    with seawall.connect(engine.url) as store:
        assert store.read("SELECT current_database()") == [("postgres",)]
    with pytest.raises(seawall.ConfigError, match=r"not Engine\. Pass its \.url$"):
        seawall.connect(engine)
