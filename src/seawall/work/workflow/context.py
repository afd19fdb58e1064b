"""`StepContext`, the argument of every step, undo and condition."""

from copy import deepcopy
from functools import cached_property
from typing import Any

from seawall.work.workflow.entries import STEP, UNDO
from seawall.work.workflow.plan import Action, Plan
from seawall.work.workflow.state import NO_RESULT, RunState


class StepContext:
    """The argument of a step, an undo or a condition: the run's input, results and keys.

    Its values are copies. Changing them changes nothing in the store.
    """

    def __init__(
        self, workflow: str, run_id: str, plan: Plan, state: RunState, action: Action
    ) -> None:
        step_state = state.step_states[action.subject, action.name]
        self.workflow = workflow
        self.run_id = run_id
        #: The name of the step or the alternative.
        self.step = action.name
        #: The number of this attempt, from 1.
        self.attempt = step_state.attempts
        #: Larger than that of every earlier attempt at any step or undo of this run.
        self.fence = step_state.fence
        #: Why the run is being undone, if it is.
        self.cause = state.cause
        self._start, self._subject, self._round = state.start, action.subject, step_state.round
        self._results = state.results(plan.step_of)
        if action.subject == UNDO:
            # An undo must not mistake the work of an alternative for that of its own step.
            self._results.pop(action.step, None)
            done = state.step_states[STEP, action.name]
            late_first = step_state.round or done.result is NO_RESULT
            for result in (done.result, done.late_result if late_first else NO_RESULT):
                if result is not NO_RESULT:
                    self._results[action.step] = self._results[action.name] = result

    @cached_property
    def input(self) -> Any:
        """The input that the run was started with."""
        return deepcopy(self._start["input"])

    @cached_property
    def results(self) -> dict[str, Any]:
        """The results of the steps that have succeeded, by name.

        An alternative's result is there under its own name and under its step's.
        """
        return deepcopy(self._results)

    @property
    def result(self) -> Any:
        """In an undo, the result of the step to undo, or `None` if it never returned one."""
        return self.results.get(self.step)

    @property
    def key(self) -> str:
        """An idempotency key, in the form of a UUID. It is the same for every attempt.

        An undo that has to run again, after a late attempt at its step, gets a new one.
        """
        return self._key(self._subject, self._round)

    @property
    def step_key(self) -> str:
        """In an undo, the `key` that the step had."""
        return self._key(STEP, 0)

    def _key(self, subject: str, round: int) -> str:
        """Unfinished runs depend on this formula, so it must never change."""
        from uuid import UUID, uuid5

        return str(uuid5(UUID(self._start["nonce"]), f"{subject}:{round}:{self.step}"))

    def __repr__(self) -> str:
        return f"<StepContext {self._subject} {self.step!r} of run {self.run_id!r}>"
