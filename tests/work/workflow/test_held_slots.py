"""A run whose step is abandoned counts toward its limits until the step really ends."""

import threading

import pytest

import seawall
from seawall.core.durations import DAY, MILLISECOND, SECOND
from seawall.work.storage import claims, held_slots, partitions
from tests.support.servers import until


@pytest.mark.parametrize("limit", [{"ordered": True}, {"max_running": 1}])
def test_the_next_run_waits_for_an_abandoned_step_but_its_own_retry_does_not(sql_store, limit):
    retry = seawall.Retry("twice", max_attempts=2, wait_duration="20ms")
    flow = seawall.Workflow("flow", sql_store, retry=retry, **limit)
    gate, calls = threading.Event(), []

    @flow.step(complete_by="200ms")
    def work(ctx):
        calls.append(ctx.run_id)
        if len(calls) == 1:
            gate.wait(60)

    first = flow.start(id="first", partition="a")
    with seawall.Worker(flow):
        try:
            assert first.wait(60) == "completed"
            second = flow.start(id="second", partition="a")
            with pytest.raises(TimeoutError, match="still pending"):
                second.wait("150ms")
        finally:
            gate.set()
        assert second.wait(60) == "completed"
        until(lambda: not sql_store.read("SELECT 1 FROM {held_slots}"))

    assert calls == ["first", "first", "second"]


def test_a_held_slot_is_of_one_partition_and_expires_with_its_lease(sql_store):
    flow = seawall.Workflow("flow", sql_store, max_running_per_partition=1)
    flow.step(name="work")(lambda ctx: None)
    for name in "ab":
        flow.start(partition=name)
    queue, tasks = "workflow:flow", [flow.plan_version.plan.task]
    claims.register([queue]).run(sql_store)
    subscription = claims.Subscription(
        queue, tasks, "me", DAY, None, flow.settings.partition_limits
    )

    def claim_beside_hold(lease):
        held_slots.replace(queue, "other", [("ended", "a")], lease).run(sql_store)
        result = partitions.claim(sql_store.engine, subscription, 5, 1000).run(sql_store)
        return [each.partition for each in result.claims]

    assert (claim_beside_hold(DAY), claim_beside_hold(0)) == (["b"], ["a"])


def abandon_a_step(shop, partition=None, **limits):
    """Returns a worker whose run has ended, and whose step still runs."""
    shop.workflow(lease="8s", complete_by=1, **limits)
    shop.step("flight", undo=False)
    shop.trip.start(partition=partition)
    worker = shop.rounds()
    worker.start()
    worker.attempts[0].begin(shop.clock)
    worker.round(after=1)
    assert worker.held == []
    return worker


def leases_left(shop):
    rows = shop.store.read("SELECT lease_until - {now} FROM {held_slots}")
    return [left / SECOND for (left,) in rows]


@pytest.mark.parametrize(
    ("partition", "limits", "is_held"),
    [
        ("a", {}, False),
        (None, {"max_running_per_partition": 1}, False),
        ("a", {"max_running_per_partition": 1}, True),
        (None, {"max_running": 1}, True),
    ],
)
def test_a_slot_is_held_only_if_a_limit_counts_the_run(stepped, partition, limits, is_held):
    worker = abandon_a_step(stepped, partition, **limits)

    assert len(leases_left(stepped)) == is_held
    assert worker.scheduler.due_in() == (50 * MILLISECOND if is_held else None)
    assert [group.holds_slots for group in worker.executor.groups.values()] == [is_held]


def test_a_held_slot_is_renewed_and_is_given_up_even_if_the_first_try_fails(stepped):
    worker, left = abandon_a_step(stepped, max_running=1), []
    for seconds in (1.75, 0.25):
        worker.round(after=seconds)
        left += leases_left(stepped)
    assert left == [6.25, 8]

    worker.finish()
    worker.add()
    worker.scheduler.round_failed()
    assert worker.scheduler.due_in() == 50 * MILLISECOND
    worker.round()

    assert (leases_left(stepped), worker.scheduler.due_in()) == ([], None)
    worker.join()
