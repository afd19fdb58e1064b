"""Which jobs a worker finds, claims, renews and completes, and which it leaves alone."""

import pytest

from seawall.core.durations import SECOND
from seawall.work.jobs.claims import Claim, JobResult
from seawall.work.jobs.schema import FRONT
from seawall.work.storage import claims, held_slots, locks
from seawall.work.storage.claims import QueueRange, Subscription
from tests.work.storage.tables import NOW, RUNS, STATES

MINE = Subscription("q", ["t", "u"], "me", 7)


def claimed(db, wanted=9, **settings):
    return [each.id for each in db.do(claims.claim(MINE._replace(**settings), wanted, 0))]


def held(id, fence=1, trusted_until=0):
    return Claim(id, fence, 1, "t", None, None, None, False, trusted_until)


@pytest.fixture
def local_clock(clock, monkeypatch):
    for module in (claims, locks):
        monkeypatch.setattr(module, "SYSTEM_CLOCK", clock)


def test_registering_gives_each_queue_one_turn_for_its_jobs_with_no_partition(db):
    db.add("partitions", queue="b", name="p", source=0, turn_at=5)
    db.do(claims.register(["a"]))

    assert db.do(claims.register(["b", "c", "a"])) == ("a", "c")
    assert db.rows("served_queues", "name") == ["a", "b", "c"]
    turns = [("a", "", 0, 0), ("b", "", 0, 0), ("b", "p", 0, 5), ("c", "", 0, 0)]
    assert db.rows("partitions", "queue, name, source, turn_at") == turns


def test_ready_jobs_are_found_in_the_workers_unpaused_queues(db):
    for queue in "abcde":
        db.job(queue, queue=queue)
    db.add("queues", name="b", paused=0)
    db.add("queues", name="c", paused=1)
    db.crowd(3, queue="'b'", task="'many'")
    db.job("partitioned", queue="b", task="u", partition_key="p")
    db.job("running", "running", queue="b", partition_key="p")
    db.crowd(2, "running", queue="'d'", task="'u'")

    def backlogs(first, last, count_running):
        return db.do(claims.find_waiting(QueueRange(first, last), 2, count_running)).backlogs

    in_b = [("b", "many", 2, 1, None), ("b", "t", 1, 1, None), ("b", "u", 0, 1, 1)]
    assert backlogs("b", "d", True) == [*in_b, ("d", "t", 1, 2, None)]
    assert backlogs("d", "d", False) == [("d", "t", 1, 0, None)]
    assert backlogs("cc", "cd", False) == []


def test_a_queue_is_due_from_the_moment_of_its_first_delayed_job(db):
    for queue in "abde":
        db.job(queue, "delayed", queue=queue, run_at=NOW)
    for queue in "bc":
        db.job(f"later {queue}", "delayed", queue=queue, run_at=NOW + 1)
    db.job("ready", queue="c")

    assert db.do(claims.find_waiting(QueueRange("b", "d"), 1, False)).due == ["b", "d"]


def test_only_the_due_jobs_of_the_queue_become_ready(db):
    db.job("due", "delayed", run_at=NOW, awaited="others")
    db.job("early", "delayed", run_at=NOW + 1)
    db.job("elsewhere", "delayed", queue="r")
    db.job("running", "running")

    assert db.changes(claims.promote("q")) == {"due": {"state": "ready"}}


def test_a_thousand_jobs_become_ready_at_a_time_and_the_oldest_first(db):
    db.crowd(1001, "delayed", run_at="2000 - n")

    db.do(claims.promote("q"))

    assert db.store.read("SELECT id FROM {jobs} WHERE state = 'delayed'") == [("delayed1",)]


IN_P = {"partition_key": "p", "partition_position": 5}


@pytest.mark.parametrize(
    ("earlier", "later", "wait"),
    [
        ({}, {}, 1),
        ({"state": "delayed", "run_at": NOW + 30 * SECOND}, {}, 30),
        ({"state": "delayed", "run_at": NOW + 90 * SECOND}, {}, 60),
        ({"state": "dead"}, {}, None),
        ({"debounce_key": "other"}, {}, None),
        ({"queue": "other"}, {}, None),
        ({"task": "other"}, {}, None),
        ({}, {"fence": 1}, None),
        ({"partition_position": 6}, {"partition_position": 5}, 1),
        (IN_P, IN_P, 1),
        (IN_P | {"partition_position": 6}, IN_P, None),
        ({"partition_key": "other", "partition_position": 6}, IN_P, 1),
    ],
)
def test_a_new_debounced_job_waits_while_an_earlier_one_is_ahead_of_it(db, earlier, later, wait):
    db.job("earlier", **{"state": "running", "fence": 1, "debounce_key": "k"} | earlier)
    db.job("later", "delayed", debounce_key="k", **later)

    change = {"run_at": NOW + wait * SECOND, "awaited": "none"} if wait else {"state": "ready"}
    assert db.changes(claims.promote("q")) == {"later": change}


