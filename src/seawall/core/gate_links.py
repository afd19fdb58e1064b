"""The links of gates. Up to three adjacent gates share one, because a frame is what a gate costs.

The three slots are written out: a loop over them would cost as much as the frames it replaced. A
ticket leaves its slot before it is used, so that no gate hears of one call twice.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from seawall.core.effects import SKIPPED_TYPES
from seawall.core.shapes import UNTRACKED, Args, Fn, Kwargs, Link
from seawall.core.unfinished import UnfinishedResult, inspect_result
from seawall.core.waits import Steps, block, wait

if TYPE_CHECKING:
    from seawall.core.gate import Gate

SLOTS = 3


class GateSlots:
    """The gates of one link with their bound methods, which are `None` in an empty slot."""

    __slots__ = ("enter_a", "enter_b", "enter_c", "gates", "ok_a", "ok_b", "ok_c")

    def __init__(self, gates: Sequence["Gate"]) -> None:
        self.gates = gates
        self.enter_a, self.ok_a, self.enter_b, self.ok_b, self.enter_c, self.ok_c = _slots(gates)


def plain_link(gates: Sequence["Gate"], inner: Link | None) -> Link:
    enter_a, ok_a, enter_b, ok_b, enter_c, ok_c = _slots(gates)

    def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
        a = b = c = UNTRACKED
        try:
            if (a := enter_a()) is None:
                a = block(gates[0].admit(args, kwargs))
            if enter_b is not None and (b := enter_b()) is None:
                b = block(gates[1].admit(args, kwargs))
            if enter_c is not None and (c := enter_c()) is None:
                c = block(gates[2].admit(args, kwargs))
            if inner is not None:
                result = inner(fn, args, kwargs)
            else:
                result = fn(*args, **kwargs) if kwargs else fn(*args)
                if type(result) not in SKIPPED_TYPES:
                    inspect_result(result)
            ticket, c = c, None
            if ticket is not UNTRACKED and (steps := ok_c(ticket, result)) is not None:
                block(steps)
            ticket, b = b, None
            if ticket is not UNTRACKED and (steps := ok_b(ticket, result)) is not None:
                block(steps)
        except BaseException as error:
            if (steps := unwind(gates, [a, b, c], error)) is not None:
                block(steps)
            raise
        if a is not UNTRACKED and (steps := ok_a(a, result)) is not None:
            block(steps)
        return result

    return link


def async_link(gates: Sequence["Gate"], inner: Link | None) -> Link:
    enter_a, ok_a, enter_b, ok_b, enter_c, ok_c = _slots(gates)

    async def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
        a = b = c = UNTRACKED
        try:
            if (a := enter_a()) is None:
                a = await wait(gates[0].admit(args, kwargs))
            if enter_b is not None and (b := enter_b()) is None:
                b = await wait(gates[1].admit(args, kwargs))
            if enter_c is not None and (c := enter_c()) is None:
                c = await wait(gates[2].admit(args, kwargs))
            if inner is not None:
                result = await inner(fn, args, kwargs)
            else:
                result = await (fn(*args, **kwargs) if kwargs else fn(*args))
                if type(result) not in SKIPPED_TYPES:
                    inspect_result(result, awaited=True)
            ticket, c = c, None
            if ticket is not UNTRACKED and (steps := ok_c(ticket, result)) is not None:
                await wait(steps)
            ticket, b = b, None
            if ticket is not UNTRACKED and (steps := ok_b(ticket, result)) is not None:
                await wait(steps)
        except BaseException as error:
            if (steps := unwind(gates, [a, b, c], error)) is not None:
                await wait(steps)
            raise
        if a is not UNTRACKED and (steps := ok_a(a, result)) is not None:
            await wait(steps)
        return result

    if inner is None:  # The wrapper of a retried coroutine function can then do this link's work.
        vars(link)["slots"] = GateSlots(gates)
    return link


def _slots(gates: Sequence["Gate"]) -> list[Any]:
    # Bound once: a link serves every kind of gate, so its own lookups could not be specialised.
    methods: list[Any] = [method for gate in gates for method in (gate.try_admit, gate.on_success)]
    return methods + [None] * (2 * SLOTS - len(methods))


def unwind(gates: Sequence["Gate"], tickets: list[Any], error: BaseException) -> Steps[None] | None:
    """Tell the gates that hold a ticket, innermost first, that the call failed.

    Gives steps only if one of them has to wait, or raises: a failure should be cheap too.
    """
    if isinstance(error, UnfinishedResult):
        for index in reversed(range(len(gates))):
            error.keep(gates[index], tickets[index])
        return None
    while tickets:
        ticket = tickets.pop()
        if ticket is not None and ticket is not UNTRACKED:
            try:
                steps = gates[len(tickets)].on_error(ticket, error)
            except BaseException as fault:
                steps = _raising(fault)
            if steps is not None:
                return _then_unwind(steps, gates, tickets, error)
    return None


def _then_unwind(
    steps: Steps[None], gates: Sequence["Gate"], tickets: list[Any], error: BaseException
) -> Steps[None]:
    try:
        yield from steps
    finally:
        yield from unwind(gates, tickets, error) or ()


def _raising(fault: BaseException) -> Steps[None]:
    yield from ()
    raise fault
