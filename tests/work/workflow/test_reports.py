"""What a run shows and answers: its record, its events, and the replies of its actions."""

import asyncio
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

import seawall
from seawall import ConfigError, events
from seawall.stores.audit import audit_trail
from seawall.work import RunConflict
from seawall.work.payloads import InvalidPayload
from seawall.work.workflow import count_runs, find_run, search, step_functions
from seawall.work.workflow.actions import RunAction, require_unchanged
from seawall.work.workflow.bulk import apply_to_runs
from seawall.work.workflow.dispatcher import EventDispatcher
from seawall.work.workflow.entries import JournalEntry, RunStatus
from seawall.work.workflow.errors import RunChanged, RunNotFound
from seawall.work.workflow.journal import job_of
from seawall.work.workflow.plan import describe_outline
from seawall.work.workflow.run import Run
from seawall.work.workflow.state import JournalDraft, RunState
from seawall.work.workflow.tags import check_tags
from tests.support.calls import eventually

SECOND = 10**9
NO = seawall.PermanentError("no")


@pytest.fixture
def sql_store(tmp_path):
    """Nothing here depends on the engine."""
    with seawall.connect(f"sqlite:///{tmp_path}/store.db") as store:
        yield store


def entry(words, by=None, **data):
    return JournalEntry(SECOND, *words.split(), "pay", by, data)


def actions(run):
    return [each.action for each in run.record().actions]


def test_the_record_of_a_completed_run(shop):
    shop.workflow("pay", version=3)
    before = time.time()
    run = shop.run(7, id="a", tags={"customer": 17})
    record = run.record()

    assert (record.workflow, record.id, record.version, record.input) == ("trip", "a", 3, 7)
    assert (record.tags, record.parent, record.sleeps_until) == ({"customer": "17"}, None, None)
    assert before - 1 < record.started_at < record.updated_at < time.time() + 1
    first, *_, last = record.history
    assert (first.number, first.time, last.time) == (1, record.started_at, record.updated_at)
    assert first.details == {"input": 7, "tags": {"customer": "17"}}
    assert record.timeline().splitlines()[0] == "    +0.000s  started"
    assert actions(run) == ["compensate", "delete"]


def test_a_run_that_sleeps_says_until_when(shop):
    shop.workflow()
    shop.step("soon", delay="1h", group="g")
    shop.step("later", delay="2h", group="g")
    pending, sleeping = shop.trip.start(delay="3h"), shop.run()

    assert pending.history()[0].details["delay"] == 10_800
    for run, seconds in ((pending, 10_800), (sleeping, 3600)):
        record = run.record()
        assert record.sleeps_until - record.started_at == pytest.approx(seconds, abs=60)
        assert actions(run) == ["cancel"]
        run.cancel()
        assert (run.record().sleeps_until, actions(run)) == (None, [])


def test_a_run_that_waits_lists_what_it_waits_for(shop):
    shop.workflow()
    shop.step("ship", signal="paid", group="g")
    shop.step("pay", approval="ok", group="g")
    record = shop.run().record()

    assert (sorted(record.awaiting), record.awaiting_signals) == (["ok", "paid"], ["paid"])
    assert record.actions == [
        RunAction("signal", "paid", ["ship"]),
        RunAction("approve", "ok", ["pay"]),
        RunAction("reject", "ok", ["pay"]),
        RunAction("cancel"),
    ]


def test_items_are_counted_and_know_their_parent(shop):
    shop.workflow()
    shop.step("pay", each=lambda ctx: ["a", "b", "c"], max_running=1)
    run = shop.run(id="a")
    item = run.children()[1]

    assert run.record().children == {"pay": {"completed": 3}}
    assert item.record().parent == {"workflow": "trip", "id": "a", "step": "pay", "index": 1}
    assert "delete" not in actions(item)
    with pytest.raises(RunConflict, match="is a child of run 'a' of workflow 'trip', and is del"):
        item.delete()
    everything = search.search_children(shop.store, job_of("trip", "a"), None, None, 5, None)
    assert [each.input_index for each in everything] == [0, 1, 2]
    for step, status in ((7, None), (None, "done")):
        with pytest.raises(ConfigError):
            search.search_children(shop.store, job_of("trip", "a"), step, status, 5, None)
    assert asyncio.run(run.children_async("pay", "completed")) == run.children()
    assert run.children("other") == run.children(status="running") == []


