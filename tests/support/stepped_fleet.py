"""Shared policies on one thread and a manual clock, for tests of timing, races and round trips.

Background loops, and the calls that a test starts, are greenlets. One runs only while the test
waits, and time passes only when all of them wait. The store is a real SQLite file.
"""

import asyncio
import sqlite3
from collections import Counter
from contextlib import closing, contextmanager
from functools import partialmethod
from typing import NamedTuple

import pytest
from greenlet import getcurrent, greenlet

from seawall import StoreUnavailable
from seawall.core.durations import DAY, MILLISECOND, SECOND, to_nanos
from seawall.core.shared_state import SharedState
from seawall.stores.sqlite import SqliteStore
from seawall.testing import ManualClock

_WITH_THREADS = ["shared.client", "shared.monitor", "overrides.controller"]
_WITH_TIMES = ["shared.breaker", "shared.breaker_keys", "shared.reporter"]
_WITH_TIMES += ["shared.bulkhead", "shared.bulkhead_keys"]


class _UnsyncedStore(SqliteStore):
    """Does not wait for the disk, because a test commits many simulated seconds of heartbeats."""

    def _open(self):
        with closing(sqlite3.connect(self.path)) as db:
            db.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL")
        db = super()._open()
        db.execute("PRAGMA synchronous = OFF")
        return db


class Task(greenlet):
    """A call that runs beside the test. It has an `outcome` when it has returned or raised."""

    name = outcome = None


class Fleet(ManualClock):
    """The clock of the store and of all processes, which also runs their tasks."""

    def __init__(self, path):
        super().__init__()
        self.advance("1h")
        self.wall_offset = 100 * DAY
        self.wall = lambda: self.now() + self.wall_offset
        self.store = _UnsyncedStore(str(path), clock=self)
        self._test, self._tasks, self._is_closed = getcurrent(), {}, False
        self.restart_stopwatch()

    def process(self):
        return Process(self)

    def restart_stopwatch(self):
        self._started_at = self.now()
        #: How often each kind of background loop has run since then.
        self.runs = Counter()

    @property
    def ms(self):
        """The milliseconds on the stopwatch."""
        return (self.now() - self._started_at) / MILLISECOND

    def start(self, function, *args, after=0):
        def run():
            try:
                task.outcome = function(*args)
            except Exception as error:
                task.outcome = error

        task = self._add(run, self.now() + to_nanos(after))
        self.run()
        return task

    def run(self, duration=0):
        """Let the tasks run for so long. `advance` stands for a pause of them all."""
        self.sleep(to_nanos(duration))

    def sleep(self, duration):
        self.wait(bool, self.now() + duration)

    def block(self, latch, until):
        self.wait(lambda: not latch.locked(), until)

    def wait(self, is_ready, until=None):
        if self._is_closed or is_ready() or (until is not None and until < self.now()):
            return
        if (task := getcurrent()) is not self._test:
            self._tasks[task] = is_ready, float("inf") if until is None else until
            self._test.switch()
            return
        for _ in range(2000):
            due = [it for it, (ready, at) in self._tasks.items() if ready() or at <= self.now()]
            if is_ready() or (not due and until is not None and until <= self.now()):
                return
            if due:
                del self._tasks[due[0]]
                due[0].switch()
            else:
                times = [at for _, at in self._tasks.values()]
                self._move(min(times if until is None else [*times, until]) - self.now())
        pytest.fail("the tasks never come to rest")

    def close(self):
        self._is_closed = True
        while self._tasks:
            self._tasks.popitem()[0].throw()
        self.store.close()

    def _add(self, run, at):
        task = Task(run, self._test)
        if not self._is_closed:
            self._tasks[task] = bool, at
        return task


class Loop:
    """Takes the place of `BackgroundLoop`. An error of `work` fails the test."""

    def __init__(self, fleet, name, work):
        self._fleet, self._name, self._work = fleet, name, work
        self._is_woken = self._is_working = self._is_running = False

    def wake(self):
        self._is_woken = True
        if not self._is_running:
            self._is_running = True
            self._fleet._add(self._run, 0).name = f"seawall-{self._name}"

    def flush(self, until):
        self._fleet.wait(lambda: not (self._is_woken or self._is_working), until)

    def _run(self):
        delay = 0
        while self._is_woken or delay is not None:
            self._fleet.wait(lambda: self._is_woken, self._fleet.now() + (delay or 0))
            self._is_woken, self._is_working = False, True
            self._fleet.runs[self._name] += 1
            delay = self._work()
            self._is_working = delay == 0
        self._is_running = False


