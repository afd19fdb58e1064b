import asyncio
import math
import time

import pytest

import seawall
from seawall.simulation import Configured, Incident, Outcome, Scenario, built_in, simulate
from seawall.simulation.recovery import CallCounts, first_normal_slice


def unguarded(clock):
    return seawall.Pipeline()


def configured(**sections):
    sections = {kind: {"instances": {"x": settings}} for kind, settings in sections.items()}
    return Configured({"seawall": sections}, name="x")


def outage(**settings):
    return built_in("outage", duration=30, **settings)


def test_the_model_agrees_with_queueing_theory():
    """One worker, random arrivals and fixed work: the mean wait is rho / (2 mu (1 - rho))."""
    scenario = Scenario("m/d/1", duration=400, rate=50, capacity=1, latency=0.01, latency_spread=1)
    total = simulate(unguarded, scenario).total

    assert total.offered == total.load == pytest.approx(20_000, rel=0.03)
    assert sum(total.latencies) / total.offered == pytest.approx(0.01 + 0.005, rel=0.03)


def test_latency_and_errors_are_as_described():
    scenario = Scenario("s", duration=100, capacity=1000, latency_spread=4, error_rate=20)
    total = simulate(unguarded, scenario).total

    assert total.latency(50) == pytest.approx(0.05, rel=0.05)
    assert total.latency(99) == pytest.approx(0.2, rel=0.1)
    assert total.outcomes[Outcome.FAILED] / total.offered == pytest.approx(0.2, abs=0.015)


def test_a_seed_repeats_a_run_and_every_configuration_gets_the_same_traffic():
    build = configured(retry={"enableFullJitter": True}, hedge={}, adaptive_bulkhead={})
    first, again, other = (simulate(build, outage(), processes=3, seed=each) for each in (1, 1, 2))
    plain = simulate(unguarded, outage(), processes=3, seed=1)

    assert first.as_dict() == again.as_dict()
    assert first.total.latencies != other.total.latencies
    assert [s.offered for s in first.timeline] == [s.offered for s in plain.timeline]


def test_three_attempts_triple_the_load_of_an_outage():
    part = simulate(configured(retry={"waitDuration": "10ms"}), outage(rate=30)).during_incidents

    assert part.load / part.offered == pytest.approx(3, abs=0.05)


def test_the_times_to_trip_and_recover_follow_the_breaker():
    breaker = {"slidingWindowSize": 100, "waitDurationInOpenState": "15s"}
    report = simulate(configured(circuitbreaker=breaker), outage())

    # Fifty failures at 100 a second, then 15 s open, of which the last 5.5 follow the outage.
    assert report.time_to_trip == pytest.approx(0.55, abs=0.2)
    assert report.time_to_recover == pytest.approx(report.time_to_trip + 5, abs=0.7)
    assert sum(part.open_share for part in report.timeline) * report.step == pytest.approx(
        15, abs=1
    )


def test_a_breaker_that_is_still_open_at_the_end_has_not_recovered():
    report = simulate(configured(circuitbreaker={}), outage())

    assert report.time_to_recover is None


def test_usual_errors_are_not_taken_for_a_relapse():
    report = simulate(unguarded, outage(error_rate=20))

    assert (report.time_to_trip, report.time_to_recover) == (None, 0)


def test_retries_of_timeouts_keep_a_dependency_down_after_the_cause_has_gone():
    scenario = Scenario("s", Incident(start=5, end=10, latency=0.5), duration=30)
    limits = {"timelimiter": {"timeoutDuration": "500ms"}}

    assert simulate(configured(retry={}, **limits), scenario).time_to_recover is None
    assert simulate(configured(retry={}, retry_budget={}, **limits), scenario).time_to_recover < 12


def test_a_hung_dependency_fills_its_backlog_and_every_call_is_accounted_for():
    report = simulate(unguarded, Scenario("hung", duration=5, capacity=0, backlog=100))
    outcomes = report.total.outcomes

    assert outcomes[Outcome.LATE] == 100
    assert outcomes[Outcome.FAILED] == report.total.load - 100


def test_a_later_incident_wins_and_the_earlier_one_resumes():
    wide, narrow = Incident(start=1, end=9, rate=5, capacity=1), Incident(start=3, end=4, rate=0)
    stages = Scenario("s", wide, narrow, duration=5).stages()

    assert [(each.conditions.rate, each.conditions.capacity) for each in stages] == [
        (100, 10),
        (5, 1),
        (0, 1),
        (5, 1),
    ]


@pytest.mark.parametrize("algorithm", list(seawall.Algorithm))
@pytest.mark.parametrize(("shared", "admitted"), [(False, 400), (True, 100)])
def test_each_process_has_its_own_limit_unless_it_is_shared(algorithm, shared, admitted):
    limiter = {"limitForPeriod": 10, "limitRefreshPeriod": "1s", "timeoutDuration": "50ms"}
    build = configured(ratelimiter={**limiter, "shared": shared, "algorithm": algorithm})
    total = simulate(build, Scenario("s", duration=10, rate=200), processes=4).total

    assert total.load == pytest.approx(admitted, rel=0.11)
    assert total.outcomes[Outcome.REFUSED] == total.offered - total.load


def test_stale_answers_are_told_from_fresh_ones():
    report = simulate(configured(last_good={"key": "arguments"}), outage(), processes=1)
    part = report.during_incidents

    assert part.outcomes[Outcome.STALE] > 0.95 * part.offered
    assert report.total.outcomes[Outcome.STALE] < 1.05 * part.offered


