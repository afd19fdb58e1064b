"""The decisions of the PostgreSQL pool, on one thread, with made-up connections and time.

`test_postgres_pool.py` has real servers and threads.
"""

import math
from functools import partial

import psycopg
import pytest

from seawall.core.durations import SECOND
from seawall.stores import postgres_pool
from seawall.stores.postgres_pool import PoolGroup, PostgresPool
from tests.support.calls import holds_after_fork


class Connection:
    """`events` has each use, with the seconds that it was given."""

    in_flight = is_broken = is_stale = is_lost = is_committing = is_commit_unreported = False
    writes = is_closed = is_reusable = False
    round_trip, backend_pid, ends_at = 0, 7, math.inf

    def __init__(self, world):
        self.world, self.answered_at, self.events = world, world.now, []

    def exchange(self, commands, deadline):
        values = [value for _, each in commands for value in each]
        self.events.append(("ask" if commands else "test", self._until(deadline), *values))
        if self.is_lost or (commands and self.world.rows is None):
            raise psycopg.OperationalError
        self.answered_at = self.world.now
        return [self.world.rows] * len(commands)

    def drain(self, deadline):
        self.events.append(("wait", self._until(deadline)))
        self.world.now = min(deadline, self.ends_at)
        assert len(self.events) < 100
        return self.world.now == self.ends_at

    def cancel(self, timeout):
        self.events.append(("cancel", timeout / SECOND))

    def mark_committing(self):
        self.is_committing = True

    def close(self):
        self.is_closed = True

    def _until(self, deadline):
        return round((deadline - self.world.now) / SECOND, 6)


class World:
    """The server, the clock, the other threads and the pool's `Condition`.

    `threads` run when a caller waits. Unless one of them notifies it, its whole timeout passes.
    """

    def __init__(self):
        self.now, self.opened, self.threads, self.waits = 100 * SECOND, [], [], []
        self.refuses, self.attempts, self.rows = False, 0, []

    def open_connection(self, options):
        self.now, self.attempts = self.now + 1, self.attempts + 1
        if self.attempts > 50:
            pytest.fail("the pool opens connections without end")
        if self.refuses:
            raise psycopg.OperationalError("too many connections")
        self.opened.append(Connection(self))
        return self.opened[-1]

    def monotonic_ns(self):
        return self.now

    def wait(self, seconds):
        self.woken = 0
        while self.threads and not self.woken:
            self.threads.pop(0)()
        if not self.woken:
            self.waits.append(round(seconds, 6))
            self.now += round(seconds * SECOND)
            assert len(self.waits) < 100

    def notify(self, count=1):
        self.woken = count

    def notify_all(self):
        self.woken = math.inf

    def take(self, pool, seconds=60, writes=False, **options):
        return pool.acquire(self.now + round(seconds * SECOND), writes=writes, **options)

    def fill(self, pool, count):
        """Leaves `count` connections idle."""
        for connection in [self.take(pool) for _ in range(count)]:
            pool.release(connection)

    def abandon(self, pool, **state):
        """Gives up on a statement, and returns its connection when the pool is done with it."""
        vars(connection := self.take(pool)).update(in_flight=True, **state)
        pool.abandon(connection)
        self.threads.pop()()
        return connection


@pytest.fixture
def world(monkeypatch):
    world = World()
    for name, fake in {
        "time": world,
        "Condition": lambda lock: world,
        "open_connection": world.open_connection,
        "start_thread": lambda name, *call: world.threads.append(partial(*call)),
    }.items():
        monkeypatch.setattr(postgres_pool, name, fake)
    return world


@pytest.fixture
def pool(world):
    return PostgresPool({}, 3, 2)


@pytest.mark.parametrize(
    ("idle", "round_trip", "patience", "events"),
    [
        (29.999, 0, 10, []),
        (30, 0.01, 10, [("test", 0.25)]),
        (30, 0.2, 10, [("test", 1)]),
        (30, 0.2, 1, [("test", 0.5)]),
    ],
)
def test_a_connection_is_tested_after_30_idle_seconds(
    world, pool, idle, round_trip, patience, events
):
    world.fill(pool, 1)
    world.opened[0].round_trip = round(round_trip * SECOND)
    world.now += round(idle * SECOND)

    assert world.take(pool, patience).events == events
    assert (len(world.opened), world.waits) == (1, [])


