"""Lets an attempt wait for another job or run without taking up one of its worker's places."""

from typing import TypeVar

from seawall.core.waits import Park, Steps
from seawall.work.execution.attempt import CURRENT
from seawall.work.execution.executor import Executor

T = TypeVar("T")


def without_slot(steps: Steps[T]) -> Steps[T]:
    """Run `steps`, and give up the calling attempt's place meanwhile.

    Otherwise parents could fill a worker, and wait for children that nobody starts. The place is
    kept for the first step, which often finds the answer. Outside an attempt this changes nothing.
    """
    ticket = CURRENT.get()
    if ticket is None:
        return (yield from steps)
    executor: Executor = ticket.executor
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
                executor.suspend(ticket)
    except StopIteration as stop:
        result: T = stop.value
        return result
    finally:
        if suspended and (resumed := executor.resume(ticket)) is not None and may_wait:
            yield Park(executor.clock, resumed)
