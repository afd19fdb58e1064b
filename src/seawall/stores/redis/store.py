"""A Redis or Valkey server as a store. Each operation is one Lua script, in one round trip."""

import functools
import hashlib
import re
import struct
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.sharing import (
    Claim,
    Grant,
    Order,
    Receipt,
    Record,
    SharedState,
    Snapshot,
    Standing,
    Tariff,
    Verb,
)
from seawall.stores.base import DEFAULT_NAMESPACE, IncompatibleStore, Store
from seawall.stores.connecting import redacted
from seawall.stores.redis.wire import Wire, exceptions, pack

# The version of what the keys hold. A release that changes any of it counts up, and writes that.
VERSION = 1
_VERSION_IS_KEPT = b"%d" % (30 * 86_400)
# Where an error begins to quote the command, which may be AUTH and its password.
_QUOTATION = re.compile(" script: |, with args")


def _source(name: str) -> bytes:
    folder = resources.files(__package__)
    return (folder / "prelude.lua").read_bytes() + (folder / f"{name}.lua").read_bytes()


SCRIPTS = {name: _source(name) for name in ("attend", "count", "hold", "meter", "read", "swap")}

_pack_order = struct.Struct("<7d").pack
_pack_claim = struct.Struct("<5d").pack
_unpack_receipt = struct.Struct("<4q").unpack


class RedisStore(Store, SharedState):
    """Redis 6 or newer, or Valkey.

    Every key starts with `seawall:{namespace}:` and expires. The braces keep a namespace in one
    slot of a cluster, whose redirections are followed.
    """

    engine = "redis"

    def __init__(self, url: str, namespace: str = DEFAULT_NAMESPACE) -> None:
        super().__init__(redacted(url), namespace)
        self._prefix = f"seawall:{{{namespace}}}:"
        self._digests = {
            name: hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()
            for name, source in SCRIPTS.items()
        }
        # Most orders are the same as the last, and packing one costs a twentieth of its trip.
        self._packed = functools.lru_cache(256)(self._order)
        self._wire = Wire(url, self._greet)

    @property
    def shared(self) -> SharedState:
        """For seawall's features: the state of shared policies."""
        return self

    def close(self) -> None:
        self.closing()
        self._wire.close()

    def meter(self, tariff: Tariff, orders: Sequence[Order], timeout: int) -> list[Receipt]:
        commands = [self._packed(tariff, order) for order in orders]
        replies = self._exchange(commands, timeout, all(o.verb is not Verb.REFUND for o in orders))
        return [Receipt(*_unpack_receipt(reply)) for reply in replies]

    def book_at_once(self, tariff: Tariff, order: Order, timeout: int) -> Receipt | None:
        try:
            reply = self._wire.exchange_if_connected(self._packed(tariff, order), timeout)
        except exceptions.TimeoutError:
            raise self._timed_out(timeout) from None
        except exceptions.RedisError:
            # A new connection may mend it. At worst the permits are counted twice, which is safe.
            return None
        if reply is None:
            return None
        self.answered_at = SYSTEM_CLOCK.now()
        return Receipt(*_unpack_receipt(reply))

    def count_keys(self, limiter: str, timeout: int) -> int:
        return int(self._run("count", [f"keys:{limiter}"], [], timeout))

    def hold(self, claim: Claim, timeout: int) -> Grant:
        arguments = [claim.holder.encode(), _pack_claim(*claim[2:])]
        return Grant(*self._run("hold", [f"bulkhead:{claim.name}"], arguments, timeout))

    def attend(self, groups: Sequence[tuple[str, str]], lease: int, timeout: int) -> list[Standing]:
        keys = [f"members:{group}" for group, _ in groups]
        arguments = [b"%d" % lease, *(member.encode() for _, member in groups)]
        return [Standing(*each) for each in self._run("attend", keys, arguments, timeout)]

    def read(self, board: str, names: Sequence[str] | None, timeout: int) -> Snapshot:
        now, found = self._run("read", _board(board), [n.encode() for n in names or ()], timeout)
        return Snapshot(now, {name.decode(): Record(text.decode(), at) for name, text, at in found})

    def swap(
        self, board: str, seen: Snapshot, records: Mapping[str, Record], timeout: int
    ) -> set[str]:
        arguments = []
        for name, record in records.items():
            old = seen.records.get(name)
            words = (name, "" if old is None else old.text, record.text, str(record.expires))
            arguments += [word.encode() for word in words]
        return {name.decode() for name in self._run("swap", _board(board), arguments, timeout)}

    def _ping(self, timeout: int) -> None:
        self._exchange([pack(b"SET", self._key("ping"), b"", b"PX", b"1")], timeout)

    def _order(self, tariff: Tariff, order: Order) -> bytes:
        name, kind, limit, period, max_keys = tariff
        key, verb, permits, time = order
        numbers = _pack_order(kind, limit, period, max_keys, verb, permits, time)
        keys = (f"key:{name}:{key}", f"keys:{name}") if key else (f"limiter:{name}",)
        return self._command("meter", keys, (numbers,))

    def _run(
        self, script: str, keys: Sequence[str], arguments: Sequence[bytes], timeout: int
    ) -> Any:
        return self._exchange([self._command(script, keys, arguments)], timeout, script != "swap")[
            0
        ]

    def _command(self, script: str, keys: Sequence[str], arguments: Sequence[bytes]) -> bytes:
        digest = self._digests[script]
        return pack(b"EVALSHA", digest, b"%d" % len(keys), *map(self._key, keys), *arguments)

    def _key(self, name: str) -> bytes:
        return (self._prefix + name).encode()

    def _exchange(
        self, commands: Sequence[bytes], timeout: int, repeatable: bool = True
    ) -> list[Any]:
        """`repeatable` commands do no harm if they run twice, so they outlive a connection."""
        try:
            try:
                replies = self._wire.exchange(commands, timeout)
            except (exceptions.NoScriptError, exceptions.ConnectionError) as error:
                if isinstance(error, exceptions.ConnectionError) and not repeatable:
                    raise
                # The error has closed the connections, and a new one loads the scripts again.
                replies = self._wire.exchange(commands, timeout)
        except exceptions.TimeoutError:
            raise self._timed_out(timeout) from None
        except exceptions.InvalidResponse:
            raise IncompatibleStore(f"{self.description} does not speak Redis's protocol") from None
        except (exceptions.RedisError, OSError) as error:
            raise self._unavailable(_QUOTATION.split(str(error))[0]) from None
        self.answered_at = SYSTEM_CLOCK.now()
        return replies

    def _greet(self, connection: Any) -> None:
        key = self._key("version")
        connection.send_command("GET", key)
        version = connection.read_response()
        self.answered_at = SYSTEM_CLOCK.now()
        if version not in (None, b"%d" % VERSION):
            raise IncompatibleStore(
                f"the store {self.description} was written by a newer release of seawall: its keys "
                f"have version {version.decode(errors='replace')!r:.20}, and this release knows up "
                f"to {VERSION}. Nothing was changed. Upgrade seawall"
            )
        commands = [pack(b"SCRIPT", b"LOAD", source) for source in SCRIPTS.values()]
        commands.append(pack(b"SET", key, b"%d" % VERSION, b"NX", b"EX", _VERSION_IS_KEPT))
        connection.send_packed_command([b"".join(commands)])
        for _ in commands:
            connection.read_response()


def _board(board: str) -> tuple[str, str]:
    return f"board:{board}", f"expiries:{board}"
