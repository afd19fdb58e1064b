"""`Guard`: the base class of everything that wraps a call: policies, fallbacks and pipelines.

It gives them the three ways of use: as a decorator, `call` and `call_async`.

- A *layer* is one guard in a pipeline. A single policy has one layer, itself.
- A *chain* is the links of all layers, each of which calls the next. For a retry around a breaker,
  a call runs: wrapper, the retry's link, the breaker's link, the user's function.

The chain is built ("compiled") on the first call, once for each shape. Decorated functions reach it
through a `ChainRef`, so a reload of the configuration can replace it.

See `shapes.py` for *link* and `Shape`, and `unfinished.py` for `UnfinishedResult`.
"""

import functools
import inspect
from collections.abc import Awaitable, Callable, Sequence
from types import FunctionType
from typing import Any, ParamSpec, TypeVar, cast, overload

from seawall.core.effects import WATCHES, note_failure
from seawall.core.returned_work import as_generator_function, as_manager, follow
from seawall.core.shapes import (
    ASYNC_MANAGER_CODE,
    MANAGER_CODE,
    Args,
    Fn,
    Kwargs,
    Link,
    Shape,
    UnguardedResult,
    invoke,
    manager_shape_of,
    name_of,
    shape_of,
)
from seawall.core.streams import Block, wrap_stream
from seawall.core.unfinished import UnfinishedResult, await_function, call_function
from seawall.core.wrappers import ChainRef, CompiledChain, async_wrapper, plain_wrapper

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

_NOT_PLAIN = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_PLAIN, _COROUTINE = Shape.PLAIN, Shape.COROUTINE  # Reading an enum's member is slow.
_INNERMOST: dict[Shape, Link] = {Shape.PLAIN: call_function, Shape.COROUTINE: await_function}