class Flag:
    """Takes the place of `threading.Event`."""

    def __init__(self, fleet):
        self._fleet, self._is_set = fleet, False

    def set(self):
        self._is_set = True

    def is_set(self):
        return self._is_set

    def wait(self, seconds):
        self._fleet.wait(self.is_set, self._fleet.now() + round(seconds * SECOND))
        return self._is_set


class Trip(NamedTuple):
    """One request to the store. `text` is like "read breakers for seawall-store-monitor"."""

    ms: float
    text: str
    args: tuple


class Process(SharedState):
    """One process's connection to the store, to pass as `store=`. It records its `trips`.

    Methods that take `words` concern the trips that have all those words in their text.
    """

    is_deferred = False

    def __init__(self, fleet):
        self.shared, self.clock = self, fleet
        self.trips, self.latency, self.is_cut_off = [], 0, False
        self._held, self._replies = [], []

    def close(self):
        self.before_close()

    def sent(self, words=""):
        return [each for each in self.trips if _matches(words, each.text)]

    def times(self, words=""):
        return [each.ms for each in self.sent(words)]

    def forget_trips(self):
        self.trips.clear()
        self.clock.restart_stopwatch()

    @contextmanager
    def holding(self, words=""):
        """The store does these requests, but its replies arrive only after the block."""
        self._held.append(words)
        yield
        self._held.remove(words)

    def reply_once(self, words, reply):
        """The next such request does not reach the store, and gets `reply` or raises it."""
        self._replies.append((words, reply))

    def _trip(self, operation, *args):
        subject = args[0][0][0] if operation == "heartbeat" else args[0]
        sender = getattr(getcurrent(), "name", None) or "caller"
        text = f"{operation} {subject if isinstance(subject, str) else ''} for {sender}"
        self.trips.append(Trip(self.clock.ms, text, args))
        if self.latency:
            self.clock.run(self.latency)
        if self.is_cut_off:
            raise StoreUnavailable("cut off")
        if scripted := [each for each in self._replies if _matches(each[0], text)]:
            self._replies.remove(scripted[0])
            if isinstance(reply := scripted[0][1], Exception):
                raise reply
        else:
            reply = getattr(self.clock.store.shared, operation)(*args)
        self.clock.wait(lambda: not any(_matches(words, text) for words in self._held))
        self.answered_at = self.clock.now()
        return reply

    add_audit = partialmethod(_trip, "add_audit")
    apply_limiter_ops = partialmethod(_trip, "apply_limiter_ops")
    compare_and_swap = partialmethod(_trip, "compare_and_swap")
    count_keys = partialmethod(_trip, "count_keys")
    heartbeat = partialmethod(_trip, "heartbeat")
    lease_permits = partialmethod(_trip, "lease_permits")
    read = partialmethod(_trip, "read")
    read_audit = partialmethod(_trip, "read_audit")


def _matches(words, text):
    return set(words.split()) <= set(text.split())


def on_a_loop(function, *args, **kwargs):
    """Call `function` while an event loop runs."""

    async def call():
        return function(*args, **kwargs)

    return asyncio.run(call())


@pytest.fixture
def stepped(tmp_path, monkeypatch):
    fleet = Fleet(tmp_path / "store.db")
    for module in _WITH_THREADS + _WITH_TIMES:
        monkeypatch.setattr(f"seawall.policies.{module}.SYSTEM_CLOCK", fleet)
    for module in _WITH_THREADS:
        path = f"seawall.policies.{module}.BackgroundLoop"
        monkeypatch.setattr(path, lambda name, work, **_: Loop(fleet, name, work))
    for module in ("shared.monitor", "overrides.controller"):
        monkeypatch.setattr(f"seawall.policies.{module}.Event", lambda: Flag(fleet))
    yield fleet
    fleet.close()
