"""A run whose step is abandoned counts toward its limits until the step really ends."""

import threading

import pytest

import seawall
from seawall.core.durations import DAY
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
