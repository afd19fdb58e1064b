"""Rules for the errors of openai, anthropic, botocore and grpc.

`resolve.py` looks up `RULES` when a policy or a worker asks what an error means.

See `classification.py` for *rule*.
"""

import re
from typing import Any

from seawall.core.classify import frames
from seawall.core.classify.classification import (
    CONNECT_FAILED,
    CONNECT_TIMED_OUT,
    CONNECTION_LOST,
    CONTROL_FLOW,
    DEFINITE,
    MALFORMED,
    NEITHER,
    READ_TIMED_OUT,
    THROTTLED,
    TIMED_OUT,
    TRANSIENT,
    Classification,
    Rules,
    Wrapper,
    cause,
    context,
    for_status,
    wraps,
)
from seawall.core.classify.http_rules import response_status

# An error in the middle of a stream comes after a 200, with one of these as its type or code.
_STREAM_ERRORS = {
    "api_error": TRANSIENT,
    "server_error": TRANSIENT,
    "timeout_error": TIMED_OUT,
    "overloaded_error": THROTTLED,
    "rate_limit_error": THROTTLED,
    "rate_limit_exceeded": THROTTLED,
    "server_is_overloaded": THROTTLED,
    "vector_store_timeout": TRANSIENT,
    "invalid_request_error": DEFINITE,
}

# In lower case, because event streams spell them differently. Most come with a 400.
_AWS_CODES = {
    "bandwidthlimitexceeded": THROTTLED,
    "ec2throttledexception": THROTTLED,
    "limitexceededexception": THROTTLED,
    "provisionedthroughputexceededexception": THROTTLED,
    "requestlimitexceeded": THROTTLED,
    "requestthrottled": THROTTLED,
    "requestthrottledexception": THROTTLED,
    "slowdown": THROTTLED,
    "throttledexception": THROTTLED,
    "throttling": THROTTLED,
    "throttlingexception": THROTTLED,
    "toomanyrequestsexception": THROTTLED,
    "serviceunavailableexception": THROTTLED,
    "requesttimeout": TIMED_OUT,
    "requesttimeoutexception": TIMED_OUT,
    # An earlier request with the same token has been carried out.
    "idempotentparametermismatch": DEFINITE,
    "idempotentparametermismatchexception": DEFINITE,
    "idpcommunicationerror": TRANSIENT,
    "internalserverexception": TRANSIENT,
    "priorrequestnotcomplete": TRANSIENT,
    "transactionconflictexception": TRANSIENT,
    "transactioninprogressexception": TRANSIENT,
}

