"""The parts that the two gRPC server interceptors share: `grpc_sync.py` and `grpc_async.py`.

They let the policies of the HTTP middleware guard a gRPC call. `GrpcHead` presents the call as an
HTTP request. `ServerCall` applies the caller's deadline, reports the outcome to the policies, and
turns a rejection or a timeout into a gRPC status.

A *behaviour* is gRPC's word for the function that serves a method's calls.
"""

import json
import math
from functools import cached_property
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import unquote

import grpc

from seawall.core import classify, deadline
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import DAY, SECOND, nanos
from seawall.core.waits import Steps
from seawall.web.http import RequestHead
from seawall.web.middleware.base import RequestLimits
from seawall.web.middleware.permits import RequestPermits
from seawall.web.middleware.problems import find_problem
from seawall.web.middleware.request import Incoming

# A blocking server reports a call with no deadline as one with a deadline in the far future.
_MAX_SECONDS = 365 * DAY // SECOND
_MAX_PUSHBACK_MS = 2**31 - 1
_CODES: dict[int, Any] = {
    HTTPStatus.TOO_MANY_REQUESTS: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_KINDS = {
    (False, False): "unary_unary",
    (False, True): "unary_stream",
    (True, False): "stream_unary",
    (True, True): "stream_stream",
}


class GrpcHead(RequestHead):
    """The head of a call. Its path is `/package.Service/Method`, and its headers the metadata."""

    def __init__(self, method: str, context: Any) -> None:
        self.method, self.prefix, self.path, self.query = "POST", "", method, ""
        self.raw = {"context": context}

    @cached_property
    def peer(self) -> str | None:  # type: ignore[override]
        scheme, _, address = unquote(self.raw["context"].peer()).partition(":")
        return address if scheme in ("ipv4", "ipv6") else None

    @cached_property
    def headers(self) -> dict[str, str]:
        values: dict[str, list[str]] = {}
        for name, value in self.raw["context"].invocation_metadata() or ():
            text = value.decode("latin-1") if isinstance(value, bytes) else value
            values.setdefault(name, []).append(text)
        return {name: ",".join(each) for name, each in values.items()}


class WatchedContext:
    """The context that a handler gets. It notes the status code, which not every context shows."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self.status_code: Any = None

    # `isinstance` reads this, so that code which tests for gRPC's class keeps working.
    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._context.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_context"), name)

    def set_code(self, code: Any) -> None:
        self.status_code = code
        self._context.set_code(code)

    def abort(self, code: Any, *args: Any, **kwargs: Any) -> Any:
        self.status_code = code
        return self._context.abort(code, *args, **kwargs)

    def abort_with_status(self, status: Any) -> Any:
        self.status_code = status.code
        return self._context.abort_with_status(status)


class Status(NamedTuple):
    """The status with which the interceptor ends a call."""

    code: Any
    details: str
    trailers: tuple[tuple[str, Any], ...]


class ServerCall:
    """The policies' side of one call. Create it on the thread or in the task of the handler.

    The caller's deadline applies to the handler until `release`.
    """

    def __init__(self, limits: RequestLimits, method: str, context: WatchedContext) -> None:
        self._context = context
        self.request = Incoming(GrpcHead(method, context._context), limits._proxies)
        self.plan = limits._plan(self.request)
        self.permits = RequestPermits(self.plan)
        self._deadline: deadline.Deadline | None = None
        if (seconds := context.time_remaining()) is not None and seconds < _MAX_SECONDS:
            self._deadline = deadline.Deadline("gRPC caller", SYSTEM_CLOCK, nanos(max(seconds, 0)))
            deadline.CURRENT.set(self._deadline)

    def release(self, error: BaseException | None) -> Steps[None]:
        """Report how the handler ended. The code that it has set decides, not its error."""
        code, status = self._context.status_code, 200
        if code is not None and not self.permits.is_abandoned:
            status = classify.http_status_of_grpc(getattr(code, "name", ""))
            error = None if status != 200 and isinstance(error, Exception) else error
        if (error is not None or status >= 500) and self._has_caller_left():
            # Report a cancellation, not a failure. Otherwise anyone could open a breaker with short
            # deadlines or cancelled calls.
            error = GeneratorExit()
        if self._deadline is not None:
            self._deadline.deactivate()
        return self.permits.release(status, error)

    def status_for(self, error: BaseException) -> Status | None:
        """Return the status for a rejection or a timeout, or `None` if gRPC must report `error`."""
        if (problem := find_problem(error)) is None:
            return None
        trailers = [*(getattr(self._context, "trailing_metadata", tuple)() or ())]
        # Tell the client when to retry. Otherwise it waits as long as its own backoff says.
        if classify.is_rejection(error) and (wait := classify.requested_wait(error)):
            milliseconds = math.ceil(min(wait * 1000, _MAX_PUSHBACK_MS))
            trailers.append(("grpc-retry-pushback-ms", str(milliseconds)))
        return Status(_CODES[problem.status], json.loads(problem.body)["detail"], tuple(trailers))

    def _has_caller_left(self) -> bool:
        if self._deadline is not None and self._deadline.left() <= 0:
            return True
        return not getattr(self._context, "is_active", lambda: True)()


def behaviour_of(handler: Any) -> Any:
    """Return the function that serves the calls of a method handler."""
    return getattr(handler, _KINDS[handler.request_streaming, handler.response_streaming])


def with_behaviour(handler: Any, behaviour: Any) -> Any:
    """Return a method handler like `handler`, whose calls `behaviour` serves."""
    kind = _KINDS[handler.request_streaming, handler.response_streaming]
    return getattr(grpc, f"{kind}_rpc_method_handler")(
        behaviour, handler.request_deserializer, handler.response_serializer
    )
