"""How one process's view of a breaker is merged into the fleet's record. Times are microseconds."""

import dataclasses
import json

import pytest

from seawall import CircuitBreaker, State
from seawall.core.shared_state import MICROSECOND, SharedRecord
from seawall.policies.breaker.state_machine import Phase
from seawall.policies.breaker.windows import SlidingWindow
from seawall.policies.shared.breaker_keys import KeyRecord, WindowReport
from seawall.policies.shared.breaker_state import LocalUpdate, SharedBreakerState, merge

SECOND, NOW = 1_000_000, 1_000_000_000
GOOD, BAD, SLOW = (False, False), (True, False), (False, True)
SETTINGS = CircuitBreaker(
    "a", permitted_number_of_calls_in_half_open_state=4, slow_call_rate_threshold=50, lease=9
).settings


def phase(state, ends=None):
    return Phase(State(state), SlidingWindow(1, 1), 2, ends=ends)


def stored(state="HALF_OPEN", **fields):
    return SharedBreakerState("e", State(state), None, 2, [], {}, NOW)._replace(**fields)


def merged(shared, state="HALF_OPEN", epoch="e", now=NOW, **update):
    return merge(LocalUpdate("me", epoch, phase(state), 0, **update), shared, now, SETTINGS, float)


@pytest.mark.parametrize(
    ("shared", "update", "is_accepted"),
    [
        (None, {"state": "CLOSED"}, False),
        (None, {"state": "CLOSED", "is_new_phase": True}, True),
        (None, {"state": "OPEN"}, True),
        (stored(), {"state": "OPEN"}, False),
        (stored(), {"state": "OPEN", "is_new_phase": True}, True),
        (stored(), {"state": "OPEN", "is_new_phase": True, "epoch": "old"}, False),
        (stored(), {"state": "OPEN", "force": True, "epoch": "old"}, True),
    ],
)
def test_a_new_phase_counts_if_it_follows_the_fleets_or_is_forced(shared, update, is_accepted):
    result = merged(shared, **update)

    assert (result.is_accepted, result.probes) == (is_accepted, 0)
    assert (result.shared and result.shared.state) == (
        update["state"] if is_accepted else shared and shared.state
    )


@pytest.mark.parametrize(
    ("fields", "update", "granted", "mine"),
    [
        ({}, {"wanted": 9}, 4, 4),
        ({}, {"wanted": 1, "held": 1}, 1, 2),
        ({}, {"wanted": 9, "held": 1, "outcomes": [GOOD]}, 2, 3),
        ({}, {"wanted": 9, "held": 1, "outcomes": [GOOD], "epoch": "old"}, 4, 4),
        ({"probes": {"peer": (3, NOW + 1)}}, {"wanted": 9}, 1, 1),
        ({"probes": {"peer": (3, NOW)}}, {"wanted": 9}, 4, 4),
        ({"probes": {"peer": (5, NOW + 1)}}, {"wanted": 9}, 0, None),
        ({"probes": {"me": (3, NOW + 1)}}, {}, 0, None),
        ({"probes": {"me": (2, NOW + 8 * SECOND)}}, {"wanted": 1, "held": 3}, 1, 4),
        ({}, {"wanted": 9, "held": 1, "epoch": "old", "force": True}, 3, 4),
        ({"state": State.OPEN}, {"wanted": 1}, 0, None),
        ({"suspect": "me"}, {"wanted": 1}, 1, 1),
        ({"suspect": "peer"}, {"wanted": 1, "has_peers": True}, 1, 1),
        ({"suspect": "me", "since": NOW - 5 * SECOND + 1}, {"wanted": 1, "has_peers": 1}, 0, None),
        ({"suspect": "me", "since": NOW - 5 * SECOND}, {"wanted": 1, "has_peers": True}, 1, 1),
    ],
)
def test_probes_are_shared_out(fields, update, granted, mine):
    result = merged(stored(**fields), **update)

    assert result.probes == granted
    assert result.shared.probes.get("me") == (mine and (mine, NOW + 9 * SECOND))


@pytest.mark.parametrize(
    ("held", "left", "renewed"),
    [
        (1, 6 * SECOND, 6),
        (1, 6 * SECOND - 1, 9),
        (2, 7 * SECOND, 9),
        (1, 18 * SECOND, 18),
        (1, 18 * SECOND + 1, 9),
    ],
)
def test_a_lease_is_written_only_when_it_is_old_changed_or_from_the_future(held, left, renewed):
    result = merged(stored(probes={"me": (1, NOW + left)}), held=held)

    assert result.shared.probes == {"me": (held, NOW + renewed * SECOND)}


