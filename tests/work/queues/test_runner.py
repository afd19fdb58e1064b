"""What a worker stores and announces about its jobs, with the test in place of the poller."""

import pytest

import seawall
from seawall import events
from seawall.core.durations import DAY, MILLISECOND, SECOND
from seawall.work.storage import claims, sweeps
from seawall.work.storage.operations import Batch
from tests.support.calls import Script, eventually, record


def test_a_listener_for_successes_alone_hears_of_them_after_the_commit(host):
    seen, job = record(host.queue, events.JobSucceeded), host.task.enqueue()
    host.work()
    assert (seen, host.released, host.runner.due_in()) == ([], [], 0)

    host.turn()

    assert [(it.job, it.task, it.attempt, it.elapsed) for it in seen] == [(job.id, "t", 1, 2)]
    assert (len(host.released), host.runner.spare(), host.runner.due_in()) == (1, 0, None)


def test_a_listener_for_enqueues_alone_hears_of_each_new_job(host):
    seen, keyed = record(host.queue, events.JobEnqueued), host.task.options(key="k")

    jobs = [host.task.enqueue(), keyed.enqueue(), keyed.enqueue()]

    assert [each.job for each in seen] == [job.id for job in jobs[:2]]


def test_the_events_of_a_job_that_waits_fails_and_dies(host):
    job, seen = host.task.enqueue(), record(host.queue)
    later, first, last = seawall.Later(30), ValueError("first"), ValueError("last")
    host.function = Script(later, first, last)

    for _ in range(3):
        host.work(), host.turn()

    deferred, retried, dead = seen
    assert {(each.job, each.task) for each in seen} == {(job.id, "t")}
    assert (deferred.type, deferred.wait, deferred.error) == ("DEFERRED", 30, later)
    assert (retried.type, retried.attempt, retried.wait, retried.error) == ("RETRY", 1, 3600, first)
    assert (dead.type, dead.attempts, dead.error) == ("DEAD", 2, last)


def test_a_result_is_sent_again_after_a_failed_round(host):
    job = host.task.enqueue()
    host.work()
    assert (host.runner.add_writes(Batch()), host.runner.spare()) == (1, 1)

    host.runner.round_failed()
    assert host.runner.due_in() == 0
    host.turn()

    assert (job.result(0), host.function.calls, len(host.released)) == ("done", 1, 1)


def test_a_result_that_comes_after_a_takeover_is_reported_and_dropped(host, caplog):
    job, seen = host.task.enqueue(), record(host.queue)
    host.work()
    host.store.execute("UPDATE {jobs} SET fence = fence + 1, worker = 'another'")

    host.turn()
    assert (seen, host.released, host.runner.spare(), host.runner.due_in()) == ([], [], 1, 0)
    host.turn()

    assert [(it.type, it.job, it.task, it.fence) for it in seen] == [("LEASE_LOST", job.id, "t", 1)]
    assert (job.state, len(host.released), host.runner.spare()) == ("running", 1, 0)
    assert caplog.messages == [
        f"queue 'q' rejected the result of job {job.id} of 't': its lease had expired"
    ]
    assert (caplog.records[0].job, caplog.records[0].attempt) == (job.id, 1)


@pytest.mark.parametrize(("options", "state"), [({"debounce": "1h"}, "ready"), ({}, "delayed")])
def test_only_the_end_of_a_debounced_job_starts_the_next_with_its_key(host, options, state):
    host.task.options(key="k", **options).enqueue()
    host.work()
    waiting = host.task.options(key="k", debounce="1h").enqueue()
    host.store.execute("UPDATE {jobs} SET awaited = 'none' WHERE state = 'delayed'")

    host.turn()

    claims.promote("q").run(host.store)
    assert waiting.state == state


def test_a_job_that_still_waits_for_its_arguments_is_handed_back_at_the_end(host):
    job, seen, runner = host.task.enqueue(), record(host.queue), host.runner
    host.claim(inline=0)
    assert (runner.blocked(), runner.due_in()) == (1, 0)

    runner.abandon()
    host.turn()
    assert (job.state, runner.due_in()) == ("running", None)
    runner.close()
    host.turn()

    assert (job.state, job.record().attempts, host.function.calls) == ("ready", 0, 0)
    assert [(it.type, it.wait, it.error) for it in seen] == [("DEFERRED", 0, None)]
    assert (runner.blocked(), len(host.released)) == (0, 1)
    assert [each.recovered for each in host.claim(inline=0)] == [True]


def test_a_sweep_announces_the_jobs_that_it_has_recovered_and_expired(host, caplog):
    lost = host.task.enqueue()
    claims.claim(host.runner.subscription, 1, 0).run(host.store)
    late, seen = host.task.options(expires="1h").enqueue(), record(host.queue)
    host.store.execute("UPDATE {jobs} SET lease_until = 1 WHERE state = 'running'")
    host.store.execute("UPDATE {jobs} SET expires_at = 1 WHERE state = 'ready'")

    host.runner.swept(sweeps.sweep("q", DAY).run(host.store))

    expected = [("RECOVERED", lost.id, "t"), ("EXPIRED", late.id, "t")]
    assert [(it.type, it.job, it.task) for it in seen] == expected
    assert caplog.messages == [f"queue 'q' recovered job {lost.id} of task 't': its lease expired"]


