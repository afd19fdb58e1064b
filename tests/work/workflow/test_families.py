"""The decisions of parents, children and items, under any order of events, with no store."""

import json
import random
from contextlib import suppress
from dataclasses import dataclass, field

import pytest

import seawall
from seawall.testing import ManualClock
from seawall.work import RunConflict
from seawall.work.workflow import checkpoints, commands, outbox
from seawall.work.workflow.agent import Agent
from seawall.work.workflow.context import Scope, StepContext
from seawall.work.workflow.decider import Decision
from seawall.work.workflow.entries import JournalEntry
from seawall.work.workflow.messages import Message
from seawall.work.workflow.records import record_of
from seawall.work.workflow.state import JournalDraft, RunState

SECOND = 10**9
CLOCK = ManualClock()
TWICE = seawall.Retry("twice", max_attempts=2, wait_duration=1)


def nothing(ctx):
    pass


def random_workflow(rng, store, workflows, depth=0):
    name, deadline = f"w{len(workflows)}", rng.choice([None, None, None, 60])
    order = rng.sample(["s0"], rng.choice([0, 0, 1]))
    settings = {"retry": TWICE, "undo_retry": TWICE, "complete_by": 10, "undo_order": order}
    workflow = workflows[name] = seawall.Workflow(name, store, deadline=deadline, **settings)
    for number in range(rng.randint(1, 3)):
        given = {"name": f"s{number}"} | rng.choice([{}, {}, {}, {"when": nothing}])
        waits = [{"delay": 5}, {"delay": lambda ctx: "2s"}, {"signal": "paid", "timeout": 30}]
        given |= rng.choice([{}] * 6 + waits)
        if rng.random() < 0.4:
            items = list(range(rng.randint(0, 3)))
            given |= {"each": lambda ctx, items=items: items, "max_running": rng.randint(1, 3)}
        if number and rng.random() < 0.4:
            given["group"] = "g"
        if is_child := depth < 2 and rng.random() < 0.4:
            step = workflow.child(random_workflow(rng, store, workflows, depth + 1), **given)
        else:
            pivot = not given.keys() & {"each", "group"} and rng.random() < 0.25
            step = workflow.step(pivot=pivot, **given)(nothing)
            if not pivot or rng.random() < 0.3:
                step.undo(nothing)
        if not (is_child and "each" in given) and rng.random() < 0.25:
            step.alternative(name=f"a{number}")(nothing).undo(nothing)
    return workflow


@dataclass(eq=False)
class Member:
    """One run of the family. Like a job, it is decided only when something has woken it."""

    workflow: str
    id: str
    state: RunState = field(default_factory=RunState)
    entries: list = field(default_factory=list)
    inbox: list = field(default_factory=list)
    launched: set = field(default_factory=set)
    wake_at: int | None = 0
    is_undone_by_hand: bool = False
    #: The steps whose effect stands. The services do not remember cancelled keys.
    booked: set = field(default_factory=set)


