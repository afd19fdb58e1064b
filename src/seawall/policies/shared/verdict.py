"""A breaker's state as the fleet holds it, and how one process's news changes it."""

import json
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

from seawall.core.durations import DAY, nanos
from seawall.core.sharing import FOREVER, MICROSECOND, Record
from seawall.core.states import State
from seawall.policies.breaker.machine import Machine, Phase
from seawall.policies.breaker.settings import CircuitBreakerSettings
from seawall.policies.shared.pulse import new_id

# The states that a breaker enters and leaves by itself.
AUTOMATIC = (State.CLOSED, State.OPEN, State.HALF_OPEN)
# A process that still knows a forgotten state writes it again.
_REMEMBERED = DAY // MICROSECOND


class Verdict(NamedTuple):
    """One stay of the fleet in one state, named `epoch`. Times are the store's.

    In a trial, `outcomes` holds whether each probe failed and was slow, and `probes` holds for each
    process how many it has out, and until when its lease runs.
    """

    epoch: str
    state: State
    ends: int | None
    openings: int
    outcomes: list[tuple[bool, bool]]
    probes: Mapping[str, tuple[int, int]]

    @classmethod
    def of(cls, phase: Phase, local_now: int, now: int) -> Self:
        ends = None if phase.ends is None else now + (phase.ends - local_now) // MICROSECOND
        return cls(new_id(), phase.state, ends, phase.openings, [], {})

    @classmethod
    def read(cls, record: Record) -> Self:
        epoch, state, *rest = json.loads(record.text)
        return cls(epoch, State(state), *rest)

    def record(self, now: int) -> Record:
        kept = (
            _REMEMBERED + max((self.ends or now) - now, 0) if self.state in AUTOMATIC else FOREVER
        )
        return Record(json.dumps(self, separators=(",", ":")), now + min(kept, FOREVER))


class News(NamedTuple):
    """What the process `member`, which last saw the epoch `seen`, has to tell and to ask.

    `moved` is a phase that it has entered since. Unless it `insists`, that only counts if the fleet
    has not moved meanwhile. The rest is about its part in a trial.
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


class Ruling(NamedTuple):
    """The `verdict` at the time `now`, whether it `is_mine`, and the `probes` that were granted."""

    verdict: Verdict | None
    now: int
    is_mine: bool
    probes: int


def rule(
    news: News,
    verdict: Verdict | None,
    now: int,
    settings: CircuitBreakerSettings,
    random: Callable[[], float],
) -> Ruling:
    if verdict is None:
        is_mine = news.moved or news.phase.state is not State.CLOSED
    else:
        is_mine = news.insists or (news.moved and verdict.epoch == news.seen)
    if is_mine:
        verdict = Verdict.of(news.phase, news.local_now, now)
    if verdict is None or verdict.state is not State.HALF_OPEN:
        return Ruling(verdict, now, is_mine, 0)
    takes_part = is_mine or verdict.epoch == news.seen
    outcomes = verdict.outcomes + news.outcomes * takes_part
    # Even without a new outcome: under new settings, those that there are may be enough.
    if outcomes:
        phase = _after(outcomes, verdict.openings, settings, random)
        if phase.state is not State.HALF_OPEN:
            return Ruling(Verdict.of(phase, 0, now), now, False, 0)
    probes = {member: entry for member, entry in verdict.probes.items() if entry[1] > now}
    had, expires = probes.pop(news.member, (0, 0))
    held = news.held * takes_part
    taken = len(outcomes) + held + sum(count for count, _ in probes.values())
    granted = max(
        min(news.wanted, settings.permitted_number_of_calls_in_half_open_state - taken), 0
    )
    if held + granted:
        lease = nanos(settings.lease) // MICROSECOND
        renews = had != held + granted or expires < now + 2 * lease // 3
        probes[news.member] = (held + granted, now + lease if renews else expires)
    return Ruling(verdict._replace(outcomes=outcomes, probes=probes), now, is_mine, granted)


def _after(
    outcomes: list[tuple[bool, bool]],
    openings: int,
    settings: CircuitBreakerSettings,
    random: Callable[[], float],
) -> Phase:
    """Where a trial with these outcomes leaves a breaker, at the time 0."""
    machine = Machine(settings, 0, random)
    machine.phase.openings = openings
    machine.move(State.HALF_OPEN, 0)
    trial = machine.phase
    for failed, slow in outcomes:
        machine.record(trial, 0, failed, slow)
    return machine.phase
