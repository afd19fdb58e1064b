"""When a worker registers its plans, and when the supervisor sweeps, prunes and reports."""

from types import SimpleNamespace

import pytest

import seawall
from seawall.core.durations import SECOND
from seawall.work.storage import messages, plans, run_deletion
from seawall.work.storage.schema import JOBS
from seawall.work.workflow import service, supervisor
from tests.support.calls import Script
from tests.support.notifications import record_notifications
from tests.work.workflow.rounds import started
from tests.work.workflow.shop import kinds


@pytest.fixture
def sweeps(stepped, monkeypatch):
    """The times of the sweeps, in seconds from now. They find `sweeps.finds()` runs."""
    began, found = stepped.clock.now(), SimpleNamespace(times=[], finds=lambda: 0)

    def sweep(*_):
        found.times.append((stepped.clock.now() - began) / SECOND)
        return found.finds()

    monkeypatch.setattr(supervisor, "sweep", sweep)
    return found


@pytest.fixture
def election(monkeypatch):
    """Stands in for the election, so that no thread starts. Another worker leads."""
    election = SimpleNamespace(term=None, leader=lambda: SimpleNamespace(holder="other"), calls=[])
    election.start = lambda: election.calls.append("start")
    election.stop = lambda: election.calls.append("stop")

    def campaign(lead):
        election.lead = lead
        return election

    def build(name, store, **settings):
        election.settings, election.campaign = settings, campaign
        return election

    monkeypatch.setattr(supervisor, "LeaderElection", build)
    return election


def serve(shop):
    """Returns the service of a worker that has the shop's workflow, and the workflow's runner."""
    shop.store.ensure(JOBS)
    upkeep, runner = service.WorkflowService(shop.store, "me"), SimpleNamespace(error=None)
    upkeep.add(shop.trip, runner, ())
    return upkeep, runner


def lead(shop, election, seconds, *workflows):
    """Has a new supervisor lead for `seconds`. Returns how often it reported progress."""
    supervisor.Supervisor(shop.store, "me", workflows, bool)
    end, progress = shop.clock.now() + seconds * SECOND, Script(None)

    def sleep(seconds):
        shop.clock.advance(seconds)
        term.active = shop.clock.now() < end

    term = SimpleNamespace(name="n", fence=1, active=True, progress=progress, sleep=sleep)
    election.lead(term)
    return progress.calls


def test_a_worker_registers_its_plans_every_5_seconds_for_15(stepped, election):
    stepped.workflow("flight")
    (upkeep, _), left = serve(stepped), []

    for seconds in (0, 4.5, 0.5):
        stepped.clock.advance(seconds)
        upkeep.maintain()
        left += stepped.store.read("SELECT (served_until - {now}) / 1e9 FROM {plans}")
    upkeep.close()

    assert (left, election.calls) == ([(15,), (10.5,), (15,)], ["start", "stop"])


def test_a_changed_workflow_is_logged_once_and_runs_when_the_old_runs_are_gone(
    stepped, election, caplog
):
    stepped.workflow("flight").start()
    stepped.workflow("train")
    upkeep, runner = serve(stepped)
    for _ in range(2):
        upkeep.maintain()
        stepped.clock.advance(5)
    upkeep.store_changed(None)
    upkeep.close()
    assert (type(runner.error), election.calls) == (seawall.work.WorkflowChanged, [])
    assert caplog.text.count("this worker will not run a workflow") == 1

    stepped.store.execute("DELETE FROM {runs}")
    upkeep.maintain()

    assert (runner.error, election.calls) == (None, ["start"])


def test_a_worker_wakes_all_runs_whose_signals_were_sent_without_a_lock(stepped, election):
    stepped.workflow()
    stepped.step("pay", signal="paid")
    started(stepped, "a")
    for id, count in (("other", 200), ("a", 1)):
        send = messages.send_signal(f"workflow:trip:{id}", "paid", None, None, "1", may_lock=False)
        stepped.store.batch(send.statements[:1] * count)
    notified = record_notifications(stepped.store)

    upkeep, runner = serve(stepped)
    upkeep.add(stepped.workflow("flight", name="other"), runner, ())

    upkeep.maintain()

    assert stepped.store.read("SELECT state FROM {jobs}") == [("ready",)]
    assert notified() == ["workflow:trip"] * 2


def test_a_worker_whose_runs_take_no_messages_does_not_look_for_any(stepped, election, monkeypatch):
    stepped.workflow()
    stepped.step("pay", approval="ok")
    monkeypatch.setattr(messages, "find_unannounced", find := Script([]))

    serve(stepped)[0].maintain()

    assert find.calls == 0


def test_a_worker_checks_and_declares_its_plans_only_once(stepped, election, monkeypatch):
    stepped.workflow("flight")
    upkeep, _ = serve(stepped)
    upkeep.maintain()
    for name in ("find_conflicts", "declare"):
        monkeypatch.setattr(plans, name, Script(AssertionError(name)))

    stepped.clock.advance(5)
    upkeep.maintain()

    assert plans.versions(stepped.store) == {stepped.trip.plan_version.row[:2]: (1, False)}


