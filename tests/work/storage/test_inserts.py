"""The rows that an enqueue writes, with keys, debounces, a leader's term and `max_depth`."""

import pytest

from seawall.core.durations import MILLISECOND
from seawall.work.jobs.new_job import NewJob
from seawall.work.storage import inserts
from tests.work.storage.tables import NOW, STATES, TERM

STORED = {"queue": "q", "task": "t", "state": "ready", "run_at": NOW, "enqueued_at": NOW}
DEBOUNCED = {"debounce_key": "k", "delay": 5}
ENDED_TERM = (TERM[0], TERM[1] - 1)


def new(id="new", **options):
    return NewJob(id, "t", "", None, None, 0, 0, None)._replace(**options)


def add(*jobs, **options):
    return inserts.add("q", jobs, **options)


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ({"at": NOW}, {}),
        ({"delay": 1}, {"state": "delayed", "run_at": NOW + 1}),
        ({"at": NOW + 1}, {"state": "delayed", "run_at": NOW + 1}),
        ({"priority": 3, "expires": 9}, {"priority": 3, "rank": -3, "expires_at": NOW + 9}),
        ({"partition": "p"}, {"partition_key": "p", "partition_position": NOW}),
        (
            DEBOUNCED,
            {
                "state": "delayed",
                "run_at": NOW + 5,
                "debounce_key": "k",
                "debounce_until": NOW + 50,
            },
        ),
    ],
)
def test_each_option_is_stored(db, options, columns):
    assert db.changes(add(new(**options))) == {"new": STORED | columns}
    assert db.result == (["new"], frozenset(), False, False)


@pytest.mark.parametrize(("ordered", "first"), [(False, NOW), (True, NOW + 8)])
def test_a_batch_keeps_its_order_and_in_an_ordered_queue_joins_the_end(db, ordered, first):
    db.job("old", partition_key="p", partition_position=NOW + 7)

    options = {"ordered": True} if ordered else {}
    db.do(add(new("a", partition="p"), new("b", partition="p"), **options))

    rows = db.rows("jobs", "id, run_at, partition_position")
    assert rows[:2] == [("a", NOW, first), ("b", NOW + 1, first + 1)]


def test_a_job_with_no_conditions_costs_one_statement_that_returns_nothing(db):
    assert db.store.batch(add(new()).statements) == [[]]


@pytest.mark.parametrize("state", [state for state in STATES if state != "dead"])
def test_a_key_is_held_in_its_queue_and_task_unless_its_job_was_cancelled_or_expired(db, state):
    for column in ("queue", "task", "key"):
        db.job(column, "dead", **{"key": "k", column: "a"})
    db.job("old", state, key="k")
    is_free = state in ("cancelled", "expired")

    assert db.changes(add(new(key="k"))) == ({"new": STORED | {"key": "k"}} if is_free else {})
    assert db.result == (["new" if is_free else "old"], frozenset(), False, False)


def test_a_dead_job_starts_afresh_with_the_values_of_the_job_that_has_its_key(db):
    spent = dict.fromkeys(("attempts", "transient_failures", "deferrals"), 5)
    cleared = {"worker": "me", "retry_until": 1, "progress": "1", "finished_at": 1}
    for id in ("old", "other"):
        db.job(id, "dead", key=id, **spent, **cleared)
    db.job("bystander", "dead", key="bystander")
    given = {"priority": 3, "payload": "[]", "metadata": "{}"}

    changes = db.changes(add(new(key="other"), new(key="old", delay=4, expires=9, **given)))

    times = {"run_at": NOW + 5, "enqueued_at": NOW, "expires_at": NOW + 9}
    reset = dict.fromkeys(spent, 0) | dict.fromkeys(cleared)
    assert changes.keys() == db.result.revived == {"old", "other"}
    assert changes["old"] == {"state": "delayed", "rank": -3, **given, **times, **reset}


@pytest.mark.parametrize(
    ("until", "change"),
    [
        (NOW + 9, {"state": "delayed", "run_at": NOW + 5}),
        (NOW + 1, {"state": "delayed", "run_at": NOW + 1}),
        (NOW, {"run_at": NOW}),
    ],
)
def test_a_debounce_replaces_the_values_of_the_job_that_has_not_started(db, until, change):
    for column, value in {"queue": "a", "task": "a", "debounce_key": "a", "fence": 1}.items():
        db.job(column, **{"debounce_key": "k", column: value})
    db.job("cancelled", "cancelled", debounce_key="k")
    db.job("old", debounce_key="k", debounce_until=until, awaited="none")
    given = {"priority": 3, "payload": "[]", "metadata": "{}"}

    changes = db.changes(add(new(expires=9, **DEBOUNCED, **given)))

    rest = {"rank": -3, "expires_at": NOW + 9, "awaited": None, "replacements": 1}
    assert (changes, db.result.ids) == ({"old": change | given | rest}, ["old"])


