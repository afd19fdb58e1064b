"""Where a page of a search ends, how much it reads, and which arguments it takes."""

from datetime import UTC, datetime

import pytest

import seawall
from seawall import ConfigError, search_jobs
from seawall.core.durations import SECOND
from seawall.work import paging
from seawall.work.jobs import records, summaries
from seawall.work.paging import Position
from tests.support import crowds


@pytest.fixture
def queue(tmp_path):
    with seawall.connect(tmp_path / "store.db") as store:
        queue = seawall.Queue("q", store)
        queue.work = queue.task(name="work")(lambda *args: None)
        yield queue


def change(job, **columns):
    values = ", ".join(f"{name} = :{name}" for name in columns)
    job.queue.store.execute(f"UPDATE {{jobs}} SET {values} WHERE id = '{job.id}'", columns)
    return job


def dead(queue, error, at=1, **options):
    job = queue.work.options(**options).enqueue()
    return change(job, state="dead", error=error, finished_at=at * SECOND)


def test_a_list_has_fifty_jobs_unless_it_asks_for_up_to_100_000(queue):
    queue.enqueue_many(queue.work.options(partition=n).prepare() for n in range(51))
    lists = [queue.partitions, queue.search, lambda **it: search_jobs(queue.store, **it)]

    for find in (*lists, lambda **it: queue.jobs("ready", **it)):
        assert [len(find(**it)) for it in ({}, {"limit": 1}, {"limit": 100_000})] == [50, 1, 51]
        with pytest.raises(ConfigError, match="limit"):
            find(limit=100_001)


@pytest.mark.parametrize(("misfits", "scanned", "has_next"), [(7, 9, False), (8, 9, True)])
def test_after_a_full_page_it_looks_a_little_further_for_the_end(queue, misfits, scanned, has_next):
    queue.work.enqueue_many(["wanted"] * 2 + ["other"] * misfits)

    page = queue.search(text="wanted", limit=2)

    assert (len(page), page.scanned, page.partial, bool(page.next)) == (2, scanned, False, has_next)


def test_a_search_examines_only_the_jobs_in_its_states(queue):
    for state in seawall.JobState:
        ends = state not in ("ready", "delayed", "running")
        change(queue.work.enqueue("text"), state=str(state), finished_at=1 if ends else None)

    for state in seawall.JobState:
        page = queue.search(state=state, text="text", max_scanned=1)
        assert ([job.state for job in page], page.scanned, page.next) == ([state], 1, None)


def test_a_search_by_id_or_key_meets_its_other_conditions_and_lists_a_job_once(queue):
    job, _ = dead(queue, "KeyError: 1", key="k"), queue.work.enqueue_many(range(3))

    first = queue.search(key="k", limit=1)

    assert ([each.id for each in first], first.next, first.scanned) == ([job.id], None, 2)
    assert len(seawall.select_jobs(queue.store, "cancel", id=job.id)) == 0
    assert len(search_jobs(queue.store, queue="other", id=job.id)) == 0


def test_a_job_that_leaves_the_state_during_a_search_is_left_out(queue, monkeypatch):
    job, load = queue.work.enqueue(), records.load_jobs
    monkeypatch.setattr(records, "load_jobs", lambda *a, **k: job.cancel() and load(*a, **k))

    assert queue.search(state="ready").items == []


def test_a_text_finds_a_job_by_its_error_and_the_record_is_whole(queue):
    job = dead(queue, "KeyError: order 7")
    change(job, traceback="the frames", scheduled_for=5 * SECOND)

    [found] = queue.search(text="7", error="y", state="dead")

    assert (found.traceback, found.scheduled_for) == ("the frames", 5)
    assert [each.id for each in queue.search(text="keyerror")] == [job.id]
    assert queue.search(text="x" * 2000).items == []


def test_a_period_includes_its_start_and_not_its_end_to_half_a_microsecond(queue):
    edges = [SECOND - 501, SECOND - 500, 2 * SECOND - 501, 2 * SECOND - 500]
    jobs = [change(queue.work.enqueue(), enqueued_at=at).id for at in edges]
    ever = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)

    assert [each.id for each in queue.search(since=1, until=2)] == jobs[1:3]
    assert len(queue.search(since=ever[0], until=ever[1])) == len(queue.search(since=0)) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"max_scanned": 0},
        {"state": 5},
        {"text": 5},
        {"text": "x" * 2001},
        {"until": 9e9 + 1},
        {"cursor": Position(("0", 1), ()).encode()},
        {"cursor": Position(("\0",), ()).encode()},
    ],
)
def test_bad_arguments_are_rejected(queue, options):
    with pytest.raises(ConfigError):
        queue.search(**options)


def test_a_cursor_holds_any_integer_that_a_store_can():
    position = Position(("5",), (-(2**63) + 1, 2**63 - 1, "id"))

    assert Position.decode(position.encode()) == position
    assert paging.Page([]) == paging.Page([], None, partial=False, scanned=0)


def test_an_action_must_be_text(queue):
    with pytest.raises(ConfigError, match="action must be one of"):
        seawall.select_jobs(queue.store, ["retry"])


def test_a_cursor_among_jobs_with_no_partition_outlives_its_job(queue):
    jobs = queue.work.enqueue_many(range(4))
    first = queue.search(state="ready", limit=2)

    jobs[1].delete()

    assert [it.args for it in queue.search(state="ready", cursor=first.next)] == [[2], [3]]


def test_a_page_reads_few_more_rows_than_it_needs(queue, monkeypatch):
    crowds.add_jobs(queue.store, 300)
    rows, read_batch = [], queue.store.read_batch
    spy = lambda *a, **k: [rows.extend(each) or each for each in read_batch(*a, **k)]  # noqa: E731
    monkeypatch.setattr(queue.store, "read_batch", spy)

    page = seawall.select_jobs(queue.store, "cancel", queue="queue0", state="ready", limit=11)

    # The two tasks, the first one's ten jobs, and the last job with two that show what follows.
    assert (len(page), len(rows)) == (11, 2 + 10 + 3)


def test_a_group_has_its_five_most_frequent_messages_cut_to_200_characters(queue):
    long = "OSError: " + "x" * 300
    for error in (long, long, *[f"OSError: {n}" for n in range(5)], None):
        dead(queue, error)

    known, hidden = seawall.group_dead_jobs(queue.store)

    assert (len(known.messages), known.messages[long[:200]], known.count) == (5, 2, 7)
    assert (hidden.error_type, hidden.messages) == ("hidden", {})
    assert seawall.group_dead_jobs(queue.store, max_scanned=1).scanned == 1


def test_the_pages_of_partitions_go_through_every_queue_once(queue):
    for name in ("a", "b", "c"):
        work = seawall.Queue(name, queue.store).task(name="work")(lambda: None)
        for partition in ("x", "y"):
            change(work.options(partition=partition).enqueue(), state="running")
    pages, cursor = [], None

    for _ in range(2):
        page, _ = summaries.largest_partitions(queue.store, None, 9, cursor, 3)
        pages.append(" ".join(each.queue + each.name for each in page))
        cursor = page.next

    assert (pages, cursor) == (["ax ay bx", "by cx cy"], None)
    with pytest.raises(ConfigError, match="queue"):
        summaries.largest_partitions(queue.store, "\0", 9, None, 3)