def test_one_failed_test_closes_all_the_idle_connections(world, pool):
    world.fill(pool, 3)
    world.now += 60 * SECOND
    world.opened[2].is_lost = True

    assert world.take(pool) is world.opened[3]
    assert [(len(it.events), it.is_closed) for it in world.opened[:3]] == [
        (0, True),
        (0, True),
        (1, True),
    ]


def test_a_connection_that_the_server_has_closed_is_replaced(world):
    world.fill(pool := PostgresPool({}, 1, 1), 1)
    world.opened[0].is_stale = True

    assert world.take(pool) is world.opened[1]
    assert world.opened[0].is_closed


@pytest.mark.parametrize(("state", "tests"), [("is_stale", 0), ("is_broken", 1), ("in_flight", 1)])
def test_the_others_are_tested_after_a_lost_connection_or_a_timeout(world, pool, state, tests):
    world.fill(pool, 2)
    setattr(failed := world.take(pool), state, True)

    pool.abandon(failed)

    assert len(world.take(pool).events) == tests
    assert failed.is_closed == (state != "in_flight")


def test_a_pool_that_has_a_connection_asks_a_full_server_once_a_second(world, pool):
    world.take(pool)
    world.refuses = True

    with pytest.raises(psycopg.OperationalError, match="too many"):
        world.take(pool, 2.5)

    assert (world.waits, world.attempts, pool.is_starved) == ([1, 1, 0.5], 1 + 3, False)


def test_a_pool_that_has_none_fails_at_once_and_is_starved_for_a_second(world, pool):
    world.refuses = True
    for _ in range(4):
        with pytest.raises(psycopg.OperationalError):
            world.take(pool, writes=True)

    assert (world.waits, world.attempts) == ([], 4)
    world.now += SECOND - 1
    assert pool.is_starved
    world.now += 1
    assert not pool.is_starved


def test_a_starved_pool_borrows_without_asking_the_server_again(world, pool):
    (group := PoolGroup()).add(pool)
    group.add(own := PostgresPool({}, 2, 2))
    group.add(PostgresPool({}, 2, 2))  # Nobody keeps this one.
    world.fill(pool, 1)
    world.refuses = True

    for _ in range(2):
        lender, connection = group.acquire(own, world.now + SECOND, writes=True, is_urgent=True)
        lender.release(connection)

    assert (lender, world.attempts, group.starved_at) == (pool, 2, world.now)
    world.refuses = False
    world.take(own)
    assert not own.is_starved


def test_only_an_urgent_write_gets_the_connection_that_is_kept_for_reads(world, pool):
    pool.release(world.take(pool, writes=True))
    pool.close()
    world.refuses = True
    for writes in (False, True):
        with pytest.raises(psycopg.OperationalError):
            world.take(pool, writes=writes)
    world.refuses, world.now = False, world.now + SECOND
    world.fill(pool, 3)

    first, _ = (world.take(pool, writes=True) for _ in range(2))
    pool.release(world.take(pool, writes=True, is_urgent=True))
    with pytest.raises(TimeoutError):
        world.take(pool, 0, writes=True)
    pool.release(first)
    world.take(pool, 0, writes=True), world.take(pool, 0)
    with pytest.raises(TimeoutError):
        world.take(pool, 1)


def test_a_caller_opens_one_connection_at_a_time_and_another_if_that_one_is_taken(world, pool):
    def open_and_take():
        world.threads.pop()()
        world.take(pool)

    world.threads += [world.notify, open_and_take]

    assert world.take(pool) is world.opened[1]
    assert (world.threads, world.waits) == ([], [])


def test_a_connection_that_comes_back_wakes_one_waiter_or_all_if_one_is_urgent(world):
    def second_caller(is_urgent):
        world.threads.append(lambda: (pool.release(held), woken.append(world.woken)))
        pool.release(world.take(pool, is_urgent=is_urgent))

    world.fill(pool := PostgresPool({}, 1, 1), 1)
    woken = []
    for is_urgent in (False, True):
        held = world.take(pool)
        world.threads.append(partial(second_caller, is_urgent))
        pool.release(world.take(pool))

    assert woken == [1, 2]


@pytest.mark.parametrize("end", ["release", "abandon"])
@pytest.mark.parametrize("is_closed", [False, True])
def test_a_caller_that_waits_is_woken_when_a_connection_comes_back(world, end, is_closed):
    held = world.take(pool := PostgresPool({}, 1, 1))
    world.now += 1
    world.threads += [pool.close] * is_closed + [partial(getattr(pool, end), held)]

    connection = world.take(pool)

    assert (connection is held, world.waits) == (end == "release", [])


