import shutil

import pytest

from seawall.core.durations import SECOND
from seawall.stores.sqlite import SqliteStore
from tests.work.storage.tables import NOW, Tables, migrate


@pytest.fixture(scope="session")
def migrated_file(tmp_path_factory):
    with SqliteStore(str(tmp_path_factory.mktemp("storage") / "store.db")) as store:
        migrate(store)
    return store.path


@pytest.fixture
def db(migrated_file, tmp_path, clock):
    """The empty tables of a SQLite store, whose time is `NOW`."""
    clock.advance(NOW // SECOND)
    with SqliteStore(shutil.copy(migrated_file, tmp_path), clock=clock) as store:
        store.execute("PRAGMA synchronous = OFF")
        yield Tables(store)