def test_the_end_of_a_debounced_job_releases_only_the_job_that_waited_for_it(db):
    waits = {"state": "delayed", "debounce_key": "k", "awaited": "none", "run_at": NOW + 9}
    for column, value in {"queue": "a", "task": "a", "debounce_key": "a", "fence": 1}.items():
        db.job(column, **waits | {column: value})
    db.job("cancelled", **waits | {"state": "cancelled"})
    db.job("within its own wait", **waits | {"debounce_key": "j", "awaited": None})
    release = claims.release_debounced("q", [("t", "k"), ("t", "j")])
    assert db.changes(release) == {}

    db.job("waiting", **waits)
    assert db.changes(release) == {"waiting": {"run_at": NOW}}


def test_a_claim_takes_only_the_workers_own_ready_jobs(db):
    for state in STATES:
        db.job(state, state, fence=3, attempts=1, expires_at=NOW + 1)
    others = {"queue": "r", "task": "v", "partition_key": "p", "expires_at": NOW}
    for column, value in others.items():
        db.job(column, **{column: value})
    db.add("queues", name="r", paused=1)
    db.add("queues", name="q", paused=0)

    taken = {"state": "running", "fence": 4, "attempts": 2, "worker": "me", "lease_until": NOW + 7}
    assert db.changes(claims.claim(MINE, 9, 0)) == {"ready": taken}
    assert claimed(db, queue="r") == []


def test_jobs_of_all_tasks_are_claimed_by_rank_and_then_by_time(db):
    for id, task, rank, run_at in [
        ("a", "t", 0, 9),
        ("b", "u", 0, 2),
        ("c", "t", 0, 1),
        ("d", "u", -1, 8),
        ("e", "t", -1, 9),
    ]:
        db.job(id, task=task, rank=rank, run_at=run_at)

    assert (claimed(db, 4), claimed(db)) == (["d", "e", "c", "b"], ["a"])


@pytest.mark.parametrize(("limit", "wanted", "count"), [(1, 3, 0), (2, 3, 0), (4, 3, 2), (9, 1, 1)])
def test_max_running_counts_the_running_jobs_of_its_queue(db, limit, wanted, count):
    db.crowd(3)
    db.crowd(2, "running")
    db.job("elsewhere", "running", queue="r")

    assert len(claimed(db, wanted, max_running=limit)) == count


def test_a_claim_carries_its_job_and_arguments_up_to_a_size(db, local_clock):
    counts = {"fence": 4, "attempts": 1, "transient_failures": 6, "deferrals": 8}
    tick = {"scheduled_for": 11, "retry_until": NOW + 12}
    db.job("a", rank=FRONT, key="k", metadata="m", payload="é1", **counts, **tick)
    db.job("b", debounce_key="d", payload="é12")
    db.job("c", run_at=NOW)

    first, second, third = db.do(claims.claim(MINE, 3, 3))

    expected = Claim("a", 5, 2, "t", "k", "m", "é1", True, NOW + 7, 6, 8, 3)
    expected.scheduled_for, expected.retry_window = 11, 12
    assert repr(first) == repr(expected)
    assert (second.key, second.is_debounced, second.recovered) == ("d", True, False)
    assert (second.payload, second.size, third.size) == (None, 4, 0)
    assert db.do(claims.read_payloads(["b", "gone"])) == {"b": "é12", "gone": None}


def test_a_claim_carries_the_journal_of_a_run_that_has_one_small_page(db):
    for run_at, (id, entries) in enumerate({"begun": "1", "large": "1234", "new": "123"}.items()):
        db.run(id, job={"run_at": run_at, "rank": FRONT * (id == "begun")})
        db.page(id, 0, entries)
    db.page("begun", 1)

    runs = db.do(claims.claim(Subscription(RUNS, ["p"], "me", 7), 3, 3))

    expected = [(None, True), (None, False), ("123", False)]
    assert [(each.payload, each.recovered) for each in runs] == expected
    assert {each.times for each in runs} == {(NOW - 200, NOW)}


@pytest.mark.parametrize(
    ("state", "slot", "count"),
    [
        ("delayed", {}, 1),
        ("succeeded", {"job": "deleted"}, 1),
        ("delayed", {"lease_until": NOW}, 2),
        ("delayed", {"queue": "other"}, 2),
        ("running", {}, 1),
        ("ready", {}, 2),
    ],
)
def test_a_held_slot_counts_once_and_only_while_its_run_has_no_claim(db, state, slot, count):
    db.crowd(3, queue=f"'{RUNS}'")
    db.run("z", state)
    usual = {"queue": RUNS, "partition_key": "", "job": "z", "lease_until": NOW + 1}
    for worker in "ab":
        db.add("held_slots", worker=worker, **usual | slot)

    assert len(claimed(db, queue=RUNS, max_running=2)) == count


def test_a_worker_replaces_its_own_held_slots_and_deletes_expired_ones(db):
    for job, queue, worker, until in [
        ("own", "q", "me", NOW + 1),
        ("expired", "q", "you", NOW),
        ("valid", "q", "you", NOW + 1),
        ("elsewhere", "r", "me", NOW),
    ]:
        slot = {"queue": queue, "partition_key": "", "worker": worker, "lease_until": until}
        db.add("held_slots", job=job, **slot)

    db.do(held_slots.replace("q", "me", [("new", "p")], 7))

    assert db.rows("held_slots", "job, partition_key, lease_until") == [
        ("elsewhere", "", NOW),
        ("new", "p", NOW + 7),
        ("valid", "", NOW + 1),
    ]