def test_each_unknown_task_is_reported_once_up_to_a_thousand(host, caplog):
    names = list(map(str, range(1001)))
    seen = record(host.queue, events.QueueUnknownTask)

    for task in ["0", *names]:
        host.runner.found_unknown(task)

    assert ([each.task for each in seen], len(caplog.messages)) == (names[:1000], 1000)


def test_results_that_do_not_fit_a_round_wait_for_the_next_in_order(host):
    host.function = Script("a" * 60, "b" * 60, "c")
    jobs = host.task.enqueue_many([()] * 3)
    for count in (1, 2, 3):
        host.claim()
        eventually(lambda count=count: host.runner.spare() == count)

    host.turn(max_bytes=100)

    assert [job.state for job in jobs] == ["succeeded", "running", "running"]
    assert (host.runner.due_in(), host.expected) == (0, [1, 1, 1])


def test_large_arguments_are_read_in_order_and_only_as_far_as_they_fit(host):
    host.task.enqueue_many(["a" * 60, "", "b" * 60, "c" * 20, ""])
    host.claim(5, inline=20)
    assert (host.runner.blocked(), host.expected) == (5, [])

    host.turn(max_bytes=100), host.turn(max_bytes=80), host.turn()

    assert (host.runner.blocked(), host.expected) == (0, [2, 1, 2])


def test_a_runner_with_nothing_to_do_adds_nothing(host):
    host.task.enqueue(), host.work(), host.turn()
    batch = Batch()

    host.runner.add_reads(batch)

    assert (host.runner.add_writes(batch), bool(batch)) == (0, False)


def test_a_result_waits_while_cancelled_jobs_clean_up(host):
    host.task.enqueue(), host.work(), host.runner.abandon()

    assert (host.runner.add_writes(Batch()), host.runner.due_in()) == (0, None)


def test_progress_is_sent_again_after_a_failed_round(host, monkeypatch):
    monkeypatch.setattr("seawall.work.queues.progress.SYSTEM_CLOCK", host.clock)
    [job], _ = host.start_hanging()
    host.hanging[0].progress("é" * 2047)
    with pytest.raises(seawall.InvalidPayload, match="4 KiB"):
        host.hanging[0].progress("é" * 2047 + "x")

    host.runner.add_writes(batch := Batch()), host.runner.round_failed()

    assert (batch.size, host.runner.due_in()) == (4096, 100 * MILLISECOND)
    host.task.enqueue(), host.work(), host.turn()
    assert job.record().progress == "é" * 2047


def test_the_start_and_the_end_of_an_outage_are_announced(host):
    seen, down = record(host.queue), seawall.StoreUnavailable()

    host.runner.store_changed(down), host.runner.store_changed(None)

    assert ([each.type for each in seen], seen[0].error) == (["STORE_LOST", "STORE_RESTORED"], down)


class TestRateLimit:
    @pytest.fixture
    def host(self, build_host, clock, monkeypatch):
        for module in ("source", "queues.runner", "queues.permits", "queues.progress"):
            monkeypatch.setattr(f"seawall.work.{module}.SYSTEM_CLOCK", clock)
        clock.advance(3600)
        pace = seawall.RateLimiter("a", limit_for_period=5, limit_refresh_period="1h", clock=clock)
        return build_host(rate_limiter=pace)

    def free(self, host):
        return host.queue.settings.rate_limiter.metrics.available_permissions

    @pytest.mark.parametrize("when", ["expired", "closed"])
    def test_permits_that_no_claim_has_used_go_back(self, host, when):
        runner = host.runner
        assert (runner.must_poll_first, runner.allowance(4, 4), runner.resume_at) == (True, 4, 0)
        host.start_hanging(), host.clock.advance(0.02), host.turn()
        assert (self.free(host), runner.due_in()) == (1, 30 * MILLISECOND)

        runner.close() if when == "closed" else (host.clock.advance(0.03), host.turn())

        assert self.free(host) == 4

    def test_the_next_turn_is_for_the_earlier_of_a_refund_and_a_report(self, host):
        host.runner.allowance(2, 2), host.start_hanging(), host.hanging[0].progress(1)
        assert host.runner.due_in() < 0
        host.turn(), host.hanging[0].progress(2)

        assert host.runner.due_in() == 50 * MILLISECOND

    def test_with_no_permit_it_says_when_to_ask_again_until_the_settings_change(self, host):
        runner = host.runner
        host.queue.settings.rate_limiter.acquire(5)

        assert (runner.allowance(1, 1), runner.resume_at) == (0, 3600 * SECOND + MILLISECOND)
        assert runner.rate_limited_until == 0
        runner.apply_settings()
        assert runner.resume_at == 0

    def test_a_queue_with_no_limit_is_claimed_from_at_once(self, build_host):
        runner = build_host().runner

        assert (runner.must_poll_first, runner.resume_at, runner.rate_limited_until) == (0, 0, 0)
        assert (runner.allowance(3, 0), runner.slots_soon_free()) == (3, 0)
