"""`Gate`: the base class of a policy that admits or rejects a call, and then records its outcome.

Circuit breakers, rate limiters and bulkheads are gates, and users can write their own. A subclass
implements the methods in `gate_hooks.py`. This file connects those methods to functions, generators
and `with` blocks, so a subclass does not override `build_link`.

A gate never blocks. When it has to wait, it returns `Steps`, which `gate_links.py` or `GateContext`
runs.

See `gate_hooks.py` for *ticket*, `guard.py` for *layer*, and `shapes.py` for *link*.
"""

from collections.abc import Sequence
from typing import Any

from seawall.core import gate_links
from seawall.core.gate_hooks import GateHooks, as_steps
from seawall.core.guard import Guard, chain
from seawall.core.shapes import NO_RESULT as NO_RESULT
from seawall.core.shapes import UNTRACKED as UNTRACKED
from seawall.core.shapes import Args, Fn, Kwargs, Link, Shape
from seawall.core.streams import Block, StreamAttempts, wrap_stream
from seawall.core.unfinished import UnfinishedResult
from seawall.core.waits import Steps
from seawall.core.wrappers import CompiledChain

_LINKS = {Shape.PLAIN: gate_links.plain_link, Shape.COROUTINE: gate_links.async_link}


class Gate(GateHooks, Guard):
    """A guard that admits or rejects each call, and then records how the call ended.

    A subclass implements `admit`, and usually `on_success` and `on_error`. It then guards
    functions, coroutines, generators, returned streams and futures, and `with` blocks.
    """

    __slots__ = ()

    is_gate = True

    def guard(self) -> "GateContext":
        """Guard a block: `with policy.guard():` or `async with policy.guard():`."""
        return GateContext(self, (), {})

    def merge_adjacent(self, rest: Sequence[Guard]) -> tuple["Gate", Sequence[Guard]]:
        """Return the gate to run in place of this one, and the layers that remain inside it.

        Adjacent rate limiters use this to take their permits together.
        """
        return self, rest

    def build_link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        """Return one link for this gate, and for up to two gates directly inside it."""
        gate, rest = self.merge_adjacent(rest)
        if shape not in _LINKS:
            inner = chain(rest, shape)
            return wrap_stream(
                shape, lambda f, a, k: [(GateContext(gate, a, k), lambda: inner(f, a, k))]
            )
        gates = [gate]
        while len(gates) < gate_links.MAX_GATES_PER_LINK and rest and isinstance(rest[0], Gate):
            gate, rest = rest[0].merge_adjacent(rest[1:])
            gates.append(gate)
        return _LINKS[shape](gates, chain(rest, shape) if rest else None)

    def stream_layer(
        self, unfinished: UnfinishedResult, rest: Sequence[Guard]
    ) -> tuple[Guard | None, Sequence[Guard]]:
        """Return a layer that keeps the call's ticket while the returned stream is read."""
        gate, rest = self.merge_adjacent(rest)
        permits = unfinished.permits
        # Merging makes a new gate each time, so such a gate is recognised by its type.
        if permits and type(issuer := permits[-1].gate) is type(gate):
            is_named = hasattr(gate, "name")
            if issuer is gate or not is_named:
                return _AlreadyAdmitted(issuer, permits.pop()), rest
        # This attempt timed out and returned later, so the gate has already recorded it.
        return _AlreadyAdmitted(gate, Block()), rest

    def compile_chain(self, shape: Shape, rest: Sequence[Guard]) -> CompiledChain:
        compiled = super().compile_chain(shape, rest)
        if not rest:
            compiled.gate = self
            compiled.try_admit, compiled.on_success = self.try_admit, self.on_success
        return compiled


class _AlreadyAdmitted(Guard):
    """A gate around a stream. It reuses the permit of the call that opened the stream."""

    __slots__ = ("_first", "_gate")

    def __init__(self, gate: Gate, first: Block) -> None:
        self._gate, self._first = gate, [first]

    def build_link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        inner = chain(rest, shape)

        def attempts(fn: Fn, args: Args, kwargs: Kwargs) -> StreamAttempts:
            attempt = self._first.pop() if self._first else GateContext(self._gate, args, kwargs)
            return [(attempt, lambda: inner(fn, args, kwargs))]

        return wrap_stream(shape, attempts)


class GateContext(Block):
    """One use of a gate as a `with` or `async with` block."""

    __slots__ = ("_args", "_is_used", "_kwargs", "_last", "gate", "ticket")

    def __init__(self, gate: Gate, args: Args, kwargs: Kwargs) -> None:
        self.gate, self._args, self._kwargs = gate, args, kwargs
        self._is_used = False
        self._last: Any = NO_RESULT

    def on_exhausted(self, last: Any) -> None:
        self._last = last

    def on_enter(self) -> Steps[None]:
        if self._is_used:
            raise RuntimeError("a guard() object serves one block; call guard() for each use")
        self._is_used = True
        self.ticket = self.gate.try_admit()
        if self.ticket is None:
            self.ticket = yield from as_steps(self.gate.admit(self._args, self._kwargs))

    def on_exit(self, error: BaseException | None) -> Steps[bool]:
        """Report the block's outcome to the gate. The error is never suppressed."""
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
