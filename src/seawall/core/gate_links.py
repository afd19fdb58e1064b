"""Builds the function that runs a call through one, two or three adjacent gates.

`Gate.build_link` uses this module. The function asks each gate to admit the call, makes the call,
and reports the outcome to the gates in reverse order.

Three gates share one link because a call frame costs more than a gate's own work. The variables
`a`, `b` and `c` hold their tickets, outermost first. The code is written out three times, because a
loop would cost as much as the frames that it saves.

A variable holds `UNTRACKED` while it has no ticket. It is reset before its ticket is used, so no
gate records one call twice.

See `gate_hooks.py` for *gate* and *ticket*, and `shapes.py` for *link*.
"""

from collections.abc import Sequence
from types import GeneratorType
from typing import Any

from seawall.core.effects import SKIPPED_TYPES
from seawall.core.gate_hooks import GateHooks
from seawall.core.shapes import UNTRACKED, Args, Fn, Kwargs, Link
from seawall.core.unfinished import UnfinishedResult, inspect_result
from seawall.core.waits import Steps, block, wait

MAX_GATES_PER_LINK = 3


class GateSlots:
    """The gates of one link and their bound methods. An empty slot has `None` for its methods."""

    __slots__ = ("admit_a", "admit_b", "admit_c", "gates", "succeed_a", "succeed_b", "succeed_c")

    def __init__(self, gates: Sequence[GateHooks]) -> None:
        self.gates = gates
        self.admit_a, self.succeed_a, self.admit_b, self.succeed_b, self.admit_c, self.succeed_c = (
            _bound_methods(gates)
        )


def plain_link(gates: Sequence[GateHooks], inner: Link | None) -> Link:
    """Return the link of `gates` for plain functions. With no `inner`, it calls the function."""
    admit_a, succeed_a, admit_b, succeed_b, admit_c, succeed_c = _bound_methods(gates)

    def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
        a = b = c = UNTRACKED
        try:
            if (a := admit_a()) is None:
                a = UNTRACKED
                ticket = gates[0].admit(args, kwargs)
                a = block(ticket) if type(ticket) is GeneratorType else ticket
            if admit_b is not None and (b := admit_b()) is None:
                b = UNTRACKED
                ticket = gates[1].admit(args, kwargs)
                b = block(ticket) if type(ticket) is GeneratorType else ticket
            if admit_c is not None and (c := admit_c()) is None:
                c = UNTRACKED
                ticket = gates[2].admit(args, kwargs)
                c = block(ticket) if type(ticket) is GeneratorType else ticket
            if inner is not None:
                result = inner(fn, args, kwargs)
            else:
                result = fn(*args, **kwargs) if kwargs else fn(*args)
                if type(result) not in SKIPPED_TYPES:
                    inspect_result(result)
            ticket, c = c, UNTRACKED
            if ticket is not UNTRACKED and (steps := succeed_c(ticket, result)) is not None:
                block(steps)
            ticket, b = b, UNTRACKED
            if ticket is not UNTRACKED and (steps := succeed_b(ticket, result)) is not None:
                block(steps)
        except BaseException as error:
            if (steps := unwind(gates, [a, b, c], error)) is not None:
                block(steps)
            raise
        if a is not UNTRACKED and (steps := succeed_a(a, result)) is not None:
            block(steps)
        return result

    return link


def async_link(gates: Sequence[GateHooks], inner: Link | None) -> Link:
    """Return the same link as `plain_link`, for coroutine functions."""
    admit_a, succeed_a, admit_b, succeed_b, admit_c, succeed_c = _bound_methods(gates)

    async def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
        a = b = c = UNTRACKED
        try:
            if (a := admit_a()) is None:
                a = UNTRACKED
                ticket = gates[0].admit(args, kwargs)
                a = await wait(ticket) if type(ticket) is GeneratorType else ticket
            if admit_b is not None and (b := admit_b()) is None:
                b = UNTRACKED
                ticket = gates[1].admit(args, kwargs)
                b = await wait(ticket) if type(ticket) is GeneratorType else ticket
            if admit_c is not None and (c := admit_c()) is None:
                c = UNTRACKED
                ticket = gates[2].admit(args, kwargs)
                c = await wait(ticket) if type(ticket) is GeneratorType else ticket
            if inner is not None:
                result = await inner(fn, args, kwargs)
            else:
                result = await (fn(*args, **kwargs) if kwargs else fn(*args))
                if type(result) not in SKIPPED_TYPES:
                    inspect_result(result, awaited=True)
            ticket, c = c, UNTRACKED
            if ticket is not UNTRACKED and (steps := succeed_c(ticket, result)) is not None:
                await wait(steps)
            ticket, b = b, UNTRACKED
            if ticket is not UNTRACKED and (steps := succeed_b(ticket, result)) is not None:
                await wait(steps)
        except BaseException as error:
            if (steps := unwind(gates, [a, b, c], error)) is not None:
                await wait(steps)
            raise
        if a is not UNTRACKED and (steps := succeed_a(a, result)) is not None:
            await wait(steps)
        return result

    if inner is None:  # The wrapper of a retried coroutine function can then do this link's work.
        vars(link)["slots"] = GateSlots(gates)
    return link


def _bound_methods(gates: Sequence[GateHooks]) -> list[Any]:
    # Bound here, because Python cannot specialise lookups in code that serves many classes.
    methods: list[Any] = [method for gate in gates for method in (gate.try_admit, gate.on_success)]
    return methods + [None] * (2 * MAX_GATES_PER_LINK - len(methods))


def unwind(
    gates: Sequence[GateHooks], tickets: list[Any], error: BaseException
) -> Steps[None] | None:
    """Call `on_error` of each gate that holds a ticket, innermost first.

    Returns steps only if a gate has to wait or raises, so that a failure is cheap too.
    """
    if isinstance(error, UnfinishedResult):
        for index in reversed(range(len(gates))):
            error.keep(gates[index], tickets[index])
        return None
    while tickets:
        ticket = tickets.pop()
        if ticket is not UNTRACKED:
            try:
                steps = gates[len(tickets)].on_error(ticket, error)
            except BaseException as hook_error:
                steps = _raising(hook_error)
            if steps is not None:
                return _then_unwind(steps, gates, tickets, error)
    return None


def _then_unwind(
    steps: Steps[None], gates: Sequence[GateHooks], tickets: list[Any], error: BaseException
) -> Steps[None]:
    """Wait for one gate's `steps`, and then report the error to the gates outside it."""
    try:
        yield from steps
    finally:
        yield from unwind(gates, tickets, error) or ()


def _raising(hook_error: BaseException) -> Steps[None]:
    """Return steps that raise `hook_error`, so that the outer gates are still told."""
    yield from ()
    raise hook_error
