"""The decisions alone, under any order of outcomes, crashes, late results and people."""

import json
import random
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seawall
from seawall.testing import ManualClock
from seawall.work import RunConflict
from seawall.work.conversion import UNTYPED
from seawall.work.workflow import checkpoints, commands
from seawall.work.workflow.agent import StepOutcome
from seawall.work.workflow.context import StepContext
from seawall.work.workflow.decider import Decision
from seawall.work.workflow.entries import JournalEntry
from seawall.work.workflow.records import record_of
from seawall.work.workflow.settings import WorkflowSettings
from seawall.work.workflow.state import JournalDraft, RunState
from seawall.work.workflow.steps import Builder

SECOND = 10**9
NONCE = "0123456789abcdef" * 2

NO_TYPES = SimpleNamespace(input_converter=UNTYPED, signal_converter=lambda name: UNTYPED)


def nothing(ctx):
    pass


def random_plan(rng):
    twice = seawall.Retry("twice", max_attempts=2, wait_duration=1)
    order = rng.sample(["s0", "s1"], rng.choice([0, 0, 1, 2]))
    shared = {"retry": twice, "undo_retry": twice, "complete_by": 10, "undo_order": order}
    builder = Builder("w", WorkflowSettings.build("w", shared), NO_TYPES)

    def asking():
        return {"approval": rng.choice("ab"), "timeout": 20} if rng.random() < 0.2 else {}

    for number in range(rng.randint(2, 5)):
        shape = rng.choice([{}, {}, {"when": nothing}, {"pivot": True}])
        if number in (1, 2) and rng.random() < 0.5:
            shape = {"group": "g"}
        step = builder.add_step({"name": f"s{number}", **shape, **asking()}, nothing)
        options = [step] + [
            step.alternative(name=f"s{number}-{n}", **asking())(nothing)
            for n in range(rng.choice([0, 0, 1, 2]))
        ]
        for option in options:
            if "pivot" not in shape or rng.random() < 0.5:
                option.undo(nothing)
    return builder.plan


class World:
    """A run, and services that keep no tombstones: whatever lands after an undo stays."""

    def __init__(self, plan, rng, deadline=None):
        self.plan, self.rng, self.clock = plan, rng, ManualClock()
        self.now, self.wake_at, self.entries = 0, None, []
        self.state = RunState()
        self.in_flight, self.launched = [], set()
        self.booked, self.undo_keys = set(), set()
        opening = {"input": None, "nonce": NONCE, "grace": 5 * SECOND}
        opening |= {"deadline": deadline} if deadline else {}
        self.outside(lambda draft: draft.write("run", "started", **opening))

    def outside(self, decide):
        draft = JournalDraft(self.state, self.now, "somebody")
        with suppress(RunConflict):
            decide(draft)
        self.entries += draft.entries

    def decide(self, outcome=None, *, stopping=False):
        # As a new worker would: from the stored text alone.
        stored = RunState.of(JournalEntry(*entry) for entry in json.loads(json.dumps(self.entries)))
        assert stored == self.state
        # And from a checkpoint of any earlier moment.
        cut = self.rng.randint(1, len(self.entries))
        checkpoint = checkpoints.save(RunState.of(self.entries[:cut]))
        assert checkpoints.restore(checkpoint, self.entries[cut:]) == stored
        decision = Decision(self.plan, self.state, self.now, "worker", self.clock)
        taken = outcome is None or decision.record(outcome)
        if stopping:
            decision.interrupt()
        decision.advance(may_start=not stopping)
        self.entries += decision.entries
        self.wake_at = decision.wake_at
        state = self.state
        assert state.ended or state.awaiting or self.wake_at is not None, "it is stuck"
        assert not (state.ended and state.running)
        for key, step_state in state.running.items():
            if step_state.fence not in self.launched:
                self.launched.add(step_state.fence)
                action = self.plan.actions[key]
                self.in_flight.append((action, StepContext("w", "r", self.plan, state, action)))
        if not taken:
            self.outside(lambda draft: commands.record_late_outcome(draft, outcome, NONCE))
            self.decide()

    def land(self, endings):
        action, ctx = self.in_flight.pop(self.rng.randrange(len(self.in_flight)))
        ending = self.rng.choice(endings)
        if ending in ("succeeded", "reply lost"):
            if action.subject == "step":
                self.booked.add(action.name)
            elif action.subject == "undo" and ctx.key not in self.undo_keys:
                self.undo_keys.add(ctx.key)
                self.booked.discard(action.name)
        if ending == "succeeded":
            result = self.rng.random() < 0.7 if action.subject == "condition" else ctx.fence
            outcome = StepOutcome(action, ctx.fence, ending, {"result": result})
        elif ending == "postponed":
            outcome = StepOutcome(action, ctx.fence, ending, {"error": "no"}, seawall.Rejected())
        else:
            data = {"error": ending, "doubt": True if ending == "reply lost" else None}
            outcome = StepOutcome(action, ctx.fence, "failed", data, OSError())
        self.decide(outcome)

    def answer(self, approval, what):
        outline = self.plan.outline
        self.outside(lambda draft: commands.answer(draft, outline, approval, what, None))

    def stir(self):
        rng, luck = self.rng, self.rng.random()
        if luck < 0.6 and self.in_flight:
            self.land(["succeeded"] * 4 + ["failed", "reply lost", "postponed"])
        elif luck < 0.75:
            self.now += rng.choice([1, 3, 12]) * SECOND
        elif luck < 0.8 and self.state.running:
            self.outside(lambda draft: commands.revoke_claim(draft, "worker", rng.random() < 0.5))
        elif luck < 0.83:
            self.decide(stopping=True)
        elif luck < 0.85:
            self.outside(lambda draft: commands.cancel(draft, None, even_if_completed=True))
        elif luck < 0.9:
            self.outside(lambda draft: commands.retry(draft, None))
        else:
            self.answer(rng.choice("ab"), rng.choice(["granted", "refused"]))
        self.decide()

    def calm_down(self):
        self.decide()
        for _ in range(500):
            if self.in_flight:
                self.land(["succeeded"])
            elif any("did happen" in error for error in self.state.errors):
                # A person takes back by hand whatever is stuck.
                self.booked -= {name for _, name, _ in self.state.stuck}
                self.outside(lambda draft: commands.resolve(draft, None, None))
            elif self.state.ended == "needs_attention":
                self.outside(lambda draft: commands.retry(draft, None))
            elif self.state.ended:
                return
            elif self.state.awaiting:
                self.answer(self.state.awaiting[0], "granted")
            else:
                self.now = max(self.now, self.wake_at)
            self.decide()
        pytest.fail("the run never ends")


