"""One tenant floods a queue while three others use it: first with no partitions, then with them."""

import tempfile
import time
from collections import defaultdict
from pathlib import Path

from rich.console import Console

from seawall.stores import Store, connect
from seawall.work import Job, Queue, Worker

_FLOODER = "bulk-import"
_FLOOD = 800
_TENANTS = ("bakery", "florist", "library")
_REQUESTS = 5
_JOB_SECONDS = 0.02
_CONCURRENCY = 8


def play(console: Console) -> None:
    console.print(
        f"[bold]{_FLOODER} enqueues {_FLOOD} jobs, and then "
        f"{len(_TENANTS)} other tenants enqueue {_REQUESTS} each[/]"
    )
    with tempfile.TemporaryDirectory() as folder, connect(Path(folder, "store.db")) as store:
        console.print("\n[red]With no partitions[/], the longest wait of each tenant")
        _show(console, _flood(store, partitioned=False), "red")
        console.print("\n[green]With options(partition=tenant)[/], the tenants take turns")
        _show(console, _flood(store, partitioned=True), "green")


def _flood(store: Store, partitioned: bool) -> dict[str, list[float]]:
    """Returns the seconds for which each tenant's jobs waited."""
    queue = Queue("partitioned" if partitioned else "plain", store)
    waits: dict[str, list[float]] = defaultdict(list)

    @queue.task
    def export(tenant: str, enqueued_at: float) -> None:
        waits[tenant].append(time.monotonic() - enqueued_at)
        time.sleep(_JOB_SECONDS)

    def enqueue(tenant: str, count: int) -> None:
        task = export.options(partition=tenant) if partitioned else export
        jobs.extend(task.enqueue_many([(tenant, time.monotonic())] * count))

    jobs: list[Job[None]] = []
    with Worker(queue, concurrency=_CONCURRENCY):
        enqueue(_FLOODER, _FLOOD)
        for _ in range(_REQUESTS):
            time.sleep(0.1)
            for tenant in _TENANTS:
                enqueue(tenant, 1)
        for job in jobs:
            job.result()
    return waits


def _show(console: Console, waits: dict[str, list[float]], color: str) -> None:
    slowest = max(map(max, waits.values()))
    for tenant in (_FLOODER, *_TENANTS):
        count, longest = len(waits[tenant]), max(waits[tenant])
        bar = "#" * max(round(longest / slowest * 40), 1)
        console.print(f"  {tenant:12} {count:3} jobs {longest * 1000:6,.0f} ms  [{color}]{bar}[/]")
