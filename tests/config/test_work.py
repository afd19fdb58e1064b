"""The `queue` and `workflow` sections."""

import json
import subprocess
import sys
import threading

import jsonschema
import pytest
from click.testing import CliRunner

import seawall
from seawall.cli import main
from seawall.config.schema import json_schema
from seawall.work import live_settings
from tests.config.test_server import environment, serving
from tests.support.servers import until
from tests.support.stores import on


@pytest.fixture
def local(tmp_path):
    with seawall.connect(tmp_path / "store.db") as store:
        yield store


def entry(kind="queue", **settings):
    return {"seawall": {kind: {"instances": {"q": settings}}}}


def test_a_file_overrides_the_code_whichever_comes_first(local, write):
    before = seawall.Queue("q", local, max_running=9, lease="3s")
    registry = seawall.configure(
        write("""
            seawall.queue:
              configs.default: {retention: 2h}
              instances.q: {max-running: 2}
        """)
    )
    after, other = seawall.Queue("q", local, lease="3s"), seawall.Queue("other", local)
    assert before.settings == after.settings
    assert (after.settings.max_running, after.settings.lease) == (2, 3)
    assert (other.settings.max_running, other.settings.retention) == (None, 7200)

    write("seawall.retry.instances.r.maxAttempts: 2")
    assert "seawall.queue.instances.q.max-running" in registry.reload()

    assert (before.settings.max_running, other.settings.retention) == (9, 86_400)


def test_a_variable_and_a_config_server(local, monkeypatch):
    monkeypatch.setenv("SEAWALL_WORKFLOW_INSTANCES_MONTH_END_MAX_RUNNING", "3")
    flow, queue = seawall.Workflow("month-end", local), seawall.Queue("q", local)
    task = queue.task(name="t")(lambda: None)
    with serving() as server:
        server.answer = environment({"seawall.queue.instances.q.maxDepth": 2})
        registry = seawall.configure(seawall.ConfigServer(server.url, "shop"))
        task.enqueue()
        server.answer = environment({"seawall.queue.instances.q.maxDepth": 1})
        registry.reload()

    assert flow.settings.max_running == 3
    with pytest.raises(seawall.QueueFull):
        task.enqueue()


def test_a_closed_or_isolated_registry_does_not_apply(local):
    queue = seawall.Queue("q", local)
    with seawall.Registry(entry(maxRunning=1)):
        assert queue.settings.max_running == 1
    assert queue.settings.max_running is None

    seawall.configure(entry(maxRunning=2))
    with seawall.testing.isolated_registry():
        assert queue.settings.max_running is None
    assert queue.settings.max_running == 2


class Gated:
    """Jobs or runs that end when the test lets them."""

    def __init__(self, kind, store):
        self.started, self.gate = [], threading.Semaphore(0)
        if kind == "queue":
            self.source = seawall.Queue("q", store)
            task = self.source.task(name="t")(lambda: self.work(None))
            self.add = lambda: task.options(partition="a").enqueue()
        else:
            self.source = seawall.Workflow("q", store)
            self.source.step(name="s")(lambda ctx: self.work(ctx))
            self.add = lambda: self.source.start(partition="a")

    def work(self, _):
        self.started.append(1)
        assert self.gate.acquire(timeout=60)


@pytest.mark.parametrize("kind", ["queue", "workflow"])
@pytest.mark.parametrize(
    "limit",
    [
        "maxRunning: 1",
        "maxRunningPerPartition: 1",
        "rateLimiter: slow",
        "rateLimiterPerPartition: slow",
    ],
)
@on("sqlite", pytest.param("postgres", marks=pytest.mark.chaos))
def test_an_operator_slows_a_running_worker_and_speeds_it_up(store, write, kind, limit):
    slow = "seawall.ratelimiter.instances.slow: {limitForPeriod: 1, limitRefreshPeriod: 1000d}\n"
    gated, registry = Gated(kind, store), seawall.configure(write(slow))
    # Its jobs show when the worker has had another round.
    witness = seawall.Queue("witness", store)
    ping = witness.task(name="ping")(lambda: None)

    with seawall.Worker(gated.source, witness):
        gated.add()
        gated.gate.release()
        until(lambda: gated.started)
        ping.enqueue().result(60)
        write(f"{slow}seawall.{kind}.instances.q: {{{limit}}}")
        registry.reload()
        ping.enqueue().result(60)
        for _ in range(4):
            gated.add()
        until(lambda: len(gated.started) >= 2)
        ping.enqueue().result(60)
        assert len(gated.started) == 2

        write(slow)
        registry.reload()
        # A partition that has been told to wait asks again only after a minute.
        if not limit.startswith("rateLimiterPerPartition"):
            until(lambda: len(gated.started) == 5)
        gated.gate.release(4)


