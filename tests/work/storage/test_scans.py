"""The rows that each scan of a search yields, in which order, and how many it reads for them."""

import pytest

from seawall.work.storage import job_search, run_search, scans
from seawall.work.storage.job_search import Candidate, JobScans
from seawall.work.storage.run_search import RunScans
from tests.work.storage.tables import RUNS, STATES

FITS = "x" * 16_384


def job_scans(db, queue=None, task=None, whole=False):
    return JobScans(db.store, queue, task, with_errors=whole, with_payloads=whole)


def candidates(db, found, after=None, wanted=9):
    return [Candidate.of(row) for row in db.do(scans.merged, found, after, wanted)]


def ids(db, *args, **kwargs):
    return [each.id for each in candidates(db, *args, **kwargs)]


@pytest.fixture
def reads(db, monkeypatch):
    """For each round trip, the rows that each of its statements returned."""
    sizes, read_batch = [], db.store.read_batch

    def counting(*args, **kwargs):
        results = read_batch(*args, **kwargs)
        sizes.append([len(rows) for rows in results])
        return results

    monkeypatch.setattr(db.store, "read_batch", counting)
    return sizes


@pytest.mark.parametrize("state", ["delayed", "dead"])
@pytest.mark.parametrize("wanted", [0, 1, 4])
def test_a_scan_goes_on_after_any_row_and_orders_ties_by_id(db, state, wanted):
    times = dict(zip("dahcgbfeji", [1, 2, 2, 2, 2, 2, 2, 3, 4, 4], strict=True))
    for id, at in times.items():
        db.job(id, state, run_at=at, finished_at=at if state == "dead" else None)
    build = job_scans(db, "q")
    found = build.finished([state], 0, 9) if state == "dead" else build.delayed(None)
    keys = sorted(((at, id) for id, at in times.items()), reverse=state == "dead")

    for n, after in enumerate([None, *keys]):
        assert ids(db, found, after, wanted) == [id for _, id in keys[n:]]


def test_a_scan_in_the_order_of_several_columns_goes_on_after_any_row(db):
    keys = [("", 0, 2, "d"), ("", 1, 1, "b"), ("", 1, 1, "c"), ("", 1, 2, "e"), ("p", 1, 1, "a")]
    for partition, rank, run_at, id in keys:
        db.job(id, partition_key=partition, rank=rank, run_at=run_at)
    [(_, _, scan)] = job_scans(db).ready(None)

    for n, after in enumerate([None, *keys]):
        assert ids(db, [scan], after) == [key[-1] for key in keys[n:]]


def test_a_scan_reads_two_rows_more_than_wanted_and_then_four_times_as_many(db, reads):
    db.crowd(1900, "delayed", run_at="n")

    assert len(list(db.do(scans.merged, job_scans(db, "q").delayed(None), None, 48))) == 1900
    assert [sizes[-1] for sizes in reads] == [50, 50, 200, 800, 800]


def test_many_scans_each_read_a_part_of_the_page_and_none_more_than_1000_rows(db, reads):
    db.crowd(1001, "delayed", run_at="n")
    found = job_scans(db, "q").delayed(None)

    for count, wanted in ((10, 48), (1, 5000)):
        next(db.do(scans.merged, found * count, None, wanted))

    assert (ids(db, []), reads) == ([], [[13] * 10, [1000]])


def test_a_job_that_is_in_two_scans_is_listed_once(db):
    db.job("a", "delayed")

    assert ids(db, job_scans(db).delayed(None) * 2) == ["a"]


def test_each_scan_has_only_the_jobs_of_its_state_queue_task_and_partition(db):
    for state in STATES:
        db.job(state, state, partition_key="p")
        db.job(f"r {state}", state, queue="r", partition_key="p", run_at=2, task="u")
        db.job(f"plain {state}", state, run_at=1, rank=-1)
        db.job(f"workflow:{state}", state, queue=RUNS, partition_key="p")
    db.job("u", task="u", partition_key="o")
    anywhere, in_q = job_scans(db), job_scans(db, "q")

    def ready(build, partition):
        return {(queue, task): ids(db, [scan]) for queue, task, scan in build.ready(partition)}

    assert ids(db, anywhere.running()) == ["plain running", "r running", "running"]
    assert ids(db, in_q.delayed(None)) == ["plain delayed", "delayed"]
    assert ids(db, in_q.delayed("p")) == ["delayed"]
    assert ids(db, anywhere.delayed("p")) == ["delayed", "r delayed"]
    assert ready(anywhere, None) == {
        ("q", "t"): ["plain ready", "ready"],
        ("q", "u"): ["u"],
        ("r", "u"): ["r ready"],
    }
    assert ready(job_scans(db, "q", "t"), "p") == {("q", "t"): ["ready"]}
    assert ready(in_q, "") == {("q", "t"): ["plain ready"], ("q", "u"): []}
    assert ids(db, in_q.finished(["dead"], 0, 2**62)) == ["plain dead", "dead"]
    assert ids(db, [anywhere.with_id("u")]) == ["u"]
    newest = [id for id in db.rows("jobs", "id")[::-1] if not id.startswith("workflow:")]
    assert ids(db, [anywhere.newest()]) == newest


def test_a_search_of_an_empty_store_asks_for_no_tasks(db, reads):
    assert (list(job_scans(db).ready(None)), reads) == ([], [[0]])


