"""`isolated_store`, which gives a test an empty store, and a clock that skips over waits.

In the block, all stores use a temporary SQLite file. Time is virtual, so `store.advance("1h",
queue)` runs an hour of delayed jobs and retries at once. A *source* is anything that a worker
serves, such as a queue, and a *tick* is one firing of a schedule.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from seawall.core.durations import DurationLike, nanos
from seawall.core.errors import ConfigError
from seawall.core.settings import Duration
from seawall.stores.base import DEFAULT_NAMESPACE
from seawall.stores.lazy import redirect_stores
from seawall.stores.sqlite import SqliteStore
from seawall.testing.clock import ManualClock
from seawall.work import Worker
from seawall.work.queues.settings import Moment, epoch_nanos
from seawall.work.schedules.timing import to_datetime
from seawall.work.source import Source
from seawall.work.time_skipping import RUNNING_WORKERS, TimeSkipper


class IsolatedStore(SqliteStore):
    """The store that `isolated_store` yields. Its clock does not follow real time.

    The clock moves when the test calls `advance`, or waits, as in `job.result()`. See
    `work/time_skipping.py` for the `skipper`, which moves it to the next job that is due.
    """

    def __init__(self, path: Path, clock: ManualClock, skipper: TimeSkipper) -> None:
        super().__init__(str(path), DEFAULT_NAMESPACE, clock)
        self._manual_clock, self._skipper = clock, skipper

    @property
    def clock(self) -> ManualClock:
        """The store's clock. Its `advance` jumps and runs nothing, as if all workers were down."""
        return self._manual_clock

    def now(self) -> datetime:
        """Return the store's time, in UTC."""
        return to_datetime(self.clock.wall())

    def advance(self, duration: DurationLike, *sources: Source) -> None:
        """Let `duration` pass, and run each job, retry and tick of `sources` at its own time.

        Workers that the test has started take part too. On return, nothing more is due.
        """
        end = self.clock.wall() + nanos(Duration().check("duration", duration))
        with self._skipper.driven(), Worker(*sources, grace=0) if sources else nullcontext():
            self._skipper.run_to(end)


@contextmanager
def isolated_store(*, start: datetime | None = None) -> Iterator[IsolatedStore]:
    """Point every store at an empty, temporary one within a block, and yield that store.

    This covers the stores of `seawall.connect` and `seawall.django.store`, also those that were
    made earlier. Their clock starts at `start`, which is the current time by default.
    """
    if RUNNING_WORKERS:
        raise ConfigError(
            "a worker is already running, and would not follow the isolated store or its clock. "
            "Start it inside isolated_store. In pytest, the fixture that starts it, such as a "
            "TestClient with a lifespan, must have function scope and take isolated_store as an "
            "argument"
        )
    moment = datetime.now(UTC) if start is None else Moment().check("start", start)
    clock, epoch = ManualClock(), epoch_nanos(moment)
    clock.wall = lambda: epoch + clock.now()
    skipper = TimeSkipper(clock, lambda time: clock.advance(f"{max(time - clock.wall(), 0)}ns"))
    with ExitStack() as stack:
        path = Path(stack.enter_context(TemporaryDirectory(prefix="seawall-"))) / "store.db"
        opened = stack.enter_context(ExitStack())
        default = opened.enter_context(IsolatedStore(path, clock, skipper))

        def replace(namespace: str) -> SqliteStore:
            store: SqliteStore = default
            if namespace != DEFAULT_NAMESPACE:
                store = opened.enter_context(SqliteStore(str(path), namespace, clock))
            store.execute("PRAGMA synchronous = OFF")  # Nothing here has to survive a crash.
            return store

        replace(DEFAULT_NAMESPACE)
        stack.enter_context(redirect_stores(replace))
        stack.enter_context(skipper.installed())
        yield default
