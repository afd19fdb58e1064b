"""Sends an LLM call to the spare client (`spares.py`) if the first one cannot serve it.

The first client's policies are split in two. Its fallbacks and budgets are around one call here.
That makes an ordinary call (`for_llm.py`) under the other policies, and then, if needed, one of the
spare under the spare's own.
"""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from seawall.clients.attempts import UsageError
from seawall.clients.sdk import for_llm
from seawall.clients.sdk.call import AsyncSdkCall, SdkCall
from seawall.clients.sdk.items import AsyncItems, Items
from seawall.clients.sdk.llm_responses import AsyncLlmStream, LlmStream
from seawall.clients.sdk.protection import Protection
from seawall.clients.sdk.request import LlmRequest, SdkRequest
from seawall.clients.sdk.spares import STATELESS_PATHS, protection_of, uses_stored_state
from seawall.core import classify, deadline
from seawall.core.effects import note_hidden_error
from seawall.core.log import Throttle, log
from seawall.core.shapes import Shape
from seawall.core.streams import items_of
from seawall.policies.pipeline import Pipeline

_LOG_THROTTLE = Throttle(per_minute=1)
_UNPROTECTED = Protection(Pipeline(), None, None)


def install(client: Any, protection: Protection, library: Any) -> Any:
    is_async = inspect.iscoroutinefunction(client.request)
    new_call = (_AsyncFailoverCall if is_async else _FailoverCall).create
    return for_llm.install(client, protection, library, new_call)


@contextmanager
def _failing_over(first_error: Exception) -> Iterator[None]:
    """Around a call of the spare. Its rejection must not hide that the first client was called."""
    try:
        yield
    except Exception as error:
        if classify.is_rejection(first_error) or not classify.is_rejection(error):
            raise
    else:
        return
    raise first_error


class _FailoverCall(SdkCall):
    """One call of a client that has a spare. It sends nothing by itself."""

    request: LlmRequest
    single_call: Any = for_llm._LlmCall
    #: The call that has failed over to this one's client, if that is a spare.
    outer: "_FailoverCall | None" = None
    has_failed_over = False

    @classmethod
    def create(cls, protection: Protection, *arguments: Any) -> SdkCall:
        """Like `_LlmCall(...)`, but returns a `cls` if the call can fail over."""
        options = arguments[-2]
        is_stateless = options.url.partition("?")[0] in STATELESS_PATHS
        can_fail_over = is_stateless and options.method.lower() == "post" and not options.files
        kind = cls if can_fail_over and protection.spare is not None else cls.single_call
        call: SdkCall = kind(protection, *arguments)
        return call

    def __init__(
        self,
        protection: Protection,
        library: Any,
        client: Any,
        base: Any,
        cast_to: Any,
        options: Any,
        keywords: Mapping[str, Any],
    ) -> None:
        self._whole, self._library, self.service_error = protection, library, library.APIError
        self._cast_to, self._options, self._keywords = cast_to, options, keywords
        around, inside = protection.split()
        self._first = (inside, library, client, base, cast_to)
        # A list, because a retry around this call needs a new one.
        self._unsent = [self._new_first_call()]
        own = self._unsent[0].request
        request = LlmRequest(own.operation, own.params, own._given, client)
        request._estimate = own._estimate
        super().__init__(around, request)

    def is_hedgeable(self) -> bool:
        return False

    def run(self) -> Any:
        result = super().run()
        return LlmStream(result) if isinstance(result, _Stream) else result

    def __call__(self, request: SdkRequest) -> Any:
        try:
            try:
                result = self.result_of(self._first_call())
            except Exception as error:
                if not self.fails_over(error):
                    raise
                with _failing_over(error):
                    result = self.result_of(self.spare_call())
        except Exception as error:
            if self._is_callers_error(error):
                raise UsageError(error) from None
            raise
        return _Stream(self, result) if type(result) is LlmStream else result

    def result_of(self, call: SdkCall) -> Any:
        """Run a call of the first client or of the spare."""
        result = call.run()
        return LlmStream(result) if isinstance(result, Items) else result

    def fails_over(self, error: Exception) -> bool:
        """Decide whether the spare gets the request after `error`, and record it if so."""
        if self.has_failed_over or self.is_stream_closed:
            return False
        if not (classify.is_transient(error) or classify.is_rejection(error)):
            return False
        limit = deadline.current()
        if (limit is not None and limit.left() <= 0) or uses_stored_state(self.request.params):
            return False
        self.has_failed_over = True
        note_hidden_error(error)
        names = self.request.operation, type(error).__name__
        if (suffix := _LOG_THROTTLE.admit(names)) is not None:
            log.warning("a call of %s failed over to the spare client after %s%s", *names, suffix)
        return True

    def spare_call(self) -> SdkCall:
        """Return the same request as a call of the spare."""
        spare = self._whole.spare
        assert spare is not None
        # Looked up now, because the spare may have been protected after the first client.
        own, classes = protection_of(spare.client), type(spare.client).__mro__
        base = next((each.__base__ for each in classes if "_seawall" in vars(each)), classes[0])
        protection = self._whole.for_spare(own or _UNPROTECTED)
        request = self._cast_to, spare.options_for(self._options), self._keywords
        return self._follow(self.create(protection, self._library, spare.client, base, *request))

    def _first_call(self) -> SdkCall:
        self.has_failed_over = False
        return self._follow(self._unsent.pop() if self._unsent else self._new_first_call())

    def _new_first_call(self) -> Any:
        # A copy, because the SDK removes headers of its own from the options that it sends.
        return self.single_call(*self._first, copy.copy(self._options), self._keywords)

    def _follow(self, call: SdkCall) -> SdkCall:
        """Make the attempts of `call` the ones by which the budgets are settled."""
        if isinstance(call, _FailoverCall):
            call.outer = self
        each: _FailoverCall | None = self
        while each is not None:
            each.request._usages, each = call.request._usages, each.outer
        return call