def test_children_that_have_not_started_are_pending_and_then_skipped(shop):
    child = shop.workflow(name="shipping")
    shop.step("pack", signal="go")
    shop.workflow().child(child, name="ship", each=lambda ctx: [1, 2, 3], max_running=1)
    run = shop.run()
    assert run.record().children == {"ship": {"running": 1, "pending": 2}}

    run.cancel()
    shop.work(child)
    assert run.record().children == {"ship": {"compensated": 1, "skipped": 2}}


@pytest.mark.parametrize("action", ["approve", "reject", "signal", "cancel", "compensate"])
def test_an_action_says_whether_it_did_anything(shop, mode, action):
    shop.workflow()
    shop.step("pay", **{"signal" if action == "signal" else "approval": "ok"})
    run = shop.run()
    arguments = () if action in ("cancel", "compensate") else ("ok",)
    options = {"key": 1} if action == "signal" else {}

    replies = [mode.method(run, action, *arguments, by="ann", **options) for _ in range(2)]

    assert replies == [True, False]
    shop.work()
    assert "ann" in [each.by for each in run.history()]
    [audited] = audit_trail(shop.store)
    named = {"signal": "ok"} if action == "signal" else {"approval": "ok"} if arguments else {}
    assert (audited.action, audited.details) == (action, named)


@pytest.mark.parametrize("action", ["retry", "resolve"])
def test_a_repair_says_that_it_did_something(shop, mode, action):
    shop.workflow()
    shop.step("pay", pivot=True)
    shop.step("ship")
    shop.does["ship"] = NO
    run = shop.run()
    assert run.record().actions == [
        RunAction("retry", steps=["ship"]),
        RunAction("resolve", steps=["ship"], takes_result=True),
    ]

    assert mode.method(run, action) is True


def test_a_run_is_deleted_only_after_it_has_ended(shop, mode):
    shop.workflow("pay")
    with pytest.raises(RunNotFound):
        Run(shop.store, "trip", "a").delete()
    run = shop.trip.start(id="a")
    revision = run.record().revision
    with pytest.raises(RunConflict, match="cannot delete run 'a' of workflow 'trip': it is pend"):
        mode.method(run, "delete", if_revision=revision)
    shop.work()
    shop.store.execute("UPDATE {jobs} SET state = 'ready'")
    with pytest.raises(RunConflict, match="a worker still has to handle a late signal"):
        mode.method(run, "delete")
    shop.work()
    with pytest.raises(RunChanged, match="has moved on, and is completed"):
        mode.method(run, "delete", if_revision=revision)

    mode.method(run, "delete", if_revision=run.record().revision)
    for method in ("delete", "record", "children", "wait"):
        with pytest.raises(RunNotFound):
            mode.method(run, method)


def test_a_wait_that_times_out_names_its_limit(shop):
    with pytest.raises(seawall.TimeLimitExceeded, match="is still pending after 1ms") as raised:
        shop.workflow("pay").start().wait("1ms")

    assert (raised.value.policy, raised.value.limit) == ("trip", 0.001)


def test_a_result_has_its_type_only_through_the_code_of_its_own_version(shop):
    def pay(ctx) -> Decimal:
        return Decimal(1)

    child = shop.workflow(name="shipping")
    child.step(pay)
    shop.workflow().step(each=lambda ctx: [1])(pay), shop.trip.child(child)
    run = shop.trip.start(id="a")
    shop.work(child)
    shop.workflow(version=2).step(each=lambda ctx: [1])(pay), shop.trip.child(child)

    assert [each.result() for each in (run, *run.children())] == [1, 1, 1]
    assert [each.result() for each in find_run(shop.store, "a").children()] == ["1", "1"]
    assert shop.trip.get("a").result() == "1"


def test_handles_on_one_run_are_equal(shop):
    a, same, b = (Run(shop.store, "trip", id) for id in "aab")

    assert (a == same, a == b, a == "a", len({a, same, b})) == (True, False, False, 2)
    assert repr(a) == "<Run 'a' of workflow 'trip'>"


