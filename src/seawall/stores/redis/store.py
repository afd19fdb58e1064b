"""`RedisStore`: the store that `seawall.connect` returns for a Redis or Valkey URL.

It keeps the state of rate limiters, bulkheads and circuit breakers that processes share. It cannot
keep queues or elections, because Redis can lose writes at a failover. `SharedState`, in
`core/shared_state.py`, documents the operations. Each is one Lua script from this folder, and takes
one round trip.
"""

import functools
import hashlib
import re
import struct
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from seawall.core.audit import AuditEntry, AuditQuery, NewEntry
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.shared_state import (
    LimiterOp,
    LimiterResult,
    LimitSpec,
    Membership,
    PermitClaim,
    PermitGrant,
    RecordSnapshot,
    RecordWrite,
    SharedRecord,
    SharedState,
)
from seawall.stores.base import IncompatibleStore, Store, redacted
from seawall.stores.redis import audit
from seawall.stores.redis.discovery import NotACluster, request
from seawall.stores.redis.pool import NoReply, RedisPool, pack
from seawall.stores.redis.url import exceptions, read_url

# The version of what the keys hold. A release that changes their format increases it.
VERSION = 2
# The earlier versions, whose keys this release reads as they are.
_OLDER_VERSIONS = (b"1",)
_VERSION_TTL = b"%d" % (30 * 86_400)
# As the text seen, this makes compare_and_swap.lua write whatever is there.
_ANY_TEXT = b"\0"
# Where an error begins to quote the command, which may be AUTH and its password.
_QUOTED_COMMAND = re.compile(" script: |, with args")


def _source(name: str) -> bytes:
    folder = resources.files(__package__)
    return (folder / "prelude.lua").read_bytes() + (folder / f"{name}.lua").read_bytes()


SCRIPTS = {
    name: _source(name)
    for name in (
        *("heartbeat", "count", "semaphore", "limiter", "read", "compare_and_swap"),
        *("audit_add", "audit_read"),
    )
}
PING = (resources.files(__package__) / "ping.lua").read_bytes()

_pack_claim = struct.Struct("<5d").pack
_pack_op = struct.Struct("<8d").pack
_unpack_result = struct.Struct("<5q").unpack


