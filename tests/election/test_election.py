import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import seawall
from seawall import ConfigError, LeaderElection, LeadershipLost, NotElected, StoreUnavailable
from seawall.stores import leases
from seawall.stores.sqlite import SqliteStore
from tests.support.calls import Script, eventually, record, settle, types_of
from tests.support.stores import on

SECOND = 10**9


@pytest.fixture
def election(sql_store):
    return LeaderElection("billing", sql_store, holder="a")


@pytest.fixture
def timed(tmp_path, clock):
    """Builds candidates whose store, like themselves, runs on the manual clock."""
    with SqliteStore(str(tmp_path / "store.db"), clock=clock) as store:
        yield lambda **settings: LeaderElection("billing", store, clock=clock, **settings)


def lead(mode, election, body, **options):
    if not mode.is_async:
        with election.lead(**options) as term:
            return body(term)

    async def main():
        async with election.lead(**options) as term:
            return body(term)

    return asyncio.run(main())


def revoke(store):
    store.execute("UPDATE {leases} SET expires_at = 0")


def test_a_term_lasts_for_its_block(mode, election):
    events = record(election)
    assert mode.method(election, "leader") is None

    term, active, leader = lead(mode, election, lambda t: (t, t.active, election.leader()))

    assert (term.name, term.fence, active) == ("billing", 1, True)
    assert (leader.name, leader.holder, leader.fence) == ("billing", "a", 1)
    assert 0 < leader.expires_in <= 15
    assert not term.active
    assert election.leader() is None
    assert types_of(events) == ["ELECTED", "RESIGNED"]


def test_fences_rise_even_when_the_body_fails(mode, election):
    with pytest.raises(ZeroDivisionError):
        lead(mode, election, lambda term: 1 / 0)

    assert lead(mode, election, lambda term: term.fence, timeout=0) == 2


def test_a_second_candidate_waits_even_under_the_same_holder(mode, election):
    with election.lead(), pytest.raises(NotElected, match="within 50ms"):
        lead(mode, election, lambda term: None, timeout="50ms")


def test_a_standby_follows_a_resignation(election):
    fences = []
    standby = threading.Thread(
        target=lambda: fences.append(election.lead().__enter__()), daemon=True
    )
    with election.lead():
        standby.start()
    standby.join(10)

    assert [term.fence for term in fences] == [2]
    fences[0].resign()


def test_leaders_are_listed_without_creating_tables(sql_store):
    assert seawall.leaders(sql_store) == []
    assert not sql_store.has(leases.SCHEMA)
    with LeaderElection("b", sql_store).lead(), LeaderElection("a", sql_store).lead():
        assert [leader.name for leader in seawall.leaders(sql_store)] == ["a", "b"]


@on("sqlite", "postgres", "pgbouncer")
def test_racing_candidates_have_one_winner(store):
    start, fences = threading.Barrier(8), []

    def race(number):
        start.wait()
        fences.append(
            leases.LeaseHandle(store, "x", "h", str(number), 60 * SECOND).acquire(20 * SECOND)
        )

    threads = [threading.Thread(target=race, args=(n,)) for n in range(8)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]

    assert sorted(fences, key=bool) == [None] * 7 + [1]


def test_a_candidate_whose_reply_was_lost_wins_again_at_once(sql_store):
    handle = leases.LeaseHandle(sql_store, "x", "h", "mine", 60 * SECOND)
    handle.acquire(20 * SECOND)

    assert handle.held_by_other_for(20 * SECOND) == 0
    assert handle.acquire(20 * SECOND) == 2
    assert not handle.renew(1, 20 * SECOND)


def test_a_former_leader_can_neither_renew_nor_release(sql_store):
    old, new = (
        leases.LeaseHandle(sql_store, "x", name, name, 60 * SECOND) for name in ("old", "new")
    )
    old.acquire(20 * SECOND)
    revoke(sql_store)
    assert not old.renew(1, 20 * SECOND)
    new.acquire(20 * SECOND)

    old.release(20 * SECOND)

    assert [leader.holder for leader in seawall.leaders(sql_store)] == ["new"]
    current = f"SELECT 1 WHERE {leases.CURRENT}"
    assert not sql_store.execute(current, {"term_name": "x", "term_fence": 1})
    assert sql_store.execute(current, {"term_name": "x", "term_fence": 2})


