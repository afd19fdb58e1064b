"""A store that is locked for longer than a lease, while a healthy worker runs a step."""

import sqlite3
import time
from contextlib import closing
from threading import Event

import seawall
from tests.support.servers import until


def test_a_worker_does_not_take_back_its_own_run(tmp_path):
    path, gate, calls = tmp_path / "store.db", Event(), []
    with seawall.connect(path) as store:
        order = seawall.Workflow("order", store, lease="200ms")

        @order.step(pivot=True)
        def pay(ctx):
            calls.append(ctx.attempt)
            gate.wait(60)

        run = order.start()
        with seawall.Worker(order), closing(sqlite3.connect(path, timeout=60)) as application:
            until(lambda: calls)
            application.execute("BEGIN IMMEDIATE")
            time.sleep(3)
            application.commit()
            time.sleep(0.5)
            gate.set()
            assert run.wait(30) == "completed"

        assert calls == [1]
        assert "taken back" not in run.record().timeline()
