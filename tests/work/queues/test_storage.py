"""What each statement of a worker does to a job, on both engines, with no worker running."""

import pytest

from seawall import SeawallError
from seawall.core.durations import DAY, SECOND
from seawall.work.jobs import actions
from seawall.work.jobs.claims import JobResult
from seawall.work.storage import claims, outlook, sweeps

HOUR = 3600 * SECOND


class Table:
    """The jobs of the queue `q`, as the worker `w` of its task `t` sees them."""

    def __init__(self, queue):
        self.store, self.task = queue.store, queue.task(name="t")(lambda *_: None)
        self.subscription = claims.Subscription("q", ["t"], "w", HOUR)
        self.add("ended", state="succeeded", finished_at="{now}")
        self.span = self.run(claims.register(["q"]))

    def run(self, operation):
        return operation.run(self.store, 60 * SECOND)

    def add(self, id, **columns):
        """Add a job. A column's value is text, or else SQL if it has a `{`."""
        self.store.execute(
            "UPDATE {jobs} SET id = :id WHERE id = :old", {"id": id, "old": self.task.enqueue().id}
        )
        self.set(id, **columns)

    def set(self, id, **columns):
        for name, value in columns.items():
            sql = value if "{" in str(value) else "NULL" if value is None else repr(value)
            self.store.execute(f"UPDATE {{jobs}} SET {name} = {sql} WHERE id = :id", {"id": id})

    def get(self, id, columns="state"):
        rows = self.store.read(f"SELECT {columns} FROM {{jobs}} WHERE id = :id", {"id": id})
        return rows[0] if rows else None

    def claim(self, id="a", **columns):
        self.add(id)
        [claim] = self.run(claims.claim(self.subscription, 1, 1000))
        self.set(id, **columns)
        return claim


@pytest.fixture
def table(queue):
    return Table(queue)


def hours(count):
    return f"{{now}} + {count * HOUR}"


def in_hours(column):
    return f"({column} - {{now}} + {HOUR // 2}) / {HOUR}"


def test_waiting_jobs_are_counted_by_queue_and_task(table):
    table.claim()
    for id in "bcd":
        table.add(id)
    table.add("e", task="u", partition_key="p")
    table.add("f", queue="r")
    table.add("g", queue="r", state="delayed", run_at=hours(-1))
    table.add("h", state="delayed", run_at=hours(1))
    table.add("outside", queue="s")

    def waiting(running):
        found = table.run(claims.find_waiting(claims.QueueRange("q", "r"), 2, running))
        return sorted(found.backlogs), found.due

    backlogs = [("q", "t", 2, 1, None), ("q", "u", 0, 1, 1), ("r", "t", 1, 0, None)]
    assert waiting(True) == (backlogs, ["r"])
    assert [each.running for each in waiting(False)[0]] == [0, 0, 0]


def test_each_way_to_end_a_claim(table):
    ends = [
        JobResult("a", 1, "succeeded", "7"),
        JobResult("b", 1, "delayed", None, "e", "t", 2 * HOUR, 1, 0, 3, 4, "none"),
        JobResult("c", 1, "dead", None, "e"),
        JobResult("d", 1, "running", wait=3 * HOUR),
        JobResult("e", 1, "ready", front=1),
    ]
    for each in ends:
        table.claim(each.id, error="old", traceback="old")

    assert table.run(claims.complete([each._replace(fence=2) for each in ends])) == {}
    assert table.run(claims.complete(ends)) == {each[:2]: each.state for each in ends}
    assert table.run(claims.complete(ends)) == {}

    common = "attempts, error, traceback, worker, CASE WHEN finished_at IS NULL THEN 0 ELSE 1 END"
    assert [table.get(each.id, common) for each in ends] == [
        (1, None, None, "w", 1),
        (0, "e", "t", "w", 0),
        (1, "e", None, "w", 1),
        (1, "old", "old", None, 0),
        (1, "old", "old", "w", 0),
    ]
    counts = f"transient_failures, deferrals, awaited, {in_hours('run_at')}"
    assert (table.get("b", counts), table.get("c", counts)) == ((3, 4, "none", 2), (0, 0, None, 0))
    assert (table.get("a", "result"), table.get("d", in_hours("lease_until"))) == (("7",), (3,))
    assert [each.recovered for each in table.run(claims.claim(table.subscription, 5, 9))] == [True]