class Guard:
    """Anything that guards calls: a policy, a fallback or a pipeline of them.

    A subclass that is one layer implements `build_link`, as `Gate` and `Interceptor` do. A subclass
    that contains several layers implements `layers`.
    """

    __slots__ = ()

    # Set by each subclass's constructor; a slot here would clash with the other bases of a policy.
    chain_refs: dict[Shape, ChainRef]

    def __call__(self, fn: F, /) -> F:
        """Decorate a function, method, coroutine function or generator."""
        if isinstance(fn, staticmethod | classmethod):
            return cast(F, type(fn)(self(fn.__func__)))
        if isinstance(fn, type) and fn.__module__ != "builtins":
            raise TypeError(f"{name_of(fn)} is a class; decorate its methods instead")
        if (shape := manager_shape_of(fn)) is not None:
            self.check_function(fn, shape)
            return cast(F, functools.wraps(fn)(self._wrap_manager(fn, shape)))
        shape = shape_of(fn)
        self.check_function(fn, shape)
        return cast(F, functools.wraps(fn)(self._wrap(fn, shape)))

    def call(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call `fn(*args, **kwargs)` under this guard."""
        shape = _PLAIN
        result: R
        if (
            type(fn) is not FunctionType
            or (code := fn.__code__).co_flags & _NOT_PLAIN
            or code is MANAGER_CODE
            or code is ASYNC_MANAGER_CODE
        ) and getattr(type(fn), "seawall_shape", None) is not shape:
            if (inside := manager_shape_of(fn)) is not None:
                result = self._wrap_manager(fn, inside)(*args, **kwargs)
                return result
            shape = shape_of(fn)
            if shape is Shape.COROUTINE:
                raise TypeError(f"{name_of(fn)} is a coroutine function; await call_async instead")
        compiled = (self.chain_refs.get(shape) or self._chain_ref(shape)).compiled
        try:
            result = compiled.link(fn, args, kwargs)
        except UnfinishedResult as unfinished:
            result = follow(compiled.layers, unfinished, fn, args, kwargs)
        except BaseException as error:
            if WATCHES:
                note_failure(error)
            raise
        return result

    @overload
    async def call_async(
        self, fn: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def call_async(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    async def call_async(self, fn: Fn, /, *args: Any, **kwargs: Any) -> Any:
        """Await `fn(*args, **kwargs)` under this guard.

        `fn` must return an awaitable, unless the guard has a thread pool that runs plain functions.
        """
        shape = getattr(type(fn), "seawall_shape", None) or shape_of(fn)
        compiled = (self.chain_refs.get(_COROUTINE) or self._chain_ref(_COROUTINE)).compiled
        called = fn
        if compiled.may_offload and any(layer.offloads_calls for layer in self.layers()):
            self.check_function(fn, shape)
        elif shape is not _COROUTINE:
            called = awaiting_adapter(fn)
        try:
            result = await compiled.link(called, args, kwargs)
        except UnfinishedResult as unfinished:
            return follow(compiled.layers, unfinished, called, args, kwargs, awaited=True)
        except BaseException as error:
            if WATCHES:
                note_failure(error)
            raise
        if result is _NOT_AWAITABLE:
            raise UnguardedResult(f"{name_of(fn)} did not return an awaitable; use call instead")
        return result

    def wrap_unchecked(self, fn: Fn, shape: Shape) -> Fn:
        """Guard a callable that is made for one call, and whose `shape` is plain or coroutine.

        It is quicker than `call` and `call_async`, because it has the wrappers' fast paths.
        """
        ref = self.chain_refs.get(shape) or self._chain_ref(shape)
        if shape is _PLAIN:
            return plain_wrapper(fn, ref)
        if ref.compiled.may_offload and any(layer.offloads_calls for layer in self.layers()):
            self.check_function(fn, shape)
        return async_wrapper(fn, ref)

    # True for a layer that runs plain functions on threads of its own.
    offloads_calls = False
    # True for a layer that may run what is inside it more than once.
    repeats_calls = False
    # True for a layer that only admits a call and records how it ended.
    is_gate = False

    def layers(self) -> Sequence["Guard"]:
        """Return the layers of this guard, outermost first."""
        return (self,)

    def build_link(self, shape: Shape, rest: Sequence["Guard"]) -> Link:
        """Return this layer's link, which calls `chain(rest, shape)`."""
        raise NotImplementedError

    def check_function(self, fn: Fn, shape: Shape) -> None:
        """Raise `TypeError` if this guard cannot guard `fn`. It runs when `fn` is decorated."""

    def stream_layer(
        self, unfinished: UnfinishedResult, rest: Sequence["Guard"]
    ) -> tuple["Guard | None", Sequence["Guard"]]:
        """Return the layer that guards a stream which a call returned, and the layers inside it.

        If the layer is `None`, this guard covers only the call that opens the stream.
        """
        return None, rest

    def compile_chain(self, shape: Shape, rest: Sequence["Guard"]) -> CompiledChain:
        """Return the chain that starts with this layer, with any fast paths for the wrapper."""
        return CompiledChain(self.build_link(shape, rest))

    def _wrap(self, fn: Fn, shape: Shape) -> Fn:
        ref = self._chain_ref(shape)
        if shape is Shape.PLAIN:
            return plain_wrapper(fn, ref)
        if shape is Shape.COROUTINE:
            return async_wrapper(fn, ref)
        return wrap_stream(shape, lambda *a, **k: [(Block(), lambda: ref.compiled.link(fn, a, k))])

    def _wrap_manager(self, fn: Fn, shape: Shape) -> Fn:
        """Guard a `@contextmanager` function from when its block is entered until it is left."""
        return as_manager(shape)(self._wrap(as_generator_function(fn, shape), shape))

    def _chain_ref(self, shape: Shape) -> ChainRef:
        ref = self.chain_refs.get(shape)
        if ref is None:
            ref = ChainRef()
            self._reset_chain(ref, shape)
            ref = self.chain_refs.setdefault(shape, ref)
        return ref

    def relink(self) -> None:
        """Make the functions that are already decorated use the current `layers`."""
        for shape, ref in list(self.chain_refs.items()):
            self._reset_chain(ref, shape)

    def _reset_chain(self, ref: ChainRef, shape: Shape) -> None:
        """Point `ref` at a placeholder that compiles the real chain when it is first called."""

        def compile_on_first_use(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            layers = self.layers()
            innermost = chain((), shape)
            compiled = (
                layers[0].compile_chain(shape, layers[1:]) if layers else CompiledChain(innermost)
            )
            if compiled.inner is innermost:  # The wrapper does that link's work itself.
                compiled.inner = None
            compiled.slots = getattr(compiled.inner, "slots", None)
            compiled.may_offload = any(layer.offloads_calls for layer in layers)
            uncompiled.layers = compiled.layers = layers
            ref.compiled = compiled
            # The line above may have overwritten a concurrent `relink`. If so, repeat that.
            if self.layers() != layers:
                self._reset_chain(ref, shape)
            return compiled.link(fn, args, kwargs)

        ref.compiled = uncompiled = CompiledChain(compile_on_first_use)


def chain(layers: Sequence[Guard], shape: Shape) -> Any:
    """Return the outermost link of `layers`. With no layers, that link calls the function."""
    return layers[0].build_link(shape, layers[1:]) if layers else _INNERMOST.get(shape, invoke)


_NOT_AWAITABLE = object()


def awaiting_adapter(fn: Fn) -> Fn:
    """Wrap `fn` in a coroutine function that awaits what `fn` returns.

    If the result is not awaitable, the adapter returns `_NOT_AWAITABLE`, and `call_async` raises.
    If the adapter itself raised, a retry would call `fn` again.
    """

    @functools.wraps(fn)
    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        result = fn(*args, **kwargs)
        return await result if inspect.isawaitable(result) else _NOT_AWAITABLE

    return awaiting
