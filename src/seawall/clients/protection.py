"""`seawall.clients.protect`, which finds the adapter for a client and installs it."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Never, TypeVar

from seawall import config
from seawall.clients.router import Hosts, Policies, Router, resolve
from seawall.clients.sdk.protection import Protection
from seawall.clients.sdk.spares import Spare
from seawall.core.durations import DurationLike
from seawall.core.errors import ConfigError
from seawall.core.guard import Guard
from seawall.core.settings import Duration
from seawall.policies.limiter.quota import Quota
from seawall.policies.pipeline import Pipeline

if TYPE_CHECKING:
    from seawall.config import Registry

C = TypeVar("C")
Limiter = Quota | str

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
    *more_policies: Never,
    hosts: Hosts | None = None,
    tokens: Limiter | None = None,
    budget: Limiter | Sequence[Limiter] | None = None,
    failover: object = None,
    failover_models: Mapping[str, str] | None = None,
    registry: "Registry | None" = None,
    pause_limiters_up_to: DurationLike | None = None,
) -> C:
    """Send every call of a client through policies, and return the client to use.

    `client` is an httpx, httpx2, requests, aiohttp, openai, anthropic or boto3 client, or a grpc or
    grpc.aio channel. An SDK's own retries are switched off.

    - `policies` is a policy, a pipeline, or a name in `registry` or in the default registry.

    - `hosts` gives some hosts of an HTTP client policies of their own instead: as a mapping, or as
      a function of the host.

    - `tokens` is a rate limiter, or its name, that matches an LLM provider's limit on tokens.

    - `budget` is one or a list of those, for limits of your own, such as each tenant's. A budget is
      charged only for what the caller gets.

    - `failover` is a second openai or anthropic client. It gets the calls that fail with a
      transient error, or are rejected by anything but a budget. `failover_models` maps the names of
      models to that client's names for them.

    - With `pause_limiters_up_to`, a `Retry-After` on a 429 or 503 pauses the request's rate
      limiters for at most that long.
    """
    if more_policies:
        raise TypeError("protect takes one policy. Combine several with seawall.Pipeline(...)")
    if policies is None and not hosts and tokens is None and budget is None and failover is None:
        raise ConfigError("protect needs policies, hosts, tokens, budget or failover")
    if failover is None and failover_models is not None:
        raise ConfigError("failover_models needs failover=, the client that has those models")
    sdk = _find_adapter(client, _SDKS)
    if failover is not None and (sdk is None or sdk[0] != "for_llm"):
        raise ConfigError("failover= is for openai and anthropic clients. Give others a fallback")
    pause = None
    if pause_limiters_up_to is not None:
        pause = Duration(1).check("pause_limiters_up_to", pause_limiters_up_to)
    if (found := _find_adapter(client, _CLIENTS)) is not None:
        if tokens is not None or budget is not None:
            raise ConfigError(
                "tokens= is for LLM clients, as is budget=. Protect the SDK, not its HTTP client"
            )
        router = Router(policies, hosts, registry, pause)
        import_module(f"seawall.clients.adapters.{found[0]}").install(client, router, found[1])
        vars(client)["_seawall"] = router
        return client
    if sdk is not None:
        adapter, library = sdk
        if hosts is not None:
            raise ConfigError("hosts= is for HTTP clients. An SDK's client calls one service")
        guard = Pipeline() if policies is None else resolve(policies, registry)
        spare = None if failover is None else Spare(client, failover, failover_models, library)
        module = import_module(f"seawall.clients.sdk.{'llm_failover' if spare else adapter}")
        limit, budgets = _token_limit(tokens, registry), _budgets(budget, registry)
        protected: C = module.install(
            client, Protection(guard, limit, pause, budgets, spare), library
        )
        return protected
    given = f"a {type(client).__name__}"
    if isinstance(client, type):
        given = f"the class {client.__name__}. Create a client, and pass that"
    raise TypeError(
        "protect takes an httpx or httpx2 Client or AsyncClient, a requests Session, an aiohttp "
        "ClientSession, an openai, anthropic or boto3 client, or a grpc or grpc.aio channel, not "
        + given
    )


def _token_limit(tokens: object, registry: "Registry | None") -> Pipeline | None:
    expected = "tokens must be one RateLimiter or its configured name. Give other limits as budget="
    return None if tokens is None else Pipeline(_limiter(tokens, registry, expected))


def _budgets(budget: object, registry: "Registry | None") -> Pipeline | None:
    expected = (
        "budget must be a RateLimiter, its configured name, or a list of one or more of those"
    )
    given = budget if isinstance(budget, list | tuple) and budget else [budget]
    return None if budget is None else Pipeline(*(_limiter(it, registry, expected) for it in given))


def _limiter(given: object, registry: "Registry | None", expected: str) -> Guard:
    """Return the rate limiter that `given` is or names. `expected` starts the error message."""
    if isinstance(given, str):
        return (registry or config).protect(given, kinds="rate_limiter")
    if not isinstance(given, Quota):
        raise ConfigError(f"{expected}. It has a value of type {type(given).__name__}")
    if given.permit_spec.actual is not None:
        raise ConfigError("tokens= and budget= read the usage by themselves, so leave actual= out")
    return given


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
