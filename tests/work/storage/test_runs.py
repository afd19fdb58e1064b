"""Which writes to a run are accepted, and what they do to its journal, job and children."""

import pytest

from seawall.core.audit import Actor, NewEntry
from seawall.core.durations import SECOND
from seawall.work.jobs.schema import FRONT
from seawall.work.storage import runs
from seawall.work.storage.messages import NewMessage
from seawall.work.storage.runs import CHECKPOINT, Append, JobUpdate, NewRun, NewStart, RunRow
from tests.work.storage.tables import NOW, RUNS, TERM


def append(job="a", status="running", base=1, **more):
    return Append(RunRow(job, base, 1, base + 2, status, 7, None, None, None), "[1]", **more)


def start(tags=(), delay=0, partition="", deadline=None):
    return runs.start(
        "a", "w", "p", "[0]", NewStart(dict(tags), delay, 3, partition, True, deadline)
    )


def test_a_run_is_started_once_with_its_job_journal_and_tags(db):
    db.run("bystander")
    db.page("bystander", 0)

    added = db.changes(start({"k": "v"}, delay=5, partition="x", deadline=20))

    times = {"enqueued_at": NOW, "run_at": NOW + 5, "expires_at": NOW + 25}
    place = {"rank": -6, "priority": 6, "partition_key": "x", "partition_position": NOW}
    assert added == {"a": {"queue": RUNS, "task": "p", "state": "delayed", **times, **place}}
    assert db.result
    db.page("a", 1)
    assert (db.changes(start({"k": "other"})), db.result) == ({}, False)
    assert db.rows("run_tags") == [("w", "k", "v", NOW, "a")]
    assert db.do(runs.first_page("a")) == [("[0]",)]
    assert db.do(runs.lengths(["a", "gone"])) == {"a": 1, "gone": None}
    assert [db.do(runs.status, job, SECOND) for job in ("a", "gone")] == ["pending", None]


def test_a_run_in_no_partition_is_ready_and_its_job_has_no_deadline(db):
    db.do(start(deadline=20))

    assert db.rows("jobs", "state, expires_at") == [("ready", None)]


@pytest.mark.parametrize(
    ("first", "max_bytes", "pages"),
    [
        (CHECKPOINT, 9, [(CHECKPOINT, "state"), (2, "cc"), (3, "dd")]),
        (CHECKPOINT, 8, [(CHECKPOINT, "state"), (2, "cc"), (3, None)]),
        (0, 1, [(0, "aa"), (1, None), (2, None), (3, None)]),
        (3, 9, [(3, "dd")]),
    ],
)
def test_a_read_begins_at_a_page_or_the_checkpoint_and_is_bounded(db, first, max_bytes, pages):
    for job in ("a bystander", "run"):
        db.page(job, CHECKPOINT, "state", at=2 + (job != "run"))
        for base, letter in enumerate("abcd" if job == "run" else "wxyz"):
            db.page(job, base, letter * 2)

    found = db.do(runs.read([("run", first)], max_bytes))

    assert [(page.base, page.text) for page in found] == pages


def test_a_page_tells_the_time_and_the_claim_that_holds_its_run(db):
    for job, state, fence in (("a", "running", 4), ("b", "delayed", 5)):
        db.run(job, state, {"fence": fence})
        db.page(job, 0, job, at=8)

    found = db.do(runs.read([("b", CHECKPOINT), ("a", CHECKPOINT)], 9))

    assert found == [("a", 0, 8, NOW, 4, "a"), ("b", 0, 8, NOW, None, "b")]


