"""The settings that apply when a policy has a store.

A circuit breaker, a rate limiter or a bulkhead with `store=` shares its state with other processes,
through a database. The settings classes of those three extend `SharedSettings`.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import TypedDict

from seawall.core.durations import MILLISECOND, SECOND, DurationLike
from seawall.core.policy import PolicySettings
from seawall.core.settings import Choice, Duration, setting

LEASE = Duration(SECOND)


class OnStoreError(StrEnum):
    """What a shared policy does while its store is down.

    `LOCAL` decides in this process, within its share of the limit. `REJECT` rejects every call, and
    `ALLOW` admits every call.
    """

    LOCAL = "local"
    REJECT = "reject"
    ALLOW = "allow"


@dataclass(frozen=True, kw_only=True, slots=True)
class SharedSettings(PolicySettings):
    """The settings of every policy that can take a store."""

    store_timeout: float = setting(
        0.25, Duration(MILLISECOND), "With a store, how long a call waits for the store."
    )
    on_store_error: OnStoreError = setting(
        OnStoreError.LOCAL, Choice(*OnStoreError), "What happens to calls while the store is down."
    )


class SharedKeywords(TypedDict, total=False):
    """The keyword arguments for `SharedSettings`, for type checkers."""

    store_timeout: DurationLike
    on_store_error: OnStoreError | str
