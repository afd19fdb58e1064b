"""The links of gates. Up to three adjacent gates share one, because a frame is what a gate costs.

The three slots are written out: a loop over them would cost as much as the frames it replaced. A
ticket leaves its slot before it is used, so that no gate hears of one call twice.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from seawall.core.entry import UNTRACKED
from seawall.core.shapes import Args, Fn, Kwargs, Link
from seawall.core.waiting import Steps, block, wait

if TYPE_CHECKING:
    from seawall.core.gate import Gate

SLOTS = 3


def plain_link(gates: Sequence["Gate"], inner: Link | None) -> Link:
    enter_a, ok_a, enter_b, ok_b, enter_c, ok_c = _slots(gates)

    def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
        a = b = c = UNTRACKED
        try:
            if (a := enter_a()) is None:
                a = block(gates[0]._admit(args, kwargs))
            if enter_b is not None and (b := enter_b()) is None:
                b = block(gates[1]._admit(args, kwargs))
            if enter_c is not None and (c := enter_c()) is None:
                c = block(gates[2]._admit(args, kwargs))
            if inner is not None:
                result = inner(fn, args, kwargs)
            else:
                result = fn(*args, **kwargs) if kwargs else fn(*args)
            ticket, c = c, None
            if ticket is not UNTRACKED and (steps := ok_c(ticket, result)) is not None:
                block(steps)
            ticket, b = b, None
            if ticket is not UNTRACKED and (steps := ok_b(ticket, result)) is not None:
                block(steps)
        except BaseException as error:
            block(_unwind(gates, (a, b, c), error))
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
                a = await wait(gates[0]._admit(args, kwargs))
            if enter_b is not None and (b := enter_b()) is None:
                b = await wait(gates[1]._admit(args, kwargs))
            if enter_c is not None and (c := enter_c()) is None:
                c = await wait(gates[2]._admit(args, kwargs))
            if inner is not None:
                result = await inner(fn, args, kwargs)
            else:
                result = await (fn(*args, **kwargs) if kwargs else fn(*args))
            ticket, c = c, None
            if ticket is not UNTRACKED and (steps := ok_c(ticket, result)) is not None:
                await wait(steps)
            ticket, b = b, None
            if ticket is not UNTRACKED and (steps := ok_b(ticket, result)) is not None:
                await wait(steps)
        except BaseException as error:
            await wait(_unwind(gates, (a, b, c), error))
            raise
        if a is not UNTRACKED and (steps := ok_a(a, result)) is not None:
            await wait(steps)
        return result

    return link


def _slots(gates: Sequence["Gate"]) -> list[Any]:
    # Bound once: a link serves every kind of gate, so its own lookups could not be specialised.
    methods: list[Any] = [method for gate in gates for method in (gate._enter, gate._ok)]
    return methods + [None] * (2 * SLOTS - len(methods))


def _unwind(gates: Sequence["Gate"], tickets: tuple[Any, ...], error: BaseException) -> Steps[None]:
    """Tell the gates that hold a ticket, innermost first, that the call failed."""
    if gates:
        try:
            yield from _unwind(gates[1:], tickets[1:], error)
        finally:
            if tickets[0] is not None and tickets[0] is not UNTRACKED:
                yield from gates[0]._fail(tickets[0], error) or ()
