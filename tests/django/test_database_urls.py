"""The store reaches the same database as Django, in the same way."""

from pathlib import Path

import pytest
from django.db.utils import ConnectionHandler
from psycopg.conninfo import conninfo_to_dict

import seawall
from seawall.django.database_urls import url_of

AWKWARD = "p@ss/w?rd#%20 &=+é"


def connection(engine, **database):
    database["ENGINE"] = f"django.db.backends.{engine}"
    return ConnectionHandler({"default": database})["default"]


@pytest.mark.parametrize("host", ["", "db.example", "::1", "/run/postgresql", "one,two"])
def test_libpq_gets_what_django_would_give_it(host):
    options = {"sslmode": "require", "options": "-c search_path=app", "connect_timeout": 3}
    options.update(pool=True, isolation_level=1, assume_role="the owner", server_side_binding=True)
    database = {"NAME": AWKWARD, "USER": AWKWARD, "PASSWORD": AWKWARD, "HOST": host, "PORT": 6432}

    url = url_of(connection("postgresql", OPTIONS=options, **database))

    assert conninfo_to_dict(url) == {
        **dict.fromkeys(("dbname", "user", "password"), AWKWARD),
        **({"host": host} if host else {}),
        "port": "6432",
        "sslmode": "require",
        "connect_timeout": "3",
        "options": "-c search_path=app -c role=the\\ owner",
    }
    assert "password" not in seawall.connect(url).description


def test_a_service_needs_no_name():
    url = url_of(connection("postgresql", OPTIONS={"service": "shop"}))
    assert conninfo_to_dict(url) == {"service": "shop"}


@pytest.mark.parametrize("name", [Path("/data/a b?.db"), "file:/data/a%20b%3F.db?cache=private"])
def test_sqlite_takes_a_path_or_a_uri(name):
    assert url_of(connection("sqlite3", NAME=name)) == Path("/data/a b?.db")


@pytest.mark.parametrize(("engine", "name"), [("sqlite3", ":memory:"), ("dummy", "x")])
def test_a_database_that_cannot_be_a_store_is_named(engine, name):
    with pytest.raises(seawall.ConfigError, match="the database 'default' is"):
        url_of(connection(engine, NAME=name))