def test_a_scheduler_writes_only_under_its_claim_and_at_the_journals_end(db):
    for job in ("a", "bystander"):
        db.run(job, "running")
    db.run("longer", "running", length=2)
    db.run("taken over", "running", {"fence": 2})
    db.run("recovered", "ready", {"fence": 1})
    db.page("a", CHECKPOINT, "old")
    writes = [
        append(job, checkpoint="new", move=JobUpdate(job, "dead", None, 0, 0))
        for job in ("a", "longer", "taken over", "recovered")
    ]

    assert db.changes(runs.append_claimed(writes)).keys() == db.result.accepted == {"a"}
    assert db.rows("journal") == [("a", CHECKPOINT, 3, "new"), ("a", 1, 7, "[1]")]
    assert db.rows("runs", "length, updated_at") == [(1, 2)] * 3 + [(2, 2), (3, 7)]


def test_a_write_with_no_entries_adds_no_page_and_a_plain_one_is_two_statements(db):
    db.run("a", "running")
    write = runs.append_claimed([append()._replace(entries=None)])

    assert (db.do(write).accepted, db.rows("journal"), len(write.statements)) == ({"a"}, [], 2)


@pytest.mark.parametrize(
    ("status", "before", "ended_at"),
    [
        ("completed", {}, NOW),
        ("compensated", {"ended_at": 5}, 5),
        ("completed", {"parent": "p"}, None),
        ("compensating", {"ended_at": 5}, None),
    ],
)
def test_retention_begins_when_a_run_with_no_parent_first_ends(db, status, before, ended_at):
    db.run("a", **before)

    db.do(runs.append_from_outside(append(status=status), wake=False))

    assert db.rows("runs", "ended_at") == [ended_at]


@pytest.mark.parametrize(
    ("status", "move", "change"),
    [
        ("pending", ("delayed", 99, 1), {"run_at": 99}),
        ("running", ("delayed", None, 0), {"worker": None, "expires_at": None}),
        ("completed", ("succeeded", None, 1), {"finished_at": NOW, "expires_at": None}),
    ],
)
def test_a_run_that_has_moved_goes_ahead_of_the_new_runs_of_its_priority(db, status, move, change):
    db.run("a", "running", {"priority": 4, "expires_at": NOW + 9})
    db.run("bystander", "running", status="pending")
    write = append(status=status, move=JobUpdate("a", *move, 6))

    changes = db.changes(runs.append_claimed([write]))

    assert changes == {"a": {"state": move[0], "rank": -5, "lease_until": NOW + 6} | change}


@pytest.mark.parametrize("term", [None, TERM, (TERM[0], 0)], ids=["stand-in", "leader", "deposed"])
def test_the_supervisor_takes_back_only_a_claim_that_is_expired_or_overdue(db, term):
    db.elect()
    db.run("expired", "running", {"lease_until": NOW, "priority": 2_000_000})
    db.run("overdue", "running", due=NOW)
    db.run("in time", "running", due=NOW + 1)
    db.run("locked", "running", due=NOW)
    db.run("recovered", "ready", {"fence": 1, "lease_until": NOW})
    db.add("lease_extensions", job="locked", claim=1, added_at=NOW, valid_until=NOW + 1)
    writes = [append(job) for job in db.rows("runs", "job")]
    db.run("bystander", "running", due=NOW)

    changes = db.changes(runs.append_and_requeue(writes, term))

    ready = {"state": "ready", "worker": None}
    taken = {"expired": ready | {"rank": -2_000_001}, "overdue": ready | {"rank": FRONT}}
    assert changes == (taken if term in (None, TERM) else {})


WOKEN = {"state": "ready", "rank": -5, "run_at": NOW}
LEFT = {"partition_key": "", "expires_at": None}


