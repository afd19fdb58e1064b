"""A limiter's key as every process spells it."""

from collections.abc import Hashable
from enum import Enum
from hashlib import blake2b

from seawall.core.errors import ConfigError

# Modules whose values are told apart by their text.
_PRINTABLE = ("uuid", "ipaddress", "datetime")


def digest(key: Hashable) -> str:
    """32 characters, whatever the key's length. Keys are often secrets, so none is stored."""
    return blake2b(_spelled(key).encode(), digest_size=16).hexdigest()


def _spelled(key: object) -> str:
    """Equal keys give equal text. The spelling is stored, so it never changes."""
    if isinstance(key, Enum):
        return _spelled(key.value)
    if isinstance(key, str):
        return "s" + key.encode(errors="surrogatepass").hex()
    if isinstance(key, bytes):
        return "b" + key.hex()
    if isinstance(key, int):
        return f"i{key:x}"
    if isinstance(key, tuple):
        return f"({''.join(_spelled(each) + ',' for each in key)})"
    if key is None:
        return "n"
    if type(key).__module__ in _PRINTABLE:
        return "p" + str(key).encode().hex()
    raise ConfigError(
        f"a key of the type {type(key).__name__} means nothing to other processes. With a store, "
        "a key is text, bytes, a whole number, a UUID, an IP address, a date, or a tuple of those"
    )
