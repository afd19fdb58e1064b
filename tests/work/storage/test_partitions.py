"""When a partition gets a turn, loses it, and has its jobs claimed."""

import pytest

from seawall.core.durations import MILLISECOND
from seawall.work.jobs.claims import PartitionLimits
from seawall.work.storage import claims, partitions
from seawall.work.storage.claims import Subscription
from tests.work.storage.tables import NOW, RUNS

END_OF_LINE = NOW + MILLISECOND
PLAIN, CAPPED, ORDERED = PartitionLimits(), PartitionLimits(2), PartitionLimits(1, True)


@pytest.fixture
def line(db):
    """Another queue has the same partitions, and a turn that is earlier than any of `q`."""
    db.do(claims.register(["a", "q", RUNS]))
    for name in "ab":
        db.job(f"other {name}", queue="a", partition_key=name, run_at=1)
        db.add("partitions", queue="a", name=name, source=-1, turn_at=END_OF_LINE, is_locked=1)
    return db


def add(db, id, state="ready", **columns):
    """Adds the job `a3` to the partition `a`, at position 3."""
    db.job(id, state, **{"partition_key": id[0], "partition_position": int(id[1])} | columns)


def mine(limits=PLAIN, queue="q", max_running=None):
    return Subscription(queue, ["t", "u"], "me", 7, max_running, limits)


def claim(db, wanted=9, limits=PLAIN, depth=9, **settings):
    result = db.do(partitions.claim("sqlite", mine(limits, **settings), wanted, 0, depth))
    return sorted(each.id for each in result.claims), result.turns, result.deleted


def turns(db, column="name"):
    rows = db.rows("partitions", f"queue, name, {column}")
    return [value for queue, name, value in rows if queue == "q" and name]


def test_a_new_job_gives_its_partition_one_turn_and_only_if_it_is_ready(line):
    for id, state, run_at in (("a1", "ready", 5), ("a2", "ready", 4), ("b1", "delayed", 3)):
        add(line, id, state, run_at=run_at)
    line.job("none", queue="unregistered")

    assert (turns(line), turns(line, "turn_at"), turns(line, "is_locked")) == (["a"], [5], [0])
    assert "unregistered" not in line.rows("partitions", "queue")


@pytest.mark.parametrize(
    ("before", "after", "turn_at"),
    [
        ("running", "ready", NOW - 100),
        ("delayed", "cancelled", 0),
        ("dead", "delayed", 0),
        ("delayed", "deleted", 0),
        ("delayed", "delayed", None),
        ("running", "succeeded", None),
        ("running", "delayed", None),
        ("dead", "deleted", None),
    ],
)
def test_a_change_that_may_let_a_job_start_gives_its_partition_a_turn(db, before, after, turn_at):
    add(db, "a1", before)
    db.job("none", before)

    if after == "deleted":
        db.store.execute("DELETE FROM {jobs}")
    else:
        db.set("jobs", state=after)

    assert db.rows("partitions", "name, turn_at") == ([] if turn_at is None else [("a", turn_at)])


@pytest.mark.parametrize("last", ["ready", "delayed", None])
def test_only_a_new_or_a_revived_job_goes_to_the_end_of_its_partition(db, last):
    for id, state in (("a0", "dead"), ("a2", "dead"), ("a3", "running"), ("b9", "ready")):
        add(db, id, state, enqueued_at=0)
    for id in ("a5", "a4") if last else ():
        add(db, id, last)

    db.set("jobs", "id = 'a0'", state="ready", finished_at=None)
    db.set("jobs", "id = 'a2'", state="cancelled")
    db.set("jobs", "id = 'a3'", state="delayed")
    add(db, "a6", partition_position=None, enqueued_at=0)

    positions = dict(db.rows("jobs", "id, partition_position"))
    expected = [6, 2, 3, 7] if last else [1, 2, 3, 4]
    assert [positions[id] for id in ("a0", "a2", "a3", "a6")] == expected


def test_each_claim_moves_the_first_turns_to_the_end_even_within_one_instant(line):
    for id in ("a1", "a2", "b1", "b2"):
        add(line, id, run_at={"a": 20, "b": 10}[id[0]] + int(id[1]))

    assert [claim(line, 1) for _ in range(2)] == [(["b1"], 1, 0), (["a1"], 1, 0)]
    assert turns(line, "turn_at") == [END_OF_LINE + 1, END_OF_LINE]
    assert [claim(line, 1) for _ in range(3)] == [(["b2"], 1, 1), (["a2"], 1, 1), ([], 0, 0)]
    assert line.rows("served_queues", "last_turn") == [0, 0, END_OF_LINE + 4]
    assert line.rows("jobs", "id, partition_position")[:4] == [
        (it, 0) for it in ("a1", "a2", "b1", "b2")
    ]


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"wanted": 6}, [2, 2, 2]),
        ({"wanted": 7}, [2, 2, 3]),
        ({"wanted": 12, "depth": 1}, [1, 1, 4]),
        ({"wanted": 12, "limits": CAPPED}, [1, 2, 4]),
        ({"wanted": 12, "limits": CAPPED, "depth": 1}, [1, 1, 4]),
        ({"wanted": 12, "limits": ORDERED}, [0, 1, 4]),
        ({"wanted": 12, "max_running": 4}, [1, 1, 1]),
    ],
)
def test_a_claim_is_shared_evenly_within_its_limits(line, options, counts):
    add(line, "a0", "running")
    for n in range(1, 5):
        add(line, f"a{n}", task="tu"[n % 2])
        add(line, f"b{n}")
        add(line, f"-{n}", partition_key="")

    claimed = [id[0] for id in claim(line, **options)[0]]

    assert sorted(map(claimed.count, "ab-")) == counts