def test_renewals_keep_a_term_beyond_its_lease(timed, clock):
    with timed().lead() as term:
        for _ in range(20):
            clock.advance("3s")
            eventually(lambda: term.remaining == 12)

        assert timed().leader().fence == term.fence


def test_a_paused_leader_knows_before_its_lease_can_pass_on(timed, clock):
    election = timed()
    events = record(election, seawall.events.LeaderDeposed)
    with election.lead() as term:
        clock.advance("12s")

        assert not term.active
        with pytest.raises(NotElected), timed().lead(timeout=0):
            pass
    assert [event.reason for event in events] == ["its lease was not renewed in time"]


def test_trust_is_counted_from_before_the_request(timed, clock, monkeypatch):
    renew, renewed = leases.LeaseHandle.renew, threading.Event()

    def slow(self, *args):
        monkeypatch.setattr(
            leases.LeaseHandle, "renew", lambda *_: renewed.set() or time.sleep(0.2)
        )
        clock.advance("5s")
        return renew(self, *args)

    monkeypatch.setattr(leases.LeaseHandle, "renew", slow)
    with timed().lead() as term:
        clock.advance("3s")
        assert renewed.wait(10)

        assert term._until == (3 + 12) * SECOND


def test_a_renewal_that_answers_too_late_revives_nothing(timed, clock, monkeypatch):
    def slow(self, *args):
        clock.advance("10s")
        return True

    monkeypatch.setattr(leases.LeaseHandle, "renew", slow)
    election = timed()
    events = record(election, seawall.events.LeaderDeposed)
    with election.lead() as term:
        clock.advance("3s")
        eventually(lambda: events)

        assert not term.active


def test_a_machine_that_was_suspended_knows_from_wall_time(timed, clock):
    with timed().lead() as term:
        clock.wall = lambda: 3600 * SECOND

        assert not term.active


def test_a_leader_that_reports_no_progress_loses_its_lease(timed, clock):
    with timed(progress_timeout="5s").lead() as term:
        for _ in range(4):
            clock.advance("3s")
            term.progress()
            eventually(lambda: timed().leader().expires_in == 15)
        assert term.active
        clock.advance("5s")
        term.progress()

        assert term.ended_because == "it reported no progress for 5s"
        clock.advance("10s")
        with timed().lead(timeout=0) as successor:
            assert successor.fence == 2


def test_sleep_ends_with_the_term(mode, election):
    with election.lead() as term:
        assert mode.method(term, "sleep", "1ms") is True
        threading.Timer(0.02, term.resign).start()
        assert mode.method(term, "sleep", "1h") is False


def test_an_async_body_is_cancelled_on_loss(sql_store):
    async def main():
        with pytest.raises(LeadershipLost, match="term 1 ended"):
            async with LeaderElection("x", sql_store, lease="1s").lead():
                revoke(sql_store)
                await asyncio.sleep(60)
        return asyncio.current_task().cancelling()

    assert asyncio.run(main()) == 0


def test_an_async_body_is_cancelled_while_a_renewal_hangs(timed, clock, monkeypatch):
    hanging, answer = threading.Event(), threading.Event()
    monkeypatch.setattr(leases.LeaseHandle, "renew", lambda *_: hanging.set() or answer.wait(60))

    async def main():
        async with timed().lead():
            clock.advance("3s")
            assert hanging.wait(10)
            clock.advance("9s")
            try:
                await asyncio.sleep(60)
            finally:
                answer.set()

    with pytest.raises(LeadershipLost, match="not renewed in time"):
        asyncio.run(main())


def test_cancelling_a_leader_resigns_and_stays_a_cancellation(election):
    async def main():
        leading = asyncio.Event()

        async def body():
            async with election.lead():
                leading.set()
                await asyncio.sleep(60)

        task = asyncio.create_task(body())
        await leading.wait()
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(main())
    assert election.leader() is None


def test_a_lease_that_nobody_waits_for_is_released(election, monkeypatch):
    acquire, won, proceed = leases.LeaseHandle.acquire, threading.Event(), threading.Event()

    def slow(self, timeout):
        fence = acquire(self, timeout)
        won.set()
        proceed.wait(10)
        return fence

    monkeypatch.setattr(leases.LeaseHandle, "acquire", slow)

    async def main():
        task = asyncio.create_task(election.lead().__aenter__())
        await asyncio.to_thread(won.wait, 10)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    proceed.set()

    eventually(lambda: election.leader() is None)


