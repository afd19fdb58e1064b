"""A search finds every job and run that fits, once, and reads few others."""

import base64
import random
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

import seawall
from seawall import ConfigError, JobState, search_jobs, search_runs
from seawall.core.durations import SECOND
from seawall.work.jobs.summaries import largest_partitions
from seawall.work.paging import Position
from seawall.work.storage import job_search
from seawall.work.storage.schema import JOBS, RUNS
from tests.support import crowds
from tests.work.queues.test_cost import work_done  # noqa: F401

COLUMNS = (
    *("id TEXT", "queue TEXT", "task TEXT", "state TEXT", "run_at BIGINT", "enqueued_at BIGINT"),
    *("finished_at BIGINT", "key TEXT", "debounce_key TEXT", "partition_key TEXT", "error TEXT"),
)
NAMES = [column.split()[0] for column in COLUMNS]
ERRORS = (None, "OSError: STRASSE 100%", "app.Declined: Straße_1", "KeyError: password=hunter2")


def random_jobs(store, count):
    """Adds jobs with few different times, so that many tie in every index."""
    chance, jobs = random.Random(1), []
    for n in range(count):
        state, times = chance.choice(list(JobState)), [chance.randint(1, 4) * SECOND for _ in "abc"]
        if state in ("ready", "delayed", "running"):
            times[2] = None
        key = f"k{n % 5}" if n < 5 or state in ("cancelled", "expired") else None
        debounce_key = "k1" if key is None and n % 7 == 0 else None
        where = chance.choice(["a", "B", "é/"]), chance.choice(["send", "Pay"]), str(state)
        id, partition = f"{chance.getrandbits(40):010x}", chance.choice(["", "", "acme", "Zed"])
        jobs.append((id, *where, *times, key, debounce_key, partition, chance.choice(ERRORS)))
    store.ensure(JOBS)
    store.execute(
        f"""INSERT INTO {{jobs}} ({", ".join(NAMES)}, fence, payload)
        SELECT *, 1, '[[],{{}}]' FROM {{each jobs({", ".join(COLUMNS)})}} AS j""",
        {"jobs": jobs},
    )
    return [dict(zip(NAMES, job, strict=True)) for job in jobs]


def all_pages(find, **options):
    found, cursor = [], None
    while True:
        page = find(cursor=cursor, **options)
        assert len(page) <= options.get("limit", 50)
        assert page.scanned <= options.get("max_scanned", page.scanned)
        found += page
        if (cursor := page.next) is None:
            assert not page.partial
            return found


def test_pages_hold_exactly_the_jobs_that_fit(sql_store):
    jobs = random_jobs(sql_store, 150)
    searches = [
        ({}, lambda job: True),
        ({"id": jobs[9]["id"]}, lambda job: job is jobs[9]),
        ({"id": jobs[9]["id"], "task": "other"}, lambda job: False),
        ({"queue": "é/"}, lambda job: job["queue"] == "é/"),
        ({"task": "Pay"}, lambda job: job["task"] == "Pay"),
        ({"state": "ready"}, lambda job: job["state"] == "ready"),
        ({"state": ["dead", "delayed"]}, lambda job: job["state"] in ("dead", "delayed")),
        ({"state": []}, lambda job: False),
        ({"key": "k1"}, lambda job: "k1" in (job["key"], job["debounce_key"])),
        ({"partition": "Zed"}, lambda job: job["partition_key"] == "Zed"),
        ({"error": "straße"}, lambda job: job["error"] in ERRORS[1:3]),
        ({"error": "e_1"}, lambda job: job["error"] == ERRORS[2]),
        ({"error": "hunter"}, lambda job: False),
        ({"error": "password=***"}, lambda job: job["error"] == ERRORS[3]),
        ({"error_type": "app.Declined"}, lambda job: job["error"] == ERRORS[2]),
        ({"error_type": "OSError: S"}, lambda job: False),
        (
            {"since": 2, "until": datetime.fromtimestamp(4, UTC)},
            lambda job: (job["finished_at"] or job["enqueued_at"]) // SECOND in (2, 3),
        ),
    ]
    for conditions, fits in searches:
        find = partial(search_jobs, sql_store, **conditions)
        whole = [job.id for job in find(limit=1000)]

        assert sorted(whole) == sorted(job["id"] for job in jobs if fits(job)), conditions
        for options in ({"limit": 13}, {"max_scanned": 29}):
            assert [job.id for job in all_pages(find, **options)] == whole, (conditions, options)


