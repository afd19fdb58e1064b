import json

import pytest
from click.testing import CliRunner

import seawall
from seawall.cli import main
from seawall.core.audit.conditions import utc_text
from tests.support import crowds


@pytest.fixture
def queues(sql_site, sql_store):
    def run(*arguments, status=0, **options):
        result = CliRunner().invoke(main, ["queues", *arguments], env=sql_site.env, **options)
        assert result.exit_code == status, result.output
        return result.output

    return run


@pytest.fixture
def dead(sql_store):
    """A dead job, in a queue that also has two waiting ones."""
    queue = seawall.Queue("[bold]mail", sql_store)

    @queue.task
    def send(to):
        raise seawall.PermanentError(f"no such user {to}")

    job = send.enqueue("\x1b[2J[red]ada")
    seawall.Worker(queue).run_until_idle()
    send.enqueue_many(["b", "c"])
    return job


def test_an_empty_store(queues, sql_site):
    assert "There is no queue" in queues()
    assert json.loads(queues("--store", sql_site.url, "--json")) == []
    assert json.loads(queues("--store", sql_site.url, "list", "--json")) == []


def test_listing_and_showing(queues, dead):
    name, depth, delayed, _, running, died, *_ = queues().splitlines()[1].split()
    assert (name, depth, delayed, running, died) == ("[bold]mail", "2", "0", "0", "1")
    assert json.loads(queues("--json"))[0]["dead"] == 1

    listed, shown = queues("show", name, color=True), queues("show", dead.id, color=True)

    assert [line.split()[2] for line in listed.splitlines()[1:]] == ["ready", "ready", "dead"]
    assert "in send" in shown
    assert "[red]ada" in listed
    assert "\x1b" not in listed + shown
    assert json.loads(queues("show", dead.id, "--json"))["args"] == ["\x1b[2J[red]ada"]


def test_managing(queues, dead):
    queue = dead.queue
    assert "Did you mean '[bold]mail'" in queues("pause", "bold mail", status=1)
    queues("pause", queue.name)
    assert "(paused)" in queues()
    queues("resume", queue.name)
    assert not queue.stats().paused

    queues("retry", queue.name, status=2)
    assert "Retrying 1 job." in queues("retry", queue.name, dead.id)
    assert "not a dead or delayed job" in queues("retry", queue.name, dead.id, status=1)
    assert "is cancelled" in queues("cancel", dead.id)

    queues("purge", queue.name, "--state", "ready", input="n\n", status=1)
    assert "Deleted 2 jobs." in queues("purge", queue.name, "--state", "ready", "--yes")
    assert (queue.stats().depth, dead.state) == (0, "cancelled")


def test_more_jobs_than_one_statement_changes(queues, dead):
    queue = dead.queue
    queue.tasks["send"].enqueue_many(range(2100))
    queue.store.execute("UPDATE {jobs} SET state = 'dead', finished_at = {now}")

    assert "2,103 jobs" in queues("retry", queue.name, "--all")
    assert queue.purge("ready") == 2103


def test_listing_partitions_and_deleting_a_job(queues, sql_store):
    task = seawall.Queue("q", sql_store).task(name="task")(lambda: None)
    job = task.options(partition="[red]acme").enqueue()
    assert queues("partitions", "q").splitlines()[1].split()[:5] == [
        "[red]acme",
        "1",
        "0",
        "0",
        job.id,
    ]
    assert json.loads(queues("partitions", "q", "--json"))[0]["ready"] == 1
    task.enqueue()

    queues("delete", job.id)

    assert "there is no job" in queues("delete", job.id, status=1)
    assert "No partition" in queues("partitions", "q")


def test_the_job_that_holds_up_a_partition_is_shown_first(queues, sql_store):
    retry = seawall.Retry("slow", wait_duration="1h")
    queue = seawall.Queue("hooks", sql_store, ordered=True, retry=retry)
    task = queue.task(name="send")(lambda: 1 / 0).options(partition="acme")
    first = task.enqueue()
    seawall.Worker(queue).run_until_idle(timeout=30)
    task.enqueue(), task.enqueue()
    run_at = first.record().run_at

    shown, listed = (queues(it, "hooks").splitlines()[1] for it in ("show", "partitions"))
    [found] = json.loads(queues("partitions", "hooks", "--json"))

    assert shown.split()[:4] == [first.id, "send", "delayed", "acme"]
    assert utc_text(run_at) in shown
    assert listed.split()[4:] == [first.id, *utc_text(run_at).split(), "ZeroDivisionError"]
    assert (found["first_job"]["id"], found["first_job"]["run_at"]) == (first.id, run_at)