def test_retries_and_timeouts_reach_the_tasks_and_steps_that_inherit_them(local):
    queue, flow, calls = seawall.Queue("q", local), seawall.Workflow("q", local), []

    def fail(name):
        calls.append(name)
        raise KeyError

    once = seawall.Retry("once", max_attempts=1)
    task, own = queue.task(fail), queue.task(name="own", retry=once)(fail)
    flow.step(name="step")(lambda ctx: fail("step"))
    section = {"instances": {"q": {"retry": "twice", "completeBy": "7s"}}}
    twice = {"instances": {"twice": {"maxAttempts": 2, "waitDuration": "1ms"}}}

    with seawall.Worker(queue, flow):
        seawall.configure({"seawall": {"queue": section, "workflow": section, "retry": twice}})
        queue.task(name="late")(fail)
        jobs, run = [task.enqueue("task"), own.enqueue("own")], flow.start()
        until(lambda: all(job.state == "dead" for job in jobs))
        run.wait(60)

    assert sorted(calls) == ["own", "step", "step", "task", "task"]
    assert {each.settings.complete_by for each in queue.tasks.values()} == {7}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("maxRunning: 0", "must be a whole number from 1"),
        ("maxRuning: 2", "Did you mean maxRunning"),
        ("ordered: false", "only be set in code"),
        ("rateLimiter: slwo", "Did you mean slow"),
        ("rateLimiter: shared", "needs a store"),
        ("tags.team: a", "has no setting 'tags'"),
        ("maxRunningPerPartition: 2", "ordered partition runs one at a time"),
    ],
)
def test_a_bad_entry_fails_the_reload_and_changes_nothing(local, write, line, message):
    def text(number, line):
        return f"""
            seawall.ratelimiter.configs.default: {{limitForPeriod: 1, limitRefreshPeriod: 1s}}
            seawall.ratelimiter.instances: {{slow.limitForPeriod: {number}, shared.shared: true}}
            seawall.queue.instances.q: {{maxDepth: {number}, {line}}}
        """

    queue = seawall.Queue("q", local, ordered=True)
    registry = seawall.configure(write(text(1, "")))
    write(text(2, line))

    with pytest.raises(seawall.ConfigError, match=message):
        registry.reload()

    assert queue.settings.max_depth == registry.rate_limiter("slow").settings.limit_for_period == 1


def test_another_rate_limiter_gets_permits_of_its_own(local):
    def use(name):
        limiters = {"configs": {"default": {"limitForPeriod": 1, "limitRefreshPeriod": "1s"}}}
        limiters["instances"] = {name: {}}
        seawall.configure(
            {"seawall": {**entry(rateLimiter=name)["seawall"], "ratelimiter": limiters}}
        )
        return queue.permits.limiter.name

    queue = seawall.Queue("q", local)

    assert [use("slow"), use("slower")] == ["slow", "slower"]


def test_an_entry_that_breaks_a_queue_created_during_the_reload_is_logged(local, caplog):
    queue, other = seawall.Queue("q", local, ordered=True), seawall.Queue("q", local)

    live_settings.publish(
        lambda kind, name: {"max_running_per_partition": 2} if name == "q" else {}
    )
    limits = [each.settings.max_running_per_partition for each in (queue, other)]
    live_settings.publish(None)

    assert (limits, "a configuration was not applied" in caplog.text) == ([None, 2], True)


def test_a_queue_with_a_broken_entry_is_not_created(local):
    seawall.configure(entry(maxRunning="many"))

    with pytest.raises(seawall.ConfigError, match="queue 'q' cannot be configured"):
        seawall.Queue("q", local)


def test_check_shows_the_entries_and_their_errors(write):
    name = write("""
        seawall:
          queue.instances.emails: {maxRunning: 2}
          workflow.configs.default: {retry: missing}
          queues.instances.emails: {maxRunning: 2}
    """)

    result = CliRunner().invoke(main, ["check", name])

    assert result.exit_code == 1
    assert "emails (overrides the code)\n  queue\n    maxRunning  2 " in result.output
    assert "application.yml:3: error: no retry has this name" in result.output
    assert "Did you mean queue?" in result.output
    assert "built-in" not in result.output


def test_the_schema_knows_the_settings():
    is_valid = jsonschema.Draft7Validator(json.loads(json.dumps(json_schema()))).is_valid

    assert is_valid(entry(maxRunning=2, rateLimiter="slow", lease="5s"))
    assert is_valid(entry("workflow", undoRetry="patient"))
    assert not any(map(is_valid, [entry(maxRunning=0), entry("workflow", version=2)]))


def test_a_configuration_without_these_sections_does_not_import_the_queues():
    code = """import seawall, sys
seawall.configure({"seawall.retry.instances.r.maxAttempts": 2}).close()
sys.exit("seawall.work" in sys.modules)"""

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
