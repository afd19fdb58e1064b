"""How a PostgreSQL store reports and survives the errors of its server."""

import pytest

import seawall
from seawall import ConfigError, IncompatibleStore, StoreUnavailable
from seawall.stores.base import LockTimeout
from seawall.stores.schema import Schema
from tests.support.stores import on

NOTES = Schema("notes", [["CREATE TABLE {notes} (note TEXT)"]])
pytestmark = on("postgres")


def raising(code):
    return f"DO $$ BEGIN RAISE 'refused' USING ERRCODE = '{code}', DETAIL = 'a row'; END $$"


@pytest.mark.parametrize(
    ("code", "kind"),
    [("42501", IncompatibleStore), ("55P03", LockTimeout), ("53100", StoreUnavailable)],
)
def test_an_error_has_its_class_and_quotes_no_row(store, code, kind):
    with pytest.raises(StoreUnavailable, match="refused") as raised:
        store.execute(raising(code))

    assert type(raised.value) is kind
    assert "a row" not in str(raised.value)


def test_a_transaction_that_lost_a_deadlock_is_run_again(store):
    statements = [raising("40P01"), "SELECT 7"]

    assert store.transaction(lambda execute: execute(statements.pop(0), {})) == [(7,)]


def test_tables_that_were_dropped_are_created_again(store):
    store.ensure(NOTES)
    store.batch([("DROP TABLE {notes}", {}), ("DROP TABLE {versions}", {})])
    with pytest.raises(StoreUnavailable):
        store.read("SELECT * FROM {notes}")

    store.ensure(NOTES)
    assert store.read("SELECT * FROM {notes}") == []


def test_text_is_never_cut(store):
    with pytest.raises(ConfigError, match="NUL"):
        store.read("SELECT CAST(:text AS TEXT)", {"text": "a\0b"})

    large = {"text": "x" * 8_000_000}
    assert store.read("SELECT length(CAST(:text AS TEXT))", large, timeout=10**11) == [(8_000_000,)]


def test_a_database_that_cannot_hold_all_text_is_refused(site):
    name = site.namespace
    site.server.sql(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING LATIN1 LOCALE 'C'")
    url = f"{site.url.rpartition('/')[0]}/{name}"
    with seawall.connect(url) as store, pytest.raises(IncompatibleStore, match="LATIN1"):
        store.read("SELECT 1")
