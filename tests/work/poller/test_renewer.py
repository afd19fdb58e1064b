"""How often a worker renews its leases, and what it does with the answers."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import seawall
from seawall.core.durations import SECOND
from seawall.work.poller import renewer
from seawall.work.storage import claims
from tests.support.calls import Script
from tests.work.poller.fakes import Sources

DOWN = seawall.StoreUnavailable("too many connections")


class Renewals:
    """A renewer on the test's thread, whose pauses pass on `clock`."""

    def __init__(self, store, clock, lease):
        self.sources, self.clock = Sources(store, a={}, b={}), clock
        source = self.source = self.sources["a"]
        source.subscription = source.subscription._replace(lease=int(lease * SECOND))
        self.sources["b"].subscription = source.subscription._replace(queue="b", lease=10**13)
        self.lost, self.cancelled, self.pauses, self.calls = [], [], [], []
        source.runner.lost, source.runner.cancel = self.lost.append, self.cancelled.append
        self.answer, self.is_outage = Script(None), False
        dedicated = SimpleNamespace(
            batch=self._spied("renew", store.batch),
            read_batch=self._spied("probe", store.read_batch),
            unblock=lambda: self.calls.append("unblock"),
        )
        store.dedicated = lambda: nullcontext(dedicated)
        self.renewer = renewer.ClaimRenewer(self.sources, lambda: self.is_outage)

    def claim(self, count):
        self.sources.enqueue("a", count)
        held = claims.claim(self.source.subscription, count, 0).run(self.sources.store)
        self.sources.held.update(dict.fromkeys(held, self.source))
        return held

    def run(self, *steps):
        """Makes one renewal after each step, which is called at the end of a pause."""
        steps = list(steps)

        def wait(seconds):
            self.pauses.append(seconds), self.clock.advance(seconds)
            return (steps.pop(0)() and False) if steps else True

        self.renewer._stopped = SimpleNamespace(wait=wait)
        self.renewer.run()

    def _spied(self, name, send):
        def spied(statements, timeout):
            self.calls.append((name, timeout / SECOND))
            self.answer()
            return send(statements, timeout=timeout)

        return spied


@pytest.fixture
def build(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(claims, "SYSTEM_CLOCK", clock)
    monkeypatch.setattr(renewer._THROTTLE, "_periods", {})
    with seawall.connect(tmp_path / "store.db") as store:
        yield lambda lease=6: Renewals(store, clock, lease)


@pytest.mark.parametrize(("lease", "pause", "timeout"), [(1, 0.25, 1), (6, 1.5, 2), (60, 2, 5)])
def test_the_shortest_lease_sets_the_pace(build, lease, pause, timeout):
    renewals = build(lease)
    renewals.claim(1)
    assert not renewals.renewer.is_working

    renewals.run(list, list)

    assert renewals.calls == [("probe", 5), ("renew", timeout), "unblock"]
    assert (renewals.pauses, renewals.sources.wakes) == ([0, pause, pause], 1)
    assert renewals.renewer.is_working


def test_a_job_that_has_only_just_been_claimed_costs_no_renewal(build, clock):
    renewals = build()
    [old] = renewals.claim(1)
    clock.advance(1e-9)
    [new] = renewals.claim(1)
    clock.advance(0.75 - 1e-9)

    renewals.run(list)

    assert [each.trusted_until - clock.now() for each in (old, new)] == [
        4.5 * SECOND,
        3.75 * SECOND + 1,
    ]


def test_an_idle_worker_only_probes_once(build):
    renewals = build()

    renewals.run(list, list, list)

    assert renewals.calls == [("probe", 5), "unblock", "unblock"]


def test_a_runner_hears_once_of_a_lost_job_and_of_a_cancelled_one(build, clock):
    renewals = build()
    lost, cancelled, ended = renewals.claim(3)
    sources = renewals.sources
    sources.tasks["a"].get(cancelled.id).cancel()
    sources.store.execute("UPDATE {jobs} SET fence = 9 WHERE id <> :id", {"id": cancelled.id})
    renewals.answer = lambda: sources.held.pop(ended, None)
    clock.advance(1)

    renewals.run(list, lambda: sources.held.pop(cancelled))

    assert (renewals.lost, renewals.cancelled, lost.trusted_until) == ([lost], [cancelled], 0)
    assert renewals.calls == [("renew", 2), "unblock"]


@pytest.mark.parametrize(
    ("answers", "is_outage", "warnings"),
    [
        ([DOWN, DOWN, None, DOWN, DOWN], False, 0),
        ([DOWN] * 3, False, 1),
        ([None, *[DOWN] * 5], False, 1),
        ([DOWN] * 3, True, 0),
    ],
)
def test_three_failures_in_a_row_are_logged_unless_the_poller_fails_too(
    build, clock, caplog, answers, is_outage, warnings
):
    renewals = build()
    renewals.claim(1), clock.advance(1)
    renewals.answer, renewals.is_outage = Script(*answers), is_outage

    renewals.run(*[list] * len(answers))

    message = "a worker cannot renew leases, so it claims no jobs: too many connections"
    assert (caplog.messages, renewals.renewer.is_working) == ([message] * warnings, False)
    assert renewals.pauses == [0, *(0.25 if each else 1.5 for each in answers)]