class Family:
    def __init__(self, seed, store):
        self.rng, self.now, self.workflows, self.members = random.Random(seed), 0, {}, {}
        self.in_flight, self.undo_keys, self.signals, self.takers = [], set(), 0, {}
        start = random_workflow(self.rng, store, self.workflows).start_data(None)
        self.root = self.add("w0", "root", start | {"nonce": "ab" * 16})

    def add(self, workflow, run_id, start):
        assert (workflow, run_id) not in self.members
        member = self.members[workflow, run_id] = Member(workflow, run_id)
        self.outside(member, lambda draft: draft.write("run", "started", **start))
        return member

    def plan(self, member):
        return self.workflows[member.workflow].plan_version.plan.for_run(member.state)

    def parent(self, member):
        link = member.state.start.get("parent")
        return link and self.members[link["workflow"], link["id"]]

    def outside(self, member, decide):
        draft = JournalDraft(member.state, self.now, "somebody")
        with suppress(RunConflict):
            decide(draft)
        member.entries += draft.entries
        if draft.entries and not member.state.ended:
            member.wake_at = self.now

    def decide(self, member, outcome=None):
        plan, state = self.plan(member), member.state
        decision = Decision(plan, state, self.now, "worker", CLOCK)
        taken = outcome is None or decision.record(outcome)
        # Reports can come between the scheduler's read and its commit. Other messages reject that.
        is_behind = all(it.kind == "report" for it in member.inbox) and self.rng.random() < 0.3
        while member.inbox and not is_behind:
            decision.receive(member.inbox.pop(0))
        decision.advance()
        member.entries += decision.entries
        member.wake_at = decision.wake_at
        sent = outbox.collect(plan, member.workflow, member.id, decision)
        for child in sent.children:
            self.add(child.workflow, child.id, json.loads(json.dumps(child.start)))
            step = child.start["parent"]["step"]
            assert not state.cause
            assert state.children[step].active <= plan.child_specs[step].max_running
        for workflow, run_id, message in sent.messages:
            self.members[workflow, run_id].inbox.append(Message(*json.loads(json.dumps(message))))
        self.check_decision(member, decision)
        self.launch(member)
        if not taken:
            nonce = state.start["nonce"]
            self.outside(member, lambda draft: commands.record_late_outcome(draft, outcome, nonce))

    def check_decision(self, member, decision):
        state, stages = member.state, self.plan(member).undo_stages
        assert not (state.ended and state.running)
        for name, children in state.children.items():
            if state.ended:  # No child still has to answer a command.
                assert not any(
                    m.kind == "command" for it in self.children(member, name) for m in it.inbox
                )
            if state.cause:
                assert all(children.started[it].is_cancelled for it in children.having("running"))
        for entry in decision.entries:
            if state.cause and (entry.subject, entry.event) == ("undo", "started"):
                step = self.plan(member).step_of[entry.name]
                turn = [step in [it.name for it in stage] for stage in stages].index(True)
                first = [state.children.get(it.name) for stage in stages[:turn] for it in stage]
                assert not any(it.active or it.count("completed") for it in first if it)

    def launch(self, member):
        plan, state, scope = self.plan(member), member.state, None
        if state.is_item:
            parent = self.parent(member)
            scope = Scope(self.plan(parent), parent.state, state.start["parent"]["step"])
        for key, step_state in state.running.items():
            if step_state.fence not in member.launched:
                member.launched.add(step_state.fence)
                action = plan.actions[key]
                ctx = StepContext(member.workflow, member.id, plan, state, action, scope)
                self.in_flight.append((member, Agent(action, step_state, ctx, lambda *_: None)))

    def land(self, endings):
        member, agent = self.in_flight.pop(self.rng.randrange(len(self.in_flight)))
        action, ctx, ending = agent.action, agent.context, self.rng.choice(endings)
        if ctx.signal is not None:
            taker = (ctx.run_id, action.step)
            assert self.takers.setdefault(ctx.signal, taker) == taker
        if ending in ("returns", "reply lost"):
            if action.subject == "step":
                member.booked.add(action.name)
            elif action.subject == "undo" and ctx.key not in self.undo_keys:
                self.undo_keys.add(ctx.key)
                member.booked.discard(action.name)
        errors = {
            "reply lost": TimeoutError(),
            "refused": ConnectionRefusedError(),
            "later": seawall.Later(2),
        }
        if ending in errors:
            outcome = agent.failed(errors[ending])
        else:
            is_condition = action.subject == "condition"
            outcome = agent.returned(self.rng.random() < 0.8 if is_condition else action.fn(ctx))
        self.decide(member, outcome)

    def signal(self, member):
        self.signals += 1
        member.inbox.append(Message("signal", "paid", self.signals))

    def due(self):
        members = self.members.values()
        return [
            it for it in members if it.inbox or (it.wake_at is not None and it.wake_at <= self.now)
        ]

    def stir(self, trouble):
        rng, luck = self.rng, self.rng.random()
        anyone = rng.choice(list(self.members.values()))
        run = self.root if anyone.state.is_item or rng.random() < 0.5 else anyone
        if luck < 0.4 and (due := self.due()):
            self.decide(rng.choice(due))
        elif luck < 0.8 and self.in_flight:
            self.land(["returns"] if rng.random() > trouble else ["refused", "reply lost", "later"])
        elif luck < 0.88:
            self.now += rng.choice([1, 1, 1, 3, 12]) * SECOND
        elif luck < 0.91 and anyone.state.running:
            self.outside(anyone, lambda draft: commands.revoke_claim(draft, "worker", True))
        elif luck < 0.94:
            self.outside(run, lambda draft: commands.retry(draft, None))
        elif luck < 0.995:
            self.signal(run)
        else:
            self.cancel(run)

    def cancel(self, run):
        if run.state.ended != "needs_attention":  # That would be a person's word on a pivot.
            self.outside(run, lambda draft: commands.cancel(draft, None, even_if_completed=True))

    def settle(self):
        """Goes on with no more faults. A person looks only at the root."""
        for _ in range(5000):
            members = self.members.values()
            if due := self.due():
                self.decide(self.rng.choice(due))
            elif self.in_flight:
                self.land(["returns"])
            elif waiting := [it for it in members if it.state.awaiting]:
                self.signal(waiting[0])
            elif times := [it.wake_at for it in members if it.wake_at is not None]:
                self.now = min(times)
            elif self.root.state.ended == "needs_attention":
                self.repair()
            else:
                return
        pytest.fail(f"the family never ends\n{self.timeline()}")

    def repair(self):
        """Retries once. What is then still stuck cannot be undone, so it is undone by hand."""
        before = [it.event for it in self.root.entries if it.event in ("retried", "resolved")]
        if before[-1:] != ["retried"] or not self.needs_hands(self.root):
            self.outside(self.root, lambda draft: commands.retry(draft, None))
        else:
            self.take_back(self.root)
            self.outside(self.root, lambda draft: commands.resolve(draft, None, None))

    def children(self, member, name):
        return [
            it
            for it in self.members.values()
            if self.parent(it) is member and it.state.start["parent"]["step"] == name
        ]

    def needs_hands(self, member):
        """Whether only undos are stuck, here and below."""
        state = member.state
        for subject, name, _ in state.stuck:
            if subject == "children":
                has_failed = state.children[name].count("compensated") and not state.cause
                if has_failed or not all(map(self.needs_hands, self.children(member, name))):
                    return False
            elif subject != "undo":
                return False
        return True

    def take_back(self, member, everything=False):
        if everything:
            member.booked.clear()
            member.is_undone_by_hand = True
        stuck = [("children", it, it) for it in member.state.children] if everything else None
        for subject, name, _ in stuck or member.state.stuck:
            member.booked.discard(name)
            for child in self.children(member, name) if subject == "children" else ():
                is_kept = child.state.ended == "completed" and child.state.past_pivot
                self.take_back(child, everything or bool(member.state.cause and is_kept))

    def timeline(self):
        return "\n".join(
            f"== {it.workflow} {it.id} {it.booked}\n"
            + record_of("w", it.id, 1, self.plan(it).outline, it.entries).timeline()
            for it in self.members.values()
        )

    def is_wanted(self, member):
        parent = self.parent(member)
        return member.state.ended == "completed" and (not parent or self.is_wanted(parent))

    def check(self, member):
        state = member.state
        assert state.ended in ("completed", "compensated"), self.timeline()
        stored = [JournalEntry(*entry) for entry in json.loads(json.dumps(member.entries))]
        cut = self.rng.randint(1, len(stored))
        assert (
            checkpoints.restore(checkpoints.save(RunState.of(stored[:cut])), stored[cut:]) == state
        )
        if not self.is_wanted(member):
            assert not member.booked, self.timeline()
            assert state.ended == "compensated" or member.is_undone_by_hand, self.timeline()
            return
        done = {it.name for it in stored if (it.subject, it.event) == ("step", "succeeded")}
        assert member.booked == done, self.timeline()
        for name, children in state.children.items():
            kept = [it for it in self.children(member, name) if it.state.ended == "completed"]
            indexes = sorted(it.state.start["parent"]["index"] for it in kept)
            is_done = ("step", name) in state.step_states
            assert indexes == list(range(len(children.inputs) * is_done)), self.timeline()


def run_family(seed):
    family = Family(seed, seawall.connect("sqlite:///never-opened.db"))
    trouble = family.rng.choice([0.05, 0.3, 0.6])
    for _ in range(family.rng.randint(0, 300)):
        family.stir(trouble)
    if family.rng.random() < 0.2:
        family.cancel(family.root)
    family.settle()
    for member in family.members.values():
        family.check(member)
    return family.root.state.ended


def test_every_family_ends_wholly_done_or_wholly_undone():
    assert {run_family(seed) for seed in range(300)} == {"completed", "compensated"}


@pytest.mark.chaos
def test_many_more_families():
    for seed in range(300, 5000):
        run_family(seed)
