"""`StepContext`, the `ctx` argument that a workflow's functions receive.

A worker builds one for each attempt, from the run's journal. Users read the run's input and the
results of earlier steps from it, and get idempotency keys.
"""

import json
from collections.abc import Callable
from copy import copy
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from seawall.work.schedules.timing import local_tick
from seawall.work.workflow.entries import STEP, UNDO
from seawall.work.workflow.plan import Action, Plan
from seawall.work.workflow.state import RunState
from seawall.work.workflow.step_state import NO_RESULT

#: The largest value, in characters of JSON, of which each item of a fan-out gets a whole copy.
MAX_COPIED_SIZE = 2**14


class _SharedValue:
    """A stored value that all the items of a fan-out read.

    A whole copy of a large one for each item would make the fan-out's cost quadratic, since that
    value usually has the list of items. So only its outermost level is copied.
    """

    def __init__(self, stored: Any, load: Callable[[Any], Any]) -> None:
        self._stored, self._load = stored, load

    def get(self) -> Any:
        return copy(self._loaded) if self._is_large else self._load(self._stored)

    @cached_property
    def _is_large(self) -> bool:
        return len(json.dumps(self._stored)) > MAX_COPIED_SIZE

    @cached_property
    def _loaded(self) -> Any:
        return self._load(self._stored)


class Scope:
    """The values of a parent run that the items of its fan-out `step` can read.

    They are the run's input, the step's signal, and the results of the earlier steps. They never
    change.
    """

    def __init__(self, plan: Plan, state: RunState, step: str) -> None:
        self.start, self.signal = state.start, state.waits.data_for(step)
        self.signal_name = plan.signal_of.get(step)
        self.input = _SharedValue(state.start["input"], partial(_load_input, plan))
        self.has_typed_values = plan.has_typed_values
        #: Whether an item has loaded these values. The other items then need not try.
        self.is_checked = False
        earlier = plan.steps_before(step)
        self.results = {
            name: _SharedValue(result, partial(plan.load_result, source))
            for name, (source, result) in _stored_results(plan, state).items()
            if plan.step_of[name] in earlier
        }


class StepContext:
    """The argument of a step, an undo or a condition: the run's input, results and keys.

    Its values are copies. Changing them changes nothing in the store.
    """

    def __init__(
        self,
        workflow: str,
        run_id: str,
        plan: Plan,
        state: RunState,
        action: Action,
        scope: Scope | None = None,
    ) -> None:
        step_state = state.step_states[action.subject, action.name]
        self.workflow = workflow
        self.run_id = self._journal_id = run_id
        #: The name of the step or the alternative.
        self.step = action.name
        #: The number of this attempt, from 1.
        self.attempt = step_state.attempts
        #: Larger than that of every earlier attempt at any step or undo of this run, or this item.
        self.fence = step_state.fence
        #: Why the run is being undone, if it is.
        self.cause = state.cause
        #: In a fan-out, the position of `item` in the list, from 0.
        self.index: int | None = None
        self._start, self._subject, self._round = state.start, action.subject, step_state.round
        self._plan, self._scope, self._signal = plan, scope, state.waits.data_for(action.name)
        #: By name: the step or alternative that has the result, and the stored result.
        self._results = _stored_results(plan, state)
        if scope is not None:
            parent = state.start["parent"]
            self.run_id, self.index, self._signal = parent["id"], parent["index"], scope.signal
        if action.subject == UNDO:
            # An undo must not mistake the work of an alternative for that of its own step.
            self._results.pop(action.step, None)
            done = state.step_states[STEP, action.name]
            late_first = step_state.round or done.result is NO_RESULT
            for result in (done.result, done.late_result if late_first else NO_RESULT):
                if result is not NO_RESULT:
                    self._results[action.step] = self._results[action.name] = action.name, result

    @cached_property
    def input(self) -> Any:
        """The input that the run was started with."""
        if self._scope is not None:
            return self._scope.input.get()
        return _load_input(self._plan, self._start["input"])

    @cached_property
    def results(self) -> dict[str, Any]:
        """The results of the steps that have succeeded, by name.

        An alternative's result is there under its own name and under its step's.
        """
        shared = {} if self._scope is None else self._scope.results
        return {name: each.get() for name, each in shared.items()} | {
            name: self._plan.load_result(*stored) for name, stored in self._results.items()
        }

    @cached_property
    def result(self) -> Any:
        """In an undo, the result of the step to undo, or `None` if it never returned one."""
        stored = self._results.get(self.step)
        return None if stored is None else self._plan.load_result(*stored)

    @cached_property
    def signal(self) -> Any:
        """The data of the signal or the approval that this step waited for, or `None`."""
        name = (
            self._plan.signal_of.get(self.step) if self._scope is None else self._scope.signal_name
        )
        if name is None or self._signal is None:
            return None
        converter = self._plan.converters.signal_converter(name)
        return converter.load(self._signal, f"the stored signal {name!r}")

    @cached_property
    def item(self) -> Any:
        """In a fan-out, the value from the list that this call is for. Otherwise `None`."""
        if self._scope is None:
            return None
        return self._plan.item_converter.load(self._start["input"], "the stored item")

    @property
    def scheduled_for(self) -> datetime | None:
        """The tick of the schedule that started this run or its parent, in its zone, or `None`."""
        start = self._start if self._scope is None else self._scope.start
        tick = start.get("scheduled_for")
        return None if tick is None else local_tick(tick, start.get("tz"))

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

    def _load_typed_values(self) -> None:
        """Raise `StoredValueMismatch` now, if a property would raise it in the middle of a step."""
        if (scope := self._scope) is None:
            if self._plan.has_typed_values:
                _ = self.input, self.results, self.signal
        elif scope.has_typed_values:
            _ = self.item, self.signal
            if not scope.is_checked:
                _ = self.input, self.results
                scope.is_checked = True

    def _key(self, subject: str, round: int) -> str:
        """Derive a key from the nonce. Unfinished runs depend on this, so never change it."""
        from uuid import UUID, uuid5

        return str(uuid5(UUID(self._start["nonce"]), f"{subject}:{round}:{self.step}"))

    def __repr__(self) -> str:
        item = "" if self.index is None else f", item {self.index},"
        return f"<StepContext {self._subject} {self.step!r}{item} of run {self.run_id!r}>"


def _load_input(plan: Plan, stored: Any) -> Any:
    return plan.converters.input_converter.load(stored, "the stored input")


def _stored_results(plan: Plan, state: RunState) -> dict[str, tuple[str, Any]]:
    sources = state.sources(plan.step_of)
    return {name: (source, state.result_of(source)) for name, source in sources.items()}
