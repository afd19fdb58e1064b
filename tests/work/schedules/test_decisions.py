"""What a worker decides about a schedule's row. The schedule ticks every 100 seconds."""

import pytest

import seawall
from seawall.core.durations import SECOND
from seawall.work.schedules import decisions

NOW = 1000


@pytest.fixture
def build(tmp_path):
    with seawall.connect(tmp_path / "store.db") as store:

        def build(every=100, **settings):
            task = seawall.Queue("q", store).task(name="report")(lambda: None)
            return task.schedule(every=every, **settings)

        yield build


def row_of(schedule, **seconds):
    row = schedule.new_row(NOW * SECOND)
    return row._replace(**{name: value * SECOND for name, value in seconds.items()})


def in_seconds(*times):
    return tuple(time and time / SECOND for time in times)


@pytest.mark.parametrize(
    ("settings", "due", "now", "unfinished", "expected"),
    [
        # The ticks, the next tick, whether it waits, the first missed tick, and the skips.
        ({}, 1001, 1000, None, ((), 1001, False, None, 3)),
        ({}, 1000, 1000, None, ((1000,), 1100, False, None, 0)),
        ({}, 900, 1000, None, ((1000,), 1100, False, 900, 0)),
        ({}, 1000, 1000, 900, ((), 1100, False, None, 4)),
        ({"overlap": True}, 1000, 1000, 900, ((1000,), 1100, False, None, 0)),
        ({"missed": "skip"}, 900, 1050, None, ((1000,), 1100, False, 900, 0)),
        ({"missed": "skip"}, 900, 1051, None, ((), 1100, False, 900, 3)),
        ({"missed": "skip", "every": 1000}, 1000, 1060, None, ((1000,), 2000, False, None, 0)),
        ({"missed": "skip", "every": 1000}, 1000, 1061, None, ((), 2000, False, 1000, 3)),
        ({"missed": "all"}, 900, 1000, None, ((900,), 1000, True, None, 0)),
        ({"missed": "all", "overlap": True}, 900, 1000, 1, ((900, 1000), 1100, False, None, 0)),
        ({"missed": "all"}, 900, 1000, 800, ((), 900, True, None, 3)),
        ({"missed": "all"}, 1000, 1051, 900, ((), 1000, True, None, 3)),
        ({"missed": "all"}, 1000, 1001, 1000, ((), 1000, True, None, 3)),
        ({"missed": "all"}, 1000, 1001, 999, ((), 1100, False, None, 4)),
    ],
)
def test_a_tick(build, settings, due, now, unfinished, expected):
    schedule = build(**settings)
    row = row_of(schedule, next_at=due)._replace(skipped=3)

    row, ticks, waits, missed, is_skipped = decisions.advance(
        schedule, row, now * SECOND, unfinished and unfinished * SECOND
    )

    times = in_seconds(*(tick.time for tick in ticks))
    assert (times, row.next_at / SECOND, waits, *in_seconds(missed), row.skipped) == expected
    assert is_skipped == (row.skipped == 4)
    if ticks:
        assert (row.last_at, row.last_job) == (ticks[-1].time, ticks[-1].job)


@pytest.mark.parametrize(
    ("due", "unfinished", "fires"), [(1100, None, True), (1100, 1, False), (1000, None, False)]
)
def test_a_request_to_fire_waits_for_the_last_job(build, due, unfinished, fires):
    schedule = build()
    row = row_of(schedule, next_at=due, requested_at=990)._replace(skipped=3)

    row, ticks, waits, *_ = decisions.advance(schedule, row, NOW * SECOND, unfinished)

    assert (waits, row.requested_at is None) == (not fires, fires)
    if fires:
        [tick] = ticks
        assert in_seconds(tick.time, tick.retry_until, row.next_at) == (990, 1100, 1100)
        assert (row.last_job, row.last_at, row.skipped) == (tick.job, None, 0)


def declare(schedule, row, started=500, *, is_new=False, is_vacant=False):
    return decisions.declare(schedule, row, NOW * SECOND, started * SECOND, is_new, is_vacant)


