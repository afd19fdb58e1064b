"""The defaults and the limits that the manual gives for workflows and their steps."""

import pytest

from seawall import ConfigError
from seawall.core.durations import DAY, SECOND
from seawall.core.settings import declared
from seawall.work import live_settings
from seawall.work.schedules.settings import ScheduleKeywords, ScheduleSettings
from seawall.work.workflow import list_runs, settings, step_settings
from seawall.work.workflow.search import RunConditions, search_runs
from tests.work.workflow.manual_run import ManualRun
from tests.work.workflow.rounds import started


def test_the_typed_keywords_are_the_settings_and_all_are_optional():
    for keywords, declaration, given in [
        (settings.WorkflowKeywords, settings.WorkflowSettings, {"undo_order": ["a"]}),
        (step_settings.StepKeywords, step_settings.StepSettings, {}),
        (step_settings.AlternativeKeywords, step_settings.AlternativeSettings, {}),
        (step_settings.UndoKeywords, step_settings.UndoSettings, {}),
        (step_settings.ChildKeywords, step_settings.ChildSettings, {}),
        (ScheduleKeywords, ScheduleSettings, {"every": "10ms"}),
    ]:
        refused = {"retry", "complete_by"} if keywords is step_settings.ChildKeywords else set()
        assert keywords.__optional_keys__ == set(declared(declaration)) - refused
        assert declaration.build("it", given)


def test_the_default_lease_time_limit_retention_and_abandoned_steps(stepped):
    stepped.workflow("flight")

    worker, _ = started(stepped, "a")

    [times] = stepped.store.read(
        "SELECT lease_until - {now}, due - {now}, retention FROM {jobs}, {runs}, {plans}"
    )
    assert times == (15 * SECOND, 300 * SECOND, 30 * DAY)
    assert [group.max_abandoned for group in worker.executor.groups.values()] == [100]


@pytest.mark.parametrize(
    ("setting", "accepted", "refused"),
    [
        ("version", [0], [-1]),
        ("lease", ["100ms"], ["99ms"]),
        ("max_running", [1, 10**9], [0, 10**9 + 1]),
        ("max_abandoned_steps", [1, 10_000], [0, 10_001]),
        ("undo_order", [["flight"]], [["flight", "flight"]]),
        ("signals", [{}], [["paid"]]),
    ],
)
def test_the_range_of_a_workflows_setting(stepped, setting, accepted, refused):
    for number, value in enumerate(accepted):
        stepped.workflow("flight", name=f"w{number}", **{setting: value})
        assert started(stepped, "a")[0].running == ["a flight"]
    for value in refused:
        with pytest.raises(ConfigError, match=setting):
            stepped.workflow(**{setting: value})


@pytest.mark.parametrize(("max_running", "count"), [(None, 100), (1, 1), (10_000, 10_000)])
def test_a_fan_out_may_have_10000_items_and_starts_max_running_of_them(
    storeless, max_running, count
):
    storeless.workflow()
    storeless.step("pay", each=lambda ctx: range(ctx.input), max_running=max_running)
    manual = ManualRun(storeless.trip, max(count, 101))

    manual.end("items pay", manual.agents["items pay"].call())

    assert manual.state.children["pay"].active == count
    for bad in (0, 10_001):
        with pytest.raises(ConfigError, match="max_running"):
            storeless.workflow().step(name="pay", each=len, max_running=bad)(len)


def test_a_new_configuration_reaches_the_steps_and_the_retention_of_a_workflow_in_use(stepped):
    before, trip = stepped.workflow("flight", name="unused"), stepped.workflow("flight")
    worker, entries = stepped.rounds(), {"complete_by": 7, "retention": 9}
    live_settings.publish(lambda kind, name: entries if kind == "workflow" else {})
    try:
        trip.start(), worker.start()
        assert before.settings.retention == 9
    finally:
        live_settings.publish(None)

    [times] = stepped.store.read("SELECT due - {now}, retention FROM {runs}, {plans}")
    assert times == (7 * SECOND, 9 * SECOND)


def test_a_workflow_has_at_most_500_steps(storeless):
    trip = storeless.workflow()
    for number in range(500):
        trip.step(name=str(number))(len)

    with pytest.raises(ConfigError, match="more than 500 steps"):
        trip.step(len)


def test_a_priority_is_0_by_default_and_at_most_a_million_from_that(stepped, mode):
    trip = stepped.workflow("flight")
    for priority in (-(10**6), -1, 0, 1, 10**6):
        mode.method(trip, "start", id=priority, priority=priority)
        stepped.clock.advance(1)
    mode.method(trip, "start", id="default")

    worker, *_ = started(stepped)

    order = [each.context.run_id for each in worker.attempts]
    assert order == ["1000000", "1", "0", "default", "-1", "-1000000"]
    for priority in (-(10**6) - 1, 10**6 + 1):
        with pytest.raises(ConfigError, match="priority"):
            trip.start(priority=priority)


def test_a_list_has_100_runs_and_a_page_50_by_default(stepped, mode):
    trip = stepped.workflow("flight")
    for _ in range(101):
        trip.start()

    assert len(mode.method(trip, "runs")) == len(list_runs(stepped.store)) == 100
    assert len(trip.search().items) == len(search_runs(stepped.store).items) == 50
    assert (len(trip.runs(before=9e9)), trip.runs(before=0)) == (100, [])
    assert not RunConditions.__required_keys__
    with pytest.raises(ConfigError, match="before"):
        trip.runs(before=9e9 + 1)
