"""What the adapters for grpc and grpc.aio have in common."""

import time
from collections.abc import Iterator
from typing import Any

import grpc

from seawall.clients.request import shorter
from seawall.clients.sdk.call import SdkCall
from seawall.clients.sdk.protection import Protection
from seawall.clients.sdk.request import SdkRequest, Usage
from seawall.core.errors import ConfigError
from seawall.policies.hedge.policy import Hedge


def check_no_tokens(protection: Protection) -> None:
    if protection.tokens is not None:
        raise ConfigError(
            "tokens= is for LLM clients, as is budget=. For gRPC, use limiter.weighted(actual=)"
        )


class Method:
    """One method of a stub. `inner` is gRPC's own callable."""

    #: Whether the message of a call is an iterator of requests, which can be sent only once.
    streams_requests = False

    def __init__(self, inner: Any, protection: Protection, name: str) -> None:
        self.inner, self.protection, self.name = inner, protection, name


class GrpcCall(SdkCall):
    """One remote call. `options` are the keywords that the caller has given to the stub."""

    service_error = grpc.RpcError

    def __init__(self, method: Method, message: Any, options: dict[str, Any]) -> None:
        self.inner, self.options = method.inner, options
        self._ends_at: float | None = None
        headers = {}
        if options:
            if isinstance(metadata := options.get("metadata"), Iterator):
                metadata = options["metadata"] = tuple(metadata)  # Each attempt reads it again.
            headers = dict(tuple(metadata or ()))
            if (timeout := options.get("timeout")) is not None:
                # As in gRPC's own retries, the caller's timeout covers all attempts together.
                self._ends_at = time.monotonic() + timeout
        request = SdkRequest(method.name, message, headers)
        files = [message] if method.streams_requests else ()
        SdkCall.__init__(self, method.protection, request, files)

    def send(self, seconds: float | None, usage: Usage) -> Any:
        is_timed = seconds is not None or self._ends_at is not None
        options = self._timed_options(seconds) if is_timed else self.options
        return self.inner(self.request.params, **options)

    def _timed_options(self, seconds: float | None) -> dict[str, Any]:
        return {**self.options, "timeout": self.timeout(seconds)}

    def repeats_unanswered(self) -> bool:
        # Nothing in a call says whether it writes, so the policies must say that it is safe.
        return self.is_hedgeable() or any(retry.settings.idempotent for retry in self.retries())

    def is_hedgeable(self) -> bool:
        return any(isinstance(layer, Hedge) for layer in self.guard.layers())

    def sdk_would_retry(self, error: Exception) -> bool | None:
        return False if self.timeout(None) == 0 else None

    def timeout(self, seconds: float | None) -> float | None:
        """Return gRPC's timeout for an attempt that the policies give `seconds`."""
        own = None if self._ends_at is None else max(self._ends_at - time.monotonic(), 0)
        return own if seconds is None else shorter(own, seconds)
