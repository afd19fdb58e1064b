"""When a candidate and a leader call their store, for how long, and what ends their waits."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from seawall import LeaderElection, NotElected, StoreUnavailable
from seawall.core.durations import MILLISECOND, SECOND
from seawall.stores.leases import LeaseHandle
from seawall.stores.sqlite import SqliteStore
from seawall.testing import ManualClock
from tests.support.calls import Script, eventually, holds_after_fork, record, settle, types_of


class WatchedClock(ManualClock):
    """Records in `waits` how many milliseconds each thread was going to wait."""

    def __init__(self):
        super().__init__()
        self.waits = []
        self.advance("1h")

    def block(self, latch, until):
        self.waits.append((until - self.now()) / MILLISECOND)
        super().block(latch, until)

    def finish_waits(self, count):
        """Lets `count` waits of one thread run out, and returns them and the next."""
        for number in range(count):
            self.wait_for_waiters()
            self.advance(self.waits[number] / 1000)
        self.wait_for_waiters()
        return list(self.waits)


@pytest.fixture
def clock():
    return WatchedClock()


@pytest.fixture
def candidate(tmp_path, clock):
    with SqliteStore(str(tmp_path / "store.db"), clock=clock) as store:
        yield lambda **settings: LeaderElection("billing", store, clock=clock, **settings)


@pytest.fixture
def calls(monkeypatch):
    """The name of each method of a `LeaseHandle` that is called, and its timeout in seconds."""

    def recorded(name, method):
        def call(self, *arguments):
            calls.append((name, *(timeout / SECOND for timeout in arguments[-1:])))
            return method(self, *arguments)

        return call

    calls = []
    for name in ("held_by_other_for", "acquire", "renew", "release", "close"):
        monkeypatch.setattr(LeaseHandle, name, recorded(name, getattr(LeaseHandle, name)))
    return calls


@pytest.mark.parametrize(
    ("chance", "left", "timeout", "waits"),
    [
        (0, 15 * SECOND, None, [150, 150]),
        (1, 15 * SECOND, None, [300, 300]),
        (1, 15 * SECOND, "400ms", [300, 100]),
        (1, 20 * MILLISECOND, None, [20, 20]),
        (1, 0, None, [300, 300]),
        (1, StoreUnavailable("it is down"), None, [300, 300]),
    ],
)
def test_a_standby_looks_every_150_to_300_ms(
    candidate, clock, monkeypatch, chance, left, timeout, waits
):
    clock.random = lambda: chance
    monkeypatch.setattr(LeaseHandle, "held_by_other_for", Script(left))
    monkeypatch.setattr(LeaseHandle, "acquire", Script(None))
    leadership = candidate().lead(timeout)

    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(leadership.__enter__)
        try:
            assert clock.finish_waits(1) == waits
        finally:
            leadership.cancel()

    assert isinstance(waiting.exception(), NotElected)


@pytest.mark.parametrize(("lease", "timeout"), [("1s", 1), ("15s", 6), ("1h", 10)])
def test_a_candidates_calls_get_two_fifths_of_the_lease_within_bounds(
    candidate, calls, lease, timeout
):
    with candidate(lease=lease).lead():
        pass

    assert calls[:3] == [("held_by_other_for", timeout), ("acquire", timeout), ("release", 2)]


def test_a_standby_only_reads_and_closes_its_connections(candidate, calls):
    election = candidate()
    LeaseHandle(election.store, "billing", "other", "id", SECOND).acquire(20 * SECOND)

    with pytest.raises(NotElected), election.lead(timeout=0):
        pass

    eventually(lambda: ("close",) in calls)
    assert calls[1:] == [("held_by_other_for", 6), ("close",)]


def test_a_leader_renews_every_fifth_of_the_lease(candidate, clock, calls):
    with candidate().lead():
        assert clock.finish_waits(2) == [3000] * 3

    assert calls[2:4] == [("renew", 6)] * 2


@pytest.mark.parametrize(("lease", "waits"), [("15s", [3000, 300, 300]), ("1s", [200, 50, 50])])
def test_a_renewal_that_failed_is_repeated_sooner(candidate, clock, monkeypatch, lease, waits):
    monkeypatch.setattr(LeaseHandle, "renew", Script(StoreUnavailable("it is down")))

    with candidate(lease=lease).lead():
        assert clock.finish_waits(2) == waits


def test_neither_a_renewal_nor_the_wait_for_it_outlasts_the_term(candidate, clock, calls):
    with candidate(progress_timeout="4s").lead():
        assert clock.finish_waits(1) == [3000, 1000]

    assert calls[2] == ("renew", 1)


@pytest.mark.parametrize(("duration", "wait"), [("5s", 5000), ("1h", 12_000), (None, 12_000)])
def test_a_sleep_wakes_when_the_term_would_end(candidate, clock, duration, wait):
    with ThreadPoolExecutor(1) as threads, candidate().lead() as term:
        clock.wait_for_waiters()
        sleep = threads.submit(term.sleep, duration)
        clock.wait_for_waiters(2)

    assert (clock.waits[1], sleep.result()) == (wait, False)


@pytest.mark.parametrize("moves", ["now", "wall"])
def test_a_term_ends_when_either_clock_says_so(candidate, clock, monkeypatch, moves):
    monkeypatch.setattr(LeaseHandle, "renew", Script(StoreUnavailable("it is down")))
    start = clock.now()
    with candidate(progress_timeout="1h").lead() as term:
        clock.wait_for_waiters()
        setattr(clock, moves, lambda: start + 12 * SECOND - 1)
        assert (term.active, term.ended_because) == (True, None)
        setattr(clock, moves, lambda: start + 12 * SECOND)

        # Whichever is asked first, the term has run out and was not resigned.
        if moves == "now":
            term.resign()
        assert term.ended_because == "its lease was not renewed in time"


def test_a_term_whose_lease_the_store_has_lost_ends_at_the_next_renewal(candidate, clock):
    election = candidate()
    with election.lead() as term:
        election.store.execute("UPDATE {leases} SET expires_at = 0")
        clock.wait_for_waiters()
        clock.advance("3s")

        assert eventually(lambda: term.ended_because) == "the store no longer holds its lease"


def test_a_resignation_is_reported_at_once_and_frees_the_lease_after_the_block(
    candidate, clock, monkeypatch
):
    monkeypatch.setattr("seawall.election.renewer.SYSTEM_CLOCK", real := ManualClock())
    election = candidate()
    events = record(election)

    with ThreadPoolExecutor(1) as threads:
        term = (leadership := election.lead()).__enter__()
        clock.wait_for_waiters()
        term.resign()
        real.wait_for_waiters()
        assert (types_of(events), election.leader().fence) == (["ELECTED", "RESIGNED"], 1)

        try:
            threads.submit(leadership.__exit__).result(30)
        finally:
            real.advance("1h")

    assert election.leader() is None


def test_the_lease_of_work_that_does_not_stop_is_left_to_expire(candidate, calls, monkeypatch):
    monkeypatch.setattr("seawall.election.renewer.SYSTEM_CLOCK", real := ManualClock())
    election = candidate()
    term = election.lead().__enter__()

    term.resign()
    real.wait_for_waiters()
    real.advance("15s")

    eventually(lambda: ("close",) in calls)
    assert (calls[2:], election.leader().fence) == ([("close",)], 1)


@pytest.mark.parametrize(
    ("during", "outcome", "fences"),
    [
        ("held_by_other_for", None, []),
        ("held_by_other_for", StoreUnavailable("it is down"), []),
        ("acquire", None, [1]),
    ],
)
def test_a_campaign_that_is_stopped_during_a_call_gets_no_active_term(
    candidate, monkeypatch, caplog, during, outcome, fences
):
    def stop_first(self, timeout):
        campaign.stop()
        return method(self, timeout) if outcome is None else Script(outcome)()

    method = getattr(LeaseHandle, during)
    monkeypatch.setattr(LeaseHandle, during, stop_first)
    monkeypatch.setattr("seawall.stores.calls.SECOND", 60 * SECOND)  # The call gets to finish.
    terms, election = [], candidate()
    campaign = election.campaign(lambda term: terms.append((term.fence, term.active)))

    campaign.run()

    assert terms == [(fence, False) for fence in fences]
    assert (election.leader(), caplog.messages) == (None, [])


def test_a_campaign_stops_while_its_store_does_not_answer(candidate, monkeypatch):
    monkeypatch.setattr("seawall.stores.calls.SECOND", MILLISECOND)
    asked, answer, answered = threading.Event(), threading.Event(), []
    monkeypatch.setattr(
        LeaseHandle, "held_by_other_for", lambda *_: asked.set() or answered.append(answer.wait(30))
    )

    with candidate().campaign(print):
        assert asked.wait(30)

    assert answered == []
    answer.set()


def test_a_thread_that_waits_to_lead_calls_the_store_itself(candidate, monkeypatch):
    callers = []
    monkeypatch.setattr(
        LeaseHandle, "held_by_other_for", lambda *_: callers.append(threading.current_thread())
    )

    with candidate().lead():
        assert callers == [threading.current_thread()]


def test_a_campaign_whose_callback_fails_resigns_and_waits_300_ms(candidate, clock):
    active = []
    with candidate().campaign(lambda term: 1 / 0, lambda term: active.append(term.active)):
        eventually(lambda: 300 in clock.waits)

    assert active == [False]


def test_an_async_callback_is_watched_only_while_it_runs(candidate, clock, caplog):
    async def on_elected(term):
        asyncio.get_running_loop().call_soon(term.resign)

    async def on_lost(term):
        await settle()
        lost.append(term.fence)
        campaign.stop()

    async def fail(term):
        raise KeyError

    lost = []
    for callback in (on_elected, fail):
        campaign = candidate().campaign(callback, on_lost)
        asyncio.run(campaign.run_async())

    assert (lost, clock.waiting) == ([1, 2], 0)
    assert [each.exc_info[0] for each in caplog.records] == [KeyError]


def test_a_term_that_is_lost_as_an_async_body_ends_cancels_nothing_after_it(candidate, clock):
    async def main():
        async with candidate().lead() as term:
            clock.wall = lambda: clock.now() + 12 * SECOND
            assert not term.active
        await settle()
        return "finished"

    assert asyncio.run(main()) == "finished"


def test_an_async_body_has_one_timer_which_is_set_for_the_end_of_the_term(candidate, clock):
    async def main():
        async with candidate().lead():
            clock.wait_for_waiters(2, timeout=5)

    asyncio.run(main())

    assert clock.waiting == 0


def test_a_forked_child_leaves_the_block_without_waiting_for_a_release(candidate, monkeypatch):
    def leaves_at_once():
        monkeypatch.setattr("seawall.election.renewer.Park", None)
        return leadership.__exit__() is None

    leadership = candidate().lead()
    with leadership:
        assert holds_after_fork(leaves_at_once)