_DECLINED = DEFINITE._replace(no_effect=True)
_GRPC_CODES = {
    "UNAVAILABLE": CONNECTION_LOST._replace(throttled=True),
    "DEADLINE_EXCEEDED": READ_TIMED_OUT,
    "RESOURCE_EXHAUSTED": THROTTLED,
    "ABORTED": TRANSIENT,
    "FAILED_PRECONDITION": _DECLINED,
    "INVALID_ARGUMENT": _DECLINED,
    "NOT_FOUND": _DECLINED,
    "OUT_OF_RANGE": _DECLINED,
    "PERMISSION_DENIED": _DECLINED,
    "UNAUTHENTICATED": _DECLINED,
    "UNIMPLEMENTED": _DECLINED,
    # Not `no_effect`, because an earlier attempt of this call may have created the object.
    "ALREADY_EXISTS": DEFINITE,
}
_GRPC_NOT_CONNECTED = ("failed to connect to all addresses", "DNS resolution", "errors resolving")
# As in gRPC's own mapping, except that a method which does not exist is the caller's mistake.
_GRPC_STATUSES = {
    "OK": 200,
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "OUT_OF_RANGE": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "UNIMPLEMENTED": 404,
    "ABORTED": 409,
    "ALREADY_EXISTS": 409,
    "RESOURCE_EXHAUSTED": 429,
    "CANCELLED": 499,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
_SDK_RETRIES = "_seawall_sdk_retries"


def http_status_of_grpc(code: str) -> int:
    """Return the HTTP status that means the same as the gRPC status code of this name."""
    return _GRPC_STATUSES.get(code, 500)


def mark_transient(error: BaseException) -> None:
    """Record that the SDK which raised `error` would have retried it, whatever its status.

    The SDK adapters in `clients/` call this. The error alone does not show it, because the SDK's
    decision depends on the operation and the retry mode.
    """
    vars(error)[_SDK_RETRIES] = True


def _as_sdk_decides(error: Any, meaning: Classification | None) -> Classification | None:
    """Return `meaning`, changed to transient if `mark_transient` was called for `error`."""
    if _SDK_RETRIES not in vars(error):
        return meaning
    return (meaning or NEITHER)._replace(transient=True, definite=False)


def _llm_error(error: Any) -> Classification | None:
    if getattr(error, "status_code", 0) >= 400:
        return _as_sdk_decides(error, response_status(error))
    body = error.body.get("error", error.body) if isinstance(error.body, dict) else None
    if not isinstance(body, dict):
        return None
    code = body.get("code")
    known = _STREAM_ERRORS.get(str(code)) or _STREAM_ERRORS.get(str(body.get("type")))
    # Some gateways give an HTTP status as the code. After a 200, it does not rule out an effect.
    return known or for_status(code, remote=False)


def is_out_of_credit(error: BaseException) -> bool:
    """Whether OpenAI has refused a call until someone pays, which takes more than seconds."""
    return "insufficient_quota" in (vars(error).get("code"), vars(error).get("type"))


def _aws_error(error: Any) -> Classification | None:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    by_code = _AWS_CODES.get(str(error.response.get("Error", {}).get("Code")).lower())
    meaning = by_code._replace(status=status) if by_code else for_status(status, remote=True)
    return _as_sdk_decides(error, meaning)


def _aws_wrapper(error: Any) -> Wrapper:
    return Wrapper(error.kwargs.get("error"), CONNECTION_LOST)


def _grpc_error(error: Any) -> Classification:
    """Classify a gRPC error by its status code."""
    code, details = error.code().name, error.details() or ""
    if code == "INTERNAL" and details == "Exception serializing request!":
        return MALFORMED
    if code != "UNAVAILABLE" or not details.startswith(_GRPC_NOT_CONNECTED):
        return _GRPC_CODES.get(code, NEITHER)
    # A server that passes on its own failure to reach a third service sends the very same status,
    # perhaps after it has done the work. Only the address in the message can tell the two apart.
    address = frames.grpc_address(error)
    is_ours = address is not None and re.search(rf"[ :]{re.escape(address)}\b", details)
    return CONNECT_FAILED._replace(no_effect=bool(is_ours))


def was_retried_by_sdk(error: Any) -> bool:
    """Whether the SDK had made an earlier attempt, whose outcome it does not report."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return bool(response.get("ResponseMetadata", {}).get("RetryAttempts"))
    # httpx's errors have a `request` too, which raises if it was never set.
    headers = getattr(vars(error).get("request"), "headers", {})
    return bool(headers.get("x-stainless-retry-count", "0") != "0")


RULES: Rules = {
    **{
        f"{package}.{name}": rule
        for package in ("openai", "anthropic")
        for name, rule in {
            "APIError": _llm_error,
            "APIConnectionError": wraps(cause, CONNECTION_LOST),
            "APITimeoutError": wraps(cause, READ_TIMED_OUT),
        }.items()
    },
    "anthropic.RetryableError": TRANSIENT,
    "openai.WebSocketConnectionClosedError": CONNECTION_LOST,
    "botocore.ClientError": _aws_error,
    "botocore.ConnectionError": _aws_wrapper,
    "botocore.HTTPClientError": _aws_wrapper,
    "botocore.EndpointConnectionError": CONNECT_FAILED,
    "botocore.ConnectTimeoutError": CONNECT_TIMED_OUT,
    "botocore.ReadTimeoutError": READ_TIMED_OUT,
    "botocore.IncompleteReadError": CONNECTION_LOST,
    "botocore.ChecksumError": CONNECTION_LOST,
    "boto3.S3UploadFailedError": wraps(context),
    "boto3.RetriesExceededError": wraps(lambda error: error.last_exception),
    "s3transfer.RetriesExceededError": wraps(lambda error: error.last_exception),
    "grpc.RpcError": _grpc_error,
    "grpc.FutureTimeoutError": TIMED_OUT,
    "grpc.AbortError": CONTROL_FLOW,
}