def test_a_bulk_action_explains_each_run_that_it_leaves_alone(shop):
    shop.workflow("pay")
    runs = [shop.trip.start(id=id) for id in "abc"]
    stale = runs[2].record().revision
    for run in runs[1:]:
        run.cancel(by="ann")
    chosen = [("trip", it.id, it.record().revision) for it in runs[:2]]
    chosen += [("trip", "c", stale), ("trip", "d", stale), ("a:b", "e", stale)]

    no_workflow, undone, changed, missing = apply_to_runs(shop.store, "cancel", chosen, by="bob")

    assert runs[0].history()[-1].text == "cancelled by bob"
    assert undone == "run 'b' of workflow 'trip': it is already being undone"
    assert changed.startswith("run 'c' of workflow 'trip': Already cancelled: the run was")
    assert missing.count("'d'") == 1
    assert no_workflow == "run 'e' of workflow 'a:b': there is no such workflow"
    with pytest.raises(ConfigError):
        apply_to_runs(shop.store, "record", chosen)
    fresh = shop.trip.start(id="f")
    with pytest.raises(ConfigError, match="revision"):
        apply_to_runs(
            shop.store, "cancel", [("trip", "f", fresh.record().revision), ("trip", "a", 1)]
        )
    assert fresh.status == "pending"


@pytest.mark.parametrize(
    ("later", "action", "message"),
    [
        (entry("run recovered"), "cancel", None),
        (entry("step succeeded"), "cancel", None),
        (entry("step late"), "cancel", None),
        (entry("approval requested", approval="ok"), "cancel", None),
        (entry("approval granted", approval="other"), "approve ok", None),
        (entry("approval granted", approval="ok"), "retry", None),
        (entry("step succeeded"), "retry", None),
        (entry("step late"), "retry", "moved on"),
        (entry("children reported"), "resolve", "moved on"),
        (entry("run cancelled", cause="its parent"), "cancel", "moved on"),
        (entry("run retried", "ann"), "retry", "Already retried: the run .* by 'ann'"),
        (entry("approval refused", approval="ok"), "approve ok", "answered: the approval 'ok'"),
        (entry("signal received", signal="paid"), "cancel", "Already sent: the signal 'paid'"),
    ],
)
def test_which_later_entries_make_a_revision_stale(later, action, message):
    start = JournalEntry(5, "run", "started", None, None, {"input": None, "nonce": "n", "grace": 1})
    verb, _, name = action.partition(" ")
    arguments = ([start, later], RunState.of([start]), "1-5", verb, name)
    if message is None:
        require_unchanged(*arguments)
    else:
        with pytest.raises(RunChanged, match=message):
            require_unchanged(*arguments)


@pytest.mark.parametrize("revision", ["0-5", "2-5", "1-6", "x-5", "\N{ARABIC-INDIC DIGIT ONE}-5"])
def test_a_revision_of_another_run_is_refused(revision):
    start = JournalEntry(5, "run", "started", None, None, {"input": None, "nonce": "n", "grace": 1})
    with pytest.raises(RunChanged, match="no such revision"):
        require_unchanged([start], RunState.of([start]), revision, "cancel", "")


@pytest.mark.parametrize(
    ("written", "event", "logged"),
    [
        (entry("run completed"), (events.RunCompleted,), ""),
        (entry("run compensated"), (events.RunCompensated,), ""),
        (entry("run compensating", cause="x"), (events.RunCompensating, "x"), "being undone"),
        (
            entry("run needs_attention", errors=["x"]),
            (events.RunNeedsAttention, ("x",)),
            "needs attention",
        ),
        (entry("run recovered", reason="x"), (events.RunRecovered, "x"), ""),
        (entry("run cancelled", unused=["a"]), (events.SignalUnused, "a"), "takes the signal 'a'"),
        (entry("signal received", signal="a", late=True), (events.SignalUnused, "a"), "signal 'a'"),
        (entry("signal received", signal="a"), None, ""),
        (entry("signal requested", signal="a", answered=False), None, ""),
        (entry("approval requested", approval="ok", until=None, answered=True), None, ""),
        (
            entry("approval requested", approval="ok", until=None, answered=False),
            (events.ApprovalRequested, "pay", "ok", None),
            "",
        ),
        (
            entry("approval requested", approval="ok", until=4 * SECOND, answered=False),
            (events.ApprovalRequested, "pay", "ok", 3),
            "",
        ),
        (entry("children succeeded"), None, ""),
        (entry("step started"), None, ""),
        (entry("undo succeeded"), (events.StepSucceeded, "pay", "undo"), ""),
        (entry("step failed", error="x"), (events.StepFailed, "pay", "step", "x"), ""),
        (entry("step timed_out", error="x"), (events.StepFailed, "pay", "step", "x"), ""),
        (entry("step gave_up"), None, "step 'pay' gave up"),
        (entry("items gave_up"), None, "list of 'pay' gave up"),
        (entry("step late"), (events.StepLate, "pay", "step"), "'pay' came back too late"),
    ],
    ids=lambda value: "_".join(value[1:3]) if isinstance(value, JournalEntry) else "",
)
def test_the_event_and_the_log_line_of_an_entry(shop, caplog, written, event, logged):
    received, workflow = [], shop.workflow()
    workflow.subscribe(received.append)
    dispatcher = EventDispatcher(workflow)

    dispatcher.dispatch("a", [written])
    dispatcher.flush(time.monotonic() + 60)

    def fields(each):
        own = type(each).__annotations__
        return (type(each), *(getattr(each, name) for name in own if name != "run_id"))

    assert [fields(each) for each in received] == ([event] if event else [])
    assert [logged in each for each in caplog.messages] == ([True] if logged else [])