def test_the_order_of_jobs(sql_store):
    ids = [job["id"] for job in random_jobs(sql_store, 60)]
    in_queue = all_pages(seawall.Queue("a", sql_store).search, limit=1)
    unfinished = [job.state for job in in_queue if job.finished_at is None]
    ends = [job.finished_at for job in in_queue[len(unfinished) :]]

    assert [job.id for job in search_jobs(sql_store, limit=5)] == sorted(ids, reverse=True)[:5]
    assert unfinished == sorted(unfinished, key=["running", "ready", "delayed"].index)
    assert (len(set(unfinished)), ends) == (3, sorted(ends, reverse=True))


def test_a_cursor_outlives_its_job_and_holds_no_partition(sql_store):
    queue = seawall.Queue("q", sql_store)
    task = queue.task(name="a")(lambda: None)
    jobs = [task.options(partition=f"secret{n}").enqueue() for n in range(4)]
    first = queue.search(state="ready", limit=2)
    section, (_, *rest) = Position.decode(first.next)
    forged = Position(section, ("secret9", *rest)).encode()

    assert b"secret" not in base64.urlsafe_b64decode(first.next + "==")
    assert queue.search(state="ready", cursor=forged) == queue.search(
        state="ready", cursor=first.next
    )
    jobs[1].delete()
    assert {jobs[2].id, jobs[3].id} <= {
        it.id for it in queue.search(state="ready", cursor=first.next)
    }


def test_a_search_that_stops_early_says_so(sql_store):
    crowds.add_jobs(sql_store, 300)
    find = partial(search_jobs, sql_store, error="order 0", max_scanned=20)

    assert (find().items, find().partial, find().scanned) == ([], True, 20)
    assert [job.id for job in all_pages(find)] == [crowds.job_id(0)]
    # The backlog of 90 jobs does not use up the bound.
    assert [job.id for job in find(error="order 29")] == [crowds.job_id(29)]
    assert search_jobs(sql_store, state="dead", limit=30).next is None
    assert not search_jobs(sql_store, state="dead", limit=29).partial


