"""`SdkRequest`: what policies and fallbacks are told about a call of an SDK."""

from collections.abc import Mapping
from typing import Any


class Usage:
    """The state of one attempt, and what it has spent of a token limit, as far as that is known."""

    #: Whether the SDK is still sending the request, or waiting for the start of the reply.
    is_running = True
    #: Whether the whole reply has come, or the attempt has failed.
    has_ended = False
    #: The tokens that the provider counts for the attempt.
    tokens: int | None = None
    #: The tokens that the provider says are left.
    remaining: int | None = None


class SdkRequest:
    """One call of an SDK. Fallbacks, and functions given to `keyed_by` and `weighted`, receive it.

    |           | `operation`         | `params`              | `headers`                  |
    |-----------|---------------------|-----------------------|----------------------------|
    | LLM SDKs  | `/chat/completions` | the JSON body, a dict | those given for this call  |
    | boto3     | `PutItem`           | the keyword arguments | none                       |
    | gRPC      | `/shop.Shop/Charge` | the request message   | the metadata               |
    """

    __slots__ = ("_claims", "_estimate", "_usages", "headers", "operation", "params")

    def __init__(self, operation: str, params: Any, headers: Mapping[str, Any]) -> None:
        self.operation, self.params, self.headers = operation, params, headers
        # The tokens that each attempt reserves, or `None` if the operation uses no tokens.
        self._estimate: int | None = None
        # One for each attempt that has been sent.
        self._usages: list[Usage] = []
        # Its keys say which token limit has already counted the usage of which attempt.
        self._claims: dict[tuple[object, Usage], object] = {}

    def __repr__(self) -> str:
        # The parameters and headers hold prompts and credentials.
        return f"<SdkRequest {self.operation}>"