def test_each_debounced_job_of_a_batch_gets_its_own_last_values(db):
    for key in "ab":
        db.job(key, debounce_key=key, debounce_until=NOW)

    result = db.do(add(*(new(id, debounce_key=id[0], payload=id) for id in ("a1", "b1", "a2"))))

    assert result.ids == ["a", "b", "a"]
    assert db.rows("jobs", "id, payload") == [("a", "a2"), ("b", "b1")]


@pytest.mark.parametrize("limit", [{"term": ENDED_TERM}, {"max_depth": 3}], ids=["term", "depth"])
def test_a_rejected_batch_changes_no_job(db, limit):
    db.elect()
    db.job("dead", "dead", key="k")
    db.job("waiting", debounce_key="k", debounce_until=NOW)

    assert db.changes(add(new("a", key="k"), new("b", **DEBOUNCED), new("c"), **limit)) == {}
    assert db.result == ([None] * 3, frozenset(), "max_depth" in limit, "term" in limit)
    assert db.changes(add(new("a"), new("b"), new("c"), **limit)) == {}
    assert db.result.ids == [None] * 3


def test_a_batch_that_just_fits_is_stored_under_a_current_term(db):
    db.elect()
    db.job("dead", "dead", key="k")
    db.job("waiting", debounce_key="k", debounce_until=NOW)

    result = db.do(add(new("a", key="k"), new("b", **DEBOUNCED), new("c"), max_depth=4, term=TERM))

    assert result == (["dead", "waiting", "c"], {"dead"}, False, False)
    assert db.rows("jobs", "id") == ["c", "dead", "waiting"]


@pytest.mark.parametrize("key", [None, "k"])
def test_the_depth_counts_the_unfinished_jobs_of_its_own_queue(db, key):
    for state in STATES:
        db.job(state, state)
        db.crowd(2, state, queue="'r'")
    for name, held in (("a", 0), ("r", 9)):
        db.add("queue_depths", name=name, held=held, recount_at=0)

    assert db.changes(add(new(key=key), max_depth=3)) == {}
    assert db.changes(add(new(key=key), max_depth=4)).keys() == {"new"}
    assert db.rows("queue_depths") == [("a", 0, 0), ("q", 4, NOW), ("r", 9, 0)]


@pytest.mark.parametrize(
    ("before", "after", "full"),
    [
        ((2999, 0), (3000, 0), False),
        ((3000, NOW + 1), (3000, NOW + 1), True),
        ((3000, NOW), (1, NOW + 6 * MILLISECOND), False),
    ],
)
def test_a_deep_queue_is_counted_only_when_it_seems_full_and_not_often(db, before, after, full):
    db.add("queue_depths", name="q", held=before[0], recount_at=before[1])

    assert db.do(add(new(), max_depth=3000)).full is full
    assert db.rows("queue_depths", "held, recount_at") == [after]


def test_room_is_promised_only_if_there_is_some_and_old_promises_are_forgotten(db):
    """On SQLite, every other transaction has ended."""
    for queue in "qr":
        db.add("queue_promises", queue=queue, xid="old", jobs=5)

    assert db.do(inserts.reserve("q", 2, 2, "x"))
    assert db.rows("queue_promises") == [("q", "x", 2), ("r", "old", 5)]
    assert not db.do(inserts.reserve("q", 3, 2, "y"))
    assert db.rows("queue_promises") == [("r", "old", 5)]


def test_dead_jobs_that_are_promised_to_run_again_make_the_next_producer_count(db):
    db.add("queue_depths", name="q", held=0, recount_at=NOW + 1)
    for queue in "qr":
        db.job(queue, queue=queue)
        db.do(inserts.promise(queue, 2, "x"))
        db.do(inserts.add(queue, [new(f"new {queue}")], max_depth=9))

    assert db.rows("queue_promises") == [("q", "x", 2), ("r", "x", 2)]
    assert db.rows("queue_depths", "held") == [2, 2]


@pytest.mark.parametrize(("keys", "replaced"), [("a", True), ("ab", False)])
def test_a_full_queue_takes_new_values_only_for_a_single_debounced_job(db, keys, replaced):
    for key in "ab":
        db.job(key, debounce_key=key, debounce_until=NOW)

    changes = db.changes(add(*(new(f"new {key}", debounce_key=key) for key in keys), max_depth=2))

    assert changes.keys() == ({"a"} if replaced else set())


@pytest.mark.parametrize(
    ("keys", "max_depth", "locks"), [("a", None, False), ("ab", None, True), ("a", 9, True)]
)
def test_a_debounce_first_locks_its_jobs_only_if_it_needs_another_lock(keys, max_depth, locks):
    operation = add(*(new(key, debounce_key=key) for key in keys), max_depth=max_depth)

    assert ("{for_update}" in operation.statements[0][0]) is locks
