"""The audit trail in each store: its transactions, its races and its limits."""

import json
import os
import sqlite3
import time
from contextlib import closing

import pytest
from click.testing import CliRunner

import seawall
from seawall import audit_trail
from seawall.cli import main
from seawall.core.audit import Actor, AuditQuery, NewEntry, acting_from
from seawall.core.audit.actors import Bulk
from seawall.policies.overrides import fleet_status, release_override, set_override, storage
from seawall.stores import audit_sql
from seawall.stores.redis import audit as audit_redis
from seawall.testing import isolated_store
from seawall.work.jobs.actions import apply_to_jobs
from tests.support.fleet import fleet
from tests.support.stores import on

ROUNDS = 5
TIMEOUT = 30 * 10**9
ENTRY = NewEntry(Actor("ada", "", "cli", None), "cancel", "job", "mail")
# Each line is an action. Both processes wait for the same moment, and then do it.
RACER = """
    from seawall.policies.overrides import release_override, set_override
    from seawall.work.schedules.actions import apply_to_schedule
    from seawall.work.workflow import find_run

    say("ready")
    while line := hear():
        moment, action, seen = json.loads(line)
        who = {"by": str(os.getpid()), "reason": "race", "if_revision": seen}
        time.sleep(max(moment - time.time(), 0))
        try:
            eval(action)
            say(who["by"])
        except (seawall.StateChanged, seawall.RunNotFound):
            say(None)
"""


@pytest.fixture
def race(site, store):
    """Lets two processes do one action at once. Exactly one may succeed, and be recorded."""

    def race(action, seen):
        count = len(audit_trail(store, limit=1000))
        line = json.dumps([time.time() + 0.02, action, seen])
        for racer in racers:
            racer.say(line)
        (winner,) = filter(None, [racer.hear() for racer in racers])
        entries = audit_trail(store, limit=1000)
        assert (len(entries), entries[0].by) == (count + 1, winner), action

    with fleet(site, RACER, 2) as racers:
        for racer in racers:
            racer.hear()
        yield race


def test_of_two_processes_that_saw_one_state_exactly_one_acts(site, store, race):
    for _ in range(ROUNDS):
        for function in ("set_override", "release_override"):
            race(f"{function}(store, 'pay', **who)", fleet_status(store).revision_of("pay"))
    if site.kind == "redis":
        return
    queue, order = seawall.Queue("mail", store), seawall.Workflow("order", store)
    send = queue.task(name="send")(lambda: None)
    order.step(name="check", approval="boss")(lambda ctx: None)
    order.step(name="ship", signal="paid")(lambda ctx: None)
    runs = [order.start(None) for _ in range(ROUNDS)]
    schedule = send.schedule(every="1h")
    schedule.pause()
    for _ in range(ROUNDS):
        job = send.enqueue()
        for verb in ("pause", "resume"):
            race(f"seawall.Queue('mail', store).{verb}(**who)", queue.stats().revision)
        for verb in ("resume", "pause"):
            action = f"apply_to_schedule(store, {verb!r}, 'mail', 'send', **who)"
            race(action, schedule.record().revision)
        action = f"seawall.Job(seawall.Queue('mail', store), {job.id!r}).cancel(**who)"
        race(action, job.record().revision)
    for call in ("approve('boss', **who)", "signal('paid', **who)", "delete(**who)"):
        seawall.Worker(order).run_until_idle()
        for run in runs:
            race(f"find_run(store, {run.id!r}).{call}", run.record().revision)


def test_an_action_whose_entry_cannot_be_written_does_not_happen(sql_store, monkeypatch):
    queue, order = seawall.Queue("mail", sql_store), seawall.Workflow("order", sql_store)
    send = queue.task(name="send")(lambda: None)
    order.step(name="ship", signal="paid")(lambda ctx: None)
    job, run, schedule = send.enqueue(), order.start(None), send.schedule(every="1h")
    monkeypatch.setattr(audit_sql, "_DELETE_EXPIRED", "SELECT 1 FROM {no_such_table}")

    for action in (
        *(job.cancel, queue.pause, schedule.pause, run.cancel),
        lambda: run.signal("paid", reason="by phone"),
        lambda: set_override(sql_store, "pay"),
    ):
        with pytest.raises(Exception, match="no_such_table"):
            action()

    seawall.Worker(order).run_until_idle()
    assert (job.state, run.status) == ("ready", "waiting")
    assert not (queue.stats().paused or schedule.record().paused)
    assert (fleet_status(sql_store).overrides, audit_trail(sql_store)) == ({}, [])