@on("postgres")
def test_a_cut_off_leader_steps_down_and_leads_again_later(site, store):
    terms = []
    with LeaderElection("x", store, lease="1s").campaign(terms.append):
        eventually(lambda: terms)
        site.server.pause()
        eventually(lambda: not terms[-1].active)
        before = terms[-1].fence
        site.server.resume()

        eventually(lambda: terms[-1].fence > before, 30)


@on("postgres")
def test_a_timeout_during_an_outage_names_the_outage(site, store):
    site.server.pause()

    with pytest.raises(StoreUnavailable), LeaderElection("x", store, lease="1s").lead(timeout=0):
        pass


def test_a_campaign_calls_back_and_tries_again(sql_store):
    calls = []
    campaign = LeaderElection("x", sql_store, lease="2s").campaign(
        lambda term: calls.append(("elected", term.fence)),
        lambda term: calls.append(("lost", term.fence, term.active)),
    )
    with campaign:
        eventually(lambda: campaign.term)
        revoke(sql_store)
        eventually(lambda: len(calls) == 3)

    assert calls == [("elected", 1), ("lost", 1, False), ("elected", 2), ("lost", 2, False)]
    assert campaign.term is None
    assert seawall.leaders(sql_store) == []


def test_the_lease_is_held_until_on_lost_has_finished(election):
    seen = []
    with election.campaign(lambda term: None, lambda term: seen.append(election.leader())) as c:
        eventually(lambda: c.term)

    assert seen[0].fence == 1


def test_a_failing_callback_resigns(election, caplog):
    fences = []
    with election.campaign(lambda term: fences.append(term.fence) or 1 / 0):
        eventually(lambda: len(fences) >= 2)

    assert "ZeroDivisionError" in caplog.text


def test_a_standby_campaign_stops(election):
    terms = []
    with election.lead(), election.campaign(terms.append):
        pass

    assert terms == []


def test_an_async_campaign_cancels_its_callback(election):
    calls = []

    async def on_elected(term):
        try:
            asyncio.get_running_loop().call_soon(campaign.stop)
            await asyncio.sleep(60)
        finally:
            calls.append("stopped")

    async def on_lost(term):
        await asyncio.sleep(0)
        calls.append("lost")

    campaign = election.campaign(on_elected, on_lost)
    with pytest.raises(TypeError, match="await run_async"):
        campaign.run()
    asyncio.run(campaign.run_async())

    assert calls == ["stopped", "lost"]
    assert election.leader() is None


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_neither_leads_nor_resigns(election):
    leadership = election.lead()
    with leadership as term:
        if (child := os.fork()) == 0:
            active = term.active
            leadership.__exit__(None, None, None)
            os._exit(active)

        assert os.waitpid(child, 0)[1] == 0
        assert election.leader().fence == term.fence


@on("redis")
def test_redis_is_refused_with_the_reason(store):
    with pytest.raises(ConfigError, match=r"repeat a fence.*Use SQLite or PostgreSQL"):
        LeaderElection("billing", store)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lease": 0}, "lease is 0"),
        ({"progress_timeout": "soon"}, "progress_timeout is 'soon'"),
        ({"holder": "a\x1b[2J"}, "printable"),
    ],
)
def test_bad_settings_are_named(timed, settings, message):
    with pytest.raises(ConfigError, match=message):
        timed(**settings)


def test_a_name_has_up_to_200_characters(timed):
    store = timed().store

    assert LeaderElection("n" * 200, store).name == "n" * 200
    with pytest.raises(ConfigError, match="1 to 200 printable"):
        LeaderElection("n" * 201, store)


def test_an_election_shows_only_its_own_leader(timed, clock):
    election = timed(holder="a")
    clock.advance("100s")

    with election.lead():
        assert election.leader() == leases.Leader("billing", "a", 1, 100, 15)
        assert LeaderElection("other", election.store).leader() is None