class _AsyncFailoverCall(AsyncSdkCall, _FailoverCall):
    """One call of an asyncio client that has a spare."""

    single_call = for_llm._AsyncLlmCall

    async def run(self) -> Any:
        result = await super().run()
        return AsyncLlmStream(result) if isinstance(result, _AsyncStream) else result

    async def __call__(self, request: SdkRequest) -> Any:
        try:
            try:
                result = await self.result_of(self._first_call())
            except Exception as error:
                if not self.fails_over(error):
                    raise
                with _failing_over(error):
                    result = await self.result_of(self.spare_call())
        except Exception as error:
            if self._is_callers_error(error):
                raise UsageError(error) from None
            raise
        return _AsyncStream(self, result) if type(result) is AsyncLlmStream else result

    async def result_of(self, call: SdkCall) -> Any:
        result = await call.run()
        return AsyncLlmStream(result) if isinstance(result, AsyncItems) else result


class _BaseStream:
    """The first client's stream, which the spare's replaces if it fails before its first item.

    The policies around the call see it as they see `Items`, so it has no public member but `close`.
    """

    def __init__(self, call: _FailoverCall, stream: Any) -> None:
        self._call, self._stream, self._items = call, stream, stream
        self._has_item = False

    def _fails_over(self, error: Exception) -> bool:
        if isinstance(error, StopIteration | StopAsyncIteration):
            return False
        if self._call.is_stream_closed:  # Another thread or task has interrupted this read.
            raise UsageError(error) from None
        return not self._has_item and self._call.fails_over(error)

    def _replace(self, result: Any, shape: Shape) -> None:
        if type(result) is type(self._stream):
            self._call.stream = self._stream = self._items = result
        else:  # A fallback of the spare has answered, with any iterable.
            self._items = items_of(shape)(result)


class _Stream(_BaseStream):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            item = next(self._items)
        except Exception as error:
            if not self._fails_over(error):
                raise
            with _failing_over(error):
                result = self._call.result_of(self._call.spare_call())
            self._replace(result, Shape.GENERATOR)
            if self._call.is_stream_closed:
                self.close()
            item = next(self._items)
        self._has_item = True
        return item

    def close(self) -> None:
        self._stream.close()


class _AsyncStream(_BaseStream):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            item = await anext(self._items)
        except Exception as error:
            if not self._fails_over(error):
                raise
            with _failing_over(error):
                result = await self._call.result_of(self._call.spare_call())
            self._replace(result, Shape.ASYNC_GENERATOR)
            if self._call.is_stream_closed:
                await self.aclose()
            item = await anext(self._items)
        self._has_item = True
        return item

    async def aclose(self) -> None:
        await self._stream.aclose()