def test_a_signals_entry_commits_with_the_callers_transaction(tmp_path):
    path = tmp_path / "app.db"
    with seawall.connect(str(path)) as store, closing(sqlite3.connect(path)) as conn:
        order = seawall.Workflow("order", store)
        order.step(name="ship", signal="paid")(lambda ctx: None)
        order.start(None, id="17")
        for by, end in (("ada", conn.rollback), ("bo", conn.commit), ("cy", conn.commit)):
            conn.execute("BEGIN")
            order.signal("17", "paid", key="once", by=by, reason="by phone", conn=conn)
            end()

        assert [each.by for each in audit_trail(store)] == ["bo"]


def test_a_signal_from_code_is_recorded_if_it_says_who_or_why(tmp_path):
    with seawall.connect(str(tmp_path / "app.db")) as store:
        order = seawall.Workflow("order", store)
        order.step(name="ship", signal="paid")(lambda ctx: None)
        for id, who in enumerate([{}, {"by": "ada"}, {"reason": "by phone"}]):
            order.signal(id, "paid", **who)

        assert [each.id for each in audit_trail(store)] == ["2", "1"]


def test_changes_from_code_to_a_shared_breaker_and_the_configuration(store, tmp_path):
    path = tmp_path / "application.properties"
    path.write_text("resilience4j.retry.instances.pay.maxAttempts=2")
    with seawall.Registry(path, store=store) as registry:
        breaker = seawall.CircuitBreaker("pay", store=store)
        breaker.transition_to("OPEN", by="ada", reason="drill")
        with pytest.raises(seawall.ConfigError):
            breaker.reset(by=17)
        assert breaker.state == "OPEN"
        breaker.reset()
        path.write_text("resilience4j.retry.instances.pay.maxAttempts=4")
        keys = registry.reload(by="bo", reason="more attempts")
        assert registry.reload() == []

    reloaded, reset, moved = audit_trail(store)
    assert [(it.text, it.by, it.reason) for it in (moved, reloaded)] == [
        ("moved circuit breaker 'pay' to OPEN", "ada", "drill"),
        ("refreshed the configuration", "bo", "more attempts"),
    ]
    assert (reset.text, reset.source) == ("reset circuit breaker 'pay'", "code")
    assert f"pid {os.getpid()}" in reset.by and [reloaded.details["changed"]] == keys


def test_a_reload_stands_if_its_entry_cannot_be_stored(tmp_path, monkeypatch, caplog):
    def fail(*_):
        raise seawall.StoreUnavailable("it is down")

    path = tmp_path / "application.properties"
    path.write_text("resilience4j.retry.instances.pay.maxAttempts=2")
    with seawall.connect(str(tmp_path / "app.db")) as store:
        monkeypatch.setattr(audit_sql, "record", fail)
        with seawall.Registry(path, store=store) as registry:
            path.write_text("resilience4j.retry.instances.pay.maxAttempts=4")
            registry.reload()

            assert registry.retry("pay").settings.max_attempts == 4
    assert "the refresh is missing from the audit trail" in caplog.text


def test_a_poll_during_an_override_does_not_change_its_revision(store, monkeypatch):
    with seawall.Registry(store=store) as registry:
        overrides, submit, seen = registry.overrides, storage.submit, []

        def submit_and_poll(*arguments):
            result = submit(*arguments)
            overrides.fetch_from_store(storage.TIMEOUT)
            seen.append(fleet_status(store).revision_of("pay"))
            return result

        monkeypatch.setattr(storage, "submit", submit_and_poll)
        overrides.force("pay")
        overrides.fetch_from_store(storage.TIMEOUT)

        assert overrides.release("pay", if_revision=seen[0]) is not None


def test_a_flood_of_one_action_pushes_out_no_other(store, monkeypatch):
    for module in (audit_sql, audit_redis):
        monkeypatch.setattr(module, "MAX_PER_GROUP", 3)
    with acting_from("cli"):
        set_override(store, "pay", by="ada", reason="nul \0, half \ud800")
    release_override(store, "pay")

    for number in range(6):
        set_override(store, f"host-{number}")

    entries = audit_trail(store)
    assert [each.name for each in entries] == ["host-5", "host-4", "host-3", "pay", "pay"]
    assert entries[-1].reason == "nul \\x00, half \\ud800"
    assert f"pid {os.getpid()}" in entries[0].by
    assert audit_trail(store, before=entries[2].number, limit=1) == entries[3:4]
    assert audit_trail(store, name="pay", action="force-open") == entries[4:]


