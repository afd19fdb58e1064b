"""The wrapper functions that replace a function when a policy decorates it.

`Guard.__call__` builds them. In general, a wrapper only calls the first link of its chain.

A call frame costs more than the work of most policies, especially under asyncio. So the wrapper
itself runs the most common cases, and repeats code from the links on purpose:
- the first attempt of a retry that is the outermost policy;
- a single gate that admits the call at once;
- in the async wrapper, up to three gates between such a retry and the function. `a`, `b` and `c`
  are their tickets, as in `gate_links.py`.

`NEEDS_STATE`, `SKIPPED_TYPES` and `WATCHES` are sets that let a usual call skip work with one test.
See `shapes.py` for *link*, `guard.py` for *chain*, and `gate_hooks.py` for *gate*.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from seawall.core.abandoned import NEEDS_STATE
from seawall.core.atomics import Tally
from seawall.core.effects import SKIPPED_TYPES, WATCHES, note_failure
from seawall.core.gate_hooks import GateHooks, as_steps
from seawall.core.gate_links import GateSlots, unwind
from seawall.core.returned_work import Layer, follow
from seawall.core.shapes import UNTRACKED, Args, Fn, Kwargs, Link
from seawall.core.unfinished import UnfinishedResult, inspect_result
from seawall.core.waits import block, wait


class FirstAttemptHooks(Protocol):
    """What the wrapper needs from a retry in order to run the first attempt itself."""

    # While this is set, a successful first attempt only has to increment it.
    @property
    def success_counter(self) -> Tally | None: ...

    def after_first_error(
        self, fn: Fn, error: Exception, args: Args, kwargs: Kwargs
    ) -> object | None:
        """Return the retry's state, to pass to its link as a fourth argument, or `None` to stop."""


class CompiledChain:
    """The outermost `link` of a chain, and what the wrapper needs for its fast paths.

    `retry` is set if the outermost layer is a retry. `inner` is then the link inside it, or `None`
    if the function comes next. `try_admit`, `on_success` and `gate` are set if the only layer is a
    gate.
    """

    __slots__ = (
        "gate",
        "inner",
        "layers",
        "link",
        "may_offload",
        "on_success",
        "retry",
        "slots",
        "try_admit",
    )

    gate: GateHooks
    on_success: Fn

    def __init__(self, link: Fn) -> None:
        self.link = link
        self.layers: Sequence[Layer] = ()
        # False once it is known that no layer runs plain functions on threads of its own.
        self.may_offload = True
        self.retry: FirstAttemptHooks | None = None
        self.inner: Link | None = None
        # The gates of `inner`, if it has only gates. The async wrapper then runs them itself.
        self.slots: GateSlots | None = None
        self.try_admit: Callable[[], Any] | None = None


class ChainRef:
    """A replaceable reference to a chain. Every function that one guard decorates shares it."""

    __slots__ = ("compiled",)

    compiled: CompiledChain


def plain_wrapper(fn: Fn, ref: ChainRef) -> Fn:
    """Return the function that runs `fn` through the chain in `ref`."""

    def guarded(*args: Any, **kwargs: Any) -> Any:
        compiled = ref.compiled
        try:
            if (
                (retry := compiled.retry) is not None
                and (counter := retry.success_counter) is not None
                and not NEEDS_STATE
            ):
                try:
                    if (inner := compiled.inner) is not None:
                        result = inner(fn, args, kwargs)
                    else:
                        result = fn(*args, **kwargs) if kwargs else fn(*args)
                        if type(result) not in SKIPPED_TYPES:
                            inspect_result(result)
                except Exception as error:
                    if (state := retry.after_first_error(fn, error, args, kwargs)) is None:
                        raise
                else:
                    next(counter)
                    return result
                return compiled.link(fn, args, kwargs, state)
            try_admit = compiled.try_admit
            if try_admit is not None and (ticket := try_admit()) is not None:
                try:
                    result = fn(*args, **kwargs) if kwargs else fn(*args)
                    if type(result) not in SKIPPED_TYPES:
                        inspect_result(result)
                except UnfinishedResult as unfinished:
                    unfinished.keep(compiled.gate, ticket)
                    raise
                except BaseException as error:
                    if ticket is not UNTRACKED and (steps := compiled.gate.on_error(ticket, error)):
                        block(steps)
                    raise
                else:
                    if ticket is not UNTRACKED:
                        on_success = compiled.on_success
                        steps = on_success(ticket, result)
                        if steps is not None:
                            block(steps)
                    return result
            link = compiled.link
            return link(fn, args, kwargs)
        except UnfinishedResult as unfinished:
            return follow(compiled.layers, unfinished, fn, args, kwargs)
        except BaseException as error:
            if WATCHES:
                note_failure(error)
            raise

    return guarded


