"""What the adapters for grpc and grpc.aio have in common."""

import time
from collections.abc import Iterable
from typing import Any

import grpc

from seawall.clients.request import shorter
from seawall.clients.sdk.call import SdkCall
from seawall.clients.sdk.protection import Protection
from seawall.clients.sdk.request import SdkRequest
from seawall.clients.sdk.streams import StreamState
from seawall.core.errors import ConfigError
from seawall.policies.hedge.policy import Hedge


def check_no_tokens(protection: Protection) -> None:
    if protection.tokens is not None:
        raise ConfigError("tokens= is for LLM clients. For gRPC, use limiter.weighted(actual=)")


class GrpcCall(SdkCall):
    """One remote call. If it `streams_requests`, `message` is their iterator, and is sent once."""

    service_error = grpc.RpcError

    def __init__(
        self,
        protection: Protection,
        method: str,
        message: Any,
        timeout: float | None,
        metadata: Iterable[tuple[str, Any]] | None,
        streams_requests: bool,
    ) -> None:
        request = SdkRequest(method, message, dict(tuple(metadata)) if metadata else {})
        super().__init__(protection, request, [message] if streams_requests else ())
        self.stream_state = StreamState()
        # As in gRPC's own retries, the caller's timeout covers all attempts together.
        self._ends_at = None if timeout is None else time.monotonic() + timeout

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
