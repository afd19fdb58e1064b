"""`Around`: runs each attempt inside the context manager that a user gives as `Worker(around=...)`.

Users open a database transaction or a dependency scope in this way. The manager may be plain or
async, and so may the function. All four combinations work.
"""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, suppress
from contextvars import copy_context
from typing import Any, Self, TypeAlias

from seawall.core import classify
from seawall.core.errors import ConfigError
from seawall.work.conversion.annotations import signature_of
from seawall.work.hooks import Execution

_Manager: TypeAlias = AbstractContextManager[Any, Any] | AbstractAsyncContextManager[Any, Any]
AroundFunction: TypeAlias = Callable[[Execution], _Manager] | Callable[[], _Manager]


class Around:
    """Calls `function` for each attempt, and runs the attempt in the context manager it returns.

    Unlike a tracing hook, the manager is a part of the attempt: if it raises, as a failed commit
    does, the attempt has failed. It cannot suppress the attempt's error, because a job that did
    not finish would then count as done.
    """

    def __init__(self, function: AroundFunction) -> None:
        is_manager = hasattr(type(function), "__enter__") or hasattr(type(function), "__aenter__")
        if is_manager or not callable(function):
            raise ConfigError(
                "around takes a function that returns a new context manager for each attempt, "
                f"not a {type(function).__name__}"
            )
        checks = (
            inspect.isgeneratorfunction,
            inspect.isasyncgenfunction,
            inspect.iscoroutinefunction,
        )
        if any(check(function) for check in checks):
            raise ConfigError(
                "around must return a context manager. Give it one `yield`, and decorate it with "
                "contextlib.contextmanager or asynccontextmanager"
            )
        self.function: Callable[..., Any] = function
        self._takes_execution = _needs_argument(function)

    def run(self, execution: Execution, call: Callable[[], Any]) -> Any:
        """Return what `call` returns inside the manager."""
        manager = self._manager(execution)
        if hasattr(manager, "__enter__"):
            return _run_inside(manager, call)

        import asyncio

        # The loop runs only while the manager does, so `call` may start a loop of its own. Both
        # use one context, so that `call` sees the variables that the manager sets.
        context = copy_context()
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            blocking = _Blocking(manager, lambda step: runner.run(_await(step), context=context))
            return _run_inside(blocking, lambda: context.run(call))

    async def run_async(self, execution: Execution, call: Callable[[], Awaitable[Any]]) -> Any:
        """Like `run`, for a coroutine function."""
        manager = self._manager(execution)
        with _Outcome() as outcome:
            if hasattr(manager, "__aenter__"):
                async with manager:
                    with outcome.recording():
                        outcome.result = await call()
            else:
                with manager, outcome.recording():
                    outcome.result = await call()
        return outcome.result

    def _manager(self, execution: Execution) -> Any:
        return self.function(execution) if self._takes_execution else self.function()


def _run_inside(manager: Any, call: Callable[[], Any]) -> Any:
    with _Outcome() as outcome, manager, outcome.recording():
        outcome.result = call()
    return outcome.result


class _Outcome:
    """Keeps the function's result, and raises its error again if the user's manager suppressed it.

    Enter it outside the user's manager, and enter `recording` inside.
    """

    def __init__(self) -> None:
        self.result: Any = None
        self._error: BaseException | None = None
        self._has_returned = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """A block inside the user's manager, which notes how the function ended."""
        try:
            yield
        except BaseException as error:
            self._error = error
            raise
        self._has_returned = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        own_error, self._error = self._error, None
        if error is None and own_error is not None:
            raise own_error
        if error is not None and self._has_returned:
            classify.add_doubt(error)  # The function has run, so it may have had an effect.


class _Blocking:
    """An async context manager as a plain one. `wait` returns the result of an awaitable."""

    def __init__(self, manager: Any, wait: Callable[[Awaitable[Any]], Any]) -> None:
        self._manager, self._wait = manager, wait

    def __enter__(self) -> None:
        self._wait(self._manager.__aenter__())

    def __exit__(self, *exc_info: object) -> None:
        self._wait(self._manager.__aexit__(*exc_info))


async def _await(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _needs_argument(function: Callable[..., Any]) -> bool:
    """Whether `function` takes the attempt. An optional parameter is for something else."""
    try:
        signature = signature_of(function)
    except ValueError:  # Some built-in classes have no signature.
        return False
    for arguments in ((), (None,)):
        with suppress(TypeError):
            signature.bind(*arguments)
            kinds = [each.kind for each in signature.parameters.values()]
            return bool(arguments) or kinds[:1] == [inspect.Parameter.VAR_POSITIONAL]
    raise ConfigError("around must take one argument, the attempt, or none")
