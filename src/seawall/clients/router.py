"""Chooses the policies for a request, by its host."""

import re
from collections.abc import Callable, Mapping
from typing import TypeAlias

from seawall import config
from seawall.clients.host_table import HostTable
from seawall.core.errors import ConfigError
from seawall.core.guard import Guard
from seawall.policies.pipeline import Pipeline

# A policy or a pipeline, or the name that policies have in the configuration.
Policies: TypeAlias = Guard | str
Hosts: TypeAlias = Mapping[str, Policies] | Callable[[str], Policies | None]

_PATTERN = re.compile(r"((\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*|\[[0-9a-f:.]+\])(:[1-9][0-9]{0,4})?")
_DEFAULT_PORTS = {"http": 80, "ws": 80, "https": 443, "wss": 443}


class Router:
    """Maps hosts to guards, for one protected client. It holds the arguments of `protect`."""

    def __init__(
        self,
        default: Policies | None,
        hosts: Hosts | None,
        registry: "config.Registry | None",
        pause_up_to: float | None,
    ) -> None:
        #: The most seconds that a `Retry-After` pauses the rate limiters for. `None`: no pause.
        self.pause_up_to = pause_up_to
        self._registry = registry
        self._default = Pipeline() if default is None else self._resolve(default)
        self._listed: dict[str, Guard] = {}
        self._table: HostTable | None = None
        if isinstance(hosts, Mapping):
            self._listed = {_checked(host): self._resolve(each) for host, each in hosts.items()}
        elif callable(hosts) and not isinstance(hosts, Guard):
            self._table = HostTable(lambda host: self._or_default(hosts(host)), registry)
        elif hosts is not None:
            raise ConfigError("hosts must map hosts to policies, or be a function of the host")

    def route(self, scheme: str, host: str, port: int | None) -> tuple[str, Guard]:
        """Return the host's name and its guard. The name has the port, unless that is the default.

        Call `release` with that host when the request has ended.
        """
        host = host.lower().removesuffix(".")
        host = f"[{host}]" if ":" in host else host
        default_port = _DEFAULT_PORTS.get(scheme)
        label = host if port in (None, default_port) else f"{host}:{port}"
        # A URL with no host is left to the client, whose error says what is wrong with it.
        if self._table is not None and host:
            return label, self._table.acquire(label)
        return label, self._look_up(host, port or default_port)

    def release(self, host: str) -> None:
        if self._table is not None:
            self._table.release(host)

    def _look_up(self, host: str, port: int | None) -> Guard:
        """Return the best match. An exact host wins over a wildcard, then an entry with a port."""
        pattern = rest = host
        while self._listed and rest:
            for candidate in (f"{pattern}:{port}", pattern):
                if candidate in self._listed:
                    return self._listed[candidate]
            rest = rest.partition(".")[2]
            pattern = f"*.{rest}"
        return self._default

    def _or_default(self, policies: Policies | None) -> Guard:
        return self._default if policies is None else self._resolve(policies)

    def _resolve(self, policies: Policies) -> Guard:
        return resolve(policies, self._registry)


def resolve(policies: Policies, registry: "config.Registry | None") -> Guard:
    """Return the guard for a policy, a pipeline or a name."""
    if isinstance(policies, str):
        return (registry or config).protect(policies)
    if not isinstance(policies, Guard):
        raise ConfigError(
            f"expected a policy, a pipeline or a name, not a {type(policies).__name__}"
        )
    return policies


def _checked(host: object) -> str:
    if not isinstance(host, str) or not _PATTERN.fullmatch(host.lower()):
        # The entry is not shown, because a URL given by mistake may hold a password.
        raise ConfigError(
            "each key of hosts must be a host in ASCII with no scheme or path, such as "
            "'api.example.com', 'api.example.com:8443', '*.example.com' or '[::1]'"
        )
    return host.lower()