def test_a_worker_does_not_take_back_a_run_that_one_of_its_workflows_holds(stepped, election):
    stepped.workflow("flight")
    _, held, lost = started(stepped, "held", "lost")
    upkeep, runner = serve(stepped)
    upkeep.add(stepped.trip, runner, ["workflow:trip:held"])
    stepped.clock.advance(17)

    upkeep.maintain()

    assert [kinds(run)[-1] for run in (held, lost)] == ["step_started", "run_recovered"]


def test_after_an_outage_workers_get_a_second_to_renew_their_leases(stepped, election, sweeps):
    stepped.workflow("flight")
    upkeep, _ = serve(stepped)
    upkeep.maintain()

    upkeep.store_changed(None)
    for _ in range(2):
        stepped.clock.advance(0.5)
        upkeep.maintain()

    assert sweeps.times == [0, 1]


@pytest.mark.parametrize(
    ("holder", "term", "waits"),
    [("other", None, 0), (None, None, 250), ("me", None, 250), ("me", 1, 0)],
)
def test_the_first_claim_waits_half_a_second_for_an_election(
    stepped, election, holder, term, waits
):
    stepped.workflow("flight")
    election.term, election.leader = term, lambda: holder and SimpleNamespace(holder=holder)

    serve(stepped)[0].maintain()

    assert stepped.clock.sleeps == [0.002] * waits


def test_a_supervisor_is_replaced_after_2_seconds_or_after_15_more_if_it_hangs(stepped, election):
    supervisor.Supervisor(stepped.store, "me", [], bool)

    assert election.settings == {"lease": 2, "progress_timeout": 15, "holder": "me"}


def test_the_supervisor_sweeps_five_times_a_second_and_at_once_if_there_is_more(
    stepped, election, sweeps
):
    stepped.workflow("flight").start()
    sweeps.finds = Script(0, 200, 199, seawall.StoreUnavailable(), 0)

    progress = lead(stepped, election, 1.7)

    assert (sweeps.times, progress) == ([0, 0.2, 0.2, 0.4, 1.4, 1.6], 10)


def test_the_supervisor_prunes_every_5_seconds_and_soon_again_if_there_is_more(
    stepped, election, sweeps, monkeypatch
):
    stepped.workflow("flight").start()
    times, more = [], Script(True, False)
    monkeypatch.setattr(run_deletion, "prune", lambda *_: times.append(sweeps.times[-1]) or more())

    lead(stepped, election, 7)

    assert times == [1, 1.01, 6.01]


def test_stranded_runs_are_reported_every_5_minutes(stepped, election, sweeps, monkeypatch, caplog):
    stepped.workflow("flight").start()
    times, versions = [], [stepped.workflow(version=number) for number in (2, 3)]
    for each in versions:
        each.subscribe(lambda _: times.append(sweeps.times[-1]))
    monkeypatch.setattr(run_deletion, "prune", Script(False))

    lead(stepped, election, 302, seawall.Workflow("other", stepped.store), *versions)

    assert (times, len(caplog.messages)) == ([1, 301], 2)


@pytest.mark.parametrize(("after", "count"), [(12.9, 0), (13, 1)])
def test_a_stand_in_takes_back_a_step_that_is_3_seconds_overdue(stepped, caplog, after, count):
    stepped.workflow(complete_by=10)
    for name in ("flight", "hotel"):
        stepped.step(name, group="g")
    started(stepped, "a", id="slow")
    stepped.clock.advance(after)
    notified = record_notifications(stepped.store)

    assert supervisor.sweep(stepped.store, None, "slow", lambda job: True) == count

    assert notified() == ["workflow:trip"] * count
    assert caplog.messages == count * [
        "workflow 'trip', run 'a': taken back, because the worker slow did not end an overdue step"
    ]


@pytest.mark.parametrize(
    ("by", "is_own", "count"), [("me", True, 0), ("me", False, 1), ("other", True, 1)]
)
def test_a_worker_spares_only_an_expired_claim_that_it_still_holds(stepped, by, is_own, count):
    stepped.workflow("flight")
    started(stepped, "a")
    stepped.clock.advance(17)

    assert supervisor.sweep(stepped.store, None, by, lambda job: is_own) == count


@pytest.mark.parametrize(
    "damage",
    [
        'UPDATE {journal} SET entries = \'[["step", "lost", null, null, {}]]\'',
        "DELETE FROM {journal}",
    ],
)
def test_a_run_that_cannot_be_read_does_not_stop_a_sweep(stepped, damage):
    stepped.workflow("flight")
    started(stepped, "a", "b")
    stepped.store.execute(f"{damage} WHERE job = 'workflow:trip:a'")
    stepped.clock.advance(17)

    assert supervisor.sweep(stepped.store, None, "me") == 1
