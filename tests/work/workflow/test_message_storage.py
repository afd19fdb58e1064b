"""The storage of messages and child runs, below the scheduler."""

import pytest

from seawall.core.audit import Actor, NewEntry
from seawall.work.storage import messages, run_deletion, runs
from seawall.work.storage.messages import NewMessage
from seawall.work.storage.runs import Append, NewRun, RunRow
from tests.work.workflow.test_managing import rows_left

PARENT = "workflow:trip:p"


@pytest.fixture
def store(shop):
    shop.workflow("flight").start(id="p", priority=2)
    return shop.store


def write(store, job, base, **more):
    summary = RunRow(job, base, 0, base + 1, "completed", 0, None, None, None)
    return bool(runs.append_from_outside(Append(summary, "[]", **more), False).run(store))


def signal(store, data="1", key=None, job=PARENT, may_lock=True):
    return messages.send_signal(job, "paid", key, None, data, may_lock=may_lock).run(store)


def child(name, parent=PARENT):
    return NewRun(f"{parent}/{name}", "trip:items", "workflow:trip", "1:x", "[]", parent, "s", 0)


def set_states(store, state):
    store.execute("UPDATE {jobs} SET state = :state", {"state": state})


def jobs(store):
    return {
        id: (state, rank) for id, state, rank in store.read("SELECT id, state, rank FROM {jobs}")
    }


def test_a_write_must_have_seen_every_signal_and_a_rejected_one_changes_nothing(store):
    signal(store, key="k")
    [found] = messages.read([PARENT], 100).run(store)
    more = {"taken": [found.position], "children": [child("a")]}
    more["messages"] = [NewMessage(PARENT, "report", "s", None, "2", False)]

    assert not write(store, PARENT, 1, seen=0, **more)
    assert (messages.read([PARENT], 100).run(store), len(jobs(store))) == ([found], 1)
    assert write(store, PARENT, 1, seen=1, **more)
    assert [each.data for each in messages.read([PARENT], 100).run(store)] == ["2"]
    assert jobs(store)[f"{PARENT}/a"] == ("ready", -4)
    assert signal(store, key="k") == (False, True, "completed")


def test_a_read_is_bounded_and_always_has_its_first_message(store):
    for data in ("111", "2", "3"):
        signal(store, data)

    for max_bytes, expected in ((1, ["111", None, None]), (4, ["111", "2", None])):
        assert [each.data for each in messages.read([PARENT], max_bytes).run(store)] == expected
    assert messages.waiting([PARENT, "other"]).run(store) == {PARENT}


def test_a_message_wakes_its_run_and_one_for_no_run_is_dropped(store):
    write(store, PARENT, 1, children=[child("a"), child("b"), child("c")])
    set_states(store, "succeeded")
    targets = (("a", True), ("b", False), ("gone", True))
    sent = [NewMessage(f"{PARENT}/{to}", "command", "undo", None, "1", it) for to, it in targets]

    write(store, PARENT, 2, messages=sent)

    states = [jobs(store)[f"{PARENT}/{name}"] for name in "abc"]
    assert states == [("ready", -5), ("ready", -4), ("succeeded", -4)]
    assert rows_left(store)["messages"] == 2


def test_a_signal_sent_without_a_lock_is_announced_once(store):
    set_states(store, "delayed")
    signal(store, may_lock=False)
    assert jobs(store)[PARENT][0] == "delayed"

    messages.announce(*messages.find_unannounced(store)).run(store)

    assert (jobs(store)[PARENT][0], [*messages.find_unannounced(store)]) == ("ready", [])


def test_only_a_signal_whose_run_never_started_expires(shop, store):
    for run_id in ("p", "never", "late"):
        signal(store, job=f"workflow:trip:{run_id}")
    age = {"age": messages.EARLY_SIGNAL_RETENTION}
    store.execute("UPDATE {messages} SET sent_at = sent_at - :age", age)
    signal(store, job="workflow:trip:fresh")

    shop.trip.start(id="late")
    messages.drop_expired(store)

    assert sorted(store.read("SELECT job FROM {messages}")) == [("workflow:trip:fresh",), (PARENT,)]


def test_deleting_a_run_deletes_its_descendants_in_batches(store):
    def delete(job):
        entry = NewEntry(Actor.checked(None, None), "delete", "run", "trip", job)
        return run_deletion.delete(store, job, None, entry)

    write(store, PARENT, 1, children=[child(n) for n in range(run_deletion.BATCH_SIZE + 1)])
    write(store, f"{PARENT}/7", 1, children=[child("a", f"{PARENT}/7")])
    signal(store)
    set_states(store, "succeeded")

    assert not delete(PARENT)  # Its children are unfinished.
    store.execute("UPDATE {runs} SET status = 'completed'")
    assert not delete(f"{PARENT}/7")
    assert delete(PARENT)
    assert rows_left(store) == {}


@pytest.mark.parametrize(
    ("before", "after", "unannounced"),
    [("delayed", "ready", 0), ("running", "running", 0), ("succeeded", "succeeded", 1)],
)
def test_a_signal_wakes_only_a_run_that_is_parked(store, before, after, unannounced):
    set_states(store, before)

    signal(store)

    assert (jobs(store)[PARENT][0], len([*messages.find_unannounced(store)])) == (
        after,
        unannounced,
    )


def test_a_signal_does_not_send_a_ready_run_to_the_back_of_the_line(store):
    before = store.read("SELECT run_at FROM {jobs}")

    signal(store)

    assert store.read("SELECT run_at FROM {jobs}") == before
    assert jobs(store) == {PARENT: ("ready", -5)}


def test_many_signals_are_announced_and_expired_in_batches(store):
    add = messages.send_signal("workflow:trip:never", "paid", None, None, "1", may_lock=False)
    store.batch(add.statements[:1] * 201)

    first, second = messages.find_unannounced(store)
    messages.announce(first).run(store)

    assert (first, [*messages.find_unannounced(store)]) == (second, [])
    assert (messages.drop_expired(store), rows_left(store)["messages"]) == (False, 201)
    age = {"age": messages.EARLY_SIGNAL_RETENTION}
    store.execute("UPDATE {messages} SET sent_at = sent_at - :age", age)
    assert (messages.drop_expired(store), rows_left(store)["messages"]) == (True, 1)
    assert (messages.drop_expired(store), rows_left(store).get("messages")) == (False, None)