@settings(max_examples=settings.default.max_examples * 3)
@given(st.integers(0, 2**32))
def test_every_run_ends_done_or_undone(seed):
    rng = random.Random(seed)
    world = World(random_plan(rng), rng, deadline=rng.choice([None, None, 30 * SECOND]))
    for _ in range(rng.randint(0, 40)):
        world.stir()

    world.calm_down()

    record = record_of("w", "r", 1, world.plan.outline, world.entries)
    timeline, pivots = record.timeline(), {step.name for step in world.plan.steps if step.pivot}
    succeeded = set()
    for entry in record.history:
        assert not (entry.kind == "step_started" and entry.step in succeeded), timeline
        succeeded |= {entry.step} if entry.kind == "step_succeeded" else set()
    if record.status == "completed":
        assert world.booked == succeeded, timeline
        skipped = {name for name in world.plan.step_of if f"{name} is skipped" in timeline}
        filled = sorted([*(world.plan.step_of[name] for name in succeeded), *skipped])
        assert filled == [step.name for step in world.plan.steps], timeline
    else:
        # Only a person may decide to undo a run whose pivot may have happened.
        decided = "needs attention" in timeline and "cancelled" in timeline
        kept = {
            name for name in world.booked if ("undo", name) in world.plan.actions or not decided
        }
        assert not kept, timeline
        assert not pivots & {world.plan.step_of[name] for name in succeeded}, timeline


def test_a_late_result_does_not_end_the_attempt_that_followed_it():
    world = World(random_plan(random.Random(0)), random.Random(0))
    world.answer("a", "granted")
    world.answer("b", "granted")
    world.decide()
    [(action, first)] = world.in_flight
    world.outside(lambda draft: commands.revoke_claim(draft, "worker", True))
    world.decide()

    world.decide(StepOutcome(action, first.fence, "succeeded", {"result": True}))

    assert world.entries[-1].event == "late"
    assert world.state.running[action.subject, action.name].attempts == 2


def test_a_long_outage_writes_few_entries():
    world = World(random_plan(random.Random(0)), random.Random(0))
    rejection = seawall.Rejected(retry_after=0.001)
    world.answer("a", "granted")
    world.answer("b", "granted")
    world.decide()
    while world.now < 3600 * SECOND:
        for action, ctx in [world.in_flight.pop() for _ in list(world.in_flight)]:
            world.decide(StepOutcome(action, ctx.fence, "postponed", {"error": "open"}, rejection))
        world.now = world.wake_at
        world.decide()

    assert len(world.entries) < 100
    assert world.state.status == "running"


def test_keys_never_change_between_releases():
    world = World(random_plan(random.Random(0)), random.Random(0))
    world.decide()

    assert world.in_flight[0][1].step_key == "ee3dc410-9324-5c52-bed4-7886129becc1"
