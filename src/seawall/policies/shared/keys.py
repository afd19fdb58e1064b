"""Turns a policy's key into text that is the same in every process.

A *key* is a value such as a customer id, which has its own state in a rate limiter, a bulkhead or a
circuit breaker. When processes share that policy through a database, they name the key's record by
`digest`. Python's `hash` would not do, because it differs between processes.
"""

from collections.abc import Hashable
from enum import Enum
from hashlib import blake2b

from seawall.core.errors import ConfigError

# The values of these modules are identified by `str(value)`.
_MODULES_ENCODED_AS_TEXT = ("uuid", "ipaddress", "datetime")


def digest(key: Hashable) -> str:
    """Return a hash of 32 characters. Keys are often secrets, so only their hashes are stored."""
    return blake2b(_encode(key).encode(), digest_size=16).hexdigest()


def _encode(key: object) -> str:
    """Return equal text for equal keys. Stored hashes depend on it, so it must never change."""
    if isinstance(key, Enum):
        return _encode(key.value)
    if isinstance(key, str):
        return "s" + key.encode(errors="surrogatepass").hex()
    if isinstance(key, bytes):
        return "b" + key.hex()
    if isinstance(key, int):
        return f"i{key:x}"
    if isinstance(key, tuple):
        return f"({''.join(_encode(each) + ',' for each in key)})"
    if key is None:
        return "n"
    if type(key).__module__ in _MODULES_ENCODED_AS_TEXT:
        return "p" + str(key).encode().hex()
    raise ConfigError(
        f"a key of the type {type(key).__name__} means nothing to other processes. With a store, "
        "a key is text, bytes, a whole number, a UUID, an IP address, a date, or a tuple of those"
    )
