"""The contract of a policy that admits a call, or not, and then learns how it went.

A gate makes decisions and never waits: it hands back `Steps` when there is something to wait for.
`gate_links` and the block below are all the waiting that any gate needs, so a gate does not
override `build_link`.
"""

from collections.abc import Sequence
from typing import Any

from seawall.core import gate_links
from seawall.core.guard import Guard, chain
from seawall.core.shapes import NO_RESULT as NO_RESULT
from seawall.core.shapes import UNTRACKED as UNTRACKED
from seawall.core.shapes import Args, Fn, Kwargs, Link, Shape
from seawall.core.streams import Block, StreamAttempts, wrap_stream
from seawall.core.unfinished import UnfinishedResult
from seawall.core.waits import Steps
from seawall.core.wrappers import CompiledChain

_LINKS = {Shape.PLAIN: gate_links.plain_link, Shape.COROUTINE: gate_links.async_link}


class Gate(Guard):
    """A guard that is asked before a call and told afterwards."""

    __slots__ = ()

    is_gate = True

    def guard(self) -> "GateContext":
        """Guard a block: `with policy.guard():` or `async with policy.guard():`."""
        return GateContext(self, (), {})

    def try_admit(self) -> Any:
        """Return a ticket if the call may start at once, else `None`. The hot path."""
        return None

    def admit(self, args: Args, kwargs: Kwargs) -> Steps[Any]:
        """Wait for a ticket, or raise a `Rejected`. Runs when `try_admit` gave none."""
        raise NotImplementedError

    def on_success(self, ticket: Any, result: Any) -> Steps[None] | None:
        """The call returned."""
        return None

    def on_error(self, ticket: Any, error: BaseException) -> Steps[None] | None:
        """The call raised, or was cancelled or interrupted."""
        return None

    def on_stream_end(self, ticket: Any, last: Any) -> Steps[None] | None:
        """A stream ran to its end, and `on_success` follows.

        `last` is its return value or last item.
        """
        return None

    def pause_timing(self, ticket: Any) -> None:
        """The call starts to wait for its own client. `resume_timing` follows."""

    def resume_timing(self, ticket: Any, duration: int) -> Any:
        """Leave that wait of `duration` out of the call's latency. Returns the ticket to use."""
        return ticket

    def merge_adjacent(self, rest: Sequence[Guard]) -> tuple["Gate", Sequence[Guard]]:
        """The gate to run in this one's place, and the layers inside it."""
        return self, rest

    def build_link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        gate, rest = self.merge_adjacent(rest)
        if shape not in _LINKS:
            inner = chain(rest, shape)
            return wrap_stream(
                shape, lambda f, a, k: [(GateContext(gate, a, k), lambda: inner(f, a, k))]
            )
        gates = [gate]
        while len(gates) < gate_links.SLOTS and rest and isinstance(rest[0], Gate):
            gate, rest = rest[0].merge_adjacent(rest[1:])
            gates.append(gate)
        return _LINKS[shape](gates, chain(rest, shape) if rest else None)

    def stream_layer(
        self, unfinished: UnfinishedResult, rest: Sequence[Guard]
    ) -> tuple[Guard | None, Sequence[Guard]]:
        gate, rest = self.merge_adjacent(rest)
        permits = unfinished.permits
        # Merging makes a new gate each time, so such a gate is recognised by its type.
        if permits and type(issuer := permits[-1].gate) is type(gate):
            is_named = hasattr(gate, "name")
            if issuer is gate or not is_named:
                return _Admitted(issuer, permits.pop()), rest
        # The gate has already heard of this attempt, which timed out and then returned after all.
        return _Admitted(gate, Block()), rest

    def compile_chain(self, shape: Shape, rest: Sequence[Guard]) -> CompiledChain:
        plan = super().compile_chain(shape, rest)
        if not rest:
            plan.enter, plan.ok, plan.fail = self.try_admit, self.on_success, self.on_error
            plan.gate = self
        return plan


class _Admitted(Guard):
    """A gate around a stream whose first attempt it has already admitted."""

    __slots__ = ("_first", "_gate")

    def __init__(self, gate: Gate, first: Block) -> None:
        self._gate, self._first = gate, [first]

    def build_link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        inner = chain(rest, shape)

        def tries(fn: Fn, args: Args, kwargs: Kwargs) -> StreamAttempts:
            attempt = self._first.pop() if self._first else GateContext(self._gate, args, kwargs)
            return [(attempt, lambda: inner(fn, args, kwargs))]

        return wrap_stream(shape, tries)


class GateContext(Block):
    """One use of a gate as a `with` or `async with` block."""

    __slots__ = ("_args", "_kwargs", "_last", "_used", "gate", "ticket")

    def __init__(self, gate: Gate, args: Args, kwargs: Kwargs) -> None:
        self.gate, self._args, self._kwargs = gate, args, kwargs
        self._used = False
        self._last: Any = NO_RESULT

    def on_exhausted(self, last: Any) -> None:
        self._last = last

    def on_enter(self) -> Steps[None]:
        if self._used:
            raise RuntimeError("a guard() object serves one block; call guard() for each use")
        self._used = True
        self.ticket = self.gate.try_admit()
        if self.ticket is None:
            self.ticket = yield from self.gate.admit(self._args, self._kwargs)

    def on_exit(self, error: BaseException | None) -> Steps[bool]:
        gate, ticket = self.gate, self.ticket
        if ticket is UNTRACKED:
            return False
        try:
            if error is None and self._last is not NO_RESULT:
                yield from gate.on_stream_end(ticket, self._last) or ()
        finally:
            steps = (
                gate.on_success(ticket, NO_RESULT)
                if error is None
                else gate.on_error(ticket, error)
            )
            yield from steps or ()
        return False