def test_a_connection_is_kept_for_an_urgent_caller_that_waits(world):
    def release_and_push_in():
        pool.release(held)
        with pytest.raises(TimeoutError):
            world.take(pool, 0)
        pool.release(world.take(pool, 0, is_urgent=True))

    held = world.take(pool := PostgresPool({}, 1, 1))
    world.threads.append(release_and_push_in)

    assert world.take(pool, is_urgent=True) is held
    pool.release(held)
    assert world.take(pool, 0) is held


@pytest.mark.parametrize("state", ["idle", "in use"])
def test_closing_closes_a_connection_as_soon_as_nobody_has_it(world, pool, state):
    held = world.take(pool)
    if state == "idle":
        pool.release(held)
    else:
        world.now += 1

    pool.close()

    if state != "idle":
        assert not held.is_closed
        pool.release(held)
    assert held.is_closed
    world.fill(pool, 1)
    assert not world.opened[-1].is_closed


@pytest.mark.parametrize("closes", ["before", "meanwhile"])
def test_a_connection_that_opens_too_late_is_kept_unless_the_pool_closes_meanwhile(
    world, pool, monkeypatch, closes
):
    def open_slowly(options):
        connection = world.open_connection(options)
        if closes == "meanwhile":
            pool.close()
        return connection

    monkeypatch.setattr(postgres_pool, "open_connection", open_slowly)
    world.threads.append(lambda: (world.notify(), setattr(world, "now", world.now + SECOND)))
    pool.close()
    with pytest.raises(TimeoutError):
        world.take(pool, 1)

    world.threads.pop()()

    assert pool.has_connections == (closes == "before")


@pytest.mark.parametrize("is_reusable", [False, True])
def test_a_reply_within_100_ms_of_the_timeout_needs_no_cancellation(world, pool, is_reusable):
    late = world.abandon(pool, ends_at=world.now + SECOND // 20, is_reusable=is_reusable)

    assert (late.events, late.is_closed) == ([("wait", 0.1)], not is_reusable)
    assert pool.has_connections == is_reusable


def test_a_statement_that_still_waits_is_cancelled_at_longer_and_longer_intervals(world):
    world.rows = [(1,)]

    stuck = world.abandon(PostgresPool({}, 1, 1), ends_at=world.now + 11 * SECOND, is_reusable=True)

    assert stuck.events[::2] == [("wait", each) for each in (0.1, 0.5, 1, 2, 4, 4)]
    assert stuck.events[1::2] == [("cancel", 2)] * 5
    # A pool of one opens a connection for each question, and closes it again.
    assert [each.events for each in world.opened[1:]] == [
        [("ask", 2, pytest.approx(age))] for age in (0.6, 1.6, 3.6, 7.6)
    ]
    assert all(each.is_closed for each in world.opened)


@pytest.mark.parametrize(
    ("answer", "is_committing", "waits"),
    [
        ("it does not wait", True, 2),
        ("an error", False, 2),
        ("an error", True, 4),
        ("no connection", False, 2),
        ("no connection", True, 4),
        ("the pool is closed", True, 2),
    ],
)
def test_without_an_answer_only_a_commit_keeps_its_connection(
    world, pool, answer, is_committing, waits
):
    vars(stuck := world.take(pool)).update(
        in_flight=True, is_committing=is_committing, ends_at=world.now + 3 * SECOND
    )
    world.rows = {"it does not wait": [], "an error": None}.get(answer, [(1,)])
    world.refuses = answer == "no connection"
    if answer == "the pool is closed":
        stuck.drain = lambda deadline, drain=stuck.drain: drain(deadline) or pool.close()

    pool.abandon(stuck)
    world.threads.pop()()

    names = [name for name, _ in stuck.events]
    assert (names.count("wait"), "cancel" in names) == (waits, not is_committing)
    assert (stuck.is_closed, pool.has_connections) == (True, answer == "it does not wait")
    assert world.waits == []


@pytest.mark.parametrize("waits_for_standby", [False, True])
def test_the_server_is_asked_whether_an_unreported_commit_has_begun(world, pool, waits_for_standby):
    world.rows = [(1,)] * waits_for_standby

    stuck = world.abandon(pool, is_commit_unreported=True, ends_at=world.now + SECOND // 2)

    assert world.opened[1].events == [("ask", 2, stuck.backend_pid)]
    assert (("cancel", 2) in stuck.events) != waits_for_standby


def test_a_forked_child_starts_with_no_connections(world, pool):
    world.fill(pool, 1)

    assert holds_after_fork(lambda: not pool.has_connections)
