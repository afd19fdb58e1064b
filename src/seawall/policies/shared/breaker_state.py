"""A shared breaker's state as it is stored, and how one process's update is merged into it.

Nothing here does I/O, so a merge can run again when its write loses a race.

`shared/breaker.py` reads the record, calls `merge`, and writes the result if nobody else has
written meanwhile. `now` is the store's time, in microseconds. `local_now` is the process's own, in
nanoseconds.

One process with a broken network must not keep the breaker open for all. So a process that made all
the bad calls is the *suspect*, and its peers get the first probes.

An *epoch* is a random id that the stored state gets at each change. A process compares it to see
whether it has missed a change.

See `policies/breaker/state_machine.py` for *phase*.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

from seawall.core.durations import DAY, SECOND, nanos
from seawall.core.shared_state import FOREVER, MICROSECOND, SharedRecord
from seawall.policies.breaker.cause import OpenCause
from seawall.policies.breaker.settings import CircuitBreakerSettings
from seawall.policies.breaker.state import AUTOMATIC, State
from seawall.policies.breaker.state_machine import Phase, StateMachine, exceeded_thresholds
from seawall.policies.shared.member import new_id

# If a record expires, a process that still has its state writes it again.
_RECORD_LIFETIME = DAY // MICROSECOND
# The longest that a suspect must leave the probes to its peers.
_MAX_SUSPECT_DELAY = 5 * SECOND
# A process fails alone if it has this many bad probes and no good one, and its peers as many good.
_PROBES_TO_BLAME = 2


class SharedBreakerState(NamedTuple):
    """One phase of the fleet, identified by `epoch`. Times are the store's.

    The fields are stored as a JSON list, so their order must not change. While half-open:

    - `outcomes` says for each finished probe whether it failed and whether it was slow.
    - `probers` names the process of each outcome.
    - `probes` says how many probes each process holds, and when their lease expires.

    `suspect` is a process that made all the bad calls which led to this phase. `cause` is why the
    breaker last opened.
    """

    epoch: str
    state: State
    ends: int | None
    openings: int
    outcomes: list[tuple[bool, bool]]
    probes: Mapping[str, tuple[int, int]]
    since: int = 0
    probers: Sequence[str] = ()
    suspect: str | None = None
    cause: OpenCause | None = None

    @classmethod
    def of(cls, phase: Phase, local_now: int, now: int, suspect: str | None = None) -> Self:
        """Return a new epoch that copies a local phase, with its times on the store's clock."""
        ends = None if phase.ends is None else now + (phase.ends - local_now) // MICROSECOND
        if phase.state not in (State.OPEN, State.HALF_OPEN):
            suspect = None
        cause = phase.cause and phase.cause.decided_here(now * MICROSECOND / SECOND)
        return cls(new_id(), phase.state, ends, phase.openings, [], {}, now, (), suspect, cause)

    @classmethod
    def read(cls, record: SharedRecord, now: int) -> Self:
        """Decode a record. If the store's clock was set back, the phase starts again from `now`."""
        epoch, state, *rest = json.loads(record.text)[: len(cls._fields)]
        shared = cls(epoch, State(state), *rest)
        shared = shared._replace(cause=shared.cause and OpenCause.read(shared.cause))
        if (step := now - shared.since) >= 0:
            return shared
        ends = None if shared.ends is None else shared.ends + step
        return shared._replace(ends=ends, since=now)

    def record(self, now: int) -> SharedRecord:
        """Encode this state. One that a breaker does not leave by itself never expires."""
        time_left = max((self.ends or now) - now, 0)
        lifetime = time_left + _RECORD_LIFETIME if self.state in AUTOMATIC else FOREVER
        return SharedRecord(json.dumps(self, separators=(",", ":")), now + min(lifetime, FOREVER))


class LocalUpdate(NamedTuple):
    """What the process `member` reports to the store, and asks of it.

    If `phase` `is_new_phase`, it replaces the fleet's state, but only if that is still
    `seen_epoch`. With `force`, it replaces any state. `has_peers` says whether other processes use
    the breaker.

    While half-open, the process has finished probes with these `outcomes`, has `held` more that are
    running or unused, and has `wanted` some more.
    """

    member: str
    seen_epoch: str | None
    phase: Phase
    local_now: int
    is_new_phase: bool = False
    force: bool = False
    outcomes: Sequence[tuple[bool, bool]] = ()
    held: int = 0
    wanted: int = 0
    has_peers: bool = False


