from datetime import UTC, datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

import seawall
from seawall.core.durations import DAY, SECOND
from seawall.work.schedules.timing import Cron, Interval, from_datetime

CHANGES = [
    ("Europe/Berlin", "2027-03-28T01:00Z"),
    ("Europe/Berlin", "2027-10-31T01:00Z"),
    ("America/New_York", "2027-03-14T07:00Z"),
    ("America/New_York", "2027-11-07T06:00Z"),
    ("Australia/Lord_Howe", "2027-04-03T15:00Z"),
    ("Australia/Lord_Howe", "2027-10-02T15:30Z"),
    ("America/Santiago", "2025-09-07T04:00Z"),  # Midnight does not exist.
    ("Pacific/Apia", "2011-12-30T10:00Z"),  # Nor does this whole day.
]
QUARTER = timedelta(minutes=15)
ANY = range(60)


@pytest.fixture
def task(tmp_path):
    with seawall.connect(tmp_path / "store.db") as store:
        yield seawall.Queue("q", store).task(name="report")(lambda day=0: None)


def walk(zone, start, minutes, hours, is_fixed):
    """The ticks of two days, found by watching a wall clock."""
    latest = start.astimezone(zone).replace(tzinfo=None)
    for step in range(1, 192):
        now = start + step * QUARTER
        local = now.astimezone(zone).replace(tzinfo=None)
        reached = [latest + n * QUARTER for n in range(1, (local - latest) // QUARTER + 1)]
        if any(t.minute in minutes and t.hour in hours for t in (reached if is_fixed else [local])):
            yield from_datetime(now)
        latest = max(latest, local)


@pytest.mark.parametrize(("tz", "change"), CHANGES)
def test_clock_changes(tz, change):
    zone, change = ZoneInfo(tz), datetime.fromisoformat(change)
    assert change.astimezone(zone).utcoffset() != (change - QUARTER).astimezone(zone).utcoffset()
    start = change - timedelta(days=1)
    cases = [(f"{m} {h} * * *", [m], [h], True) for m in (0, 15, 30, 45) for h in (0, 1, 2, 3)]
    cases += [
        ("0,15,30,45 1-3 * * *", ANY, [1, 2, 3], True),
        ("0 45 1 * * *", [45], [1], True),
        ("*/15 * * * *", ANY, ANY, False),
        ("0 * * * *", [0], ANY, False),
        ("45 * * * *", [45], ANY, False),
        ("*/15 1 * * *", ANY, [1], False),
        ("*/15 2 * * *", ANY, [2], False),
        ("0 */3 * * *", [0], range(0, 24, 3), False),
    ]
    for expression, minutes, hours, is_fixed in cases:
        expected, cron = list(walk(zone, start, minutes, hours, is_fixed)), Cron(expression, tz)
        assert list(islice(cron.ticks_after(from_datetime(start)), len(expected))) == expected
        # A worker can start at any moment, also within the hour that is repeated.
        for step in range(-6, 6):
            for time in (from_datetime(change + step * QUARTER) + off for off in (-1, 0)):
                if later := [tick for tick in expected if tick > time]:
                    assert cron.after(time) == later[0], (expression, step)


@pytest.mark.parametrize(
    ("cron", "tz", "day", "expected"),
    [
        ("30 2 * * *", "Europe/Berlin", "2027-03-28", ["03:00:00+02:00", "02:30:00+02:00"]),
        ("30 2 * * *", "Europe/Berlin", "2027-10-31", ["02:30:00+02:00", "02:30:00+01:00"]),
        ("30 1 * * *", "America/New_York", "2027-11-07", ["01:30:00-04:00", "01:30:00-05:00"]),
        ("15 2 * * *", "Australia/Lord_Howe", "2027-10-03", ["02:30:00+11:00", "02:15:00+11:00"]),
    ],
)
def test_upcoming_is_in_the_schedules_zone(task, cron, tz, day, expected):
    after = datetime.fromisoformat(day).replace(tzinfo=ZoneInfo(tz))

    first, second = task.schedule(cron=cron, tz=ZoneInfo(tz)).upcoming(2, after=after)

    assert [each.isoformat()[11:] for each in (first, second)] == expected
    assert (first.date(), second.date()) == (after.date(), after.date() + timedelta(days=1))


def test_upcoming_gives_one_tick_in_utc_by_default_and_none_that_a_store_cannot_hold(task):
    schedule, after = task.schedule(cron="@yearly", tz=UTC), datetime(2260, 6, 1, tzinfo=UTC)

    assert schedule.upcoming(after=after) == [datetime(2261, 1, 1, tzinfo=UTC)]
    assert [each.year for each in schedule.upcoming(1_000_000, after=after)] == [2261, 2262]
    assert schedule.upcoming(0) == []
    for count, start in ((-1, after), (1_000_001, after), (1, "2260-06-01")):
        with pytest.raises(seawall.ConfigError):
            schedule.upcoming(count, after=start)


def test_a_system_with_no_time_zones_says_what_to_install_and_still_has_utc(task, monkeypatch):
    monkeypatch.setattr("zoneinfo.ZoneInfo", {}.__getitem__)
    monkeypatch.setattr("zoneinfo.available_timezones", set)

    with pytest.raises(seawall.ConfigError, match=r"schedule 'report': tz is .* install tzdata"):
        task.schedule(cron="@daily", tz="Europe/Berlin")
    assert task.schedule(cron="@daily").upcoming()[0].tzinfo is UTC


def test_an_interval_ticks_at_round_times(task):
    schedule = task.schedule(every="15m")

    ticks = schedule.upcoming(2, after=datetime(2027, 1, 1, 9, 15, tzinfo=UTC))

    assert [f"{each:%H:%M %Z}" for each in ticks] == ["09:30 UTC", "09:45 UTC"]
    assert datetime.now(UTC) - QUARTER < schedule.upcoming()[0] <= datetime.now(UTC) + QUARTER
    with pytest.raises(seawall.ConfigError, match="with a time zone"):
        schedule.upcoming(after=datetime(2027, 1, 1))


@given(st.integers(1, 5), st.integers(0, 9 * DAY), st.integers(0, 9 * DAY), st.booleans())
def test_latest_agrees_with_counting_forward(count, first, length, is_cron):
    timing = Cron("0 2,3 * * MON-FRI", "Europe/Berlin") if is_cron else Interval(DAY // 3)
    ticks = [t for t in islice(timing.ticks_after(first - 1), 30) if t <= first + length]

    assert timing.latest(count, first, first + length) == ticks[-count:]


def test_latest_does_not_walk_through_a_long_outage():
    end = 20_000 * DAY

    assert Cron("* * * * * *", "UTC").latest(2, 0, end) == [end - SECOND, end]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "either cron"),
        ({"cron": "@daily", "every": 5}, "either cron"),
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"cron": "* * *"}, "wrong number of fields"),
        ({"cron": "0 0 30 2 *"}, "bad day-of-month"),
        ({"cron": "0 0 */20 * MON#2"}, "matches no date"),
        ({"cron": "0 0 L/2-3 * *"}, "must be like"),
        ({"cron": 5}, "cron is 5"),
        ({"cron": "@daily", "tz": "Europe/Berlim"}, "Did you mean 'Europe/Berlin'"),
        ({"cron": "@daily", "tz": "Europe"}, "must be a time zone"),
        ({"cron": "@daily", "tz": "../Berlin"}, "must be a time zone"),
        ({"cron": "@daily", "tz": "localtime"}, "must be a time zone"),
        ({"every": "9ms"}, "every is '9ms'"),
        ({"every": "1d", "tz": "Europe/Berlin"}, "use cron"),
        ({"every": 5, "missed": "some"}, "one of latest, all, skip"),
        ({"every": 5, "overlaps": True}, "Did you mean overlap"),
        ({"every": 5, "args": "abc"}, "must be a tuple"),
    ],
)
def test_a_bad_schedule_is_an_error_at_its_definition(task, settings, message):
    with pytest.raises(seawall.ConfigError, match=message):
        task.schedule(**settings)

    assert not task.queue.schedules


def test_arguments_options_and_names_are_checked(task):
    with pytest.raises(seawall.InvalidPayload):
        task.schedule(every=5, kwargs={"month": 1})
    for options in ({"key": "k"}, {"key": "k", "debounce": 1}, {"at": datetime.now(UTC)}):
        with pytest.raises(seawall.ConfigError, match="options key, debounce or at"):
            task.options(**options).schedule(every=5)
    task.schedule(every=5)
    with pytest.raises(seawall.ConfigError, match="give this one a name="):
        task.schedule(every=6)
