"""The adapter for boto3 and botocore clients.

Every operation, paginator, waiter and transfer goes through the client's `_make_api_call`.
botocore's events cannot wrap a call, so they serve only to replace its retry handler.
"""

import inspect
import sys
import uuid
import zlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from botocore import retryhandler, translate
from botocore.eventstream import EventStream
from botocore.exceptions import ChecksumError, ClientError
from botocore.response import StreamingBody
from botocore.retries import standard
from urllib3 import Timeout

from seawall.clients.request import shorter, unguarded
from seawall.clients.sdk import aws_operations
from seawall.clients.sdk.aws_bodies import watch_body
from seawall.clients.sdk.call import SdkCall, is_file
from seawall.clients.sdk.items import ItemJudge, Items
from seawall.clients.sdk.open_results import Hold, OpenResult
from seawall.clients.sdk.protection import Protection
from seawall.clients.sdk.request import SdkRequest, Usage
from seawall.clients.sdk.streams import SdkStream
from seawall.core import classify
from seawall.core.errors import ConfigError


class _Attempt:
    """What the client's event handlers share with the attempt that is running."""

    __slots__ = ("is_retryable", "seconds")

    def __init__(self, seconds: float | None) -> None:
        self.seconds, self.is_retryable = seconds, False


_ATTEMPT: ContextVar[_Attempt | None] = ContextVar("seawall.boto3.attempt", default=None)


def install(client: Any, protection: Protection, library: Any) -> Any:
    if inspect.iscoroutinefunction(client._make_api_call):
        raise TypeError("protect takes boto3's clients, but not those of aiobotocore")
    service = client.meta.service_model
    if protection.tokens is not None and service.service_name != "bedrock-runtime":
        raise ConfigError(
            f"tokens= is for LLM clients, as is budget=, and {service.service_name} has no tokens"
        )
    make_api_call = unguarded(client, "_make_api_call")

    def guarded(operation: str, params: dict[str, Any]) -> Any:
        result = _AwsCall(
            protection, make_api_call, service.operation_model(operation), params
        ).run()
        if isinstance(result, OpenResult):
            reply, body = (hold := Hold(result)).start()
            watch_body(body, hold)
            return reply
        if isinstance(result, _Events):
            return {**result._reply, result._member: SdkStream(result)}
        return result

    _replace_retries(client)
    _apply_deadlines(client)
    client._make_api_call, client._seawall = guarded, protection
    return client


class _Events(Items):
    """The event stream that is the member `_member` of `_reply`."""

    _reply: dict[str, Any]
    _member: str


class _AwsCall(SdkCall):
    """One call of an operation."""

    service_error = ClientError

    def __init__(
        self, protection: Protection, send: Callable[..., Any], model: Any, params: dict[str, Any]
    ) -> None:
        # botocore would generate a new idempotency token for each attempt.
        for name in model.idempotent_members:
            params = {name: str(uuid.uuid4()), **params}
        request = SdkRequest(model.name, params, {})
        if protection.tokens is not None:
            request._estimate = aws_operations.estimate(model.name, params)
        self._send, self._model = send, model
        files = filter(is_file, params.values()) if model.has_streaming_input else ()
        super().__init__(protection, request, files)

    def repeats_unanswered(self) -> bool:
        return aws_operations.is_safe_to_repeat(self._model, self.request.params)

    def is_hedgeable(self) -> bool:
        return aws_operations.is_read(self._model)

    def send(self, seconds: float | None, usage: Usage) -> Any:
        token = _ATTEMPT.set(attempt := _Attempt(seconds))
        try:
            # A copy, because botocore's handlers encode some parameters in place.
            reply = self._send(self._model.name, dict(self.request.params))
        except ClientError as error:
            if attempt.is_retryable:
                classify.mark_transient(error)
            raise
        finally:
            _ATTEMPT.reset(token)
        record = None if self.request._estimate is None else aws_operations.record_usage
        has_stream = self._model.has_streaming_output or self._model.has_event_stream_output
        for member, value in reply.items() if has_stream else ():
            if isinstance(value, StreamingBody) and reply.get("ContentLength") != 0:
                return OpenResult((reply, value), value.close)
            if isinstance(value, EventStream):
                events = _Events(self, value, usage, value.close, ItemJudge(record))
                events._reply, events._member = reply, member
                return events
        usage.has_ended = True
        if record is not None:
            record(reply, usage)
        return reply


def _replace_retries(client: Any) -> None:
    """Remove botocore's retry handler, and only note which replies it would have retried.

    The handlers that follow S3's redirects to a bucket's region stay.
    """
    service = client.meta.service_model.service_id.hyphenize()
    would_retry = _retry_rules(client)

    def note_reply(response: Any, **event: Any) -> None:
        attempt = _ATTEMPT.get()
        if response is None or attempt is None:
            return
        if response[0].status_code >= 300:
            attempt.is_retryable = would_retry(**{**event, "response": response, "attempts": 1})
        elif service == "dynamodb":
            _check_checksum(response[0])

    client.meta.events.unregister(f"needs-retry.{service}", unique_id=f"retry-config-{service}")
    client.meta.events.register(f"needs-retry.{service}", note_reply)


def _retry_rules(client: Any) -> Callable[..., bool]:
    """Return the test of the client's retry mode, which knows each service's retryable errors."""
    if client.meta.config.retries["mode"] != "legacy":
        conditions = standard.StandardRetryConditions(max_attempts=sys.maxsize)
        context_of = standard.RetryEventAdapter().create_retry_context
        return lambda **event: bool(conditions.is_retryable(context_of(**event)))
    prefix, rules = client.meta.service_model.endpoint_prefix, client._loader.load_data("_retry")
    config = translate.build_retry_config(prefix, rules["retry"], rules["definitions"])
    handler = retryhandler.create_retry_handler(config, prefix)
    return lambda **event: handler(**event) is not None


def _check_checksum(response: Any) -> None:
    """Check a DynamoDB reply's CRC, which the removed retry handler would have done."""
    expected = response.headers.get("x-amz-crc32")
    if expected is not None and int(expected) != (actual := zlib.crc32(response.content)):
        raise ChecksumError(
            checksum_type="crc32", expected_checksum=int(expected), actual_checksum=actual
        )


def _apply_deadlines(client: Any) -> None:
    """Shorten each attempt's connect and read timeouts to its deadline.

    This replaces a private method, because botocore lets a request set only its read timeout.
    """
    config, session = client.meta.config, client._endpoint.http_session
    own_timeout = unguarded(session, "_get_request_timeout")

    def timeout_of(request: Any) -> Any:
        own, attempt = own_timeout(request), _ATTEMPT.get()
        if attempt is None or attempt.seconds is None:
            return own
        read = config.read_timeout if own is None else own.read_timeout
        return Timeout(
            connect=shorter(config.connect_timeout, attempt.seconds),
            read=shorter(read, attempt.seconds),
        )

    session._get_request_timeout = timeout_of
