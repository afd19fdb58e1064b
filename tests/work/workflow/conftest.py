from contextlib import ExitStack

import pytest

import seawall
from seawall.stores.sqlite import SqliteStore
from seawall.work import locked_claims, source
from seawall.work.queues import permits
from seawall.work.storage import claims
from seawall.work.workflow import (
    announcer,
    held_slots,
    scheduler,
    service,
    step_executor,
    supervisor,
)
from tests.work.workflow.rounds import Rounds, SteppedClock
from tests.work.workflow.shop import Shop


@pytest.fixture
def shop(sql_store):
    shop = Shop(sql_store)
    yield shop
    shop.gate.set()


@pytest.fixture
def stepped(tmp_path, monkeypatch):
    """A shop on SQLite whose `clock` is also the system's. `rounds()` gives it a worker."""
    clock = SteppedClock()
    workflow_modules = scheduler, announcer, held_slots, service, step_executor, supervisor
    for module in (*workflow_modules, source, locked_claims, claims, permits):
        monkeypatch.setattr(module, "SYSTEM_CLOCK", clock)
    with SqliteStore(str(tmp_path / "stepped.db"), clock=clock) as store, ExitStack() as executors:
        store.execute("PRAGMA synchronous = OFF")
        shop = Shop(store)

        def rounds(**options):
            worker = Rounds(shop.trip, clock, **options)
            executors.callback(worker.executor.close)
            return worker

        shop.clock, shop.rounds = clock, rounds
        yield shop


@pytest.fixture
def storeless(tmp_path):
    """A shop whose store is never opened."""
    return Shop(seawall.connect(tmp_path / "never-opened.db"))
