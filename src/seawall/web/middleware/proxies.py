"""Finds the IP address of a request's client when there are reverse proxies in between.

The middleware needs the address for limits with `key="client"`. The *peer* is the other end of the
TCP connection. Behind a proxy, that is the proxy, and the client's address is in a header such as
`X-Forwarded-For`. Anyone can send that header, so only the parts that *trusted* proxies have added
are believed.
"""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import TypeAlias

from seawall.core.errors import ConfigError
from seawall.core.log import log

Address: TypeAlias = IPv4Address | IPv6Address

# Stands for a peer on a Unix socket, which has no address.
_UNIX = "unix"
_FOR = re.compile(r'(?:^|;)\s*for="?([^";]*)', re.IGNORECASE)


class Proxies:
    """The trusted proxies, and the one header in which each of them adds its client's address."""

    def __init__(self, trusted: str | Iterable[str] | None, header: str) -> None:
        entries = [trusted] if isinstance(trusted, str) else list(trusted or ())
        self._has_warned = False
        self._unix = _UNIX in entries
        try:
            self._networks = [ip_network(str(entry)) for entry in entries if entry != _UNIX]
        except ValueError as error:
            raise ConfigError(
                f"trusted_proxies takes addresses, networks like 10.0.0.0/8, and 'unix': {error}"
            ) from None
        if not isinstance(header, str) or not re.fullmatch(r"[A-Za-z0-9-]+", header):
            raise ConfigError(f"forwarded_header is {header!r}, but must be the name of a header")
        self.header = header.lower()

    def client(self, peer: str | None, forwarded: str | None) -> Address | None:
        """Return the nearest sender that is not a trusted proxy.

        Each proxy appends its own client's address, so the header is read from the right. Reading
        stops at the first untrusted sender, because that sender can forge everything to its left.
        """
        sender = _address(peer or "")
        hops = forwarded.split(",") if forwarded else []
        while hops and self._trusts(sender, peer):
            hop = hops.pop()
            if self.header == "forwarded":
                hop = match[1] if (match := _FOR.search(hop)) else ""
            if (earlier := _address(hop.strip())) is None:
                break
            sender = earlier
        return sender

    def warn_if_unlisted(self, peer: str | None, forwarded: str | None) -> None:
        """Log one warning if the peer looks like a proxy but is not in `trusted_proxies`."""
        if self._has_warned or not forwarded:
            return
        sender = _address(peer or "")
        # Some servers read the header themselves, and report one of its addresses as the peer.
        is_resolved = sender is not None and str(sender) in re.split(r"[\s,]+", forwarded)
        if (sender is None or sender.is_private) and not (
            is_resolved or self._trusts(sender, peer)
        ):
            self._has_warned = True
            log.warning(
                "requests come through %r, which is not in trusted_proxies, so all the clients "
                "behind it count as one",
                _UNIX if sender is None else str(sender),
            )

    def _trusts(self, sender: Address | None, peer: str | None) -> bool:
        if sender is None:
            return self._unix and not peer
        return any(sender in network for network in self._networks)


def _address(text: str) -> Address | None:
    """Parse an IP address, which may have a port. Returns `None` for any other text."""
    if text.startswith("["):
        text = text[1:].partition("]")[0]
    elif text.count(":") == 1:
        text = text.partition(":")[0]
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