@pytest.mark.parametrize(
    ("value", "delay"),
    [
        ("2s", {"after": 2 * SECOND}),
        (0.5, {"after": SECOND // 2}),
        (timedelta(seconds=2), {"after": 2 * SECOND}),
        (-0.5, {"after": 0}),
        (timedelta(seconds=-1), {"after": 0}),
        (datetime.fromtimestamp(7, UTC), {"at": 7 * SECOND}),
    ],
)
def test_what_a_delay_function_may_return(value, delay):
    assert step_functions.delay_of(value) == delay


@pytest.mark.parametrize("value", [datetime(2030, 1, 1), "soon", None])
def test_what_a_delay_function_may_not_return(value):
    with pytest.raises(InvalidPayload, match="time zone"):
        step_functions.delay_of(value)


def test_items_that_are_too_large_together_fail_their_step(shop, monkeypatch):
    monkeypatch.setattr(step_functions, "MAX_LIST_BYTES", 10)
    shop.workflow()
    shop.step("pay", each=lambda ctx: ctx.input)

    assert shop.run(["abc", "abc"]).status == "completed"
    assert "the items are over the limit" in shop.run(["abc", "abcd"]).record().errors[0]


def test_tags_at_their_limits():
    most = {"n" * 64: "a", **{str(n): "a" for n in range(19)}}
    assert check_tags(most) == most
    for tags in ({**most, "more": 1}, ["a"], {"": 1}, {"n" * 65: 1}, {"a=": 1}, {"\n": 1}, {1: 1}):
        with pytest.raises(ConfigError, match="tag"):
            check_tags(tags)


def test_an_outline_in_words_and_its_task_which_stored_runs_depend_on(shop):
    child = shop.workflow("pack", name="shipping")
    shop.workflow()
    shop.step("b", instead_of=shop.step("a", signal="go", group="g"), approval="ok", delay=1)
    shop.step("d", instead_of=shop.step("c", each=lambda ctx: [], when=lambda ctx: True))
    shop.trip.child(child, name="e")
    shop.step("f", pivot=True, undo=False)
    plan = shop.trip.plan_version.plan

    assert describe_outline(plan.outline) == (
        "a(signal go)|b(delay)(approval ok)(group g), c|d(conditional)(each), "
        "e(child shipping), f(pivot)"
    )
    assert plan.task == "1:4afe138fd515"
    assert repr(shop.trip) == "<Workflow 'trip' version=1>"


def test_an_item_sees_its_steps_signal_and_only_the_results_before_its_group(shop):
    shop.workflow("first")
    shop.step("beside", group="g")
    shop.step("pay", each=lambda ctx: ["x"], signal="go", group="g")
    run = shop.run(id="a")
    run.signal("go", 7)
    shop.work()
    first, item = shop.context("first"), shop.context("pay")

    assert (item.signal, item.results, item.scheduled_for) == (7, {"first": "FIRST"}, None)
    assert (first.signal, first.item, first.index, first.result) == (None,) * 4
    assert repr(first) == "<StepContext step 'first' of run 'a'>"
    assert repr(item) == "<StepContext step 'pay', item 0, of run 'a'>"
    [child] = search.search_children(shop.store, job_of("trip", "a"), "pay", "completed", 5, None)
    assert (child.step, child.input_index, child.run.id) == ("pay", 0, run.children()[0].id)


def test_an_answer_that_contradicts_the_first_says_so(shop):
    shop.workflow()
    shop.step("pay", approval="ok")
    run = shop.trip.start()
    assert [run.approve("ok", data) for data in (1, 1, None)] == [True, False, False]

    with pytest.raises(RunConflict, match="was already granted, with other data"):
        run.approve("ok", 2)
    with pytest.raises(RunConflict, match=r"cannot reject .* was already granted$"):
        run.reject("ok")
    with pytest.raises(RunConflict, match="it is pending, and does not need attention"):
        run.retry()
    shop.work()
    with pytest.raises(RunConflict, match="it is completed, so the approval 'ok' is too late"):
        run.approve("ok")


def test_signals_that_no_worker_has_taken_are_shown_and_are_not_sent_twice(shop):
    shop.workflow()
    shop.step("pay", signal="go")
    run = shop.run(id="a")
    job, revision = job_of("trip", "a"), run.record().revision
    assert search.untaken_signals(shop.store, job, 2) == ([], 0)
    run.signal("go", 1, by="ann", if_revision=revision)
    with pytest.raises(RunChanged, match=r"waits for a worker to take it.*'ann'"):
        run.signal("go", if_revision=revision)
    for data in (2, 3):
        run.signal("go", data)

    latest, count = search.untaken_signals(shop.store, job, 2)
    assert ([(it.name, it.data) for it in latest], count) == ([("go", 2), ("go", 3)], 3)
    assert latest[0].time == pytest.approx(time.time(), abs=60)


def test_a_summary_agrees_with_the_record_and_an_action_selects_by_status(shop):
    shop.workflow()
    shop.step("pay", approval="ok")
    shop.trip.start(id="done").approve("ok")
    record = shop.run(id="waits", tags={"a": "b"}).record()

    [summary] = search.select_runs(shop.store, "cancel")

    for name in ("id", "version", "status", "started_at", "awaiting", "errors", "tags", "revision"):
        assert getattr(summary, name) == getattr(record, name), name
    assert summary.updated_at == record.updated_at
    [done] = search.select_runs(shop.store, "delete", status="completed")
    shop.store.execute("UPDATE {plans} SET served_until = 0")
    assert {it.id: it.stranded for it in shop.trip.runs()} == {"done": False, "waits": True}
    assert done.revision == shop.trip.get("done").record().revision
    assert count_runs(shop.store)["trip"] == dict.fromkeys(RunStatus, 0) | {
        "waiting": 1,
        "completed": 1,
    }
    assert search.select_runs(shop.store, "retry", status="waiting").items == []


def test_the_partition_of_a_run_is_shown_and_found_by_a_text(shop):
    trip = shop.workflow("pay")
    trip.start(id="a", partition="tenant-7"), trip.start(id="b")

    found = [search.partition_of(shop.store, job_of("trip", id)) for id in "ab"]

    assert (found, [it.id for it in trip.search(text="tenant")]) == (["tenant-7", None], ["a"])


def test_a_run_is_not_stranded_while_a_worker_has_its_version(shop):
    shop.workflow()
    shop.step("pay", approval="ok")
    shop.trip.start()
    assert [run.stranded for run in shop.trip.runs()] == [True]

    with shop.worker():
        eventually(lambda: not shop.trip.runs()[0].stranded)


def test_a_cancellation_does_not_give_a_running_step_more_time():
    start = entry("run started", input=None, nonce="n", grace=60 * SECOND)
    attempt = entry("step started", attempt=1, due=2 * SECOND)

    state = RunState.of([start, attempt, entry("run cancelled")])

    assert [each.due for each in state.running.values()] == [2 * SECOND]


def test_a_cancellation_leaves_a_long_step_only_the_grace_period():
    start = entry("run started", input=None, nonce="n", grace=60 * SECOND)
    attempt = entry("step started", attempt=1, due=3600 * SECOND)

    state = RunState.of([start, attempt, entry("run cancelled", by="ann")])

    assert (state.due, state.cause) == (61 * SECOND, "cancelled by ann")


def test_the_times_in_a_history_never_go_back():
    draft = JournalDraft(RunState.of([entry("run started", grace=0)]), SECOND - 1, None)

    draft.write("run", "cancelled")

    assert [each.at for each in draft.entries] == [SECOND]
