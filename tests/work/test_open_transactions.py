"""On PostgreSQL, rows that the application's open transaction has locked hold up nothing else."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psycopg
import pytest

import seawall
from seawall.stores.adapters import adapt
from seawall.stores.joined import JoinedStore
from seawall.work.jobs.claims import JobResult
from seawall.work.storage import claims, loads, locks, messages, plans, run_deletion, runs, sweeps
from seawall.work.workflow import supervisor
from tests.support.claims import intercept
from tests.support.servers import until
from tests.support.stores import on

pytestmark = on("postgres")


class App:
    """`held` is a task or step that runs until `gate` is set."""

    def __init__(self, site, store, conn):
        self.site, self.store, self.conn = site, store, conn
        self.gate, self.calls = Event(), []
        self.other = seawall.Queue("other", store)
        self.ping = self.other.task(name="ping")(lambda: "pong")

    def held(self, *_):
        self.calls.append("held")
        assert self.gate.wait(30)
        return "done"

    def worker(self, *sources, concurrency=1):
        return seawall.Worker(self.other, *sources, concurrency=concurrency)

    def assert_goes_on(self):
        for _ in range(3):
            assert self.ping.enqueue().result(timeout=4) == "pong"

    def end(self, keep):
        self.conn.commit() if keep else self.conn.rollback()

    def lease_has_passed(self):
        return self.store.read("SELECT 1 FROM {jobs} WHERE fence = 1 AND lease_until < {now}")

    def waiters(self):
        return self.store.read("SELECT count(*) FROM pg_locks WHERE NOT granted")[0][0]


def unheld(store):
    [rows] = loads.of_queues(store, ["other"])
    return next(count for label, _, count, _ in rows if label == "unheld")


@pytest.fixture
def app(site, store):
    with psycopg.connect(site.url) as conn:
        app = App(site, store, conn)
        yield app
        app.gate.set()


@pytest.mark.parametrize("fails", [False, True])
def test_a_locked_job_gets_its_result_and_progress_afterwards(app, fails):
    queue = seawall.Queue("q", app.store)

    @queue.task
    def work():
        app.held()
        seawall.current_job().progress(1)
        if fails:
            raise seawall.PermanentError("no")

    job = work.enqueue()
    with app.worker(queue):
        until(lambda: app.calls)
        job.cancel(conn=app.conn)
        app.gate.set()
        app.assert_goes_on()
        app.end(keep=fails)
        until(lambda: job.state == ("cancelled" if fails else "succeeded"))

    assert (app.calls, job.record().progress) == (["held"], 1)


@pytest.mark.parametrize("keep", [False, True])
def test_a_locked_run_gets_its_steps_result_afterwards(app, keep):
    order = seawall.Workflow("order", app.store)
    order.step(name="book")(app.held).undo(lambda ctx: app.calls.append("undo"))
    order.step(name="pay", pivot=True)(lambda ctx: app.calls.append("pay"))

    run = order.start()
    with app.worker(order):
        until(lambda: app.calls)
        run.cancel(conn=app.conn)
        app.gate.set()
        app.assert_goes_on()
        app.end(keep)
        assert run.wait(10) == ("compensated" if keep else "completed")

    assert app.calls == ["held", "undo" if keep else "pay"]


def test_a_lock_that_outlasts_the_lease_loses_no_claim(app):
    queue = seawall.Queue("q", app.store, lease="400ms")
    order = seawall.Workflow("order", app.store, lease="400ms")
    order.step(name="book")(app.held)

    @queue.task
    def work():
        app.held()
        return seawall.current_job().active

    job, run = work.enqueue(), order.start()
    with app.worker(queue, order, concurrency=2):
        until(lambda: len(app.calls) == 2)
        job.cancel(conn=app.conn)
        run.cancel(conn=app.conn)
        until(lambda: len(app.lease_has_passed()) == 2)
        app.end(keep=False)
        # What another worker does, before the holder has renewed anything.
        assert sweeps.sweep("q", 10**15).run(app.store).recovered == []
        assert plans.find_expired_or_overdue(0, 0).run(app.store) == []
        app.gate.set()
        assert (job.result(timeout=10), run.result(timeout=10)) == (True, "done")

    assert app.calls == ["held", "held"]


def test_a_run_whose_lease_is_renewed_just_before_the_supervisor_locks_it_is_kept(app):
    order = seawall.Workflow("order", app.store)
    order.step(name="book")(app.held)
    order.start()
    runs_of = claims.Subscription("workflow:order", [order.plan_version.plan.task], "w", 1)
    [claim] = claims.claim(runs_of, 1, 0).run(app.store)
    app.store.execute("UPDATE {jobs} SET lease_until = 0")
    # This stops a statement after it has taken its snapshot, and before it locks any row.
    app.store.execute("""CREATE FUNCTION {stop}() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END $$""")
    app.store.execute("CREATE TRIGGER stop BEFORE UPDATE ON {runs} EXECUTE FUNCTION {stop}()")
    app.conn.execute("SELECT pg_advisory_xact_lock(1)")

    with ThreadPoolExecutor(1) as pool:
        revoked = pool.submit(supervisor.sweep, app.store, None, "other")
        until(lambda: app.waiters() or revoked.done())
        renewal = claims.renew(app.store, {claim: 10**12})
        assert not revoked.done()
        app.end(keep=False)

    assert (renewal.lost, revoked.result()) == ([], 0)


def test_a_step_that_ended_in_time_is_not_overdue_for_a_lock(app):
    order = seawall.Workflow("order", app.store)
    order.step(name="book")(app.held)

    run = order.start()
    with app.worker(order):
        until(lambda: app.calls)
        app.store.execute("UPDATE {runs} SET due = {now}")
        assert plans.find_expired_or_overdue(0, 0).run(app.store)
        run.cancel(conn=app.conn)
        app.gate.set()
        app.assert_goes_on()
        assert plans.find_expired_or_overdue(0, 0).run(app.store) == []
        app.end(keep=False)
        assert run.result(timeout=10) == "done"


def test_a_child_reports_to_a_locked_parent_and_a_signal_waits_for_it(app):
    order, ship = seawall.Workflow("order", app.store), seawall.Workflow("ship", app.store)
    ship.step(name="send")(app.held)
    order.child(ship)
    order.step(name="confirm", signal="paid")(lambda ctx: ctx.signal)
    order.step(name="close", approval="manager")(lambda ctx: ctx.results["confirm"])

    run = order.start()
    with app.worker(order, ship):
        until(lambda: app.calls)
        with psycopg.connect(app.site.url) as other:
            run.approve("manager", conn=app.conn)
            run.signal("paid", 5, conn=other)
        app.gate.set()
        assert run.children()[0].wait(4) == "completed"
        app.assert_goes_on()
        app.end(keep=True)
        assert run.result(timeout=10) == 5


@pytest.mark.parametrize("keep", [False, True])
def test_a_child_starts_no_pivot_while_its_parent_may_be_cancelled(app, keep):
    order, ship = seawall.Workflow("order", app.store), seawall.Workflow("ship", app.store)
    ship.step(name="pack")(app.held)
    ship.step(name="send", pivot=True)(lambda ctx: app.calls.append("sent"))
    order.child(ship)

    run = order.start()
    with app.worker(order, ship):
        until(lambda: app.calls)
        run.cancel(conn=app.conn)
        app.gate.set()
        app.assert_goes_on()
        assert app.calls == ["held"]
        app.end(keep)
        assert run.wait(10) == ("compensated" if keep else "completed")
    assert ("sent" in app.calls) is not keep


def test_a_worker_is_not_idle_before_it_has_woken_a_parent_that_was_locked(app, monkeypatch):
    order, ship = seawall.Workflow("order", app.store), seawall.Workflow("ship", app.store)
    ship.step(name="send")(lambda ctx: run.approve("manager", conn=app.conn))
    order.child(ship)
    order.step(name="skipped", when=lambda ctx: False, approval="manager")(lambda ctx: None)

    def report(send):
        results = send()
        app.end(keep=False)
        return results

    run = order.start()
    intercept(monkeypatch, app.store, "RETURNING job, announced", report)
    app.worker(order, ship).run_until_idle(timeout=10)

    assert run.status == "completed"


def test_a_message_does_not_lock_a_run_that_a_worker_has_claimed(app):
    """That worker's writes would be rejected, as often as a fan-out's items report."""
    order = seawall.Workflow("order", app.store)
    order.step(name="book")(app.held)
    parent, child = (f"workflow:order:{order.start().id}" for _ in range(2))
    app.store.execute("UPDATE {jobs} SET state = 'running' WHERE id = :id", {"id": parent})
    report = messages.NewMessage(parent, "report", "book", None, "{}", False)
    row = runs.RunRow(child, 1, 0, 2, "running", 0, None, None, None)
    send = runs.append_from_outside(runs.Append(row, "[]", messages=[report]), wake=False)

    assert send.run(JoinedStore(app.store, adapt(app.conn), adapt(app.conn)))
    assert locks.find_locked([parent, child]).run(app.store) == {child}
    app.end(keep=True)

    assert messages.announce([parent]).run(app.store) == {parent}
    app.store.execute("UPDATE {jobs} SET state = 'delayed'")
    assert messages.announce([parent]).run(app.store) == set()
    assert app.store.read("SELECT id FROM {jobs} WHERE state = 'ready'") == [(parent,)]


def test_a_locked_job_of_a_live_worker_does_not_count_as_unheld(app):
    job = app.ping.enqueue()
    [claim] = claims.claim(claims.Subscription("other", ["ping"], "w", 1), 1, 0).run(app.store)
    assert unheld(app.store) == 1

    job.cancel(conn=app.conn)
    claims.renew(app.store, {claim: 10**12})

    assert unheld(app.store) == 0


def test_a_locked_job_is_handed_back_afterwards(app):
    job = app.ping.enqueue()
    [claim] = claims.claim(claims.Subscription("other", ["ping"], "w", 10**12), 1, 0).run(app.store)
    results = [JobResult(claim.id, claim.fence, "ready", refund=1)]

    job.cancel(conn=app.conn)
    assert claims.hand_back(results).run(app.store) == results
    app.end(keep=False)
    assert (claims.hand_back(results).run(app.store), job.state) == ([], "ready")


def test_signals_of_a_locked_run_hide_no_others(app):
    order = seawall.Workflow("order", app.store)
    order.step(name="confirm", signal="paid")(lambda ctx: ctx.signal)
    locked, free = order.start(id="locked"), order.start()
    app.worker(order).run_until_idle(timeout=10)
    add = messages.send_signal("workflow:order:locked", "paid", None, None, "1", may_lock=False)
    app.store.batch(add.statements[:1] * 200)
    with psycopg.connect(app.site.url) as other:
        free.signal("paid", 2, conn=other)

    locked.cancel(conn=app.conn)
    with app.worker(order):
        assert free.result(timeout=4) == 2
        app.end(keep=False)
        assert locked.result(timeout=10) == 1


@pytest.mark.parametrize("limits", [{"max_running": 1}, {"ordered": True}])
def test_a_pause_that_is_not_committed_holds_up_no_worker(app, limits):
    queue = seawall.Queue("q", app.store, **limits)
    task = queue.task(name="t")(lambda: 1).options(partition="p")
    task.enqueue()

    queue.pause(conn=app.conn)
    with app.worker(queue):
        assert task.enqueue().result(timeout=4) == 1
        app.assert_goes_on()


def test_a_retry_that_is_not_committed_takes_room_and_holds_up_no_producer(app):
    queue = seawall.Queue("q", app.store, max_depth=2)
    task = queue.task(name="t")(lambda: None)
    task.enqueue()
    app.store.execute("UPDATE {jobs} SET state = 'dead', finished_at = {now}")

    assert queue.retry_dead(conn=app.conn) == 1
    task.enqueue()
    with pytest.raises(seawall.QueueFull):
        task.enqueue()
    app.end(keep=False)
    task.enqueue()


def test_the_supervisor_passes_over_a_run_that_is_being_deleted(app):
    order = seawall.Workflow("order", app.store, retention="1ms")
    order.step(name="book")(lambda ctx: None)
    first, _ = order.start(), order.start()
    app.worker(order).run_until_idle(timeout=10)

    first.delete(conn=app.conn)
    with seawall.LeaderElection("e", app.store).lead() as term:
        until(lambda: run_deletion.prune(app.store, (term.name, term.fence)))

    assert [run.id for run in order.runs()] == [first.id]


def test_a_debounce_of_many_jobs_locks_as_a_bulk_action_does(app):
    """By id, and before the queue's depth. So the two cannot deadlock."""
    queue = seawall.Queue("q", app.store, max_depth=10)
    task = queue.task(name="t")(lambda: None)
    prepared = [task.options(key=key, debounce="1h").prepare() for key in "ab"]
    jobs = queue.enqueue_many(prepared)
    low, high = sorted(jobs, key=lambda job: job.id)

    low.cancel(conn=app.conn)
    with ThreadPoolExecutor(1) as pool:
        debounce = pool.submit(queue.enqueue_many, prepared[::-1] if low is jobs[0] else prepared)
        until(app.waiters)
        free = app.store.read("SELECT id FROM {jobs} {skip_locked}")
        depths = app.store.read("SELECT name FROM {queue_depths} {skip_locked}")
        app.end(keep=False)
        debounce.result()

    assert (free, depths) == ([(high.id,)], [("q",)])
