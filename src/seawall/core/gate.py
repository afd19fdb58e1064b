"""The contract of a policy that admits a call, or not, and then learns how it went.

A gate makes decisions and never waits: it hands back `Steps` when there is something to wait for.
The links and the block below are all the waiting that any gate needs.
"""

from collections.abc import Sequence
from typing import Any

from seawall.core.guard import Guard, chain
from seawall.core.shapes import Args, Fn, Kwargs, Link, Shape, invoke
from seawall.core.streams import Block, relay
from seawall.core.waiting import Steps, block, wait

# The ticket of a call whose outcome the gate does not need to hear.
UNTRACKED = object()
# The result of a `with` block or a generator. Result predicates are not asked about it.
NO_RESULT = object()


class Gate(Guard):
    """A guard that is asked before a call and told afterwards."""

    __slots__ = ()

    def guard(self) -> "Passage":
        """Guard a block: `with policy.guard():` or `async with policy.guard():`."""
        return Passage(self, (), {})

    def _enter(self) -> Any:
        """Return a ticket if the call may start at once, else `None`. The hot path."""
        return None

    def _admit(self, args: Args, kwargs: Kwargs) -> Steps[Any]:
        """Wait for a ticket, or raise a `Rejected`. Runs when `_enter` gave none."""
        raise NotImplementedError

    def _ok(self, ticket: Any, result: Any) -> Steps[None] | None:
        """The call returned."""
        return None

    def _fail(self, ticket: Any, error: BaseException) -> Steps[None] | None:
        """The call raised, or was cancelled or interrupted."""
        return None

    def _link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        inner = chain(rest, shape)
        if shape is Shape.PLAIN:
            return _plain_link(self, inner)
        if shape is Shape.COROUTINE:
            return _async_link(self, inner)
        opener = inner or invoke
        return relay(shape, lambda f, a, k: [(Passage(self, a, k), lambda: opener(f, a, k))])


def _plain_link(gate: Gate, inner: Link | None) -> Link:
    # Bound once: this code serves every kind of gate, so a lookup here could not be specialised.
    enter, ok = gate._enter, gate._ok

    def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
        ticket = enter()
        if ticket is None:
            ticket = block(gate._admit(args, kwargs))
        try:
            if inner is not None:
                result = inner(fn, args, kwargs)
            else:
                result = fn(*args, **kwargs) if kwargs else fn(*args)
        except BaseException as error:
            if ticket is not UNTRACKED and (steps := gate._fail(ticket, error)) is not None:
                block(steps)
            raise
        if ticket is not UNTRACKED and (steps := ok(ticket, result)) is not None:
            block(steps)
        return result

    return link


def _async_link(gate: Gate, inner: Link | None) -> Link:
    enter, ok = gate._enter, gate._ok

    async def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
        ticket = enter()
        if ticket is None:
            ticket = await wait(gate._admit(args, kwargs))
        try:
            if inner is not None:
                result = await inner(fn, args, kwargs)
            else:
                result = await (fn(*args, **kwargs) if kwargs else fn(*args))
        except BaseException as error:
            if ticket is not UNTRACKED and (steps := gate._fail(ticket, error)) is not None:
                await wait(steps)
            raise
        if ticket is not UNTRACKED and (steps := ok(ticket, result)) is not None:
            await wait(steps)
        return result

    return link


class Passage(Block):
    """One use of a gate as a `with` or `async with` block."""

    __slots__ = ("_args", "_gate", "_kwargs", "_ticket", "_used")

    def __init__(self, gate: Gate, args: Args, kwargs: Kwargs) -> None:
        self._gate, self._args, self._kwargs = gate, args, kwargs
        self._used = False

    def _open(self) -> Steps[None]:
        if self._used:
            raise RuntimeError("a guard() object serves one block; call guard() for each use")
        self._used = True
        self._ticket = self._gate._enter()
        if self._ticket is None:
            self._ticket = yield from self._gate._admit(self._args, self._kwargs)

    def _close(self, error: BaseException | None) -> Steps[bool]:
        gate, ticket = self._gate, self._ticket
        if ticket is not UNTRACKED:
            steps = gate._ok(ticket, NO_RESULT) if error is None else gate._fail(ticket, error)
            yield from steps or ()
        return False
