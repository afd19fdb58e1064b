"""`seawall.clients.protect`, which finds the adapter for a client and installs it."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, TypeVar

from seawall.clients.router import Hosts, Policies, Router
from seawall.core.durations import DurationLike
from seawall.core.errors import ConfigError
from seawall.core.settings import Duration

if TYPE_CHECKING:
    from seawall.config import Registry

C = TypeVar("C")

# The library, its client class, and the adapter for it.
_CLIENTS = (
    ("httpx", "Client", "for_httpx"),
    ("httpx", "AsyncClient", "for_httpx"),
    ("httpx2", "Client", "for_httpx"),
    ("httpx2", "AsyncClient", "for_httpx"),
    ("requests", "Session", "for_requests"),
    ("aiohttp", "ClientSession", "for_aiohttp"),
)


def protect(
    client: C,
    policies: Policies | None = None,
    /,
    *,
    hosts: Hosts | None = None,
    registry: "Registry | None" = None,
    pause_limiters_up_to: DurationLike | None = None,
) -> C:
    """Send every request of an httpx, httpx2, requests or aiohttp client through policies.

    `policies` is a policy, a pipeline, or a name in `registry` or in the default registry. `hosts`
    gives some hosts policies of their own instead: as a mapping, or as a function of the host. With
    `pause_limiters_up_to`, a `Retry-After` on a 429 or 503 pauses the request's rate limiters for
    at most that long. Returns the client itself.
    """
    if policies is None and not hosts:
        raise ConfigError("protect needs policies, hosts or both")
    pause = None
    if pause_limiters_up_to is not None:
        pause = Duration(1).check("pause_limiters_up_to", pause_limiters_up_to)
    for name, class_name, adapter in _CLIENTS:
        library = sys.modules.get(name)
        if library is not None and isinstance(client, getattr(library, class_name)):
            if "_seawall" in vars(client):
                raise ConfigError("this client is protected already. Put all policies in one call")
            router = Router(policies, hosts, registry, pause)
            import_module(f"seawall.clients.adapters.{adapter}").install(client, router, library)
            vars(client)["_seawall"] = router
            return client
    raise TypeError(
        "protect takes an httpx or httpx2 Client or AsyncClient, a requests Session or an aiohttp "
        f"ClientSession, not a {type(client).__name__}"
    )