@pytest.mark.parametrize(("end", "state"), [("ready", "cancelled"), ("running", "running")])
def test_a_cancelled_job_ends_with_its_attempt(table, end, state):
    table.claim(cancelling=1)

    assert table.run(claims.complete([JobResult("a", 1, end)])) == {("a", 1): state}


def test_only_a_current_claim_is_renewed_and_reports_progress(table):
    held, stale = table.claim("a"), table.claim("b", fence=2)
    stopping, long = table.claim("c", cancelling=1), table.claim("d", lease_until=hours(5))
    before = held.trusted_until, stale.trusted_until

    renewal = claims.renew(table.store, dict.fromkeys([held, stale, stopping, long], 2 * HOUR))
    assert renewal == ([stale], [stopping])
    table.run(claims.set_progress([("a", 1, "5"), ("b", 1, "5")]))

    columns = f"{in_hours('lease_until')}, progress"
    assert [table.get(id, columns) for id in "abd"] == [(2, "5"), (1, None), (5, None)]
    assert (held.trusted_until - before[0] >= HOUR, stale.trusted_until) == (True, before[1])


def test_a_sweep_changes_only_what_has_run_out(table):
    for id, columns in {"a": {}, "own": {}, "b": {"cancelling": 1}}.items():
        table.claim(id, lease_until=hours(-1), traceback="old", **columns)
    table.claim("left", lease_until=hours(-1), worker=None, error="e", traceback="t")
    table.claim("alive", expires_at=hours(-1))
    table.add("late", expires_at=hours(-1))
    table.add("early", expires_at=hours(1))
    table.add("old", state="cancelled", finished_at=hours(-25))
    table.add("dead", state="dead", finished_at=hours(-25))

    swept = table.run(sweeps.sweep("q", DAY, ["own"]))

    assert (sorted(id for id, _ in swept.recovered), swept[1:]) == (
        ["a", "b", "left"],
        ([("late", "t")], False),
    )
    states = {"a": "ready", "b": "cancelled", "own": "running", "alive": "running"}
    states |= {"late": "expired", "early": "ready", "dead": "dead", "ended": "succeeded"}
    assert {id: table.get(id)[0] for id in states} == states
    assert (table.get("old"), table.get("left", "error, traceback")) == (None, ("e", "t"))
    assert table.get("a", "traceback, finished_at") == (None, None)


@pytest.mark.parametrize(
    "columns",
    [
        {"state": "running", "lease_until": "%s"},
        {"expires_at": "%s"},
        {"state": "expired", "finished_at": f"%s - {DAY}"},
    ],
    ids=["lease", "expiry", "retention"],
)
def test_a_queue_needs_a_sweep_only_when_something_has_run_out(table, columns):
    table.add("a")
    table.add("first", queue="p", expires_at=hours(1))
    search = sweeps.find_queues_to_sweep(claims.QueueRange("p", "q"), [("q", DAY)])
    for count, expected in ((1, []), (-1, ["q"])):
        table.set("a", **{name: it.replace("%s", hours(count)) for name, it in columns.items()})
        assert table.run(search) == expected

    assert table.run(sweeps.sweep("q", DAY, limit=1)).more


def test_what_a_worker_waits_for_before_it_is_idle(table):
    soon = {"state": "delayed", "run_at": f"{{now}} + {50 * SECOND}"}
    table.add("a")
    for columns, has_work in [
        ({"state": "ready"}, True),
        ({"state": "running"}, True),
        ({"task": "other"}, False),
        ({"task": "t", "state": "delayed"}, True),
        (soon, False),
        ({**soon, "worker": "w"}, True),
        ({**soon, "awaited": "others"}, False),
        ({**soon, "worker": "another"}, True),
        ({**soon, "awaited": "none"}, False),
        ({"awaited": None, "run_at": hours(1)}, False),
    ]:
        table.set("a", **columns)
        assert table.run(sweeps.has_work([table.subscription])) is has_work, columns


def test_a_debounced_job_waits_for_the_one_before_it(table):
    table.claim(debounce_key="k")
    table.add("b", state="delayed", debounce_key="k")
    table.add("c", state="delayed", debounce_key="other")

    table.run(claims.promote("q"))
    assert (table.get("b", "state, awaited"), table.get("c")) == (("delayed", "none"), ("ready",))

    table.set("b", run_at=hours(1))
    table.run(claims.complete([JobResult("a", 1, "succeeded")]))
    for task, key, state in [("u", "k", "delayed"), ("t", "x", "delayed"), ("t", "k", "ready")]:
        table.run(claims.release_debounced("q", [(task, key)]))
        table.run(claims.promote("q"))
        assert table.get("b") == (state,)


