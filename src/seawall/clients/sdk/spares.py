"""`Spare`: the client that `protect(failover=...)` names, and the requests that it can take."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

from seawall.core.errors import ConfigError

#: The paths that only run a model. Every other one reads or changes what a provider has stored.
STATELESS_PATHS = frozenset(
    (
        *("/chat/completions", "/completions", "/embeddings", "/moderations"),
        *("/responses", "/responses/compact", "/responses/input_tokens"),
        *("/images/generations", "/audio/speech"),
        *("/v1/messages", "/v1/messages/count_tokens", "/v1/complete"),
    )
)
# Parameters that use stored state, or ask for some that a later call would look for.
_STATEFUL_PARAMS = (
    *("previous_response_id", "conversation", "background", "store"),
    *("container", "thread", "resumption"),
)
# Fields and types that refer to stored state from anywhere inside a body.
_REFERENCES = ("file_id", "file_ids", "vector_store_ids", "container")
_STORED_TYPES = ("item_reference", "reasoning")
# These hold the application's own data, whose field names mean nothing to the provider.
_OWN_DATA = ("metadata", "parameters", "input_schema", "schema")
# A call can have these among its own headers. They belong to the first client's account.
_ACCOUNT_HEADERS = (
    *("authorization", "proxy-authorization", "cookie", "api-key", "x-api-key"),
    *("openai-organization", "openai-project", "anthropic-workspace-id"),
)


class Spare:
    """The spare `client` of `first`. `models` maps the first's names of models to the spare's."""

    def __init__(self, first: Any, client: Any, models: object, library: Any) -> None:
        is_async = inspect.iscoroutinefunction(first.request)
        if not isinstance(client, library._base_client.BaseClient) or (
            inspect.iscoroutinefunction(client.request) != is_async
        ):
            raise ConfigError(
                f"failover must be {'an async' if is_async else 'a sync'} {library.__name__} "
                f"client, as the first one is, not {type(client).__name__}"
            )
        each = client
        while each is not first and (spare := getattr(protection_of(each), "spare", None)):
            each = spare.client
        if each is first:
            raise ConfigError("a client cannot fail over to itself, or to one that leads back")
        models = {} if models is None else models
        if not isinstance(models, Mapping) or not all(
            isinstance(name, str) for pair in models.items() for name in pair
        ):
            raise ConfigError("failover_models must be a dict from model names to model names")
        self.client, self._models = client, dict(models)

    def options_for(self, options: Any) -> Any:
        """Return the SDK's `options` of a request, changed for the spare.

        They hold nothing of the first client. An SDK adds its URL, credentials, default headers and
        default query only when it sends them.
        """
        options = copy.copy(options)
        if options.headers:
            given = options.headers.items()
            options.headers = {k: v for k, v in given if k.lower() not in _ACCOUNT_HEADERS}
        for field in ("json_data", "extra_json"):
            body = getattr(options, field) or {}
            if (model := self._models.get(body.get("model"))) is not None:
                setattr(options, field, {**body, "model": model})
        return options


def protection_of(client: Any) -> Any:
    """Return the `Protection` of an LLM client, or `None` if it is not protected."""
    return getattr(type(client), "_seawall", None)


def uses_stored_state(params: Mapping[str, Any]) -> bool:
    """Whether a request's body needs something that only the first provider has."""
    # The `prompt` of the Responses API names a stored template. That of a completion is text.
    if any(map(params.get, _STATEFUL_PARAMS)) or isinstance(params.get("prompt"), dict):
        return True
    values: list[Any] = [params]
    for value in values:  # The loop also visits what it appends.
        if isinstance(value, list | tuple):
            values += value
        elif isinstance(value, dict) and value.get("type") != "tool_use":
            if value.get("type") in _STORED_TYPES or any(
                isinstance(value.get(name), str | list) for name in _REFERENCES
            ):
                return True
            values += (each for name, each in value.items() if name not in _OWN_DATA)
    return False
