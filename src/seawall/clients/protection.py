"""`seawall.clients.protect`, which finds the adapter for a client and installs it."""

import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

from seawall import config
from seawall.clients.router import Hosts, Policies, Router, resolve
from seawall.clients.sdk.protection import Protection
from seawall.core.durations import DurationLike
from seawall.core.errors import ConfigError
from seawall.core.guard import Guard
from seawall.core.settings import Duration
from seawall.policies.limiter.quota import Quota
from seawall.policies.pipeline import Pipeline

if TYPE_CHECKING:
    from seawall.config import Registry

C = TypeVar("C")
Tokens = Quota | str | Sequence[Quota | str]

# The library, its client class, and the adapter for it.
_CLIENTS = (
    ("httpx", "Client", "for_httpx"),
    ("httpx", "AsyncClient", "for_httpx"),
    ("httpx2", "Client", "for_httpx"),
    ("httpx2", "AsyncClient", "for_httpx"),
    ("requests", "Session", "for_requests"),
    ("aiohttp", "ClientSession", "for_aiohttp"),
)
# The same for SDKs. Their Azure, Bedrock and Vertex clients share only these base classes.
_SDKS = (
    ("openai._base_client", "BaseClient", "for_llm"),
    ("anthropic._base_client", "BaseClient", "for_llm"),
    ("botocore.client", "BaseClient", "for_boto3"),
    ("grpc", "Channel", "for_grpc"),
    ("grpc.aio", "Channel", "for_grpc_aio"),
)


def protect(
    client: C,
    policies: Policies | None = None,
    /,
    *,
    hosts: Hosts | None = None,
    tokens: Tokens | None = None,
    registry: "Registry | None" = None,
    pause_limiters_up_to: DurationLike | None = None,
) -> C:
    """Send every call of a client through policies, and return the client to use.

    `client` is an httpx, httpx2, requests, aiohttp, openai, anthropic or boto3 client, or a grpc or
    grpc.aio channel. An SDK's own retries are switched off.

    - `policies` is a policy, a pipeline, or a name in `registry` or in the default registry.

    - `hosts` gives some hosts of an HTTP client policies of their own instead: as a mapping, or as
      a function of the host.

    - `tokens` is a rate limiter, or its name, that counts the tokens of an LLM client. In a list of
      them, the first must match the provider's limit, and the others are budgets of your own.

    - With `pause_limiters_up_to`, a `Retry-After` on a 429 or 503 pauses the request's rate
      limiters for at most that long.
    """
    if policies is None and not hosts and tokens is None:
        raise ConfigError("protect needs policies, hosts or tokens")
    pause = None
    if pause_limiters_up_to is not None:
        pause = Duration(1).check("pause_limiters_up_to", pause_limiters_up_to)
    if (found := _find_adapter(client, _CLIENTS)) is not None:
        if tokens is not None:
            raise ConfigError("tokens= is for LLM clients. Protect the SDK, not its HTTP client")
        router = Router(policies, hosts, registry, pause)
        import_module(f"seawall.clients.adapters.{found[0]}").install(client, router, found[1])
        vars(client)["_seawall"] = router
        return client
    if (found := _find_adapter(client, _SDKS)) is not None:
        if hosts is not None:
            raise ConfigError("hosts= is for HTTP clients. An SDK's client calls one service")
        guard = Pipeline() if policies is None else resolve(policies, registry)
        install = import_module(f"seawall.clients.sdk.{found[0]}").install
        limiters = None if tokens is None else _token_limiters(tokens, registry)
        protected: C = install(client, Protection(guard, limiters, pause), found[1])
        return protected
    given = f"a {type(client).__name__}"
    if isinstance(client, type):
        given = f"the class {client.__name__}. Create a client, and pass that"
    raise TypeError(
        "protect takes an httpx or httpx2 Client or AsyncClient, a requests Session, an aiohttp "
        "ClientSession, an openai, anthropic or boto3 client, or a grpc or grpc.aio channel, not "
        + given
    )


def _token_limiters(tokens: object, registry: "Registry | None") -> Pipeline:
    """Return the rate limiters that `tokens=` gives or names."""
    limiters: list[Guard] = []
    for each in tokens if isinstance(tokens, list | tuple) and tokens else [tokens]:
        if isinstance(each, str):
            limiters.append((registry or config).protect(each, kinds="rate_limiter"))
        elif not isinstance(each, Quota):
            raise ConfigError(
                "tokens must be a RateLimiter, its configured name, or a list of one or more of "
                f"those. It has a value of type {type(each).__name__}"
            )
        elif each.permit_spec.actual is not None:
            raise ConfigError("tokens= reads the usage by itself, so leave actual= out")
        else:
            limiters.append(each)
    return Pipeline(*limiters)


def _find_adapter(
    client: object, table: Iterable[tuple[str, str, str]]
) -> tuple[str, ModuleType] | None:
    """Return the adapter for `client` and its library. Raises if it is protected already."""
    for name, class_name, adapter in table:
        module = sys.modules.get(name)
        if module is not None and isinstance(client, getattr(module, class_name)):
            if "_seawall" in vars(client) or hasattr(type(client), "_seawall"):
                raise ConfigError("this client is protected already. Put all policies in one call")
            return adapter, sys.modules[name.partition(".")[0]]
    return None