def async_wrapper(fn: Fn, ref: ChainRef) -> Fn:
    """Return the coroutine function that runs `fn` through the chain in `ref`."""

    async def guarded(*args: Any, **kwargs: Any) -> Any:
        compiled = ref.compiled
        try:
            try_admit = compiled.try_admit
            if try_admit is not None and (ticket := try_admit()) is not None:
                try:
                    result = await (fn(*args, **kwargs) if kwargs else fn(*args))
                    if type(result) not in SKIPPED_TYPES:
                        inspect_result(result, awaited=True)
                except UnfinishedResult as unfinished:
                    unfinished.keep(compiled.gate, ticket)
                    raise
                except BaseException as error:
                    if ticket is not UNTRACKED and (steps := compiled.gate.on_error(ticket, error)):
                        await wait(steps)
                    raise
                else:
                    if ticket is not UNTRACKED:
                        on_success = compiled.on_success
                        steps = on_success(ticket, result)
                        if steps is not None:
                            await wait(steps)
                    return result
            if (
                (retry := compiled.retry) is not None
                and (counter := retry.success_counter) is not None
                and not NEEDS_STATE
            ):
                try:
                    if (slots := compiled.slots) is not None:
                        a = b = c = UNTRACKED
                        try:
                            if (a := (admit := slots.admit_a)()) is None:
                                a = UNTRACKED
                                a = await wait(as_steps(slots.gates[0].admit(args, kwargs)))
                            if (admit := slots.admit_b) is not None and (b := admit()) is None:
                                b = UNTRACKED
                                b = await wait(as_steps(slots.gates[1].admit(args, kwargs)))
                            if (admit := slots.admit_c) is not None and (c := admit()) is None:
                                c = UNTRACKED
                                c = await wait(as_steps(slots.gates[2].admit(args, kwargs)))
                            result = await (fn(*args, **kwargs) if kwargs else fn(*args))
                            if type(result) not in SKIPPED_TYPES:
                                inspect_result(result, awaited=True)
                            ticket, c, succeed = c, UNTRACKED, slots.succeed_c
                            if ticket is not UNTRACKED and (steps := succeed(ticket, result)):
                                await wait(steps)
                            ticket, b, succeed = b, UNTRACKED, slots.succeed_b
                            if ticket is not UNTRACKED and (steps := succeed(ticket, result)):
                                await wait(steps)
                            ticket, a, succeed = a, UNTRACKED, slots.succeed_a
                            if ticket is not UNTRACKED and (steps := succeed(ticket, result)):
                                await wait(steps)
                        except BaseException as error:
                            if (steps := unwind(slots.gates, [a, b, c], error)) is not None:
                                await wait(steps)
                            raise
                    elif (inner := compiled.inner) is not None:
                        result = await inner(fn, args, kwargs)
                    else:
                        result = await (fn(*args, **kwargs) if kwargs else fn(*args))
                        if type(result) not in SKIPPED_TYPES:
                            inspect_result(result, awaited=True)
                except Exception as error:
                    if (state := retry.after_first_error(fn, error, args, kwargs)) is None:
                        raise
                else:
                    next(counter)
                    return result
                return await compiled.link(fn, args, kwargs, state)
            link = compiled.link
            return await link(fn, args, kwargs)
        except UnfinishedResult as unfinished:
            return follow(compiled.layers, unfinished, fn, args, kwargs, awaited=True)
        except BaseException as error:
            if WATCHES:
                note_failure(error)
            raise

    return guarded
