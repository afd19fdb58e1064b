"""Lets an attempt wait for another job or run, without using one of its worker's slots.

`Job.result` and `Run.wait` wrap their waiting in `without_slot`.
"""

from typing import TypeVar

from seawall.core.waits import Park, Steps
from seawall.work.execution.attempt import CURRENT
from seawall.work.execution.executor import Executor

T = TypeVar("T")


def without_slot(steps: Steps[T]) -> Steps[T]:
    """Run `steps`, and release the calling attempt's slot meanwhile.

    Otherwise parent jobs could fill a worker, and wait for children that cannot start. The slot is
    kept for the first query, which often finds the answer. Outside an attempt, this only runs
    `steps`.
    """
    state = CURRENT.get()
    if state is None:
        return (yield from steps)
    executor: Executor = state.executor
    suspended, may_wait = False, True
    try:
        step = next(steps)
        while True:
            try:
                outcome = yield step
            except BaseException as error:
                may_wait = isinstance(error, Exception)  # A cancellation is not held up.
                step = steps.throw(error)
            else:
                step = steps.send(outcome)
            if not suspended:
                suspended = True
                executor.suspend(state)
    except StopIteration as stop:
        result: T = stop.value
        return result
    finally:
        if suspended and (resumed := executor.resume(state)) is not None and may_wait:
            yield Park(executor.clock, resumed)
