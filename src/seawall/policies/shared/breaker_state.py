"""A breaker's state as the fleet holds it, and how one process's news changes it."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

from seawall.core.durations import DAY, SECOND, nanos
from seawall.core.shared_state import FOREVER, MICROSECOND, SharedRecord
from seawall.policies.breaker.settings import CircuitBreakerSettings
from seawall.policies.breaker.state import State
from seawall.policies.breaker.state_machine import Phase, StateMachine, exceeded_thresholds
from seawall.policies.shared.monitor import new_id

# The states that a breaker enters and leaves by itself.
AUTOMATIC = (State.CLOSED, State.OPEN, State.HALF_OPEN)
# A process that still knows a forgotten state writes it again.
_REMEMBERED = DAY // MICROSECOND
# The longest that a suspect leaves the probes of a trial to the others.
_MAX_HEAD_START = 5 * SECOND
# So many bad probes, and no good one, show that a process fails alone while the others pass.
_PROBES_TO_BLAME = 2


class SharedBreakerState(NamedTuple):
    """One stay of the fleet in one state, named `epoch`. Times are the store's.

    In a trial, `outcomes` holds whether each probe failed and was slow, and `probes` holds for each
    process how many it has out, and until when its lease runs. `probers` names the process of
    each outcome. `suspect` is a process whose calls were the only bad ones that led here.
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

    @classmethod
    def of(cls, phase: Phase, local_now: int, now: int, suspect: str | None = None) -> Self:
        ends = None if phase.ends is None else now + (phase.ends - local_now) // MICROSECOND
        if phase.state not in (State.OPEN, State.HALF_OPEN):
            suspect = None
        return cls(new_id(), phase.state, ends, phase.openings, [], {}, now, (), suspect)

    @classmethod
    def read(cls, record: SharedRecord, now: int) -> Self:
        """If the store's clock was set back, the stay goes on as if it had just begun."""
        epoch, state, *rest = json.loads(record.text)[: len(cls._fields)]
        verdict = cls(epoch, State(state), *rest)
        if (step := now - verdict.since) >= 0:
            return verdict
        ends = None if verdict.ends is None else verdict.ends + step
        return verdict._replace(ends=ends, since=now)

    def record(self, now: int) -> SharedRecord:
        kept = (
            _REMEMBERED + max((self.ends or now) - now, 0) if self.state in AUTOMATIC else FOREVER
        )
        return SharedRecord(json.dumps(self, separators=(",", ":")), now + min(kept, FOREVER))


class LocalUpdate(NamedTuple):
    """What the process `member`, which last saw the epoch `seen`, has to tell and to ask.

    `moved` is a phase that it has entered since. Unless it `insists`, that only counts if the fleet
    has not moved meanwhile. It `has_peers` if other processes use the breaker. The rest is about
    its part in a trial.
    """

    member: str
    seen: str | None
    phase: Phase
    moved: bool
    insists: bool
    local_now: int
    outcomes: list[tuple[bool, bool]]
    held: int
    wanted: int
    has_peers: bool = False


class MergeResult(NamedTuple):
    """The `verdict` at the time `now`, whether it `is_mine`, and the `probes` that were granted."""

    verdict: SharedBreakerState | None
    now: int
    is_mine: bool
    probes: int


def rule(
    news: LocalUpdate,
    verdict: SharedBreakerState | None,
    now: int,
    settings: CircuitBreakerSettings,
    random: Callable[[], float],
) -> MergeResult:
    if verdict is None:
        is_mine = news.moved or news.phase.state is not State.CLOSED
    else:
        is_mine = news.insists or (news.moved and verdict.epoch == news.seen)
    if is_mine:
        suspect = None if news.insists else _suspect_after_move(news, verdict)
        verdict = SharedBreakerState.of(news.phase, news.local_now, now, suspect)
    if verdict is None or verdict.state is not State.HALF_OPEN:
        return MergeResult(verdict, now, is_mine, 0)
    takes_part = is_mine or verdict.epoch == news.seen
    outcomes = verdict.outcomes + news.outcomes * takes_part
    probers = [*verdict.probers, *[news.member] * (len(outcomes) - len(verdict.probers))]
    # Even without a new outcome: under new settings, those that there are may be enough.
    if outcomes:
        phase = _after(outcomes, verdict.openings, settings, random)
        if phase.state is not State.HALF_OPEN:
            suspect, fails_alone = _blame(outcomes, probers, settings)
            if fails_alone:
                phase = Phase(State.CLOSED, phase.window, 0)
            return MergeResult(SharedBreakerState.of(phase, 0, now, suspect), now, False, 0)
    lease = nanos(settings.lease) // MICROSECOND
    probes = {
        # A lease ends that late only if the store's clock was set back.
        member: (count, now + lease if expires > now + 2 * lease else expires)
        for member, (count, expires) in verdict.probes.items()
        if expires > now
    }
    had, expires = probes.pop(news.member, (0, 0))
    held = news.held * takes_part
    taken = len(outcomes) + held + sum(count for count, _ in probes.values())
    free = settings.permitted_number_of_calls_in_half_open_state - taken
    head_start = min(nanos(settings.wait_duration_in_open_state), _MAX_HEAD_START) // MICROSECOND
    if news.member == verdict.suspect and news.has_peers and now < verdict.since + head_start:
        free = 0
    granted = max(min(news.wanted, free), 0)
    if held + granted:
        renews = had != held + granted or expires < now + 2 * lease // 3
        probes[news.member] = (held + granted, now + lease if renews else expires)
    verdict = verdict._replace(outcomes=outcomes, probes=probes, probers=probers)
    return MergeResult(verdict, now, is_mine, granted)


def _suspect_after_move(news: LocalUpdate, before: SharedBreakerState | None) -> str | None:
    if before is not None and before.state is not State.CLOSED:
        return before.suspect
    return news.member if news.moved and not news.has_peers else None


def _blame(
    outcomes: list[tuple[bool, bool]], probers: list[str], settings: CircuitBreakerSettings
) -> tuple[str | None, bool]:
    """The process with bad probes, if there is only one, and whether it is sure to fail alone."""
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


def _after(
    outcomes: list[tuple[bool, bool]],
    openings: int,
    settings: CircuitBreakerSettings,
    random: Callable[[], float],
) -> Phase:
    """Where a trial with these outcomes leaves a breaker, at the time 0."""
    machine = StateMachine(settings, 0, random)
    machine.phase.openings = openings
    machine.transition_to(State.HALF_OPEN, 0)
    trial = machine.phase
    for failed, slow in outcomes:
        machine.record(trial, 0, failed, slow)
    return machine.phase
