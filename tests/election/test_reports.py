"""What an election tells its user: events, logs, the term's facts, and errors for misuse."""

import asyncio
import logging
import os
import socket

import pytest

from seawall import ConfigError, LeaderElection, LeadershipLost, NotElected, StoreUnavailable
from seawall.election.settings import ElectionSettings
from seawall.stores.leases import LeaseHandle
from seawall.stores.sqlite import SqliteStore
from tests.support.calls import eventually, record


@pytest.fixture
def candidate(tmp_path, clock):
    with SqliteStore(str(tmp_path / "store.db"), clock=clock) as store:
        yield lambda **settings: LeaderElection("billing", store, clock=clock, **settings)


def nothing(term):
    pass


async def nothing_async(term):
    pass


def test_a_term_that_is_resigned_is_reported(candidate, caplog):
    caplog.set_level(logging.INFO, "seawall")
    election = candidate(holder="a")
    events = record(election)
    with election.lead() as term:
        assert repr(term) == "<Term 'billing' fence=1 active=True>"
        assert (term.store, term.ended_because) == (election.store, None)

    eventually(lambda: len(events) == 2)
    assert [(it.holder, it.fence) for it in events] == [("a", 1), ("a", 1)]
    assert (term.remaining, term.ended_because) == (0, "it resigned")
    assert "'a' leads, in term 1" in caplog.text
    assert "resigned term 1" in caplog.text


def test_a_term_that_is_lost_is_reported_with_its_first_reason(candidate, clock, caplog):
    election = candidate(progress_timeout=2)
    events = record(election)
    with election.lead() as term:
        clock.advance(1)
        term.progress()
        clock.advance(1.5)
        assert term.remaining == 0.5
        clock.advance(0.5)
        term.progress()

    eventually(lambda: len(events) == 2)
    assert term.ended_because == events[1].reason == "it reported no progress for 2s"
    assert "lost term 1, because it reported no progress" in caplog.text


def test_the_default_holder_is_the_host_and_the_process(candidate):
    assert candidate().holder == f"{socket.gethostname()}:{os.getpid()}"


@pytest.mark.parametrize("holder", ["", "a\n", "a" * 1000, 7])
def test_a_holder_must_be_short_printable_text(candidate, holder):
    with pytest.raises(ConfigError, match="the holder of a leader election"):
        candidate(holder=holder)


def test_a_lead_object_serves_one_block(candidate):
    leadership = candidate().lead()
    with leadership:
        pass
    with pytest.raises(RuntimeError, match="call lead"), leadership:
        pass


def test_an_error_that_waiting_cannot_mend_ends_the_wait(candidate, monkeypatch):
    def refuse(*_):
        raise StoreUnavailable("no permission") from PermissionError()

    monkeypatch.setattr(LeaseHandle, "held_by_other_for", refuse)
    monkeypatch.setattr("seawall.core.classify.is_transient", lambda error: False)
    with pytest.raises(StoreUnavailable, match="no permission"), candidate().lead():
        pass


def test_a_timeout_of_zero_tries_once(candidate):
    with candidate().lead(), pytest.raises(NotElected, match="within 0"), candidate().lead(0):
        pass


def test_an_async_body_that_starts_after_its_term_has_ended_is_cancelled(candidate, clock):
    election = candidate(progress_timeout=1)
    election.subscribe(lambda event: event.type == "ELECTED" and clock.advance(1))

    async def main():
        async with election.lead():
            await asyncio.sleep(10)

    with pytest.raises(LeadershipLost, match="term 1 ended, because it reported no progress"):
        asyncio.run(main())


def test_an_async_body_that_resigns_is_not_cancelled(candidate):
    async def main():
        async with candidate().lead() as term:
            term.resign()
            await asyncio.sleep(0.01)
            return await term.sleep_async()

    assert asyncio.run(main()) is False


def test_sleeping_leaves_nothing_in_a_long_term(candidate):
    with candidate().lead() as term:
        assert all(term.sleep(0) for _ in range(10))
        assert len(term._end_callbacks) <= 1


@pytest.mark.parametrize("callbacks", [("text",), (nothing, "text")])
def test_a_campaign_needs_functions(candidate, callbacks):
    with pytest.raises(ConfigError, match="must be functions"):
        candidate().campaign(*callbacks)


@pytest.mark.parametrize("method", ["run", "start"])
@pytest.mark.parametrize("callbacks", [(nothing_async,), (nothing, nothing_async)])
def test_a_campaign_on_a_thread_refuses_coroutines(candidate, callbacks, method):
    with pytest.raises(TypeError, match="nothing_async is a coroutine function"):
        getattr(candidate().campaign(*callbacks), method)()


def test_a_campaign_shows_its_term_and_starts_once(candidate, caplog):
    campaign = candidate().campaign(nothing)
    assert campaign.term is None
    with campaign:
        eventually(lambda: campaign.term is not None)
        with pytest.raises(RuntimeError, match="already been started"):
            campaign.start()

    assert campaign.term is None
    assert "failed" not in caplog.text


def test_a_campaign_that_was_stopped_first_never_leads(candidate):
    terms = []
    campaign = candidate().campaign(terms.append)
    campaign.stop()
    campaign.run()

    assert terms == []


def test_an_async_campaign_takes_plain_functions_and_lets_on_lost_finish(candidate, caplog):
    lost = []

    async def on_lost(term):
        await asyncio.sleep(0.01)
        lost.append(term.fence)

    campaign = candidate().campaign(lambda term: campaign.stop(), on_lost)
    asyncio.run(campaign.run_async())

    assert lost == [1]
    assert "failed" not in caplog.text


def test_an_election_shows_its_name_and_its_leader(candidate, mode):
    election = candidate(holder="h" * 200)
    with election.lead():
        assert mode.method(election, "leader").holder == "h" * 200
    assert repr(election) == "<LeaderElection 'billing'>"


def test_a_lease_is_15_seconds_by_default_and_at_least_100_ms(candidate):
    assert candidate(holder="a", lease="100ms").settings.lease == 0.1
    assert candidate().settings == ElectionSettings(lease=15) == ElectionSettings()
    with pytest.raises(ConfigError, match="lease is"):
        candidate(lease="99ms")
