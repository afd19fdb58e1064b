"""The wrapper that a decorated function becomes.

A frame costs more than most policies' own work, above all under asyncio, where it is a coroutine.
So the wrapper itself runs the commonest cases: the first attempt of an outermost retry, and a gate
that stands alone and admits the call at once. The async wrapper also does the work of a
`gate_links.async_link` between such a retry and the function. Everything else goes down the links.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from seawall.core.abandoned import RUNNING
from seawall.core.atomics import Tally
from seawall.core.effects import SKIPPED_TYPES, WATCHES, note_failure
from seawall.core.gate_links import GateSlots, unwind
from seawall.core.returned_work import Layer, follow
from seawall.core.shapes import UNTRACKED, Args, Fn, Kwargs, Link
from seawall.core.unfinished import TicketIssuer, UnfinishedResult, inspect_result
from seawall.core.waits import block, wait


class Repeater(Protocol):
    """A retry, as the wrapper sees it."""

    # While this is set, a first attempt that returns only has to tick it.
    @property
    def success_counter(self) -> Tally | None: ...

    def after_first_error(
        self, fn: Fn, error: Exception, args: Args, kwargs: Kwargs
    ) -> object | None:
        """What the retry's link takes, as a fourth argument, to go on; or `None` to give up."""


class CompiledChain:
    """A chain's outermost `link`, and what the wrapper needs to do without it."""

    __slots__ = ("enter", "fail", "gate", "inner", "layers", "link", "ok", "retry", "slots")

    gate: TicketIssuer
    ok: Fn
    fail: Fn

    def __init__(self, link: Fn) -> None:
        self.link = link
        self.layers: Sequence[Layer] = ()
        self.retry: Repeater | None = None
        self.inner: Link | None = None
        self.slots: GateSlots | None = None
        self.enter: Callable[[], Any] | None = None


class ChainRef:
    """Holds a plan, so that functions which are already decorated can be given another."""

    __slots__ = ("plan",)

    plan: CompiledChain


def plain_wrapper(fn: Fn, route: ChainRef) -> Fn:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        plan = route.plan
        try:
            if (
                (retry := plan.retry) is not None
                and (shortcut := retry.success_counter) is not None
                and not RUNNING
            ):
                try:
                    if (inner := plan.inner) is not None:
                        result = inner(fn, args, kwargs)
                    else:
                        result = fn(*args, **kwargs) if kwargs else fn(*args)
                        if type(result) not in SKIPPED_TYPES:
                            inspect_result(result)
                except Exception as error:
                    if (series := retry.after_first_error(fn, error, args, kwargs)) is None:
                        raise
                else:
                    next(shortcut)
                    return result
                return plan.link(fn, args, kwargs, series)
            if (enter := plan.enter) is not None and (ticket := enter()) is not None:
                try:
                    result = fn(*args, **kwargs) if kwargs else fn(*args)
                    if type(result) not in SKIPPED_TYPES:
                        inspect_result(result)
                except UnfinishedResult as unfinished:
                    unfinished.keep(plan.gate, ticket)
                    raise
                except BaseException as error:
                    if ticket is not UNTRACKED and (steps := plan.fail(ticket, error)) is not None:
                        block(steps)
                    raise
                if ticket is not UNTRACKED:
                    ok = plan.ok
                    if (steps := ok(ticket, result)) is not None:
                        block(steps)
                return result
            link = plan.link
            return link(fn, args, kwargs)
        except UnfinishedResult as unfinished:
            return follow(plan.layers, unfinished, fn, args, kwargs)
        except BaseException as error:
            if WATCHES:
                note_failure(error)
            raise

    return guarded


def async_wrapper(fn: Fn, route: ChainRef) -> Fn:
    async def guarded(*args: Any, **kwargs: Any) -> Any:
        plan = route.plan
        try:
            if (enter := plan.enter) is not None and (ticket := enter()) is not None:
                try:
                    result = await (fn(*args, **kwargs) if kwargs else fn(*args))
                    if type(result) not in SKIPPED_TYPES:
                        inspect_result(result, awaited=True)
                except UnfinishedResult as unfinished:
                    unfinished.keep(plan.gate, ticket)
                    raise
                except BaseException as error:
                    if ticket is not UNTRACKED and (steps := plan.fail(ticket, error)) is not None:
                        await wait(steps)
                    raise
                if ticket is not UNTRACKED:
                    ok = plan.ok
                    if (steps := ok(ticket, result)) is not None:
                        await wait(steps)
                return result
            if (
                (retry := plan.retry) is not None
                and (shortcut := retry.success_counter) is not None
                and not RUNNING
            ):
                try:
                    if (slots := plan.slots) is not None:
                        a = b = c = UNTRACKED
                        try:
                            if (a := (enter := slots.enter_a)()) is None:
                                a = await wait(slots.gates[0].admit(args, kwargs))
                            if (enter := slots.enter_b) is not None and (b := enter()) is None:
                                b = await wait(slots.gates[1].admit(args, kwargs))
                            if (enter := slots.enter_c) is not None and (c := enter()) is None:
                                c = await wait(slots.gates[2].admit(args, kwargs))
                            result = await (fn(*args, **kwargs) if kwargs else fn(*args))
                            if type(result) not in SKIPPED_TYPES:
                                inspect_result(result, awaited=True)
                            ticket, c, ok = c, None, slots.ok_c
                            if ticket is not UNTRACKED and (steps := ok(ticket, result)):
                                await wait(steps)
                            ticket, b, ok = b, None, slots.ok_b
                            if ticket is not UNTRACKED and (steps := ok(ticket, result)):
                                await wait(steps)
                            ticket, a, ok = a, None, slots.ok_a
                            if ticket is not UNTRACKED and (steps := ok(ticket, result)):
                                await wait(steps)
                        except BaseException as error:
                            if (steps := unwind(slots.gates, [a, b, c], error)) is not None:
                                await wait(steps)
                            raise
                    elif (inner := plan.inner) is not None:
                        result = await inner(fn, args, kwargs)
                    else:
                        result = await (fn(*args, **kwargs) if kwargs else fn(*args))
                        if type(result) not in SKIPPED_TYPES:
                            inspect_result(result, awaited=True)
                except Exception as error:
                    if (series := retry.after_first_error(fn, error, args, kwargs)) is None:
                        raise
                else:
                    next(shortcut)
                    return result
                return await plan.link(fn, args, kwargs, series)
            link = plan.link
            return await link(fn, args, kwargs)
        except UnfinishedResult as unfinished:
            return follow(plan.layers, unfinished, fn, args, kwargs, awaited=True)
        except BaseException as error:
            if WATCHES:
                note_failure(error)
            raise

    return guarded