def test_a_lease_passes_on_exactly_when_it_expires(timed, clock):
    old, new = (leases.LeaseHandle(timed().store, "x", id, id, 10 * SECOND) for id in "ab")
    old.acquire(20 * SECOND)

    clock.advance("9999ms")
    assert new.acquire(20 * SECOND) is None
    clock.advance("1ms")

    assert seawall.leaders(old.store) == []
    assert not old.renew(1, 20 * SECOND)
    assert new.acquire(20 * SECOND) == 2


def test_a_standby_tries_again_as_soon_as_the_lease_expires(timed, clock):
    election = timed()
    leases.LeaseHandle(election.store, "billing", "dead", "id", SECOND // 10).acquire(20 * SECOND)

    with election.campaign(lambda term: None) as campaign:
        clock.wait_for_waiters()
        clock.advance("100ms")

        assert eventually(lambda: campaign.term).fence == 2


def test_a_campaign_lets_the_others_try_first_after_its_term(timed):
    terms = []
    with timed().campaign(lambda term: terms.append(term) or term.resign()):
        eventually(lambda: terms and timed().leader() is None)

        with timed().lead(timeout=0) as term:
            assert (term.fence, len(terms)) == (2, 1)


def test_a_callback_can_stop_its_own_campaign(timed, caplog):
    started, lost = threading.Event(), threading.Event()
    campaign = timed().campaign(
        lambda term: started.wait(30) and campaign.stop(), lambda term: lost.set()
    )
    with campaign:
        started.set()
        assert lost.wait(30)

    assert "failed" not in caplog.text


def test_a_wait_ends_at_its_timeout_and_does_not_blame_an_outage_that_is_over(
    timed, clock, monkeypatch
):
    answers = Script(StoreUnavailable("it is down"), 15 * SECOND)
    monkeypatch.setattr(leases.LeaseHandle, "held_by_other_for", answers)
    leadership = timed().lead(timeout="100ms")

    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(leadership.__enter__)
        try:
            clock.wait_for_waiters()
            clock.advance("100ms")

            assert isinstance(waiting.exception(30), NotElected)
        finally:
            leadership.cancel()


def test_a_term_that_is_over_when_the_store_answers_is_given_back(timed, clock, monkeypatch):
    acquire = leases.LeaseHandle.acquire

    def slow(self, timeout):
        fence = acquire(self, timeout)
        clock.advance("12s")
        return fence

    monkeypatch.setattr(leases.LeaseHandle, "acquire", slow)

    with pytest.raises(NotElected), timed().lead(timeout=0):
        pass

    eventually(lambda: timed().leader() is None)


def test_a_renewal_that_fails_is_soon_tried_again(timed, clock, monkeypatch):
    renew = Script(StoreUnavailable("it is down"), True)
    monkeypatch.setattr(leases.LeaseHandle, "renew", renew)

    with timed().lead() as term:
        clock.wait_for_waiters()
        clock.advance("3s")
        clock.wait_for_waiters()
        assert (renew.calls, term.remaining) == (1, 9)
        clock.advance("300ms")

        eventually(lambda: term.remaining == 12)


def test_the_deadline_of_an_async_body_moves_with_each_renewal(timed, clock, monkeypatch):
    hanging, answer = threading.Event(), threading.Event()

    async def main():
        async with timed().lead() as term:
            for _ in range(5):
                clock.advance("3s")
                eventually(lambda: term.remaining == 12)
                await settle()
            monkeypatch.setattr(
                leases.LeaseHandle, "renew", lambda *_: hanging.set() or answer.wait(60)
            )
            clock.advance("3s")
            assert hanging.wait(10)
            clock.advance("9s")
            try:
                await asyncio.sleep(10)
            finally:
                answer.set()

    with pytest.raises(LeadershipLost, match="not renewed in time"):
        asyncio.run(main())
    assert hanging.is_set()


@pytest.mark.parametrize("error", [KeyError, asyncio.CancelledError])
def test_a_lost_term_hides_neither_an_error_nor_another_cancellation(timed, clock, error):
    async def main():
        async with timed().lead():
            clock.advance("12s")
            with pytest.raises(asyncio.CancelledError):
                await asyncio.sleep(10)
            if error is KeyError:
                raise KeyError
            asyncio.current_task().cancel()
            await asyncio.sleep(10)

    with pytest.raises(error):
        asyncio.run(main())