class RedisStore(Store, SharedState):
    """Redis 6 or newer, or Valkey.

    Every key starts with `seawall:{namespace}:` and expires. The braces keep a namespace in one
    slot of a cluster. Failovers of a cluster or by Sentinel are followed.
    """

    engine = "redis"

    def __init__(self, url: str, namespace: str) -> None:
        super().__init__(redacted(url), namespace)
        self._prefix = f"seawall:{{{namespace}}}:"
        self._scripts = {**SCRIPTS, "ping": PING}
        self._digests = {
            name: hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()
            for name, source in self._scripts.items()
        }
        # Most ops equal the last one, and packing an op costs a twentieth of its round trip.
        self._limiter_command = functools.lru_cache(256)(self._pack_limiter_op)
        self._pool = RedisPool(read_url(url), self._handshake, self.thread_pool.submit)

    @property
    def shared(self) -> SharedState:
        """For seawall's features: the state of shared policies."""
        return self

    def close(self) -> None:
        self.before_close()
        self._pool.close()
        self.thread_pool.stop_idle_threads()

    def apply_limiter_ops(
        self, spec: LimitSpec, ops: Sequence[LimiterOp], timeout: int
    ) -> list[LimiterResult]:
        commands = [self._limiter_command(spec, op) for op in ops]
        replies = self._exchange(commands, timeout, all(op.is_repeatable for op in ops))
        return [LimiterResult(*_unpack_result(reply)) for reply in replies]

    def reserve_at_once(self, spec: LimitSpec, op: LimiterOp, timeout: int) -> LimiterResult | None:
        try:
            reply = self._pool.exchange_if_connected(self._limiter_command(spec, op), timeout)
        except exceptions.TimeoutError:
            raise self.timeout_error(timeout) from None
        except exceptions.RedisError:
            # The caller retries on a new connection. At worst the permits are counted twice.
            return None
        if reply is None:
            return None
        self.answered_at = SYSTEM_CLOCK.now()
        return LimiterResult(*_unpack_result(reply))

    def count_keys(self, limiter: str, timeout: int) -> int:
        return int(self._run("count", [f"keys:{limiter}"], [], timeout))

    def lease_permits(self, claim: PermitClaim, timeout: int) -> PermitGrant:
        arguments = [claim.holder.encode(), _pack_claim(*claim[2:])]
        return PermitGrant(*self._run("semaphore", [f"bulkhead:{claim.name}"], arguments, timeout))

    def heartbeat(
        self, groups: Sequence[tuple[str, str]], lease: int, timeout: int
    ) -> list[Membership]:
        keys = [f"members:{group}" for group, _ in groups]
        arguments = [b"%d" % lease, *(member.encode() for _, member in groups)]
        return [Membership(*each) for each in self._run("heartbeat", keys, arguments, timeout)]

    def read(self, collection: str, names: Sequence[str] | None, timeout: int) -> RecordSnapshot:
        now, found = self._run(
            "read", _collection_keys(collection), [n.encode() for n in names or ()], timeout
        )
        return RecordSnapshot(
            now, {name.decode(): SharedRecord(text.decode(), at) for name, text, at in found}
        )

    def compare_and_swap(
        self,
        collection: str,
        seen: RecordSnapshot,
        records: Mapping[str, SharedRecord],
        timeout: int,
    ) -> set[str]:
        arguments = [word for each in records.items() for word in _swap_arguments(seen, *each)]
        # Run twice, a conditional write would take its own first run for another process's.
        repeatable = all(text_seen == _ANY_TEXT for text_seen in arguments[1::4])
        command = self._command("compare_and_swap", _collection_keys(collection), arguments)
        return {name.decode() for name in self._exchange([command], timeout, repeatable)[0]}

    def add_audit(self, entry: NewEntry, write: RecordWrite | None, timeout: int) -> bool:
        keys, arguments = audit.to_add(entry)
        if write is not None:
            keys += _collection_keys(write.collection)
            arguments += _swap_arguments(write.seen, write.name, write.record)
        command = self._command("audit_add", keys, arguments)
        return bool(self._exchange([command], timeout, repeatable=False)[0])

    def read_audit(self, query: AuditQuery, timeout: int) -> list[AuditEntry]:
        return audit.read(query, lambda given: self._run("audit_read", [audit.KEY], given, timeout))

    def send_ping(self, timeout: int) -> None:
        self._run("ping", ["ping", "ping:hash", "ping:set"], [], timeout)

    def _pack_limiter_op(self, spec: LimitSpec, op: LimiterOp) -> bytes:
        name, key, numbers = spec.name, op.key, _pack_op(*spec[1:], *op[1:])
        keys = (f"key:{name}:{key}", f"keys:{name}") if key else (f"limiter:{name}",)
        return self._command("limiter", keys, (numbers,))

    def _run(
        self, script: str, keys: Sequence[str], arguments: Sequence[bytes], timeout: int
    ) -> Any:
        command = self._command(script, keys, arguments)
        return self._exchange([command], timeout)[0]

    def _command(self, script: str, keys: Sequence[str], arguments: Sequence[bytes]) -> bytes:
        digest = self._digests[script]
        return pack(b"EVALSHA", digest, b"%d" % len(keys), *map(self._key, keys), *arguments)

    def _key(self, name: str) -> bytes:
        return (self._prefix + name).encode()

    def _exchange(
        self, commands: Sequence[bytes], timeout: int, repeatable: bool = True
    ) -> list[Any]:
        """Send `commands`. If they are `repeatable`, send them again after a lost connection."""
        try:
            replies = self._pool.exchange(commands, timeout, repeatable)
        except NotACluster as error:
            raise IncompatibleStore(
                f"the URL {self.description} names a cluster, but {error} is not part of one, or "
                "does not allow CLUSTER SLOTS. For sentinels, write redis+sentinel://"
            ) from None
        except NoReply:
            raise self.timeout_error(timeout) from None
        except exceptions.InvalidResponse:
            raise IncompatibleStore(f"{self.description} does not speak Redis's protocol") from None
        except (exceptions.RedisError, OSError) as error:
            raise self.unavailable_error(_QUOTED_COMMAND.split(str(error))[0]) from None
        self.answered_at = SYSTEM_CLOCK.now()
        return replies

    def _handshake(self, connection: Any) -> None:
        """Check the version of the keys on a new connection, and load the scripts."""
        key = self._key("version")
        version = request(connection, "GET", key)
        self.answered_at = SYSTEM_CLOCK.now()
        if version not in (None, *_OLDER_VERSIONS, b"%d" % VERSION):
            raise IncompatibleStore(
                f"the store {self.description} was written by a newer release of seawall: its keys "
                f"have version {version.decode(errors='replace')!r:.20}, and this release knows up "
                f"to {VERSION}. Nothing was changed. Upgrade seawall"
            )
        commands = [pack(b"SCRIPT", b"LOAD", source) for source in self._scripts.values()]
        condition = b"XX" if version in _OLDER_VERSIONS else b"NX"
        commands.append(pack(b"SET", key, b"%d" % VERSION, condition, b"EX", _VERSION_TTL))
        connection.send_packed_command([b"".join(commands)])
        for _ in commands:
            connection.read_response()


def _collection_keys(collection: str) -> tuple[str, str]:
    return f"board:{collection}", f"expiries:{collection}"


def _swap_arguments(seen: RecordSnapshot, name: str, record: SharedRecord) -> list[bytes]:
    old = seen.records.get(name)
    words = (name, "" if old is None else old.text, record.text, str(record.expires))
    return [word.encode() for word in words]