ENDED = {"finished_at": NOW}


@pytest.mark.parametrize(
    ("before", "end", "change"),
    [
        ({}, {"state": "succeeded", "result": "7"}, ENDED | {"result": "7", "error": None}),
        ({}, {"state": "dead", "error": "e", "traceback": "t"}, ENDED | {"error": "e"}),
        ({}, {"state": "cancelled"}, ENDED),
        ({}, {"state": "delayed", "wait": 5}, {"run_at": NOW + 5}),
        ({}, {"state": "ready", "front": 1, "refund": 1}, {"rank": FRONT, "attempts": 0}),
        ({"priority": 3, "rank": FRONT}, {"state": "ready"}, {"rank": -3}),
        ({"cancelling": 1}, {"state": "ready"}, ENDED | {"state": "cancelled"}),
        (
            {"cancelling": 1},
            {"state": "running", "wait": 5},
            {"lease_until": NOW + 5, "worker": None},
        ),
        ({"worker": None}, {"state": "ready"}, {}),
    ],
)
def test_a_result_changes_only_the_running_job_with_its_fence(db, before, end, change):
    for id in ("a", "bystander"):
        db.job(id, "running", error="old", **before)
    db.job("taken over", "running", fence=2)
    db.job("recovered", fence=1, worker="me")
    results = [JobResult(id, 1, **end) for id in ("a", "taken over", "recovered")]

    changes = db.changes(claims.complete(results))

    state = change.get("state", end["state"])
    expected = {"state": state} if state != "running" else {}
    expected |= {"traceback": "t"} if "traceback" in end else {}
    assert (changes, db.result) == ({"a": expected | change}, {("a", 1): state})


def test_a_job_that_was_left_running_is_not_left_again(db):
    db.job("a", "running", worker=None)

    assert db.changes(claims.complete([JobResult("a", 1, "running", wait=5)])) == {}


def test_results_cost_one_statement_for_successes_and_one_for_the_rest():
    def statements(*states):
        return len(claims.complete([JobResult("a", 1, state) for state in states]).statements)

    assert (statements(), statements("succeeded"), statements("dead", "ready")) == (0, 1, 1)


def test_progress_and_renewals_change_only_a_current_claim(db, local_clock):
    for id in ("a", "bystander"):
        db.job(id, "running")
    db.job("long", "running", lease_until=NOW + 999, cancelling=1)
    db.job("taken over", "running", fence=2)
    db.job("recovered", fence=1, lease_until=NOW)
    a, long, *lost = mine = [held(id) for id in ("a", "long", "taken over", "recovered")]

    reports = [(each.id, 1, "5") for each in (a, *lost)]
    assert (db.changes(claims.set_progress(reports)), db.result) == (
        {"a": {"progress": "5"}},
        set(),
    )

    sent = db.writes()
    assert db.changes(claims.renew, dict.fromkeys(mine, 500)) == {"a": {"lease_until": NOW + 500}}
    assert db.result == (lost, [long])
    assert [each.trusted_until for each in mine] == [NOW + 500, NOW + 500, 0, 0]
    assert len(sent) == 1


def test_an_extension_is_trusted_only_if_the_lease_had_not_ended(db, local_clock):
    trusted = {"a": NOW + 1, "long": NOW + 999, "ended": NOW, "taken over": NOW + 1}
    for id in (*trusted, "bystander"):
        db.job(id, "running", fence=1 + (id == "taken over"))
    db.job("recovered", fence=1)
    for job, age in (("old", 4 * SECOND), ("recent", 4 * SECOND - 1)):
        db.add("lease_extensions", job=job, claim=1, added_at=0, valid_until=NOW - age)
    mine = [*(held(id, 1, until) for id, until in trusted.items()), held("recovered")]

    db.do(locks.extend_leases(dict.fromkeys(mine, 500)))

    assert [each.trusted_until for each in mine] == [NOW + 500, NOW + 999, NOW, NOW + 1, 0]
    *added, kept = db.rows("lease_extensions", "job, added_at, valid_until")
    assert (added, kept[0]) == ([(id, NOW, NOW + 500) for id in ("a", "ended", "long")], "recent")


def test_a_worker_finds_out_what_became_of_its_claims_after_a_lost_reply(db):
    for queue in "abcd":
        db.job(queue, "running", queue=queue)
    db.job("theirs", "running", queue="b", worker="you")
    db.job("stored", "dead", queue="b", fence=1, worker="me")
    db.job("run again", "dead", fence=2, worker="me")
    results = [JobResult(id, 1, "dead") for id in ("theirs", "stored", "run again")]

    assert db.do(claims.held_by("me", QueueRange("b", "c"))) == [("b", 1, "b"), ("c", 1, "c")]
    assert db.do(claims.completed_earlier(results, "me")) == {("stored", 1): "dead"}
