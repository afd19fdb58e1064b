"""`Interceptor`: the base of a policy that wraps the call, written once for threads and asyncio.

Users subclass it to write a policy of their own, such as a cache. The subclass has one generator
method, `intercept`, in which `result = yield call` runs the guarded function. `LastGood` is built
in this way. The other built-in policies that wrap a call need what this class does not offer, so
they write their own links:

- `TimeLimiter`, `Hedge` and `ThreadPoolBulkhead` run the call on another thread or task.
- `Retry` and `Fallback` also guard generators and context managers. A retry must also cost less
  for each call than one generator does.

See `shapes.py` for *link* and `Shape`, and `waits.py` for `Steps`.
"""

import inspect
from collections.abc import Sequence
from typing import Any

from seawall.core.effects import WATCHES, note_hidden_error
from seawall.core.guard import Guard, chain
from seawall.core.results import ResultKind
from seawall.core.shapes import Args, Fn, Kwargs, Link, Shape, name_of
from seawall.core.unfinished import UnfinishedResult
from seawall.core.waits import Steps, block, wait


class Interceptor(Guard):
    """A guard that runs its own code around the call. A subclass implements `intercept`.

    It can change the arguments, replace the result, handle an error, or skip the call. It guards
    functions and coroutine functions. To guard a generator or a `with` block, subclass `Gate`.
    """

    __slots__ = ()

    def intercept(self, call: "Call") -> Steps[Any]:
        """Run one call and return its result. This method is a generator, and must not block.

        `result = yield call` runs the inner policies and the function, and raises what they raise.
        To wait, yield a `Sleep` (for a time) or a `Park` (until woken), from `core/waits.py`.
        A subclass that can yield `call` more than once must set `repeats_calls = True`.
        """
        raise NotImplementedError

    def check_function(self, fn: Fn, shape: Shape) -> None:
        self._check_shape(shape, name_of(fn))

    def build_link(self, shape: Shape, rest: Sequence[Guard]) -> Link:
        self._check_shape(shape, "the function")
        inner, intercept = chain(rest, shape), self.intercept

        def link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            with _Attempts(inner) as attempts:
                return attempts.finish(block(intercept(Call(attempts, fn, args, kwargs))))

        async def async_link(fn: Fn, args: Args, kwargs: Kwargs) -> Any:
            with _Attempts(inner) as attempts:
                return attempts.finish(await wait(intercept(Call(attempts, fn, args, kwargs))))

        return link if shape is Shape.PLAIN else async_link

    def _check_shape(self, shape: Shape, function_name: str) -> None:
        name = type(self).__name__
        if not inspect.isgeneratorfunction(self.intercept):
            raise TypeError(f"{name}.intercept must be a generator that has `result = yield call`")
        if shape not in (Shape.PLAIN, Shape.COROUTINE):
            raise TypeError(
                f"{name} cannot guard {function_name}, which is a generator or a context manager. "
                "Guard the function that uses it."
            )


class Call:
    """The call that an interceptor received: `function(*args, **kwargs)`. Yield it to run it."""

    __slots__ = ("_attempts", "args", "function", "kwargs")

    def __init__(self, attempts: "_Attempts", function: Fn, args: Args, kwargs: Kwargs) -> None:
        self._attempts, self.function, self.args, self.kwargs = attempts, function, args, kwargs

    def with_arguments(self, /, *args: Any, **kwargs: Any) -> "Call":
        """Return a call of the same function with these arguments."""
        return Call(self._attempts, self.function, args, kwargs)

    def block(self) -> Any:
        """Run the call on this thread. seawall calls this when a plain call is yielded."""
        try:
            return self._attempts.start(self)
        except BaseException as error:
            if not self._attempts.record(error):
                raise
        return self._attempts.unfinished_result()

    async def wait(self) -> Any:
        """Run the call in this task. seawall calls this when an async call is yielded."""
        try:
            return await self._attempts.start(self)
        except BaseException as error:
            if not self._attempts.record(error):
                raise
        return self._attempts.unfinished_result()


class _Attempts:
    """Tracks the attempts that one `intercept` makes, and cleans up after them.

    If the function returns a stream, the inner link raises it inside an `UnfinishedResult`.
    `intercept` gets only the stream. If `intercept` returns that same stream, the inner gates keep
    their permits until it ends. Otherwise the permits are released.

    If `intercept` catches an error and does not raise it again, the error is reported to
    `core/effects.py`. A workflow step needs to know that the failed call may have taken effect.
    """

    __slots__ = ("_errors", "_inner", "_unfinished")

    def __init__(self, inner: Link) -> None:
        self._inner = inner
        self._errors: list[Exception] = []
        self._unfinished: UnfinishedResult | None = None

    def start(self, call: Call) -> Any:
        self._release_permits()
        return self._inner(call.function, call.args, call.kwargs)

    def record(self, error: BaseException) -> bool:
        """Record what the inner link raised. Return whether that wraps a result to pass on."""
        if isinstance(error, UnfinishedResult) and error.kind is not ResultKind.AWAITABLE:
            self._unfinished = error
            return True
        if isinstance(error, StopIteration) or (WATCHES and isinstance(error, Exception)):
            self._errors.append(error)
        return False

    def unfinished_result(self) -> Any:
        return self._unfinished and self._unfinished.result

    def finish(self, result: Any) -> Any:
        if self._unfinished is not None and result is self._unfinished.result:
            try:
                raise self._unfinished
            finally:
                self._unfinished = None
        return result

    def __enter__(self) -> "_Attempts":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._release_permits()
        errors, self._errors = self._errors, []
        for each in errors:
            if each is not error and each is not getattr(error, "__cause__", None):
                note_hidden_error(each)
        # Python turns a `StopIteration` that passes through a generator into a `RuntimeError`.
        cause = error.__cause__ if type(error) is RuntimeError else None
        if isinstance(cause, StopIteration) and cause in errors:
            raise cause from cause.__cause__

    def _release_permits(self) -> None:
        if self._unfinished is not None:
            self._unfinished.discard()
            self._unfinished = None