def test_pages_hold_exactly_the_runs_that_fit(sql_store):
    def pay(ctx):
        if ctx.input % 3 == 0:
            raise seawall.PermanentError(f"card {ctx.input}")

    order, trip = seawall.Workflow("order", sql_store), seawall.Workflow("trip", sql_store)
    order.step()(pay)
    trip.step(approval="boss")(pay)
    for n in range(12):
        tags = {"even": str(n % 2 == 0), "n": n}
        (order if n < 9 else trip).start(n, id=f"{n % 9}/", tags=tags, partition=n // 6)
    seawall.Worker(order, trip).run_until_idle()
    # Two workflows' runs can start at the same time.
    for table in ("{runs}", "{run_tags}"):
        sql_store.execute(f"UPDATE {table} SET started_at = {SECOND} WHERE job LIKE '%:1/'")
    searches = [
        ({}, [11, 9, 8, 7, 6, 5, 4, 3, 2, 0, 10, 1]),
        ({"id": "2/"}, [11, 2]),
        ({"id": "2"}, []),
        ({"workflow": "trip"}, [11, 9, 10]),
        ({"status": ["waiting", "compensated"]}, [11, 9, 6, 3, 0, 10]),
        ({"tags": {"even": "True"}, "status": "compensated"}, [6, 0]),
        ({"tags": {"even": "False", "n": 3}}, [3]),
        ({"tags": {"even": "True", "n": 3}}, []),
        ({"partition": 1, "tags": {"even": "True"}}, [8, 6, 10]),
        ({"error": "CARD 3"}, [3]),
        ({"error_type": "seawall.PermanentError", "tags": {"even": "True"}}, [6, 0]),
        ({"until": 2}, [10, 1]),
        ({"since": datetime.now(UTC) + timedelta(days=1)}, []),
    ]
    for conditions, expected in searches:
        for options in ({}, {"limit": 1}, {"max_scanned": 5}):
            found = all_pages(partial(search_runs, sql_store, **conditions), **options)
            assert [int(run.tags["n"]) for run in found] == expected, (conditions, options)
    assert [run.workflow for run in trip.search(id="2/")] == ["trip"]
    assert search_jobs(sql_store).items == search_jobs(sql_store, state="succeeded").items == []
    assert search_jobs(sql_store, id="workflow:trip:2/").items == []


@pytest.mark.parametrize(
    "options",
    [
        {"tasks": "send"},
        {"state": "died"},
        {"error": ""},
        {"id": "a\0"},
        {"queue": "workflow:order"},
        {"since": datetime(2030, 1, 1)},
        {"limit": 0},
        {"cursor": "not a cursor"},
        {"cursor": Position(("0",), (1, 2)).encode()},
        {"cursor": Position(("0",), ("\0", "")).encode()},
        {"cursor": Position(("5",), (2**70, "")).encode(), "state": "dead"},
    ],
)
def test_bad_conditions_are_rejected(tmp_path, options):
    with seawall.connect(str(tmp_path / "store.db")) as store:
        store.ensure(JOBS)
        with pytest.raises(ConfigError):
            search_jobs(store, **options)


def test_the_largest_partitions_are_counted_within_bounds(sql_store, monkeypatch):
    monkeypatch.setattr(job_search, "MAX_COUNTED", 5)
    task = seawall.Queue("q", sql_store).task(name="a")(lambda: None)
    for name, count in {"a": 3, "b": 9, "c": 1, "d": 4}.items():
        task.options(partition=name).enqueue_many([()] * count)
    task.options(partition="b", delay="1h").enqueue()

    whole, omitted = largest_partitions(sql_store, None, 2, None, 100)
    first, _ = largest_partitions(sql_store, "q", 9, None, 4)
    rest, _ = largest_partitions(sql_store, "q", 9, first.next, 100)

    assert whole.items == [("q", "b", 5, 1, 0, True), ("q", "d", 4, 0, 0, False)]
    assert (omitted, whole.partial, first.partial) == (2, False, True)
    assert [each.name for each in (*first, *rest)] == ["b", "a", "d", "c"]


@pytest.mark.parametrize(
    "analyzed",
    ["never", *(pytest.param(it, marks=pytest.mark.chaos) for it in ("empty", "full"))],
)
def test_a_page_does_not_read_the_crowd(sql_store, work_done, analyzed):  # noqa: F811
    store, crowd = sql_store, 10_000
    analyze = [(f"ANALYZE {{{table}}}", {}) for table in ("jobs", "runs", "run_tags")]
    store.ensure(JOBS)
    store.ensure(RUNS)
    if analyzed == "empty":
        store.batch(analyze)
    crowds.add_runs(store, crowd // 2)
    crowds.add_jobs(store, crowd)
    if analyzed == "full":
        store.batch(analyze)
    store.close()
    store.execute("DELETE FROM {queue_depths}")  # Opens the writer's connection again.
    jobs, runs = partial(search_jobs, store, limit=5), partial(search_runs, store, limit=5)
    searches = [
        jobs,
        *(partial(jobs, state=state) for state in JobState),
        partial(jobs, id=crowds.job_id(7)),
        partial(jobs, queue="queue1"),
        partial(jobs, state="ready", task="task1", partition="none"),
        partial(jobs, state="delayed", partition="none"),
        partial(jobs, error_type="OSError", max_scanned=20),
        partial(jobs, key="key20", max_scanned=5),
        partial(jobs, state="succeeded", until=datetime.now(UTC) - timedelta(minutes=116)),
        runs,
        partial(runs, id=7),
        partial(runs, status="needs_attention"),
        partial(runs, tags={"customer": "c3"}),
        partial(runs, tags={"region": "eu"}),
    ]
    costs = {
        (find, cursor): work_done(partial(find, cursor=cursor))
        for find in searches
        for cursor in (None, find(limit=300, max_scanned=300).next)
    }

    assert 0 < max(costs.values()) < crowd / 10, max(costs, key=costs.get)


def test_a_run_that_has_left_the_filters_status_is_not_cancelled(sql_store):
    order = seawall.Workflow("order", sql_store)
    order.step(name="charge")(lambda ctx: None)
    order.step(name="ship", signal="packed")(lambda ctx: None)
    run = order.start(None)
    [as_pending] = seawall.select_runs(sql_store, "cancel", status="pending")
    [as_either] = seawall.select_runs(sql_store, "cancel", status=["pending", "waiting"])
    [as_any] = seawall.select_runs(sql_store, "cancel")
    seawall.Worker(order).run_until_idle()

    with pytest.raises(seawall.StateChanged, match="is waiting now"):
        run.cancel(if_revision=as_pending.revision)
    assert as_any.revision != as_either.revision
    assert run.cancel(if_revision=as_either.revision)


def test_a_text_finds_jobs_by_their_data_but_not_by_a_secret(sql_store):
    send = seawall.Queue("mail", sql_store).task(name="send")(lambda *args, **kwargs: None)
    wanted = [
        send.enqueue({"lines": ['"Straße-1042"']}),
        send.options(key="strasse-1042").enqueue(),
        send.options(partition="STRASSE-1042", delay="1h").enqueue(),
    ]
    number = send.enqueue(order=77042, password="hunter2", url="redis://app:hunter2@db")
    send.enqueue("strasse-1042" + "x" * 20_000)

    def found(text):
        return {job.id for job in all_pages(partial(search_jobs, sql_store, text=text), limit=2)}

    assert found("strasse-1042") == {job.id for job in wanted}
    assert (found('1042"'), found("7704")) == ({wanted[0].id}, {number.id})
    assert found("hunter") == found("lines") == found("none") == set()


def test_a_text_finds_runs_by_their_data_but_not_by_a_secret(sql_store):
    order = seawall.Workflow("order", sql_store)
    order.step(name="ship")(lambda ctx: None)
    order.start(id="for-é-17")
    order.start({"for": ["É-17"], "token": "hunter2"}, id="input")
    order.start(id="tag", tags={"a": "b", "customer": "é-17", "secret": "hunter2"})

    def found(text, **others):
        return {run.id for run in search_runs(sql_store, text=text, **others)}

    assert found("é-17") == {"for-é-17", "input", "tag"}
    assert found("é-17", tags={"a": "b"}) == {"tag"}
    assert found("hunter") == found("order") == found("customer") == set()


def test_a_group_of_dead_jobs_counts_its_messages_apart(sql_store):
    queue = seawall.Queue("mail", sql_store)

    @queue.task(retry=seawall.Retry("once", max_attempts=1))
    def send(message):
        raise ValueError(message)

    send.enqueue_many(
        ["full: ada", "full: bo", "full: cy", "no v2", "at db://u:pw1@a", "at db://u:pw2@a"]
    )
    seawall.Worker(queue).run_until_idle()

    (group,) = seawall.group_dead_jobs(sql_store)
    starts = {"ValueError: full: ": 3, "ValueError: at db://": 2, "ValueError: no v2": 1}
    assert list(group.messages.items()) == list(starts.items())
    for start, count in starts.items():
        assert len(search_jobs(sql_store, error=start)) == count
