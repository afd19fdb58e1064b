"""What every policy and pipeline can do: decorate a function, or call one."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Sequence
from types import CoroutineType, FunctionType
from typing import Any, ParamSpec, TypeVar, cast, overload

from seawall.core.entry import Plan, Route, async_wrapper, plain_wrapper
from seawall.core.shapes import (
    Args,
    Fn,
    Kwargs,
    Link,
    Shape,
    invoke,
    name_of,
    refuse_coroutine,
    shape_of,
)
from seawall.core.streams import Block, relay

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

_NOT_PLAIN = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Guard:
    """Anything that guards calls: a policy, a fallback or a pipeline of them.

    A subclass either is one layer and implements `_link`, or stands for several and implements
    `_layers`.
    """

    __slots__ = ()

    # Set by each subclass's constructor; a slot here would clash with the other bases of a policy.
    _routes: dict[Shape, Route]

    def __call__(self, fn: F, /) -> F:
        """Decorate a function, method, coroutine function or generator."""
        if isinstance(fn, staticmethod | classmethod):
            return cast(F, type(fn)(self(fn.__func__)))
        if isinstance(fn, type) and fn.__module__ != "builtins":
            raise TypeError(f"{name_of(fn)} is a class; decorate the methods that need guarding")
        shape = shape_of(fn)
        self._accept(fn, shape)
        return cast(F, functools.wraps(fn)(self._wrap(fn, shape)))

    def call(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call `fn(*args, **kwargs)` under this guard."""
        shape = Shape.PLAIN
        if type(fn) is not FunctionType or fn.__code__.co_flags & _NOT_PLAIN:
            shape = shape_of(fn)
            if shape is Shape.COROUTINE:
                raise TypeError(f"{name_of(fn)} is a coroutine function; await call_async instead")
        link = self._route(shape).plan.link
        result: R = link(fn, args, kwargs)
        if type(result) is CoroutineType:
            refuse_coroutine(fn, result)
        return result

    @overload
    async def call_async(
        self, fn: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def call_async(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    async def call_async(self, fn: Fn, /, *args: Any, **kwargs: Any) -> Any:
        """Await `fn(*args, **kwargs)` under this guard.

        `fn` returns an awaitable, unless the guard has a thread pool to run a plain function on.
        """
        shape = shape_of(fn)
        link = self._route(Shape.COROUTINE).plan.link
        if any(layer._offloads for layer in self._layers()):
            self._accept(fn, shape)
        elif shape is not Shape.COROUTINE:
            result = await link(awaiting_adapter(fn), args, kwargs)
            if result is _NOT_AWAITABLE:
                raise TypeError(f"{name_of(fn)} did not return an awaitable; use call instead")
            return result
        result = await link(fn, args, kwargs)
        if type(result) is CoroutineType and shape is Shape.PLAIN:
            refuse_coroutine(fn, result)
        return result

    # True for a layer that runs plain functions on threads of its own.
    _offloads = False
    # True for a layer that may run what is inside it more than once.
    _repeats = False

    def _layers(self) -> Sequence["Guard"]:
        """The layers that this guard stands for, outermost first."""
        return (self,)

    def _link(self, shape: Shape, rest: Sequence["Guard"]) -> Link:
        """This layer's link around `chain(rest, shape)`."""
        raise NotImplementedError

    def _accept(self, fn: Fn, shape: Shape) -> None:
        """Raise `TypeError` if `fn` could not be guarded. Runs when decorating."""

    def _plan(self, shape: Shape, rest: Sequence["Guard"]) -> Plan:
        """How a decorated function enters a chain that starts with this layer."""
        return Plan(self._link(shape, rest))

    def _wrap(self, fn: Fn, shape: Shape) -> Fn:
        route = self._route(shape)
        if shape is Shape.PLAIN:
            return plain_wrapper(fn, route)
        if shape is Shape.COROUTINE:
            return async_wrapper(fn, route)
        return relay(shape, lambda *a, **k: [(Block(), lambda: route.plan.link(fn, a, k))])

    def _route(self, shape: Shape) -> Route:
        route = self._routes.get(shape)
        if route is None:
            route = Route()
            self._unlink(route, shape)
            route = self._routes.setdefault(shape, route)
        return route

    def _relink(self) -> None:
        """Make functions that are already decorated follow a change in `_layers`."""
        for shape, route in list(self._routes.items()):
            self._unlink(route, shape)

    def _unlink(self, route: Route, shape: Shape) -> None:
        def link_on_first_use(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            layers = self._layers()
            plan = route.plan = layers[0]._plan(shape, layers[1:]) if layers else Plan(invoke)
            # A `_relink` since the layers were read has just been overwritten, so repeat it.
            if self._layers() != layers:
                self._unlink(route, shape)
            return plan.link(fn, args, kwargs)

        route.plan = Plan(link_on_first_use)


def chain(layers: Sequence[Guard], shape: Shape) -> Link | None:
    """The outermost link of `layers`. `None`, for no layers, lets a link save a call."""
    return layers[0]._link(shape, layers[1:]) if layers else None


_NOT_AWAITABLE = object()


def awaiting_adapter(fn: Fn) -> Fn:
    """Report a missing awaitable as a result, because as an error it would be retried."""

    @functools.wraps(fn)
    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        result = fn(*args, **kwargs)
        return await result if inspect.isawaitable(result) else _NOT_AWAITABLE

    return awaiting