@pytest.mark.parametrize(
    ("until", "is_new", "renewed"), [(1016, False, 1016), (1015, False, 1030), (1016, True, 1030)]
)
def test_a_declaration_is_renewed_at_half_time(build, until, is_new, renewed):
    schedule = build()

    row = declare(
        schedule, row_of(schedule, declared_until=until, declared_since=600), is_new=is_new
    )

    assert in_seconds(row.declared_until, row.declared_since) == (renewed, 600)


@pytest.mark.parametrize(
    ("started", "options", "next_at"),
    [
        (601, {}, 1010),
        (600, {}, None),
        (600, {"is_new": True}, 1010),
        (599, {"is_new": True}, None),
        (599, {"is_new": True, "is_vacant": True}, 1010),
        # It stood by, so its ticks count from the other worker's last renewal.
        (599, {"is_vacant": True}, 930),
    ],
)
def test_another_definition_gives_way_to_a_newer_worker(build, started, options, next_at):
    old, new = build(), build(every=10)
    stored = row_of(old, declared_since=600, declared_until=950, last_at=900)

    row = declare(new, stored, started, **options)

    assert (row and row.next_at / SECOND) == next_at
    if row:
        assert (row.digest, row.timing) == (new.digest, new.timing.stored)
        assert in_seconds(row.declared_since, row.declared_until) == (started, 1030)


@pytest.mark.parametrize(("is_new", "expected"), [(True, (1100, 0)), (False, (700, 3))])
def test_a_schedule_that_returns_to_the_code_has_missed_nothing(build, is_new, expected):
    schedule = build()
    removed = row_of(schedule, next_at=700, removed_at=650)._replace(skipped=3)

    row = declare(schedule, removed, is_new=is_new)

    assert (row.next_at / SECOND, row.skipped, row.removed_at) == (*expected, None)


def test_the_repr_of_a_schedule(build):
    assert repr(build()) == "<Schedule 'report' of 'q'>"


@pytest.mark.parametrize(("missed", "first", "dropped_from"), [(1000, 100, None), (1001, 200, 100)])
def test_only_the_latest_thousand_missed_ticks_run(build, missed, first, dropped_from):
    schedule = build(missed="all")

    decision = decisions.advance(
        schedule, row_of(schedule, next_at=100), missed * 100 * SECOND, None
    )

    assert in_seconds(decision.ticks[0].time, decision.missed_from) == (first, dropped_from)


def test_each_setting_is_a_part_of_the_definition(build):
    changes = [{}, {"every": 10}, {"missed": "all"}, {"overlap": True}]

    assert len({build(**each).digest for each in changes * 2}) == len(changes)


def test_a_corrected_clock_does_not_resume_a_paused_schedule(build):
    schedule, far = build(), NOW + 2 * 86_400
    ahead = row_of(schedule, next_at=far, declared_until=far)._replace(paused=1, revision=7)

    row = declare(schedule, ahead)

    assert (row.next_at / SECOND, row.paused, row.revision) == (1100, 1, 7)


@pytest.mark.parametrize(("ahead", "next_at"), [(86_400, 9000), (86_401, 1100)])
def test_the_clock_counts_as_corrected_if_it_was_over_a_day_ahead(build, ahead, next_at):
    schedule = build()

    row = declare(schedule, row_of(schedule, next_at=9000, declared_until=NOW + ahead))

    assert row.next_at / SECOND == next_at


@pytest.mark.parametrize("kept", [{"is_new": True}, {"is_vacant": True}])
def test_a_new_timing_does_not_repeat_a_tick_after_the_clock_went_back(build, kept):
    stored = row_of(build(), declared_since=400, last_at=1200, next_at=1300, removed_at=900)

    assert declare(build(every=50), stored, **kept).next_at / SECOND == 1250
    assert declare(build(), stored, **kept).next_at / SECOND == 1300


def test_a_worker_that_stood_by_has_no_ticks_from_before_the_other_started(build):
    stored = row_of(build(), declared_since=945, declared_until=950)

    assert declare(build(every=10), stored, is_vacant=True).next_at / SECOND == 950


def test_a_queue_has_only_so_many_schedules(build):
    task = seawall.Queue("q", build().store).task(name="t")(lambda: None)
    task.queue.schedules.update(dict.fromkeys(range(9_999), build()))
    task.schedule(every=1, name="b")

    with pytest.raises(seawall.ConfigError, match="has 10,000 schedules, the most"):
        task.schedule(every=1, name="c")
