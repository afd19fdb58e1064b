"""The adapter for the sync and async clients of openai and anthropic.

Both SDKs send every call through the client's `request` method, and make the copies of
`with_options` from the client's class. So the client gets a subclass that overrides `request`.
Neither SDK has a hook outside its retry loop.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from seawall.clients.request import shorter
from seawall.clients.sdk import llm_usage
from seawall.clients.sdk.call import AsyncSdkCall, SdkCall, is_file
from seawall.clients.sdk.items import AsyncItems, Items
from seawall.clients.sdk.llm_bodies import check_body
from seawall.clients.sdk.llm_events import EventJudge, check_reply, failed_reply, json_of
from seawall.clients.sdk.llm_responses import AsyncLlmStream, LlmStream, watch_body
from seawall.clients.sdk.open_results import AsyncOpenResult, Hold, OpenResult
from seawall.clients.sdk.protection import Protection
from seawall.clients.sdk.request import LlmRequest, Usage
from seawall.core import classify, deadline

_TIMEOUTS = ("connect", "read", "write", "pool")
_RAW_RESPONSE = "X-Stainless-Raw-Response"

# The successful responses of the running attempt. A parsed result does not keep its headers.
_RESPONSES: ContextVar[list[Any] | None] = ContextVar("seawall.llm.responses", default=None)


def install(client: Any, protection: Protection, library: Any, new_call: Any = None) -> Any:
    """Protect `client`. `new_call` replaces the class of its calls, and takes its arguments."""
    base = type(client)
    is_async = inspect.iscoroutinefunction(base.request)
    new_call = new_call or (_AsyncLlmCall if is_async else _LlmCall)
    # anthropic reads the iterators and files in a body with this method, which only works once.
    prepares = hasattr(base, "_copy_and_prepare")

    def request(self: Any, cast_to: Any, options: Any, **keywords: Any) -> Any:
        options = base._copy_and_prepare(self, options) if prepares else options
        call = new_call(protection, library, self, base, cast_to, options, keywords)
        try:
            result = call.run()
        except library.APIError as error:
            if (result := failed_reply(error)) is None:
                raise
        if type(result) is cast_to:  # `isinstance` is slow to say no for a pydantic model.
            return result
        if isinstance(result, OpenResult):
            raw, response = (hold := Hold(result)).start()
            watch_body(response, hold)
            return raw
        return LlmStream(result) if isinstance(result, Items) else result

    async def request_async(self: Any, cast_to: Any, options: Any, **keywords: Any) -> Any:
        options = await base._copy_and_prepare(self, options) if prepares else options
        call = new_call(protection, library, self, base, cast_to, options, keywords)
        try:
            result = await call.run()
        except library.APIError as error:
            if (result := failed_reply(error)) is None:
                raise
        if type(result) is cast_to:
            return result
        if isinstance(result, AsyncOpenResult):
            raw, response = await (hold := Hold(result)).start_async()
            watch_body(response, hold)
            return raw
        return AsyncLlmStream(result) if isinstance(result, AsyncItems) else result

    def process_response(self: Any, **keywords: Any) -> Any:
        if (responses := _RESPONSES.get()) is not None:
            responses.append(keywords["response"])
        return base._process_response(self, **keywords)

    # Preparing a long conversation takes as long as sending it, so an attempt does not do it again.
    def prepare(self: Any, options: Any) -> Any:
        is_prepared = _RESPONSES.get() is not None
        return options if is_prepared else base._copy_and_prepare(self, options)

    async def prepare_async(self: Any, options: Any) -> Any:
        is_prepared = _RESPONSES.get() is not None
        return options if is_prepared else await base._copy_and_prepare(self, options)

    # A fallback with the wrong parameters would otherwise fail first in an outage.
    shape = (_AsyncLlmCall if is_async else _LlmCall).seawall_shape
    protection.policies.check_function(llm_call, shape)
    members = {
        "request": request_async if is_async else request,
        "_copy_and_prepare": prepare_async if is_async else prepare,
        "_process_response": process_response,
        "_seawall": protection,
        "__module__": base.__module__,
    }
    # The class's name is part of the User-Agent header.
    client.__class__ = type(base.__name__, (base,), members)
    client.max_retries = 0
    return client


def llm_call(request: LlmRequest) -> None:
    """Stands for every call when the policies are checked. Their errors show its name."""


class _LlmCall(SdkCall):
    """One call of `request`."""

    request: LlmRequest
    items_class: Callable[..., Any] = Items
    _is_sent_once = _hides_usage = False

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
        self._library, self._client, self._base = library, client, base
        self._cast_to, self._keywords = cast_to, keywords
        fields = options.__dict__  # A pydantic model is slow to report a missing field.
        if type(retries := fields["max_retries"]) is int or client.max_retries:
            # The SDK switches its retries off for the few operations that are not safe to repeat.
            self._is_sent_once = retries == 0
            options = _changed(options, max_retries=0)
        self._options = options
        if not isinstance(body := fields["json_data"], dict):
            body = {}
        if fields["extra_json"]:
            body = {**body, **fields["extra_json"]}
        request = LlmRequest(fields["url"].partition("?")[0], body, fields["headers"], client)
        if protection.tokens is not None and fields["method"].lower() == "post":
            request._estimate = llm_usage.estimate(request.operation, body)
            if keywords.get("stream"):
                self._ask_for_usage(request)
        has_files = fields["files"] or fields.get("content")
        SdkCall.__init__(self, protection, request, _files_of(options) if has_files else ())

    @property
    def service_error(self) -> Any:  # type: ignore[override]
        return self._library.APIError

    def _ask_for_usage(self, request: LlmRequest) -> None:
        """Set `include_usage`, without which a stream of completions reports no token count."""
        if (
            request.operation.endswith("/completions")
            and _RAW_RESPONSE not in (request._given or ())
            and "include_usage" not in (given := request.params.get("stream_options") or {})
        ):
            asking = {"stream_options": {**given, "include_usage": True}}
            extra_json = {**(self._options.extra_json or {}), **asking}
            self._options = _changed(self._options, extra_json=extra_json)
            self._hides_usage = True

    def send(self, seconds: float | None, usage: Usage) -> Any:
        options = self._options if seconds is None else self._options_within(seconds)
        token = _RESPONSES.set(responses := [])  # type: ignore[var-annotated]
        try:
            result = self._base.request(self._client, self._cast_to, options, **self._keywords)
        except Exception as error:
            self._read_failure(error, responses, usage)
            raise
        finally:
            _RESPONSES.reset(token)
        result = self._outcome(result, responses, usage)
        if seconds is not None and isinstance(result, Items):
            try:
                with _within_deadline(result):
                    result._read_ahead()
            except BaseException:
                result.close()
                raise
        return result

    def _rewind(self, usage: Usage) -> None:
        # The SDK has removed the header that gives the class of a binary raw response.
        self._options.headers = self.request._given
        super()._rewind(usage)

    def is_hedgeable(self) -> bool:
        return bool(self._options.method.lower() == "get")

    def sdk_would_retry(self, error: Exception) -> bool | None:
        response = self._response_in(error)
        asked = None if response is None else response.headers.get("x-should-retry")
        if self._is_sent_once or asked == "false":
            return False
        if asked == "true" or classify.status_of(error) == 409:
            return True
        # The SDK would repeat this 429. It stays transient, so that it fails over.
        return False if classify.is_out_of_credit(error) else None

    def _options_within(self, seconds: float) -> Any:
        """Return the options with no timeout longer than `seconds`."""
        own = self._options.timeout
        own = self._client.timeout if isinstance(own, self._library.NotGiven) else own
        limits = {kind: shorter(getattr(own, kind, own), seconds) for kind in _TIMEOUTS}
        return _changed(self._options, timeout=self._library.Timeout(**limits))

    def _outcome(self, result: Any, responses: list[Any], usage: Usage) -> Any:
        """Record the usage, and return `result` in the form that the policies must see."""
        # There is none if a middleware has answered, or if the client is an unprotected spare.
        response = responses[-1] if responses else getattr(result, "http_response", None)
        is_metered = self.request._estimate is not None
        if is_metered and response is not None:
            usage.remaining = llm_usage.remaining_in(response.headers)
        library = self._library
        if self._keywords.get("stream") and isinstance(
            result, (library.Stream, library.AsyncStream)
        ):
            keep = llm_usage.StreamUsage(self._hides_usage) if is_metered else None
            judge = EventJudge(library, self._posted_to(), result, keep)
            return self.items_class(self, result, usage, result.close, judge)
        if response is not None and not response.is_closed:
            usage.is_delivered = True
            return self._open_result(result, response)
        usage.has_ended = True
        if (reported := getattr(result, "usage", None)) is None and self._posted_to():
            check_body(library, self.request, result, response)
        if is_metered:
            usage.tokens = llm_usage.tokens_in(reported or json_of(response).get("usage"))
        is_response = self.request.operation.endswith("/responses")
        if is_response and response is not None and self._posted_to():
            check_reply(library, result, response)
        return result

    def _posted_to(self) -> str:
        """Return the path if the request is a POST, and otherwise an empty string."""
        return self.request.operation if self._options.method.lower() == "post" else ""

    def _open_result(self, result: Any, response: Any) -> Any:
        return OpenResult((result, response), response.close)

    def _response_in(self, error: Any) -> Any:
        return error.response if isinstance(error, self._library.APIStatusError) else None

    def _read_failure(self, error: Exception, responses: list[Any], usage: Usage) -> None:
        response = responses[-1] if responses else self._response_in(error)
        if self.request._estimate is not None and response is not None:
            usage.remaining = llm_usage.remaining_in(response.headers)
            usage.tokens = llm_usage.tokens_in(json_of(response).get("usage"))
        if responses and self._posted_to():
            # `parse` and the embeddings fail on such a body as if the caller had made a mistake.
            check_body(self._library, self.request, None, response)


class _AsyncLlmCall(AsyncSdkCall, _LlmCall):
    """One call of an asyncio client's `request`."""

    items_class = AsyncItems

    async def send(self, seconds: float | None, usage: Usage) -> Any:
        options = self._options if seconds is None else self._options_within(seconds)
        token = _RESPONSES.set(responses := [])  # type: ignore[var-annotated]
        try:
            result = await self._base.request(
                self._client, self._cast_to, options, **self._keywords
            )
        except Exception as error:
            self._read_failure(error, responses, usage)
            raise
        finally:
            # The garbage collector can close a suspended coroutine in another context.
            try:  # noqa: SIM105 - `suppress` is slow.
                _RESPONSES.reset(token)
            except ValueError:
                pass
        result = self._outcome(result, responses, usage)
        if seconds is not None and isinstance(result, AsyncItems):
            try:
                with _within_deadline(result):
                    await result._read_ahead()
            except BaseException:
                await result.aclose()
                raise
        return result

    def _open_result(self, result: Any, response: Any) -> Any:
        return AsyncOpenResult((result, response), response.aclose)


@contextmanager
def _within_deadline(items: Any) -> Iterator[None]:
    """End the reads of a stream in this block at the deadline, even if the provider sends pings.

    Under a time limit, an attempt waits for the stream's content, so that the limit covers that.
    """
    decoder = items._judge.decoder
    decoder.limit = deadline.current()
    try:
        yield
    finally:
        decoder.limit = None


def _changed(options: Any, **fields: Any) -> Any:
    """Return a changed copy of the options. The SDK reuses the original for pagination."""
    options = copy.copy(options)
    for name, value in fields.items():
        setattr(options, name, value)
    return options


def _files_of(options: Any) -> Iterator[Any]:
    content, files = getattr(options, "content", None), options.files or ()
    if not isinstance(content, bytes | bytearray | list | tuple | None):
        yield content
    for _, file in files.items() if isinstance(files, Mapping) else files:
        if is_file(file := file[1] if isinstance(file, tuple) else file):
            yield file
