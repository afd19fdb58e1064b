"""One run with no store and no worker, which a test takes from entry to entry."""

from seawall.core.durations import SECOND, nanos
from seawall.testing import ManualClock
from seawall.work.workflow.agent import Agent
from seawall.work.workflow.context import StepContext
from seawall.work.workflow.decider import Decision
from seawall.work.workflow.records import record_of
from seawall.work.workflow.state import JournalDraft, RunState

NONCE = "ab" * 16


def in_short(entry):
    return " ".join(filter(None, (entry.subject, entry.event, entry.name)))


class ManualRun:
    """A run of `workflow` that starts at the time 0, and gets its first decision at once.

    Methods that write return their entries in short, such as `step started pay`.
    """

    def __init__(self, workflow, input=None, scope=None, **start):
        self.clock, self.scope = ManualClock(), scope
        self.state, self.entries, self.agents = RunState(), [], {}
        #: The agents that have reported the end of a call that they left running.
        self.leftovers = []
        start = {"input": input, "nonce": NONCE, "grace": nanos(workflow.settings.lease), **start}
        if workflow.settings.deadline:
            start["deadline"] = nanos(workflow.settings.deadline)
        self.write("run started", **start)
        self.plan = workflow.plan_version.plan.for_run(self.state)
        self.first = self.decide()

    def command(self, decide, *arguments, by=None, **keywords):
        draft = JournalDraft(self.state, self.clock.now(), by)
        decide(draft, *arguments, **keywords)
        self.entries += draft.entries
        return list(map(in_short, draft.entries))

    def write(self, words, **data):
        return self.command(lambda draft: draft.write(*words.split(), **data))

    def decide(self, after=0, before=lambda decision: None, **options):
        """Makes a decision `after` some seconds. `before` tells it what has happened."""
        self.clock.advance(after)
        self.decision = Decision(self.plan, self.state, self.clock.now(), "worker", self.clock)
        before(self.decision)
        self.decision.advance(**options)
        self.entries += self.decision.entries
        for key, step_state in self.state.running.items():
            action = self.plan.actions[key]
            context = StepContext("trip", "r", self.plan, self.state, action, self.scope)
            self.agents[" ".join(key)] = Agent(
                action, step_state, context, print, self.leftovers.append
            )
        return list(map(in_short, self.decision.entries))

    def outcome(self, attempt, ending=None):
        agent = self.agents[attempt]
        return agent.failed(ending) if isinstance(ending, Exception) else agent.returned(ending)

    def end(self, attempt, ending=None, **options):
        """Has an attempt, such as `step pay`, raise or return `ending`."""
        outcome = self.outcome(attempt, ending)
        return self.decide(before=lambda decision: decision.record(outcome), **options)

    def hear(self, step, number, status, **data):
        """Has a child report."""
        self.write(f"children reported {step}", number=number, status=status, **data)
        return self.decide()

    def wake(self):
        """Makes the decision that the last one asked for."""
        return self.decide(f"{self.decision.wake_at - self.clock.now()}ns")

    @property
    def wakes_at(self):
        return self.decision.wake_at and self.decision.wake_at / SECOND

    def data(self, words):
        """The data of the latest entry that is `words` in short."""
        return [each.data for each in self.entries if in_short(each) == words][-1]

    def record(self):
        return record_of("trip", "r", 1, self.plan.outline, self.entries, self.clock.now())
