"""A burst of orders is written to a small database: first directly, and then through a queue."""

import tempfile
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock

from rich.console import Console

from seawall.policies import RateLimiter
from seawall.stores import connect
from seawall.work import Queue, Worker

_ORDERS = 250
_CAPACITY = 60
_RATE = 50


class _Database:
    """A fake database that fails a write if it got too many within the last second."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._recent: deque[float] = deque()
        self.saved: dict[int, float] = {}
        self.failed = 0

    def save(self, order: int) -> None:
        with self._lock:
            now = time.monotonic()
            self._recent.append(now)
            while self._recent[0] < now - 1:
                self._recent.popleft()
            if len(self._recent) > _CAPACITY:
                self.failed += 1
                raise ConnectionError("the database is overloaded")
            self.saved[order] = now


def play(console: Console) -> None:
    console.print(
        f"[bold]{_ORDERS} orders at once, for a database that takes {_CAPACITY} a second[/]"
    )

    console.print("\n[red]Directly[/]")
    database = _Database()
    with ThreadPoolExecutor(32) as pool:
        for order in range(_ORDERS):
            pool.submit(database.save, order)
    console.print(f"  {len(database.saved)} saved, {database.failed} failed")

    console.print(f"\n[green]Through a queue[/], with three workers sharing {_RATE} a second")
    with tempfile.TemporaryDirectory() as folder, connect(Path(folder, "store.db")) as store:
        pace = RateLimiter("database", limit_for_period=_RATE // 10, limit_refresh_period="100ms")
        orders = Queue("orders", store, rate_limiter=pace)
        database = _Database()
        save = orders.task(database.save)
        began = time.monotonic()
        for order in range(_ORDERS):
            save.enqueue(order)
        console.print(f"  all accepted, and on disk, in {(time.monotonic() - began) * 1000:.0f} ms")
        with Worker(orders), Worker(orders), Worker(orders):
            _watch(console, orders, database)
    console.print(f"  {len(database.saved)} saved, {database.failed} failed")


def _watch(console: Console, orders: Queue, database: _Database) -> None:
    began = time.monotonic()
    for second in range(25):
        time.sleep(max(began + second + 1 - time.monotonic(), 0))
        writes = Counter(int(at - began) for at in list(database.saved.values()))[second]
        stats = orders.stats()
        bar = "#" * (writes // 2)
        console.print(
            f"  {second + 1:2} s  {stats.depth:3} waiting  [green]{bar}[/] {writes} writes"
        )
        if not stats.depth and not stats.running:
            return
