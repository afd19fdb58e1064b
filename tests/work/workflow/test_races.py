"""Calls of a user that meet another write to the same run, and the notifications that they send."""

import sqlite3
from contextlib import closing

import pytest

import seawall
from seawall import RunConflict, RunEnded, RunNotFound
from seawall.stores import audit_sql
from seawall.stores.audit import audit_trail
from seawall.work.storage import messages, plans, run_search, runs
from seawall.work.workflow import find_run, journal, list_runs
from seawall.work.workflow.errors import RunChanged
from seawall.work.workflow.run import Run
from tests.support.claims import intercept
from tests.support.notifications import record_notifications
from tests.work.workflow.rounds import started
from tests.work.workflow.shop import kinds


def just_before(monkeypatch, module, name, meanwhile):
    """Calls `meanwhile` once, before the next call of the function `name`."""
    function = getattr(module, name)

    def overtaken(*arguments, **keywords):
        monkeypatch.setattr(module, name, function)
        meanwhile()
        return function(*arguments, **keywords)

    monkeypatch.setattr(module, name, overtaken)


def erase(store, execute=None):
    for table in ("jobs", "runs", "journal"):
        (execute or store.execute)(f"DELETE FROM seawall_{table}")


@pytest.fixture
def conn(stepped):
    with closing(sqlite3.connect(stepped.store.path)) as conn:
        yield conn


@pytest.fixture
def order(stepped):
    order = stepped.workflow("first")
    stepped.step("confirm", signal="paid")
    return order


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_start_whose_earlier_run_has_just_been_deleted_makes_a_new_one(
    stepped, order, conn, monkeypatch, is_joined
):
    order.start("old", id="a")
    execute = conn.execute if is_joined else None
    just_before(monkeypatch, runs, "first_page", lambda: erase(stepped.store, execute))

    run = order.start("new", id="a", conn=conn if is_joined else None)
    conn.commit()

    assert run.record().input == "new"


def test_a_repeated_start_in_a_transaction_is_compared_with_the_first(order, conn):
    assert order.start(1, id="a", conn=conn) == order.start(1, id="a", conn=conn)

    with pytest.raises(RunConflict, match="with another input"):
        order.start(2, id="a", conn=conn)


def test_changed_steps_are_rejected_in_a_transaction_too(stepped, order, conn):
    order.start()

    with pytest.raises(seawall.work.WorkflowChanged):
        stepped.workflow("other").start(conn=conn)


def test_a_plan_is_checked_and_declared_once(stepped, order, conn, monkeypatch):
    stepped.workflow("other", name="other").start()
    order.start(conn=conn), conn.commit()
    monkeypatch.delattr(plans, "find_conflicts")
    order.start()
    monkeypatch.delattr(plans, "declare")

    order.start(), order.start(conn=conn), conn.commit()
    order.plan_version.start_operation("a", None, order.start_data(None)).run(stepped.store)

    assert len(order.runs()) == 5


def test_an_action_on_a_run_that_has_just_been_deleted_finds_none(stepped, order, monkeypatch):
    run = order.start()
    just_before(monkeypatch, runs, "append_from_outside", lambda: erase(stepped.store))

    with pytest.raises(RunNotFound):
        run.cancel()


def test_an_action_on_a_run_whose_id_has_just_been_used_again_reads_the_new_run(
    stepped, order, monkeypatch
):
    _, run = started(stepped, "a")

    def start_again():
        erase(stepped.store)
        stepped.workflow(version=2)
        for name in "xyz":
            stepped.step(name, group="g")
        started(stepped, "a")[0].step()

    just_before(monkeypatch, runs, "append_from_outside", start_again)

    with pytest.raises(RunConflict, match="it has completed"):
        run.cancel()


def test_an_action_that_is_overtaken_twice_reads_only_what_is_new(stepped, order, monkeypatch):
    worker, run = started(stepped, "a")
    append, read, pages = runs.append_from_outside, runs.read, []
    meanwhile = iter([worker.step, lambda: (run.signal("paid"), worker.start())])

    def overtaken(*arguments, **keywords):
        next(meanwhile, bool)()
        return append(*arguments, **keywords)

    monkeypatch.setattr(runs, "append_from_outside", overtaken)
    monkeypatch.setattr(
        runs, "read", lambda wanted, most: pages.extend(wanted) or read(wanted, most)
    )

    assert run.cancel()
    assert [page for _, page in pages if page >= 0] == [0, 2, 4]
    assert kinds(run)[-3:] == ["signal_received", "step_started", "run_cancelled"]


def test_a_signal_from_an_old_view_is_not_sent_after_a_worker_has_taken_another(
    stepped, order, monkeypatch
):
    worker, run = started(stepped, "a")
    worker.step()
    seen = run.record().revision
    run.signal("paid", by="ann")
    just_before(monkeypatch, stepped.store, "transaction", worker.start)

    with pytest.raises(RunChanged, match="Already sent: the signal 'paid' was received at"):
        run.signal("paid", if_revision=seen)


