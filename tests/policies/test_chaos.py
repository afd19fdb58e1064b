import contextlib
import pickle

import pytest

import seawall
from seawall.core.gate import UNTRACKED
from seawall.core.waits import block
from seawall.testing import ManualClock
from tests.support.calls import Script, record, types_of


def test_nothing_is_injected_until_it_is_switched_on(mode, clock):
    chaos = seawall.Chaos("c", clock=clock, error_rate=100, latency_rate=100)
    guarded = chaos(mode.function(script := Script("answer")))

    assert mode.run(guarded) == "answer"
    assert clock.sleeps == []

    chaos.update(enabled=True)
    with pytest.raises(seawall.InjectedFault, match="injected by chaos 'c'"):
        mode.run(guarded)
    assert (script.calls, clock.sleeps) == (1, [1.0])

    chaos.update(enabled=False)
    assert mode.run(guarded) == "answer"


@pytest.mark.parametrize("settings", [{"error_rate": 100}, {"enabled": True}])
def test_a_call_that_gets_no_fault_is_not_tracked_even_without_the_fast_path(settings):
    assert block(seawall.Chaos("c", **settings).admit((), {})) is UNTRACKED


def test_being_on_is_logged(caplog):
    chaos = seawall.Chaos("c", error_rate=5)
    assert caplog.messages == []

    chaos.update(enabled=True)
    seawall.Chaos("c", enabled=True, latency_rate=7)

    assert caplog.messages == [
        "chaos 'c' is on: it fails 5% of calls and delays 0%",
        "chaos 'c' is on: it fails 0% of calls and delays 7%",
    ]


@pytest.mark.parametrize("value", ["false", "FALSE", "0", "off", " no ", "flase"])
def test_the_switch_in_the_environment_always_wins(mode, monkeypatch, caplog, value):
    early = seawall.Chaos("early", enabled=True, error_rate=100)
    caplog.clear()
    monkeypatch.setenv("SEAWALL_CHAOS_ENABLED", value)
    late = seawall.Chaos("late", error_rate=100)
    late.update(enabled=True)

    for chaos in (early, late):
        assert mode.call(chaos, Script("answer")) == mode.block(chaos.guard(), Script("answer"))
        assert not chaos.metrics.enabled
    assert caplog.messages == []


def test_a_registrys_switch_wins_over_an_update(mode):
    chaos = seawall.Chaos("c", error_rate=100)
    chaos.switched_off = True
    chaos.update(enabled=True)

    assert (mode.call(chaos, Script("answer")), chaos.metrics.enabled) == ("answer", False)


def test_the_switch_turns_nothing_on(monkeypatch):
    monkeypatch.setenv("SEAWALL_CHAOS_ENABLED", "true")

    assert not seawall.Chaos("c").metrics.enabled
    assert seawall.Chaos("c", enabled=True).metrics.enabled


def outcomes(seed):
    clock = ManualClock(seed=seed)
    chaos = seawall.Chaos("c", clock=clock, enabled=True, error_rate=10, latency_rate=30)
    heard = record(chaos)
    for _ in range(2000):
        with contextlib.suppress(ConnectionError):
            chaos.call(int)
    return chaos.metrics, types_of(heard)


def test_rates_are_percentages_and_a_seed_repeats_them():
    metrics, heard = outcomes(1)

    assert metrics.injected_errors == heard.count("ERROR_INJECTED") == pytest.approx(200, abs=45)
    assert metrics.injected_delays == heard.count("LATENCY_INJECTED") == pytest.approx(600, abs=65)
    assert outcomes(1) == (metrics, heard) != outcomes(2)


def test_each_error_is_a_new_one_of_the_given_classes(clock):
    chaos = seawall.Chaos(
        "c", clock=clock, enabled=True, error_rate=100, exceptions=[KeyError, TimeoutError]
    )
    guard = seawall.Pipeline(chaos, fallback=lambda error: error)
    raised = [guard.call(int) for _ in range(20)]

    assert {type(each) for each in raised} == {KeyError, TimeoutError}
    assert len(set(map(id, raised))) == 20


def test_a_factory_makes_errors_that_need_arguments(mode):
    chaos = seawall.Chaos(
        "c", enabled=True, error_rate=100, exception_factory=lambda: OSError(104, "reset")
    )

    with pytest.raises(ConnectionResetError):
        mode.block(chaos.guard(), int)


@pytest.mark.parametrize(
    "entry", [UnicodeDecodeError, KeyboardInterrupt, seawall.ExceptionMatcher("5xx", bool)]
)
def test_an_error_that_could_not_be_raised_is_rejected_at_once(entry):
    with pytest.raises(seawall.ConfigError, match="use exception_factory"):
        seawall.Chaos("c", exceptions=entry)


def test_the_policies_around_it_take_its_faults_for_real(mode, clock):
    breaker = seawall.CircuitBreaker("c", clock=clock, sliding_window_size=3)
    chaos = seawall.Chaos("c", clock=clock, enabled=True, error_rate=100)
    guard = seawall.Pipeline(seawall.Retry("c", clock=clock), breaker, chaos)

    with pytest.raises(seawall.InjectedFault) as raised:
        mode.call(guard, int)

    assert breaker.state == "OPEN"
    assert str(pickle.loads(pickle.dumps(raised.value))) == "injected by chaos 'c'"


@pytest.mark.parametrize(
    ("rate", "draw", "is_hit"),
    [(0, 0.0, False), (25, 0.2499, True), (25, 0.25, False), (100, 0.999999, True)],
)
def test_the_edges_of_a_rate(mode, clock, rate, draw, is_hit):
    clock.random = lambda: draw
    chaos = seawall.Chaos("c", clock=clock, enabled=True, error_rate=rate, latency_rate=rate)
    guard = seawall.Pipeline(chaos, fallback=lambda error: "fault")

    assert mode.call(guard, Script("answer")) == ("fault" if is_hit else "answer")
    assert clock.sleeps == [1.0] * is_hit


def test_events_carry_the_delay_in_seconds_and_the_error_that_is_raised(clock):
    rates = {"error_rate": 100, "latency_rate": 100}
    chaos = seawall.Chaos("c", clock=clock, enabled=True, latency="250ms", **rates)
    heard = record(chaos)

    with pytest.raises(seawall.InjectedFault) as raised:
        chaos.call(int)

    assert (heard[0].duration, heard[1].error, clock.sleeps) == (0.25, raised.value, [0.25])