@pytest.mark.parametrize(
    ("state", "fence", "status", "change"),
    [
        ("delayed", 0, "running", WOKEN),
        ("delayed", 0, "compensating", WOKEN | LEFT),
        ("delayed", 1, "compensating", WOKEN),
        ("ready", 0, "compensating", LEFT),
        ("running", 1, "running", None),
    ],
)
def test_a_write_from_outside_wakes_a_parked_run(db, state, fence, status, change):
    job = {"fence": fence, "priority": 4, "partition_key": "p", "expires_at": NOW + 9}
    for id in ("a", "bystander"):
        db.run(id, state, job)
    entry = NewEntry(Actor.checked("ann", None), "cancel", "run", "w", "a")

    def write(base, wake):
        operation = runs.append_from_outside(append("a", status, base), wake, entry)
        return db.changes(operation), db.result, len(db.rows("audit"))

    assert write(0, True) == ({}, False, 0)
    assert write(1, False) == ({}, True, 1)
    assert write(3, True) == ({"a": change} if change else {}, True, 2)


def test_a_write_counts_only_its_runs_untaken_signals_and_commands(db):
    db.run("a", "running")
    for kind in ("signal", "command", "report"):
        db.message("a", kind)
    db.message("a", taken_at=1)
    db.message("other")

    accepted = [db.do(runs.append_claimed([append(seen=n)])).accepted for n in (1, 3, 2)]

    assert accepted == [set(), set(), {"a"}]


def test_a_taken_signal_keeps_its_row_without_its_data_and_other_messages_are_deleted(db):
    db.run("a", "running")
    for kind in ("signal", "report", "signal", "report"):
        db.message("a", kind, data="1", announced=0)

    changes = db.changes(runs.append_claimed([append(taken=[1, 2])]), table="messages")

    assert changes == {1: {"taken_at": NOW, "announced": 1, "data": None}, 2: None}


@pytest.mark.parametrize(("seen", "state"), [(0, "ready"), (None, "delayed")])
def test_a_run_that_takes_messages_is_not_parked_with_a_report_to_take(db, seen, state):
    db.run("a", "running")
    db.message("a", "report")

    db.do(runs.append_claimed([append(seen=seen, move=JobUpdate("a", "delayed", 99, 0, 0))]))

    assert db.rows("jobs", "state, rank") == [(state, 0 if state == "ready" else -1)]


def test_messages_are_sent_in_order_and_one_urgent_message_is_enough(db):
    db.run("a", "running")
    db.run("b", "delayed")
    db.run("c", "delayed")
    sent = [NewMessage(to, "command", n, "a", "1", n == "z") for to, n in ("bz", "by", "cx", "?w")]

    changes = db.changes(runs.append_claimed([append(messages=sent)]))

    assert changes == {
        "b": {"state": "ready", "rank": -1, "run_at": NOW},
        "c": {"state": "ready", "run_at": NOW},
    }
    assert db.result.unannounced == set()
    assert db.rows("messages", "position, name, announced") == [
        (1, "z", 1),
        (2, "y", 1),
        (3, "x", 1),
    ]


def test_children_start_in_order_with_their_parents_priority(db):
    db.run("bystander")
    db.run("a", "running", {"priority": 4})
    children = [NewRun(f"c{n}", "kid", "workflow:kid", "k", "[0]", "a", "s", n) for n in range(2)]

    changes = db.changes(runs.append_claimed([append(children=children)]))

    job = {"queue": "workflow:kid", "task": "k", "state": "ready", "rank": -4, "priority": 4}
    assert changes == {f"c{n}": job | {"run_at": NOW + n, "enqueued_at": NOW} for n in range(2)}
    assert db.rows("runs", "job, status, length, started_at, parent, item")[2:] == [
        ("c0", "pending", 1, NOW, "a", 0),
        ("c1", "pending", 1, NOW + 1000, "a", 1),
    ]
    assert db.rows("journal")[1:] == [("c0", 0, NOW, "[0]"), ("c1", 0, NOW, "[0]")]


def test_only_a_run_that_may_be_parked_or_may_get_a_signal_costs_more_statements():
    def statements(state, **more):
        write = append(seen=0, move=JobUpdate("a", state, None, 0, 0), **more)
        return len(runs.append_claimed([write]).statements)

    least = statements("running", takes_signals=False)
    assert (statements("running"), statements("delayed")) == (least + 1, least + 2)