class MergeResult(NamedTuple):
    """The fleet's state after a merge, at the store's time `now`.

    `is_accepted` says whether that state is the update's phase. `probes` were granted to the
    process.
    """

    shared: SharedBreakerState | None
    now: int
    is_accepted: bool
    probes: int


def merge(
    update: LocalUpdate,
    shared: SharedBreakerState | None,
    now: int,
    settings: CircuitBreakerSettings,
    random: Callable[[], float],
) -> MergeResult:
    """Merge one process's update into the fleet's state, and grant it the probes that are free."""
    if shared is None:
        is_accepted = update.is_new_phase or update.phase.state is not State.CLOSED
    else:
        is_accepted = update.force or (update.is_new_phase and shared.epoch == update.seen_epoch)
    if is_accepted:
        suspect = None if update.force else _suspect_after_move(update, shared)
        shared = SharedBreakerState.of(update.phase, update.local_now, now, suspect)
    if shared is None or shared.state is not State.HALF_OPEN:
        return MergeResult(shared, now, is_accepted, 0)
    takes_part = is_accepted or shared.epoch == update.seen_epoch
    outcomes = [*shared.outcomes, *(update.outcomes if takes_part else ())]
    probers = [*shared.probers, *[update.member] * (len(outcomes) - len(shared.probers))]
    # Check even without a new outcome, because under new settings the old ones may be enough.
    if outcomes:
        phase = _phase_after(outcomes, shared.openings, settings, random)
        if phase.state is not State.HALF_OPEN:
            suspect, fails_alone = _blame(outcomes, probers, settings)
            if fails_alone:
                phase = Phase(State.CLOSED, phase.window, 0)
            return MergeResult(SharedBreakerState.of(phase, 0, now, suspect), now, False, 0)
    lease = nanos(settings.lease) // MICROSECOND
    probes = {
        # A lease ends that late only if the store's clock was set back.
        member: (count, now + lease if expires > now + 2 * lease else expires)
        for member, (count, expires) in shared.probes.items()
        if expires > now
    }
    had, expires = probes.pop(update.member, (0, 0))
    held = update.held * takes_part
    taken = len(outcomes) + held + sum(count for count, _ in probes.values())
    free = settings.permitted_number_of_calls_in_half_open_state - taken
    delay = min(nanos(settings.wait_duration_in_open_state), _MAX_SUSPECT_DELAY) // MICROSECOND
    if update.member == shared.suspect and update.has_peers and now < shared.since + delay:
        free = 0
    granted = max(min(update.wanted, free), 0)
    if held + granted:
        renews = had != held + granted or expires < now + 2 * lease // 3
        probes[update.member] = (held + granted, now + lease if renews else expires)
    shared = shared._replace(outcomes=outcomes, probes=probes, probers=probers)
    return MergeResult(shared, now, is_accepted, granted)


def _suspect_after_move(update: LocalUpdate, before: SharedBreakerState | None) -> str | None:
    """Return the suspect of the phase that `update` starts."""
    if before is not None and before.state is not State.CLOSED:
        return before.suspect
    return update.member if update.is_new_phase and not update.has_peers else None


def _blame(
    outcomes: list[tuple[bool, bool]], probers: list[str], settings: CircuitBreakerSettings
) -> tuple[str | None, bool]:
    """Return the process with bad probes, if there is only one, and whether it fails alone."""
    bad = [
        member
        for member, (failed, slow) in zip(probers, outcomes, strict=True)
        if exceeded_thresholds(settings, 100 * failed, 100 * slow)
    ]
    if len(set(bad)) != 1:
        return None, False
    has_no_good_probe = probers.count(bad[0]) == len(bad)
    enough = min(len(bad), len(probers) - len(bad)) >= _PROBES_TO_BLAME
    return bad[0], has_no_good_probe and enough


def _phase_after(
    outcomes: list[tuple[bool, bool]],
    openings: int,
    settings: CircuitBreakerSettings,
    random: Callable[[], float],
) -> Phase:
    """Return the phase of a half-open breaker after these outcomes, at the time 0."""
    machine = StateMachine(settings, 0, random)
    machine.phase.openings = openings
    machine.transition_to(State.HALF_OPEN, 0)
    half_open = machine.phase
    for failed, slow in outcomes:
        machine.record(half_open, 0, failed, slow)
    return machine.phase