def test_searching_and_cut_lists(queues, dead):
    *_, first, notice = queues("search", "--state", "ready", "--limit", "1").splitlines()
    rest = queues("search", "--state", "ready", "--cursor", notice.split()[-1])
    found = queues(
        "search", "--error", "NO SUCH", "--since", "1h", "--until", "2200-01-01", "--json"
    )

    assert notice.startswith("The list is cut") and first.split()[0] not in rest
    assert len(rest.splitlines()) == 2
    assert [job["id"] for job in json.loads(found)] == [dead.id]
    assert "No job fits" in queues("search", "--until", "1h")
    assert json.loads(queues("search", "--text", "no such", "--json")) == json.loads(found)
    assert "after examining 1 job" in queues("search", "--error", "other", "--max-scanned", "1")
    assert "Did you mean" in queues("search", "--queue", "[bold]mai", status=1)
    assert "such as 2h" in queues("search", "--since", "today", status=2)
    assert "more ready jobs" in queues("show", "[bold]mail", "--limit", "1")


def test_dead_jobs_are_grouped_by_error(queues, sql_store):
    assert "No dead job fits" in queues("errors")
    crowds.add_jobs(sql_store, 130)

    notice, _, largest = queues("errors", "--limit", "1").splitlines()
    found = json.loads(queues("errors", "--queue", "queue1", "--task", "task0", "--json"))

    assert notice.startswith("These are the largest 1.")
    assert largest.split()[:3] == ["3", "queue0", "task0"] and largest.endswith("OSError: order 12")
    assert [(it["error_type"], it["count"]) for it in found] == [("OSError", 2)]
    assert "after examining 5 jobs" in queues("errors", "--max-scanned", "5")
    assert "only dead jobs" in queues("errors", "--state", "ready", status=1)


def test_an_action_on_a_filter_touches_only_what_it_counted(queues, sql_store, monkeypatch):
    crowds.add_jobs(sql_store, 300)

    def count(state):
        return len(seawall.search_jobs(sql_store, state=state, limit=300))

    declined = queues("retry", "--error-type", "OSError", input="n\n", status=1)
    assert "and 20 more\nRetry 30 jobs?" in declined and count("dead") == 30
    assert "Retried 5 jobs" in queues("retry", "queue0", "--task", "task0", "-y", "--reason", "ok")
    (entry,) = seawall.audit_trail(sql_store)
    assert (entry.count, entry.reason, count("dead")) == (5, "ok", 25)
    assert json.loads(entry.details["filter"]) == {"queue": "queue0", "task": "task0"}
    assert "Cancelled 30 jobs" in queues("cancel", "--state", "delayed", input="y\n")
    assert "no job to cancel" in queues("cancel", "--state", "dead")

    def while_asking(*_, **__):
        seawall.Queue("queue1", sql_store).retry_dead(crowds.job_id(1))
        sql_store.execute("UPDATE {jobs} SET state = 'dead' WHERE state = 'cancelled'")

    monkeypatch.setattr("click.confirm", while_asking)
    output = queues("delete", "--state", "dead", status=1)
    assert "Deleted 24 jobs" in output and "skipped 1 job" in output
    assert count("dead") == 30


@pytest.mark.parametrize(
    "words",
    [
        ["retry"],
        ["delete", "--yes"],
        ["delete", "a-job", "--state", "dead"],
        ["delete", "", "--state", "dead"],
        ["retry", "a", "--all", "--task", "send"],
        ["retry", "a", "--queue", "b"],
        ["cancel", "--task", "send", "--if-revision", "dead-1"],
    ],
)
def test_an_action_needs_either_jobs_or_a_filter(tmp_path, words):
    with seawall.connect(path := str(tmp_path / "store.db")) as store:
        store.ping()
    assert CliRunner().invoke(main, ["queues", *words, "--store", path]).exit_code == 2