def test_old_entries_are_hidden_and_then_deleted():
    with isolated_store() as isolated:
        store = seawall.connect("unused.db")
        queue = seawall.Queue("mail", store)
        queue.pause()
        isolated.clock.advance("401d")
        assert audit_trail(store) == []
        queue.resume()

        assert store.read("SELECT action FROM {audit}") == [("resume",)]


def test_a_bulk_action_counts_all_its_batches(sql_store, monkeypatch):
    monkeypatch.setattr("seawall.work.jobs.actions.SWEEP_SIZE", 2)
    mail, sms = (seawall.Queue(name, sql_store).task(name="send")(lambda: 1) for name in "ab")
    jobs = [task.enqueue() for task in (mail, mail, mail, sms)]

    apply_to_jobs(sql_store, "cancel", [(job.id, None) for job in jobs])
    assert [jobs[0].queue.purge("cancelled") for _ in range(2)] == [3, 0]

    assert [each.text for each in audit_trail(sql_store)] == [
        *("deleted 3 jobs of queue 'a'", "cancelled 4 jobs")
    ]


def test_plain_work_does_not_touch_the_trail(sql_store):
    queue, order = seawall.Queue("mail", sql_store), seawall.Workflow("order", sql_store)
    order.step(name="ship", signal="paid")(lambda ctx: None)
    job, run = queue.task(name="send")(lambda: 1).enqueue(), order.start(None)
    run.signal("paid")

    seawall.Worker(queue, order).run_until_idle()

    assert (job.state, run.status, audit_trail(sql_store)) == ("succeeded", "completed", [])
    assert not sql_store.has(audit_sql.SCHEMA)


def test_the_command(site, store):
    def run(*words):
        return CliRunner().invoke(main, words, env=site.env)

    store.ping()
    assert run("audit").output.startswith("No such action")
    assert run("breakers", "force-open", "pay", "--reason", " ").exit_code == 2
    run("breakers", "force-open", "pay", "--by", "ada", "--reason", "down\x1b[2J")
    assert "nothing changed" in run("breakers", "force-open", "pay", "--by", "bo").output
    assert "Already changed" in run("breakers", "release", "pay", "--if-revision", "free-0").output
    (shown,) = json.loads(run("breakers", "list", "--json").output)
    run("breakers", "release", "pay", "--by", "lin", "--if-revision", shown["revision"])

    first = run("audit", "--limit", "1")
    assert "lin  cli     released circuit breaker 'pay'" in first.output
    rest = run("audit", "--limit", "1", *first.output.split()[-2:]).output
    assert "ada" in rest and "\x1b" not in rest and "more" not in rest
    assert len(json.loads(run("audit", "--kind", "breaker", "--json").output)) == 2


def test_an_action_on_one_object_counts_one(store):
    set_override(store, "pay")

    assert [each.count for each in audit_trail(store)] == [1]


def test_an_object_of_a_bulk_action_has_its_own_entry(sql_store):
    send = seawall.Queue("mail", sql_store).task(name="send")(lambda: 1)
    first, second = send.enqueue(), send.enqueue()

    apply_to_jobs(sql_store, "cancel", [(first.id, None), (second.id, None)])

    def found(**filters):
        return [(each.id, each.count) for each in audit_trail(sql_store, **filters)]

    assert found() == found(name="mail") == [("", 2)]
    assert found(id=first.id) == found(id=first.id, name="mail") == [(first.id, 1)]
    assert found(id=first.id, name="other") == []


def test_an_entry_is_kept_for_400_days():
    with isolated_store() as isolated:
        store = seawall.connect("unused.db")
        queue = seawall.Queue("mail", store)
        queue.pause()
        isolated.clock.advance(400 * 86_400 - 3600)
        queue.resume()

        assert [each.action for each in audit_trail(store)] == ["resume", "pause"]


def record(store, names, entry=ENTRY):
    """Writes an entry for each name, as one action."""
    subjects = "SELECT name, 'id' AS id FROM {each names(name TEXT)} AS n"
    write = audit_sql.record_each(entry, subjects, {"names": [(name,) for name in names]})
    store.ensure(audit_sql.SCHEMA)
    store.batch(write.statements)