def test_which_signals_are_audited(stepped, order, conn):
    run = order.start(id="a")
    assert run.signal("paid", if_revision=run.record().revision)
    for options in ({}, {"by": "ann"}, {"reason": "by phone"}):
        run.signal("paid", **options)
    sent = [run.signal("paid", key="k", by="bob", conn=conn) for _ in range(2)]
    conn.commit()
    assert [*sent, run.signal("paid", key="k", by="bob")] == [True, False, False]
    run.cancel()

    with pytest.raises(RunEnded, match="signal 'paid' to run 'a' of workflow 'trip': the run is"):
        run.signal("paid", by="late")

    trail = audit_trail(stepped.store, action="signal")
    assert [(each.by, each.reason) for each in trail][::2] == [("bob", ""), ("ann", "")]
    assert [each.details for each in trail] == [{"signal": "paid"}] * 3


@pytest.mark.parametrize("meanwhile", ["another write", "a worker takes them", "nothing"])
def test_each_late_signal_reaches_the_journal_once(stepped, order, monkeypatch, meanwhile):
    worker, run = started(stepped, "a")
    send = messages.send_signal("workflow:trip:a", "paid", None, None, "1", may_lock=False)
    if meanwhile == "nothing":
        send.run(stepped.store)
        monkeypatch.setattr(journal, "MAX_BYTES", 1)
    run.cancel()

    def write():
        journal.append_command(
            stepped.store, "workflow:trip:a", None, lambda it: it.write("run", "recovered")
        )

    if meanwhile == "another write":
        just_before(monkeypatch, runs, "append_from_outside", write)
    elif meanwhile == "a worker takes them":
        just_before(monkeypatch, journal, "require", lambda: (worker.round(1), worker.round()))

    with pytest.raises(RunEnded):
        run.signal("paid", 2)

    late = [each.details["data"] for each in run.history() if each.kind == "signal_received"]
    assert late == ([1, 2] if meanwhile == "nothing" else [2])


def test_a_late_signal_leaves_the_reports_of_children_to_a_worker(stepped, order):
    run = order.start(id="a")
    run.signal("paid")
    stepped.store.execute("UPDATE {messages} SET kind = 'report'")
    run.cancel()

    with pytest.raises(RunEnded):
        run.signal("paid")

    assert [each.kind for each in messages.read(["workflow:trip:a"], 9).run(stepped.store)] == [
        "report"
    ]
    assert stepped.store.read("SELECT count(*) FROM {journal}") == [(3,)]


def test_an_applications_own_signal_is_one_batch_and_needs_no_audit_table(
    stepped, order, conn, monkeypatch
):
    run = order.start()
    batches = []
    intercept(monkeypatch, stepped.store, "{messages}", lambda send: batches.append(1) or send())

    run.signal("paid"), run.signal("paid", conn=conn), conn.commit()

    assert (batches, stepped.store.has(audit_sql.SCHEMA)) == ([1], False)


def test_a_persons_first_signal_in_a_transaction_is_audited(stepped, order, conn):
    order.start().signal("paid", by="ann", conn=conn), conn.commit()

    assert [each.by for each in audit_trail(stepped.store)] == ["ann"]


def test_a_new_run_in_a_transaction_is_not_read_back(order, conn, monkeypatch):
    monkeypatch.delattr(runs, "first_page")

    run = order.start(conn=conn)
    conn.commit()

    assert run.status == "pending"


def test_a_workers_entry_from_outside_is_tried_again_after_a_pause(stepped, order, monkeypatch):
    worker, run = started(stepped, "a")
    monkeypatch.setattr("seawall.work.poll.SYSTEM_CLOCK", stepped.clock)
    just_before(monkeypatch, runs, "append_from_outside", worker.step)

    def recover(draft):
        draft.write("run", "recovered")

    draft = journal.append_command(stepped.store, "workflow:trip:a", "me", recover)

    assert (draft.base, kinds(run)[4:], stepped.clock.sleeps) == (4, ["run_recovered"], [0.002])
    monkeypatch.delattr(runs, "append_from_outside")
    assert journal.append_command(stepped.store, "workflow:trip:a", "me", id).entries == []


def test_only_a_write_that_gives_workers_something_to_do_notifies_them(stepped, order, conn):
    order.start(id="warm")
    notified = record_notifications(stepped.store)
    run = order.start(id="a")
    assert notified() == ["workflow:trip"]

    for act in (
        lambda: run.signal("paid"),
        lambda: (run.signal("paid", conn=conn), conn.commit()),
        run.cancel,
    ):
        act()
        assert notified() == ["workflow:trip"]
    assert (run.cancel(), notified()) == (False, [])


def test_a_search_leaves_out_a_run_that_has_just_left_the_status(stepped, order, monkeypatch):
    run = order.start()
    just_before(monkeypatch, run_search, "load", run.cancel)

    assert order.runs("pending") == []


def test_a_search_by_text_passes_over_a_run_that_is_being_deleted(stepped, order):
    order.start("needle")
    stepped.store.execute("DELETE FROM {journal}")

    assert order.search(text="needle").items == []


def test_a_store_that_has_no_tables_has_no_runs(stepped):
    run = Run(stepped.store, "trip", "a")

    for read in (run.record, run.wait, run.cancel, lambda: run.approve("ok")):
        with pytest.raises(RunNotFound, match="workflow 'trip' has no run 'a'"):
            read()


def test_a_name_with_a_colon_does_not_reach_a_run_of_another_workflow(stepped, order):
    order.start(id="a:b")

    assert list_runs(stepped.store, workflow="trip:a") == []
    with pytest.raises(RunNotFound, match="there is no run 'b' in the namespace"):
        find_run(stepped.store, "b", workflow="trip:a")
    with pytest.raises(RunNotFound, match="there is no run 'b' in the namespace"):
        find_run(stepped.store, "b")
