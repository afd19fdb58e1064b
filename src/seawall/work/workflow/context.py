"""What a step's function is given."""

from copy import deepcopy
from functools import cached_property
from typing import Any

from seawall.work.workflow.entries import STEP, UNDO
from seawall.work.workflow.plan import Action, Plan
from seawall.work.workflow.state import NO_RESULT, RunState


class StepContext:
    """One attempt at a step, an undo or a condition. Changing its values changes nothing stored."""

    def __init__(
        self, workflow: str, run_id: str, plan: Plan, progress: RunState, action: Action
    ) -> None:
        effort = progress.efforts[action.subject, action.name]
        self.workflow = workflow
        self.run_id = run_id
        #: The name of the step or the alternative.
        self.step = action.name
        #: Counts from 1.
        self.attempt = effort.attempts
        #: Larger than that of every earlier attempt at any step or undo of this run.
        self.fence = effort.fence
        #: Why the run is being undone, if it is.
        self.cause = progress.cause
        self._start, self._about, self._round = progress.start, action.subject, effort.round
        self._results = progress.results(plan.steps)
        if action.subject == UNDO:
            # An undo must not mistake the work of an alternative for that of its own step.
            self._results.pop(action.step, None)
            done = progress.efforts[STEP, action.name]
            late_first = effort.round or done.result is NO_RESULT
            for result in (done.result, done.late_result if late_first else NO_RESULT):
                if result is not NO_RESULT:
                    self._results[action.step] = self._results[action.name] = result

    @cached_property
    def input(self) -> Any:
        """What the run was started with."""
        return deepcopy(self._start["input"])

    @cached_property
    def results(self) -> dict[str, Any]:
        """The results of the steps that have succeeded, by name.

        An alternative's result is there under its own name and under its step's.
        """
        return deepcopy(self._results)

    @property
    def result(self) -> Any:
        """In an undo, the result of the step to undo, or `None` if it never gave one."""
        return self.results.get(self.step)

    @property
    def key(self) -> str:
        """An idempotency key, in the form of a UUID. It is the same for every attempt.

        An undo that has to run again, after a late attempt at its step, gets a new one.
        """
        return self._key(self._about, self._round)

    @property
    def step_key(self) -> str:
        """In an undo, the `key` that the step had."""
        return self._key(STEP, 0)

    def _key(self, subject: str, round: int) -> str:
        """Runs in flight depend on this formula, so it never changes."""
        from uuid import UUID, uuid5

        return str(uuid5(UUID(self._start["nonce"]), f"{subject}:{round}:{self.step}"))

    def __repr__(self) -> str:
        return f"<StepContext {self._about} {self.step!r} of run {self.run_id!r}>"
