"""A soak that passes means something only if its checks can fail: those of the work."""

import pytest

from soak import plan
from soak.checks import work
from soak.ledger import Entry, Ledger


def entry(event, name, since=0.0, time=None, key="k", fence=1):
    return Entry(event, name, key, fence, since, since if time is None else time, 1)


def done(name, *times, **facts):
    return entry("done", name, *times, **facts)


def finds(check, *entries):
    return bool(list(check(Ledger(entries))))


def whole_run(run):
    steps = [(step, n) for n, stage in enumerate(plan.stages(run)) for step in stage]
    return [entry("run", run), *(done(f"{run}/{step}", n, n + 0.5) for step, n in steps)]


RUNS = [
    *(f"{name}.works.0.0" for name in ("order", "invoice", "payout", "basket", "transfer")),
    *(f"{name}.fails.0.0" for name in ("order", "payout", "basket")),
]


@pytest.mark.parametrize(
    ("attempts", "is_lost"),
    [
        ([done("a")], False),
        ([entry("began", "a"), done("a", 0, 9)], False),
        ([], True),
        ([entry("began", "a")], True),
        ([entry("failed", "a")], True),
        ([done("a", key="other")], True),
    ],
)
def test_an_acknowledged_job_must_run(attempts, is_lost):
    assert finds(work.lost_jobs, entry("job", "a"), *attempts) == is_lost


def test_a_job_has_one_key_and_a_fence_has_one_attempt():
    assert not finds(work.duplicates, done("a"), done("a", 5, fence=2))
    assert finds(work.duplicates, done("a"), done("a", 5, fence=2, key="other"))
    assert finds(work.duplicates, done("a"), done("a", 5))


@pytest.mark.parametrize(("since", "fence", "is_bad"), [(3, 8, False), (1, 8, True), (3, 7, True)])
def test_terms_follow_one_another(since, fence, is_bad):
    terms = [entry("term", "2.0", fence=7), entry("term", "9.0", since, fence=fence)]

    assert finds(work.two_leaders, *terms) == is_bad


@pytest.mark.parametrize("run", RUNS)
def test_a_run_makes_each_of_its_steps_and_no_other(run):
    started, *steps = whole_run(run)

    assert not finds(work.half_done_runs, started, *steps)
    assert finds(work.half_done_runs, started, *steps, done(f"{run}/undo ship"))
    for step in steps:
        others = [each for each in steps if each is not step]
        assert finds(work.half_done_runs, started, *others)
        assert finds(work.half_done_runs, started, *others, step._replace(event="began"))


def test_an_undo_gets_the_key_of_its_step():
    *rest, undo = whole_run("order.fails.0.0")

    assert finds(work.half_done_runs, *rest, undo._replace(key="other"))


@pytest.mark.parametrize(("status", "is_bad"), [("compensated", False), ("completed", True)])
def test_the_status_of_a_run_must_be_true(status, is_bad):
    run = "order.fails.0.0"

    assert finds(work.half_done_runs, *whole_run(run), entry("status", run, key=status)) == is_bad


@pytest.mark.parametrize("run", RUNS)
def test_steps_keep_their_order(run):
    *rest, last = whole_run(run)

    assert not finds(work.broken_order, *rest, last)
    assert finds(work.broken_order, *rest, last._replace(since=last.since - 0.6))


def test_a_finished_step_may_not_run_again():
    run = "order.works.0.0"

    assert finds(work.broken_order, *whole_run(run), done(f"{run}/reserve", 9, fence=9))


def test_the_runs_of_an_ordered_partition_take_turns():
    first = whole_run("transfer.a.0.0")

    assert finds(work.broken_order, *first, *whole_run("transfer.a.1.0"))
    assert not finds(work.broken_order, *first, *whole_run("transfer.b.1.0"))


@pytest.mark.parametrize(
    ("first", "is_broken"),
    [
        ([("done", 1, 2, 1)], False),
        ([("done", 1, 4, 1)], True),
        ([("done", 5, 6, 1)], True),
        ([("failed", 1, 1, 1), ("done", 5, 6, 2)], True),
        ([("done", 0, 20, 1), ("done", 1, 2, 2)], False),  # The first attempt lost its lease.
    ],
)
def test_the_jobs_of_an_ordered_partition_take_turns(first, is_broken):
    names = ["ordered/a/0/0", "ordered/a/0/1"]
    attempts = [entry(event, names[0], *times, fence=fence) for event, *times, fence in first]
    entries = [*(entry("job", name) for name in names), *attempts, done(names[1], 3)]

    assert finds(work.broken_order, *entries) == is_broken


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("capped/a/0/{}", plan.MAX_CAPPED_PER_PARTITION),
        ("capped/{}/0/0", plan.MAX_CAPPED),
        ("payout.works.0.0/pay {}", plan.MAX_ITEMS),
    ],
)
def test_limits_on_running_work_hold(name, limit):
    full = [done(name.format(n), 0, 2) for n in range(limit)]

    assert not finds(work.too_many_running, *full, done(name.format(limit), 2, 3))
    assert finds(work.too_many_running, *full, done(name.format(limit), 1, 3))


@pytest.mark.parametrize(("batch", "size"), [("tenants/a/0", 40), ("metered//0", 200)])
@pytest.mark.parametrize(
    ("factor", "delay", "is_too_fast"), [(1, 0, False), (2, 0, True), (100, 60, False)]
)
def test_rate_limits_hold(batch, size, factor, delay, is_too_fast):
    permits, period = plan.RATES[batch.partition("/")[0]]
    jobs = [entry("job", f"{batch}/{n}") for n in range(size)]
    starts = [done(it.name, delay + n // (permits * factor) * period) for n, it in enumerate(jobs)]

    assert finds(work.too_fast, *jobs, *starts) == is_too_fast


def test_each_tick_must_run():
    ticks = [done(f"tick of a {kind}/{n}") for kind in ("job", "run") for n in (1, 2, 3)]

    assert not list(work.missing_ticks(Ledger(ticks), 0.5, 3.5))
    for tick in ticks:
        assert list(work.missing_ticks(Ledger(set(ticks) - {tick}), 0.5, 3.5))