def test_a_partition_gets_no_more_than_its_share_when_another_has_less(line):
    for id in ("a1", "a2", "a3", "a4", "b1"):
        add(line, id, rank=-int(id[1]))

    assert claim(line, 4) == (["a3", "a4", "b1"], 2, 1)


@pytest.mark.parametrize(
    ("limits", "first", "expected"),
    [
        (PLAIN, {"expires_at": NOW + 1}, (["a1", "a2"], 1, 1)),
        (PLAIN, {"expires_at": NOW}, (["a2"], 1, 0)),
        (PLAIN, {"task": "other"}, (["a2"], 1, 0)),
        (PLAIN, {"state": "delayed"}, (["a2"], 1, 1)),
        (ORDERED, {"rank": 5, "expires_at": NOW + 1}, (["a1"], 1, 0)),
        (ORDERED, {"expires_at": NOW}, ([], 0, 0)),
        (ORDERED, {"task": "other"}, ([], 0, 0)),
        (ORDERED, {"state": "running"}, ([], 0, 0)),
        (ORDERED, {"state": "delayed"}, ([], 1, 1)),
        (ORDERED, {"state": "delayed", "partition_position": 2}, (["a2"], 1, 1)),
    ],
)
def test_a_first_job_that_cannot_start_holds_up_only_an_ordered_partition(
    line, limits, first, expected
):
    add(line, "a1", **first)
    add(line, "a2")

    assert line.do(partitions.has_turn(mine(limits))) is bool(expected[1])
    assert claim(line, limits=limits) == expected


def test_a_partition_with_only_the_jobs_of_other_workers_keeps_its_place(line):
    add(line, "a1", task="other")

    assert (line.do(partitions.has_turn(mine())), claim(line)) == (False, ([], 0, 0))


def test_a_delayed_job_does_not_cost_an_unordered_partition_its_turn(line):
    for id, state in (("a1", "delayed"), ("a2", "ready"), ("a3", "ready")):
        add(line, id, state)

    assert claim(line, 1) == (["a2"], 1, 0)


def test_a_repeated_turn_is_deleted_and_claims_nothing(line):
    for id in ("a1", "a2", "a3"):
        add(line, id)
    line.add("partitions", queue="q", name="a", source=1, turn_at=0)

    assert claim(line, 1) == ([], 1, 1)
    assert turns(line, "source") == [0]


@pytest.mark.parametrize(("held", "count"), [("a", 1), ("b", 2)])
def test_a_held_slot_counts_toward_the_cap_of_its_own_partition(line, held, count):
    for id in ("a1", "a2", "a3"):
        add(line, id, queue=RUNS)
    line.add("held_slots", queue=RUNS, partition_key=held, job="x", worker="", lease_until=NOW + 1)

    assert len(claim(line, limits=CAPPED, queue=RUNS)[0]) == count


def test_a_postponed_partition_has_no_turn_until_its_wait_is_over(line, clock):
    add(line, "a1")
    add(line, "b1", task="other")
    line.set("partitions", is_locked=1)

    changes = line.changes(partitions.postpone("q", {"a": MILLISECOND}), table="partitions")

    assert list(changes.values()) == [{"turn_at": END_OF_LINE + MILLISECOND, "is_locked": 0}]
    assert not line.do(partitions.has_turn(mine()))
    clock.advance("1ms")
    assert line.do(partitions.has_turn(mine()))


def test_each_partition_is_postponed_by_its_own_wait(line):
    for id in ("a1", "b1"):
        add(line, id)

    line.do(partitions.postpone("q", {"a": 1, "b": 2}))

    assert turns(line, "turn_at") == [END_OF_LINE + 1, END_OF_LINE + 2]


def test_tidying_deletes_only_stale_turns_among_the_first(line):
    for turn_at, name in enumerate("bcd", 2):
        line.add("partitions", queue="q", name=name, source=0, turn_at=turn_at)
    add(line, "a1", run_at=1)

    assert line.do(partitions.delete_stale_turns(mine(), 4)) == 2
    assert (turns(line), turns(line, "turn_at")) == (["a", "d"], [1, 4])
