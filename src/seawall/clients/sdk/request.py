"""`SdkRequest`: what policies and fallbacks are told about a call of an SDK."""

from collections.abc import Mapping
from typing import Any


class Usage:
    """The state of one attempt, and what it has spent of a token limit, as far as that is known."""

    #: Whether the SDK is still sending the request, or waiting for the start of the reply.
    is_running = True
    #: Whether the whole reply has come, or the attempt has failed.
    has_ended = False
    #: Whether the SDK has raised an error in place of a reply.
    has_failed = False
    #: Whether the caller has got any content of a stream, or a reply that it must read or parse.
    is_delivered = False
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

    __slots__ = (
        *("_claims", "_estimate", "_is_out_of_tokens", "_usages"),
        *("headers", "operation", "params"),
    )

    def __init__(self, operation: str, params: Any, headers: Mapping[str, Any]) -> None:
        self.operation, self.params, self.headers = operation, params, headers
        # The tokens that each attempt reserves, or `None` if the operation uses no tokens.
        self._estimate: int | None = None
        # One for each attempt that has been sent.
        self._usages: list[Usage] = []
        # The attempts that the token limit has counted, each with the reservation that it settled.
        self._claims: dict[Usage, object] = {}
        # Set when a token limit has rejected the call, and a retry must not wait longer for it.
        self._is_out_of_tokens = False

    def __repr__(self) -> str:
        # The parameters and headers hold prompts and credentials.
        return f"<SdkRequest {self.operation}>"


class LlmRequest(SdkRequest):
    """A call of an LLM SDK. `given` is the headers of this call, in the form that the SDK has."""

    __slots__ = ("_client", "_given")

    def __init__(self, operation: str, params: Any, given: Any, client: Any) -> None:
        self.operation, self.params = operation, params
        self._given, self._client = given, client
        self._estimate, self._usages, self._claims = None, [], {}
        self._is_out_of_tokens = False

    @property
    def headers(self) -> Mapping[str, Any]:  # type: ignore[override]
        headers = _Headers(self._given or ())
        headers.client = self._client
        return headers


class _Headers(dict[str, Any]):
    """The headers of one call. A lookup ignores case, and also finds the client's default headers.

    Those are not among the items: they may hold a credential, and a fallback may pass the items on
    to another provider.
    """

    __slots__ = ("client",)
    client: Any

    def __missing__(self, name: str) -> Any:
        wanted = name.lower()
        for headers in (self, self.client._custom_headers):
            for each, value in headers.items():
                if each.lower() == wanted:
                    return value
        raise KeyError(name)

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.get(name) is not None
