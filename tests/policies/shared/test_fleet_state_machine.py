"""How a shared breaker's state machine counts the probes that the store has granted to it."""

import pytest

from seawall import CircuitBreaker, State
from seawall.policies.shared.state_machine import FleetStateMachine

SETTINGS = CircuitBreaker("a", permitted_number_of_calls_in_half_open_state=3).settings


@pytest.fixture
def machine(clock):
    """A half-open machine that has admitted the two probes that it was granted."""
    machine = FleetStateMachine(SETTINGS.effective(), clock.now, clock.random)
    assert machine.admit(0) and machine.running == 0
    machine.transition_to(State.HALF_OPEN, 0)
    machine.phase.probes_left += 2
    assert [machine.admit(0) for _ in range(3)] == [True, True, False]
    return machine


def test_a_probe_runs_until_it_has_an_outcome_or_is_released(machine):
    machine.record(machine.phase, 0, True, False)
    assert (machine.running, machine.outcomes) == (1, [(True, False)])
    machine.phase.probes_left += 1
    machine.admit(0)
    assert machine.running == 2

    machine.release_probe(machine.phase)

    assert (machine.running, machine.phase.probes_left) == (1, 1)


def test_a_call_of_an_earlier_phase_counts_for_nothing(machine):
    earlier = machine.phase
    machine.transition_to(State.HALF_OPEN, 0)
    machine.phase.probes_left += 1
    machine.admit(0)

    machine.record(earlier, 0, True, True), machine.release_probe(earlier)

    assert (machine.running, machine.outcomes, machine.failed, machine.slow) == (1, [], 0, 0)


def test_probes_that_hang_are_forgotten_and_only_the_store_replaces_them(machine, clock):
    clock.advance(60)
    machine.forget_hung_probes()
    assert machine.running == 2

    clock.advance(1)
    machine.forget_hung_probes()
    assert (machine.running, machine.admit(0)) == (0, False)
    machine.record(machine.phase, 0, False, False)
    assert machine.running == 0
    machine.release_probe(machine.phase)
    assert machine.running == 0


def test_without_the_store_it_has_the_remaining_probes_and_replaces_hung_ones(machine, clock):
    machine.set_local(True, 0)
    assert [machine.admit(0) for _ in range(2)] == [True, False]

    clock.advance(61)
    assert machine.admit(0)
    machine.set_local(False, 0)
    assert not machine.admit(0)


def test_only_without_the_store_does_it_judge_its_probes(machine):
    for _ in range(3):
        machine.record(machine.phase, 0, True, False)
    assert machine.phase.state == "HALF_OPEN"

    machine.set_local(True, 0)
    assert machine.phase.state == "OPEN"


def test_an_outage_gives_an_open_breaker_no_probes(machine):
    machine.transition_to(State.OPEN, 0)

    machine.set_local(True, 0)

    assert not machine.admit(0)