@pytest.mark.parametrize(
    ("theirs", "mine", "state", "suspect"),
    [
        ([GOOD] * 3, [BAD], "CLOSED", None),
        ([GOOD] * 2, [BAD] * 2, "CLOSED", None),
        ([GOOD] * 2, [SLOW] * 2, "CLOSED", None),
        ([GOOD], [BAD] * 3, "OPEN", "me"),
        ([GOOD], [SLOW] * 3, "OPEN", "me"),
        ([GOOD], [BAD, BAD, GOOD], "OPEN", "me"),
        ([BAD, GOOD], [BAD, GOOD], "OPEN", None),
    ],
)
def test_the_probes_decide_without_a_process_that_fails_alone(theirs, mine, state, suspect):
    result = merged(stored(outcomes=theirs, probers=["peer"] * len(theirs)), outcomes=mine)
    shared = result.shared

    assert (shared.state, shared.suspect, result[2:]) == (state, suspect, (False, 0))
    expected = (3, NOW + 60 * SECOND) if state == "OPEN" else (0, None)
    assert (shared.openings, shared.ends) == expected


@pytest.mark.parametrize(
    ("before", "update", "suspect"),
    [
        (stored("CLOSED"), {}, "me"),
        (stored("CLOSED"), {"has_peers": True}, None),
        (stored("CLOSED"), {"force": True}, None),
        (stored(suspect="peer"), {}, "peer"),
        (None, {}, "me"),
        (None, {"is_new_phase": False}, None),
    ],
)
def test_a_process_that_opened_the_fleet_alone_is_a_suspect(before, update, suspect):
    assert merged(before, "OPEN", **{"is_new_phase": True, **update}).shared.suspect == suspect


def test_a_record_outlasts_its_wait_and_one_set_by_hand_stays():
    day = 86_400 * SECOND
    shared = SharedBreakerState.of(phase("OPEN", 70 * SECOND * MICROSECOND), 10**10, NOW)
    key = KeyRecord.of(phase("OPEN", 70 * SECOND * MICROSECOND), 10**10, NOW)
    reporting = KeyRecord(reports={"me": WindowReport(1, 1, 0, NOW + day)})

    assert shared.ends == key.ends == NOW + 60 * SECOND
    assert shared.record(NOW).expires == shared.ends + day
    assert shared.record(NOW + day).expires == NOW + 2 * day
    assert key.stored(NOW).expires == key.ends + 300 * SECOND
    assert key.stored(NOW + day).expires == NOW + day + 300 * SECOND
    assert reporting.stored(NOW).expires == NOW + day
    assert KeyRecord.read(reporting.stored(NOW).text) == reporting
    assert stored("FORCED_OPEN").record(NOW).expires > NOW + 3650 * day
    assert KeyRecord("e", State.FORCED_OPEN).stored(NOW).expires > NOW + 3650 * day


def test_a_process_with_a_good_probe_does_not_fail_alone():
    settings = dataclasses.replace(
        SETTINGS, permitted_number_of_calls_in_half_open_state=5, failure_rate_threshold=40
    )
    update = LocalUpdate("me", "e", phase("HALF_OPEN"), 0, outcomes=[BAD, BAD, GOOD])
    before = stored(outcomes=[GOOD] * 2, probers=["peer"] * 2)

    assert merge(update, before, NOW, settings, float).shared.state == "OPEN"


def test_a_peers_lease_from_the_future_ends_after_one_lease():
    result = merged(stored(probes={"peer": (1, NOW + 60 * SECOND)}))

    assert result.shared.probes == {"peer": (1, NOW + 9 * SECOND)}


def test_the_cause_of_failed_probes_is_stored_with_the_stores_time():
    record = merged(stored(), outcomes=[BAD] * 4).shared.record(NOW)

    cause = SharedBreakerState.read(record, NOW).cause

    assert (cause.text, cause.time) == ("4 of 4 probes failed", NOW / SECOND)


def test_only_an_open_or_half_open_phase_has_a_suspect():
    assert merged(stored(suspect="peer"), "CLOSED", is_new_phase=True).shared.suspect is None


@pytest.mark.parametrize(("ends", "moved"), [(None, None), (NOW + 5, NOW - 95)])
def test_a_phase_from_the_future_starts_again_now(ends, moved):
    record = stored(ends=ends).record(NOW)

    assert SharedBreakerState.read(record, NOW + 100)[2:7:4] == (ends, NOW)
    assert SharedBreakerState.read(record, NOW - 100)[2:7:4] == (moved, NOW - 100)


def test_missing_fields_have_defaults_and_those_of_a_later_release_are_ignored():
    def read(*fields):
        return SharedBreakerState.read(SharedRecord(json.dumps(fields), NOW), NOW)

    key = KeyRecord.read(json.dumps(["e", "OPEN", 5, 1, {"me": [3, 2, 1, 9, "new"]}, "new"]))

    assert read(*stored()[:6]) == stored(since=0)
    assert read(*stored(), "new") == stored(probers=[])
    assert key == ("e", "OPEN", 5, 1, {"me": (3, 2, 1, 9)})
    assert KeyRecord() == ("", "CLOSED", None, 0, {})