def count_rows(store):
    return store.read("SELECT count(*) FROM {audit}")[0][0]


@on("sqlite")
def test_sql_keeps_20000_of_a_group_and_deletes_up_to_2000_at_a_time(store):
    record(store, ["mail"] * 22_001)
    assert count_rows(store) == 20_001
    record(store, ["mail"])
    assert count_rows(store) == 20_000
    assert (len(audit_trail(store)), audit_trail(store, limit=1)[0].number) == (50, 22_002)


@on("sqlite")
def test_each_action_deletes_a_few_entries_that_are_too_old(frozen):
    record(frozen.store, ["mail"] * 30)
    frozen.advance(400 * 86_400 * 10**6)

    for left in (30 - 21 + 1, 2):
        record(frozen.store, ["mail"])
        assert count_rows(frozen.store) == left


@on("redis")
def test_redis_keeps_1000_of_a_group_and_finds_an_entry_behind_them(store):
    store.add_audit(ENTRY._replace(action="pause", kind="queue"), None, TIMEOUT)
    for number in range(1001):
        store.add_audit(ENTRY._replace(id=str(number)), None, TIMEOUT)

    assert [each.action for each in audit_trail(store, kind="queue")] == ["pause"]
    assert [len(audit_trail(store, id=id)) for id in "01"] == [0, 1]
    assert [each.id for each in audit_trail(store, kind="job", limit=2)] == ["1000", "999"]


@pytest.mark.parametrize(
    ("query", "total", "sizes"),
    [
        (AuditQuery(limit=5), 2500, [5]),
        (AuditQuery(kind="job", limit=1000), 2500, [1000]),
        (AuditQuery(kind="run"), 2500, [1000] * 3),
        (AuditQuery(kind="run"), 999, [1000]),
    ],
)
def test_redis_is_asked_for_no_more_pages_than_a_query_needs(query, total, sizes):
    asked, fields = [], json.dumps(ENTRY.fields())

    def run_script(arguments):
        before, size, _ = map(int, arguments)
        asked.append((min(before - 1, total), size))
        return [f"[{n}, 0, {fields}]" for n in range(min(before - 1, total), 0, -1)[:size]]

    audit_redis.read(query, run_script)

    assert asked == [(total - 1000 * page, size) for page, size in enumerate(sizes)]


@pytest.mark.parametrize(
    ("batches", "listed"),
    [
        ([""], []),
        (["a"], [("a", 1)]),
        (["a", "", "aa"], [("a", 3)]),
        (["ab"], [("", 2)]),
        (["a", "b"], [("", 2)]),
        (["ab", "a"], [("", 3)]),
    ],
)
@on("sqlite")
def test_a_bulk_action_has_a_name_only_if_all_its_objects_share_it(store, batches, listed):
    record(store, ["other"])
    for names in batches:
        record(store, names, ENTRY._replace(actor=ENTRY.actor._replace(bulk=Bulk("token", {}))))

    assert [(each.name, each.count) for each in audit_trail(store)] == [*listed, ("other", 1)]


@on("sqlite")
@pytest.mark.parametrize(
    ("query", "index", "count"),
    [
        (AuditQuery(), "audit_listed", 2),
        (AuditQuery(only_notable=True), "audit_notable", 1),
        (AuditQuery(kind="job", name="mail"), "audit_by_name", 2),
        (AuditQuery(id="id"), "audit_by_id", 2),
        (AuditQuery(kind="job", name="mail", id="id"), "audit_by_id", 2),
    ],
)
def test_each_kind_of_query_has_an_index(trace, store, query, index, count):
    record(store, ["mail"])
    record(store, ["mail"], ENTRY._replace(actor=Actor("app", "", "code", None)))

    assert len(store.shared.read_audit(query, TIMEOUT)) == count

    with closing(sqlite3.connect(store.path)) as db:
        [(*_, plan)] = db.execute(f"EXPLAIN QUERY PLAN {trace.statements[-1]}")
    assert index in plan


@on("redis")
def test_the_trail_of_a_lazy_redis_store_can_be_read(site, store):
    set_override(store, "pay")

    with seawall.connect(lambda: site.url, namespace=site.namespace) as lazy:
        assert [each.name for each in audit_trail(lazy)] == ["pay"]