def test_chaos_delays_run_on_virtual_time():
    build = configured(chaos={"enabled": True, "latencyRate": 100, "latency": "1h"})
    started = time.monotonic()
    total = simulate(build, Scenario("s", duration=1, patience="2h")).total

    assert 3600 < total.latency(50) < 3601
    assert time.monotonic() - started < 60


def test_a_pool_is_its_threads_and_its_queue():
    build = configured(thread_pool_bulkhead={"maxThreadPoolSize": 2, "queueCapacity": 4})
    total = simulate(build, Scenario("s", duration=10, latency=0.1, latency_spread=1)).total

    assert total.load == pytest.approx(200, abs=6)
    assert total.latency(100) == pytest.approx(0.3, abs=0.01)
    assert "modelled with all of its threads started" in build.notes[0]


@pytest.mark.parametrize(
    ("settings", "notes"),
    [
        ({"retryExceptions": ["java.io.IOException"]}, 0),
        ({"retryExceptions": ["com.acme.Unavailable"]}, 1),
        ({"retryExceptionPredicate": "mine", "resultPredicate": "mine"}, 1),
    ],
)
def test_the_dependency_fails_in_the_way_that_the_lists_expect(settings, notes):
    source = {"seawall.retry.instances.x": settings}
    build = Configured(source, name="x", names={"mine": lambda error: error.response})
    total = simulate(build, Scenario("s", duration=9, rate=10, error_rate=100)).total

    assert total.load > 2.7 * total.offered
    assert len(build.notes) == notes


def test_a_broken_or_missing_instance_is_named():
    with pytest.raises(seawall.ConfigError, match="retry 'x' cannot be built"):
        simulate(configured(retry={"maxAttempts": 0}), outage())
    with pytest.raises(seawall.ConfigError, match="Did you mean 'stock'"):
        Configured({"seawall.retry.instances.stock.maxAttempts": 2}, name="stok")


def test_a_policy_on_the_real_clock_is_rejected():
    with pytest.raises(seawall.ConfigError, match="must be built with the simulation's clock"):
        simulate(lambda clock: seawall.Retry("r"), outage())


def test_retries_without_end_stop_the_run_instead_of_hanging_it():
    build = configured(retry={"maxAttempts": 10**12, "waitDuration": 0})

    with pytest.raises(seawall.ConfigError, match="the run would not end"):
        simulate(build, Scenario("s", duration=1, capacity=0, backlog=0))


def test_it_logs_nothing_and_leaves_a_running_loop_as_it_was(caplog):
    async def main():
        loop = asyncio.get_running_loop()
        report = simulate(configured(retry={}, circuitbreaker={}), outage(rate=20))
        await asyncio.sleep(0)
        assert asyncio.get_running_loop() is loop
        assert asyncio.all_tasks() == {asyncio.current_task()}
        return report

    assert math.isfinite(asyncio.run(main()).time_to_trip)
    assert caplog.records == []


def test_a_spike_never_lowers_the_rate():
    (spike,) = built_in("spike", rate=1000).incidents

    assert spike.changes == {"rate": 2000}


def test_an_answer_after_the_callers_patience_is_late():
    scenario = Scenario("slow", duration=5, rate=10, latency=0.2, latency_spread=1, patience=0.1)

    total = simulate(lambda clock: seawall.Pipeline(), scenario).total

    assert total.outcomes[Outcome.LATE] == total.offered > 0


@pytest.mark.parametrize(("rate", "error_rate"), [(2, 2), (5, 5), (20, 5), (20, 30)])
def test_chance_is_not_taken_for_a_slow_recovery(rate, error_rate):
    scenario = built_in("outage", rate=rate, error_rate=error_rate)

    for seed in range(4):
        assert simulate(unguarded, scenario, seed=seed).time_to_recover in (0, None), seed
    assert simulate(unguarded, scenario).recovery == "recovered"


def test_a_slow_recovery_is_timed_at_a_low_rate():
    build = configured(circuitbreaker={"slidingWindowSize": 10, "waitDurationInOpenState": "80s"})

    for seed in range(4):
        report = simulate(build, built_in("outage", rate=5, error_rate=5), seed=seed)
        assert report.time_to_recover == pytest.approx(report.time_to_trip + 20, abs=1.5), seed


def test_it_says_why_there_is_no_time_to_recover():
    limiter = configured(ratelimiter={"limitForPeriod": 5, "limitRefreshPeriod": "10s"})
    refused = simulate(limiter, outage())
    reports = [
        refused,
        simulate(unguarded, built_in("outage", rate=0.4)),
        simulate(unguarded, outage(error_rate=80)),
        simulate(unguarded, Scenario("calm", duration=5)),
    ]

    assert [(each.time_to_recover, each.as_dict()["recovery"]) for each in reports] == [
        (None, "normal_traffic_refused"),
        (None, "too_few_calls"),
        (None, "normal_traffic_fails"),
        (None, "no_incident"),
    ]
    assert refused.before_incidents.share(Outcome.REFUSED) > 0.95


def test_a_relapse_after_a_long_recovery_counts():
    normal, down, weak = [CallCounts(10, 10)], [CallCounts(0, 10)], [CallCounts(8, 10)]

    assert first_normal_slice(down * 50 + normal * 300 + down * 2 + normal * 50, 0.99) == 352
    assert first_normal_slice(down * 50 + weak * 100 + normal * 50, 0.99) == 150
    assert first_normal_slice(down * 50 + weak * 100, 0.99) is None
