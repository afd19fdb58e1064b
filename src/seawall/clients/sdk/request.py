"""`SdkRequest`: what policies and fallbacks are told about a call of an SDK."""

from collections.abc import Mapping
from typing import Any


class Usage:
    """What one attempt has spent of a token limit, as far as that is known."""

    __slots__ = ("has_ended", "remaining", "tokens")

    def __init__(self) -> None:
        self.has_ended = False
        #: The tokens that the provider counts for the attempt.
        self.tokens: int | None = None
        #: The tokens that the provider says are left.
        self.remaining: int | None = None


class SdkRequest:
    """One call of an SDK. Fallbacks, and functions given to `keyed_by` and `weighted`, receive it.

    |           | `operation`         | `params`              | `headers`                  |
    |-----------|---------------------|-----------------------|----------------------------|
    | LLM SDKs  | `/chat/completions` | the JSON body, a dict | those given for this call  |
    | boto3     | `PutItem`           | the keyword arguments | none                       |
    | gRPC      | `/shop.Shop/Charge` | the request message   | the metadata               |
    """

    __slots__ = ("_estimate", "_usages", "headers", "operation", "params")

    def __init__(self, operation: str, params: Any, headers: Mapping[str, Any]) -> None:
        self.operation, self.params, self.headers = operation, params, headers
        # The tokens that each attempt reserves, or `None` if the operation uses no tokens.
        self._estimate: int | None = None
        # One for each attempt that has been sent, until the token limit has settled it.
        self._usages: list[Usage] = []

    def __repr__(self) -> str:
        # The parameters and headers hold prompts and credentials.
        return f"<SdkRequest {self.operation}>"
