"""`rehearse`: tests a workflow by running it once for every fault at every step.

Users call it in a unit test, with an *invariant*: a function that checks that the outside world is
consistent after a run, such as "nobody was charged without a booking". The user's real step
functions run, but there is no database, no worker and no waiting (`simulator.py`).

A *site* is a place where a fault can be injected. Its *subject* is a step, an undo, or a wait for a
signal or a timer.

The first run has no fault. Each site that a run reaches for the first time adds more runs: one for
each kind of fault there.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from seawall.core.errors import ConfigError
from seawall.testing.simulator import Answers, Simulator, Site
from seawall.work import RunRecord, RunStatus, Workflow
from seawall.work.workflow.entries import SIGNAL, STEP, TIMER, UNDO
from seawall.work.workflow.plan import Plan, approvals_in

#: By subject. The functions of `when=`, `delay=`, `each=` and `input=` can only fail.
_FAULTS: dict[str, tuple[str, ...]] = {
    STEP: ("failure", "lost reply", "crash", "hang", "cancel"),
    UNDO: ("failure", "lost reply", "crash", "hang"),
    SIGNAL: ("cancel",),
    TIMER: ("cancel",),
}


class Fault(NamedTuple):
    """A fault of some `kind` at the step `name` or, as `about` says, at its undo or its wait.

    An item is named as `pay[2]`, and a step of a child workflow as `shipping/label`.
    """

    kind: str
    about: str
    name: str

    def __str__(self) -> str:
        where = self.name if self.about == STEP else f"the {self.about} of {self.name}"
        return f"{self.kind} at {where}"


@dataclass(frozen=True, slots=True)
class Rehearsal:
    """One rehearsed run: the faults that it met, and how it ended."""

    faults: tuple[Fault, ...]
    record: RunRecord

    @property
    def status(self) -> RunStatus:
        """`completed` or `compensated`, for every run that reaches the invariant."""
        return self.record.status

    @property
    def run_id(self) -> str:
        """The id of the run, which is different for each rehearsal."""
        return self.record.id

    def __str__(self) -> str:
        return ", then ".join(map(str, self.faults)) or "no fault"


def rehearse(
    workflow: Workflow,
    input: Any = None,
    *,
    invariant: Callable[[Rehearsal], object],
    setup: Callable[[], object] | None = None,
    approvals: Mapping[str, bool] | None = None,
    signals: Mapping[str, Any] | None = None,
) -> list[Rehearsal]:
    """Run `workflow` once for each fault at each step, alternative and undo that can be reached.

    `setup()` comes before each run, and `invariant(rehearsal)` after it. An invariant fails by
    raising or by returning `False`; the `AssertionError` then has the run's timeline. Approvals
    are granted, except those that `approvals` maps to false. A signal is sent when a step waits
    for it, with the data that `signals` has for it.
    """
    answers = Answers(approvals or {}, signals or {})
    plans = list(_with_children(workflow.plan_version.plan))
    for name in answers.approvals:
        if not any(name in approvals_in(plan.outline).values() for plan in plans):
            raise ConfigError(f"{workflow.title} has no approval {name!r}")
    for name in answers.signals:
        if not any(name in plan.signal_of.values() for plan in plans):
            raise ConfigError(f"{workflow.title} has no signal {name!r}")
    done: list[Rehearsal] = []
    violations: list[tuple[Rehearsal, Exception]] = []
    waiting: deque[tuple[Fault, ...]] = deque([()])
    reached: set[tuple[str, ...]] = set()
    # The runner makes its loop on first use.
    with closing(asyncio.Runner()) as loop:
        while waiting:
            faults = waiting.popleft()
            if setup is not None:
                setup()
            kinds = {Site(fault.about, fault.name): fault.kind for fault in faults}
            simulator = Simulator(workflow, f"rehearsal-{len(done) + 1}", kinds, answers, loop)
            done.append(Rehearsal(faults, simulator.run(input)))
            if (violation := _check_invariant(done[-1], invariant, loop)) is not None:
                violations.append((done[-1], violation))
            # An undo or an alternative is tried under the first faults that lead to it.
            for place in [each for each in simulator.reached if each not in reached]:
                reached.add(place)
                # Of a fan-out, the middle item, which has others before it and after it.
                sites = list(simulator.reached[place])
                site = sites[len(sites) // 2]
                waiting += [(*faults, it) for it in _faults_at(site, site in simulator.timed)]
    if violations:
        first, cause = violations[0]
        raise AssertionError(
            f"{workflow.title} broke in {len(violations)} of {len(done)} rehearsals: "
            + "; ".join(str(rehearsal) for rehearsal, _ in violations)
            + f"\n\nWith {first}: {cause}\n{first.record.timeline()}"
        ) from cause
    return done


def _faults_at(site: Site, has_timeout: bool) -> list[Fault]:
    found = ("timeout",) * has_timeout + _FAULTS.get(site.subject, ("failure",))
    return [Fault(kind, *site) for kind in found]


def _with_children(plan: Plan) -> Iterator[Plan]:
    yield plan
    for child in plan.child_workflows:
        yield from _with_children(child.plan_version.plan)


def _check_invariant(
    rehearsal: Rehearsal, invariant: Callable[[Rehearsal], object], loop: asyncio.Runner
) -> Exception | None:
    """Return why this run is wrong, or `None` if it has ended and the invariant holds."""
    if rehearsal.status not in (RunStatus.COMPLETED, RunStatus.COMPENSATED):
        errors = "; ".join(rehearsal.record.errors)
        return AssertionError(f"the run is still {rehearsal.status} with no fault left: {errors}")
    try:
        holds = invariant(rehearsal)
        if asyncio.iscoroutine(holds):
            holds = loop.run(holds)
    except Exception as error:
        return error
    return AssertionError("the invariant is false") if holds is False else None
