"""Large rows in a SQLite store do not slow down the small ones."""

from pathlib import Path

import pytest

import seawall
from tests.support.stores import on

IO = Path("/proc/self/io")
LARGE = "x" * 1_000_000


def bytes_read():
    return int(IO.read_text().split()[1])


@on("sqlite")
@pytest.mark.skipif(not IO.exists(), reason="needs Linux's count of the bytes that were read")
@pytest.mark.parametrize("large", ["arguments", "results", "runs"])
def test_small_work_does_not_read_large_rows(store, large):
    queue, workflow = seawall.Queue("q", store), seawall.Workflow("w", store)
    task = queue.task(name="t")(lambda value: LARGE if value == "large" else None)
    workflow.step(name="s")(lambda ctx: None)
    worker = seawall.Worker(queue, workflow)
    for n in range(16):
        if large == "runs":
            workflow.start(LARGE, id=f"{n}-large")
        else:
            task.enqueue(LARGE if large == "arguments" else "large")
    worker.run_until_idle(60)
    store.read("PRAGMA wal_checkpoint(TRUNCATE)")
    before = bytes_read()

    for n in range(20):
        task.enqueue(n)
        workflow.start(n, id=f"{n}-small")
    queue.stats()
    worker.run_until_idle(60)

    assert bytes_read() - before < 8 * len(LARGE)