def test_a_key_finds_the_jobs_that_hold_it(db):
    for state in STATES:
        db.job(state, state, key="k", task=state)
        db.job(f"debounced {state}", state, debounce_key="k", fence=1)
    db.job("other key", key="j", task="ready")
    db.job("other queue", key="k", task="ready", queue="r")
    db.job("other debounce", debounce_key="j")

    found = candidates(db, job_scans(db, "q").holding_key("k"))

    assert {each.id for each in found} == {*STATES[:5], *(f"debounced {it}" for it in STATES[:3])}
    of_task = ids(db, job_scans(db, "q", "dead").holding_key("k"))
    assert [id for id in of_task if id in STATES] == ["dead"]
    finished = candidates(db, job_scans(db).finished(STATES[3:], 0, 2**62))
    assert {each.id for each in finished if job_search.holds_key(each)} == {"succeeded", "dead"}


def test_errors_and_arguments_of_up_to_16_kb_are_read_only_on_request(db):
    db.job("a", payload=FITS, error="e")
    db.job("b", payload=FITS + "x")

    def texts(whole):
        return [each[-2:] for each in candidates(db, [job_scans(db, whole=whole).newest()])]

    assert (texts(True), texts(False)) == ([(None, None), ("e", FITS)], [(None, None)] * 2)


@pytest.fixture
def tagged(db):
    for job, workflow, status, started_at, tags in [
        ("a", "w", "running", 1, {"k": "v"}),
        ("b", "w", "running", 2, {"j": "v"}),
        ("c", "w", "waiting", 3, {"k": "v", "j": "x"}),
        ("d", "w", "running", 4, {"k": "other"}),
        ("e", "other", "running", 5, {"k": "v"}),
    ]:
        row = {"workflow": workflow, "started_at": started_at}
        db.run(job, job={"partition_key": f"p{job}"}, status=status, trouble=f"e{job}", **row)
        db.page(job, -1, "checkpoint")
        db.page(job, 0, FITS + "x" * (job != "c"))
        for name, value in tags.items():
            db.add("run_tags", name=name, value=value, job=job, **row)
    return db


def run_scans(tags, period=(0, 9), whole=False):
    return RunScans(tags, period, with_errors=whole, with_partition=whole, with_data=whole)


@pytest.mark.parametrize(
    ("tags", "statuses", "period", "expected", "round_trips"),
    [
        ({}, None, (0, 9), "dcba", 0),
        ({}, ["running"], (2, 4), "b", 0),
        ({"k": "v"}, None, (0, 9), "ca", 0),
        ({"k": "v"}, ["running"], (0, 9), "ca", 1),
        ({"k": "v"}, ["waiting"], (0, 9), "c", 1),
        ({"k": "v", "j": "v"}, None, (0, 9), "b", 1),
    ],
)
def test_runs_are_scanned_by_the_status_or_the_tag_that_has_the_fewest(
    tagged, reads, tags, statuses, period, expected, round_trips
):
    choose = run_scans(tags, period).of_workflow
    found = tagged.do(choose, "w", statuses or ["running", "waiting"], is_any_status=not statuses)

    assert len(reads) == round_trips
    assert "".join(row[1] for row in tagged.do(scans.merged, found, None, 9)) == expected


@pytest.mark.parametrize("by_tag", [False, True])
def test_a_runs_errors_partition_and_data_are_read_only_on_request(tagged, by_tag):
    def row(job, whole):
        build = run_scans({"k": "v"}, whole=whole)
        by_tags = tagged.do(build.of_workflow, "w", [], is_any_status=True)
        rows = tagged.do(scans.merged, by_tags if by_tag else [build.with_job(job)], None, 9)
        return next(row for row in rows if row[1] == job) if by_tag else tuple(*rows)

    assert row("a", False) == (1, "a", "running", None, None, None, None, "v")
    assert row("a", True) == (1, "a", "running", "ea", "pa", None, "k\nv", "v")
    assert row("c", True)[2:] in [
        ("waiting", "ec", "pc", FITS, tags, "v") for tags in ("j\nx\nk\nv", "k\nv\nj\nx")
    ]


def test_a_run_has_its_own_value_of_each_tag_that_is_searched_for(tagged):
    build = run_scans({"k": "v", "j": "v"})

    rows = [next(tagged.do(scans.merged, [build.with_job(job)], None, 1)) for job in "bd"]

    assert [row[-2:] for row in rows] == [(None, "v"), ("other", None)]


def test_runs_are_loaded_in_order_with_their_own_tags(tagged, monkeypatch):
    monkeypatch.setattr(run_search, "MAX_ROWS", 2)
    tagged.add("run_tags", workflow="w", name="k", value="v", started_at=1, job="gone")

    found = tagged.do(run_search.load, ["c", "gone", "a"])

    tags = [("c", {"j": "x", "k": "v"}), ("a", {"k": "v"})]
    assert [(row[1], its_tags) for row, its_tags in found] == tags


@pytest.mark.parametrize(
    ("step", "status", "expected"),
    [(None, None, "cba"), ("s", None, "ca"), (None, "waiting", "ba")],
)
def test_children_are_listed_oldest_first_by_step_or_status(db, step, status, expected):
    db.run("a", parent="p", parent_step="s", status="waiting", started_at=3)
    db.run("b", parent="p", parent_step="t", status="waiting", started_at=2)
    db.run("c", parent="p", parent_step="s", started_at=1)
    db.run("d", parent="other", parent_step="s", status="waiting")

    rows = db.do(scans.merged, [run_search.children("p", step, status)], None, 9)

    assert [row[1] for row in rows] == db.do(run_search.children_of, "p", step, status)
    assert db.do(run_search.children_of, "p", step, status) == list(expected)