def test_the_outlook_of_a_queue(table):
    def read():
        return table.run(outlook.read(table.subscription))

    assert read() == (False, False, None)
    table.add("a", state="delayed", run_at=hours(2))
    assert read() == (False, False, *table.get("a", "run_at"))
    table.set("a", state="ready", expires_at=hours(1))
    assert read() == (True, False, *table.get("a", "expires_at"))
    table.set("a", state="delayed", run_at=hours(-1), expires_at=None)
    assert read() == (False, True, None)
    table.set("a", run_at=hours(1), expires_at=hours(-1))
    assert read().has_due


def test_a_retry_gives_a_dead_job_a_fresh_start(table):
    spent = {"attempts": 5, "transient_failures": 5, "deferrals": 5, "worker": "w", "progress": "5"}
    times = dict.fromkeys(("finished_at", "expires_at", "retry_until", "run_at"), hours(-1))
    table.add("a", state="dead", priority=3, **spent, **times)

    assert actions.apply_to_job(table.store, "retry", "other", "a") is None
    assert actions.apply_to_job(table.store, "retry", "q", "a") == "ready"

    columns = f"{', '.join([*spent, *times][:-1])}, {in_hours('run_at')}, rank"
    assert table.get("a", columns) == (0, 0, 0, None, None, None, None, None, 0, -3)


def test_an_action_on_a_job_that_has_changed_says_how(table):
    def act(action, id, revision):
        return actions.apply_to_job(table.store, action, "q", id, by="ann", if_revision=revision)

    table.claim()
    table.add("b")
    assert (act("cancel", "a", "running-1"), act("cancel", "a", "running-1")) == ("running", None)
    assert (act("cancel", "b", "waiting-0"), act("delete", "c", None)) == ("cancelled", None)
    assert table.get("a", "finished_at") == (None,) != table.get("b", "finished_at")

    for arguments, message in [
        (("cancel", "b", "waiting-0"), "Already cancelled: job b of queue 'q' is cancelled now"),
        (("retry", "b", "dead-0"), "Already changed: job b of queue 'q' is cancelled now"),
        (("cancel", "a", "running-0"), "has run again, and is running now"),
        (("delete", "c", "dead-1"), "is gone"),
        (("delete", "a", None), "is running. Cancel it"),
    ]:
        with pytest.raises(SeawallError, match=message):
            act(*arguments)


def test_actions_on_many_jobs_go_on_past_one_batch(table, monkeypatch):
    monkeypatch.setattr(actions, "SWEEP_SIZE", 2)
    for id in "abcd":
        table.add(id)
    chosen = [("d", None), ("a", "waiting-0"), ("b", "waiting-1"), ("c", None), ("\0", None)]

    assert sorted(actions.apply_to_jobs(table.store, "cancel", chosen)) == ["a", "c", "d"]
    assert actions.purge(table.store, "q", "cancelled") == 3


def test_the_outlook_has_the_earliest_of_several_times(table):
    for id, count in (("a", 3), ("b", 2)):
        table.add(id, state="delayed", run_at=hours(count), expires_at=hours(9))
    assert table.run(outlook.read(table.subscription))[2:] == table.get("b", "run_at")

    table.store.execute(
        f"""INSERT INTO {{partitions}} (queue, name, source, turn_at)
        VALUES ('q', 'soon', 0, {hours(1)}), ('q', 'later', 0, {hours(5)})"""
    )
    [soon] = table.store.read("SELECT turn_at FROM {partitions} WHERE name = 'soon'")
    assert table.run(outlook.read(table.subscription))[2:] == soon


def test_the_outlook_leaves_out_what_this_worker_would_not_act_on(table):
    def read(**changes):
        return table.run(outlook.read(table.subscription._replace(**changes)))

    table.claim(expires_at=hours(-1))
    table.add("another task", task="u", expires_at=hours(1))
    table.set("ended", expires_at=hours(1))
    assert read() == (False, False, None)

    table.task.queue.pause()
    table.add("due", state="delayed", run_at=hours(-1))
    table.add("soon", expires_at=hours(2))
    table.add("later", expires_at=hours(3))
    assert read() == (False, False, *table.get("soon", "expires_at"))
    assert read(queue="not registered").has_due
