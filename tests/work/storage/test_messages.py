"""Which messages a run reads, which runs they wake, and when a signal is dropped."""

import pytest

from seawall.core.durations import DAY
from seawall.work.storage import messages, run_search, runs
from tests.work.storage.tables import NOW

WEEK_AGO = NOW - 7 * DAY


def signal(key=None, may_lock=True):
    return messages.send_signal("a", "paid", key, None, "1", may_lock=may_lock)


def test_only_the_untaken_messages_of_the_named_runs_are_read_and_counted(db):
    db.run("a", length=4)
    db.run("b")
    db.message("b", data="b")
    db.message("a", data="first", sent_at=1)
    db.message("a", "report", data="r")
    db.message("a", name="sent", data="last", sent_at=2, sender="ann")
    for job in ("a", "all taken"):
        db.message(job, taken_at=1)
    db.message("other", data="o")

    read = db.do(messages.read(["b", "a"], 10))

    assert [each.data for each in read] == ["first", "r", "last", None]
    assert db.do(messages.waiting(["a", "all taken"])) == {"a"}
    assert db.do(run_search.untaken_signals, "a", 1) == [("sent", 2, "ann", "last", 2)]
    db.message("a")
    assert db.do(messages.lock_for_signal("a", "paid")) == (4, 2)


def test_a_key_belongs_to_one_signal_name_of_one_run(db):
    db.run("bystander")
    db.message("other", key="k")
    db.message("a", name="sent", key="k")
    db.message("a", key="other")

    assert [db.do(signal("k")) for _ in range(2)] == [(True, False, None), (False, True, None)]
    assert list(db.do(messages.find_unannounced)) == [{"a"}]


def test_a_run_receives_a_thousand_signals(db):
    db.repeat("messages", 999, job="'a'", kind="'signal'", name="'n'", sent_at=1)
    db.message("a", "report")
    db.message("other")

    assert [db.do(signal("k"))[:2], db.do(signal("j"))[:2]] == [(True, False), (False, False)]


@pytest.mark.parametrize(
    ("state", "rank", "change"),
    [
        ("delayed", -9, {"state": "ready", "rank": -5, "run_at": NOW}),
        ("dead", -5, {"state": "ready", "run_at": NOW, "finished_at": None}),
        ("ready", -4, {"rank": -5}),
        ("ready", -6, None),
        ("running", 0, None),
    ],
)
def test_a_signal_wakes_and_announces_only_its_own_run(db, state, rank, change):
    db.run("ended", "succeeded")
    for id in ("bystander", "a"):
        db.run(id, state, {"priority": 4, "rank": rank})
    db.message("bystander", announced=0)

    assert db.changes(signal()) == ({"a": change} if change else {})
    assert db.rows("messages", "job, announced") == [("a", 1), ("bystander", 0)]


def test_announcing_wakes_the_parked_runs_that_have_messages_and_reports_claimed_ones(db):
    for id in ("parked", "bystander", "all taken"):
        db.run(id, "delayed")
    db.run("claimed", "running")
    db.run("claimed and told", "running")
    for job in ("parked", "bystander", "claimed", "not started"):
        db.message(job, announced=0)
    db.message("all taken", taken_at=1)
    db.message("claimed and told")
    assert list(db.do(messages.find_unannounced)) == [
        {"parked", "bystander", "claimed", "not started"}
    ]

    jobs = ["parked", "claimed", "not started", "all taken", "claimed and told"]
    changes = db.changes(messages.announce(jobs))

    assert changes == {"parked": {"state": "ready", "rank": -1, "run_at": NOW}}
    assert db.result == {"claimed"}
    told = db.store.read("SELECT job FROM {messages} WHERE announced = 1 ORDER BY job")
    assert told == [("all taken",), ("claimed and told",), ("not started",), ("parked",)]


@pytest.mark.parametrize(("count", "sizes", "reads"), [(199, [199], 1), (201, [200, 1], 2)])
def test_unannounced_messages_are_found_200_at_a_time(db, monkeypatch, count, sizes, reads):
    db.repeat("messages", count, job="-n", kind="'signal'", name="'n'", sent_at=1, announced=0)
    sent, read = [], db.store.read
    monkeypatch.setattr(db.store, "read", lambda *a, **k: sent.append(a) or read(*a, **k))

    assert ([len(jobs) for jobs in db.do(messages.find_unannounced)], len(sent)) == (sizes, reads)


@pytest.fixture
def aging(db):
    """Only the first two messages have expired."""
    db.run("started")
    for job in ("a", "b", "started"):
        db.message(job, sent_at=WEEK_AGO)
    db.message("a", sent_at=WEEK_AGO + 1)
    db.message("a", sent_at=WEEK_AGO, taken_at=1)
    db.message("a", "report", sent_at=WEEK_AGO)
    return db


def test_a_signal_waits_seven_days_for_its_run_to_start(aging):
    assert aging.changes(messages.drop_expired, table="messages") == {1: None, 2: None}

    sent = aging.writes()
    assert (aging.do(messages.drop_expired), sent) == (False, [])


@pytest.mark.parametrize(("job", "dropped"), [("a", {1: None}), ("started", {})])
def test_a_new_run_does_not_get_a_signal_that_has_expired(aging, job, dropped):
    start = runs.start(job, "w", "p", "[]", runs.NewStart({}, 0, 0, "", True, None))

    assert aging.changes(start, table="messages") == dropped
