"""Policies for outgoing calls, made with an HTTP client or with an LLM, AWS or gRPC SDK."""

from seawall.clients.errors import BadStatus
from seawall.clients.protection import protect
from seawall.clients.sdk.request import SdkRequest

__all__ = ["BadStatus", "SdkRequest", "protect"]
