"""Workers whose code differs from the code that stored the work."""

import pytest

import seawall
from seawall import Worker
from tests.support.servers import until


@pytest.mark.parametrize("arguments", [{"to": "ada", "copy": "bob"}, {}])
def test_a_job_waits_for_a_worker_that_takes_its_arguments(sql_store, arguments, caplog):
    once = seawall.Retry("once", max_attempts=1)
    old, new = (seawall.Queue(f"mail{len(arguments)}", sql_store, retry=once) for _ in range(2))
    old_send = old.task(name="send")(lambda to: "old")
    job = new.task(name="send")(lambda to=None, copy=None: "new").enqueue(**arguments)
    fitting = old_send.enqueue("ada")

    Worker(old).run_until_idle(timeout=30)

    record = job.record()
    assert (fitting.result(0), record.attempts) == ("old", 0)
    assert "cannot take these arguments" in record.error
    Worker(new).run_until_idle(timeout=30)
    assert job.result(0) == "new"


def test_a_type_error_inside_the_task_is_a_failure(store):
    queue = seawall.Queue("q", store, retry=seawall.Retry("once", max_attempts=1))
    job = queue.task(name="send")(lambda to: len(to, to)).enqueue("ada")

    Worker(queue).run_until_idle(timeout=30)

    assert job.state == "dead"


def test_a_changed_workflow_does_not_stop_the_others(store):
    before, after = (seawall.Workflow("trip", store) for _ in range(2))
    before.step(name="flight")(lambda ctx: None)
    after.step(name="train")(lambda ctx: None)
    queue, run = seawall.Queue("q", store), before.start()
    task = queue.task(name="t")(lambda: 1)

    with Worker(after, queue):
        assert [task.enqueue().result(30) for _ in range(2)] == [1, 1]
        assert run.status == "pending"
        with Worker(before):
            until(lambda: run.status == "completed", 30)


@pytest.mark.parametrize("action", ["retry", "resolve"])
def test_a_worker_that_lacks_an_undo_does_not_call_the_run_undone(store, action):
    old, new, undone = seawall.Workflow("trip", store), seawall.Workflow("trip", store), []
    old.step(name="flight")(lambda ctx: "booked")
    new.step(name="flight")(lambda ctx: "booked").undo(lambda ctx: undone.append(ctx.result))
    run = new.start()
    Worker(new).run_until_idle(timeout=30)

    run.compensate()
    Worker(old).run_until_idle(timeout=30)

    assert run.status == "needs_attention"
    assert "has no undo for 'flight'" in run.record().errors[-1]
    getattr(run, action)()
    Worker(new).run_until_idle(timeout=30)
    assert (run.status, undone) == ("compensated", ["booked"] * (action == "retry"))


def test_two_functions_for_one_task_are_rejected(sql_site):
    first, second, other = (seawall.Queue(name, sql_site.connect()) for name in ("q", "q", "r"))
    for factor, queue in enumerate((first, second, other)):
        queue.task(name="scale")(lambda x, factor=factor: x * factor)

    with pytest.raises(seawall.ConfigError, match=r"'scale' of queue 'q' is defined twice"):
        Worker(first, second).run_until_idle()
    Worker(first, other).run_until_idle()


def test_two_functions_for_one_step_are_rejected(store):
    first, second = (seawall.Workflow("trip", store) for _ in range(2))
    first.step(name="flight")(lambda ctx: 1)
    second.step(name="flight")(lambda ctx: 2)

    with pytest.raises(seawall.ConfigError, match="defined twice"):
        Worker(first, second).run_until_idle()
