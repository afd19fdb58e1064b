"""`Policy`: the base class of `Retry`, `CircuitBreaker` and every other named policy.

It combines `Guard`, which wraps calls, with `Emitter`, which has the name, clock, lock and
listeners. It adds validated settings, which `update` can change while calls are running.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from seawall.core.clock import Clock
from seawall.core.events import Emitter
from seawall.core.guard import Guard
from seawall.core.settings import Integer, Settings, Tags, setting
from seawall.core.unlisted import UnlistedPolicies


@dataclass(frozen=True, kw_only=True, slots=True)
class PolicySettings(Settings):
    """The settings that every policy has. Subclass it, and declare each field with `setting`."""

    event_consumer_buffer_size: int = setting(
        100, Integer(1, 100_000), "How many recent events the actuator keeps."
    )
    tags: tuple[tuple[str, str], ...] = setting((), Tags(), "Extra labels on exported metrics.")


S = TypeVar("S", bound=PolicySettings)


class Policy(Emitter, Guard, Generic[S]):
    """The base of every policy. Combine it with `Gate` or `Interceptor` to write your own.

    A subclass sets `kind`, its name in snake case such as `circuit_breaker`, and `settings_type`,
    its subclass of `PolicySettings`. Its constructor passes the settings on to be validated.
    """

    __slots__ = ("chain_refs", "current_settings")

    settings_type: ClassVar[type[Any]]

    def __init__(self, name: str, clock: Clock | None, settings: Mapping[str, Any]) -> None:
        super().__init__(name, clock)
        self.chain_refs = {}
        # What `settings` returns, for hot paths. Only `update` may assign it.
        # Not `title`, which would keep 600 bytes that most policies never need.
        self.current_settings: S = self.settings_type.build(self._new_title(), settings)
        UnlistedPolicies.current.add(self)

    @property
    def settings(self) -> S:
        """A frozen snapshot of the settings. Durations are seconds."""
        return self.current_settings

    @property
    def log_fields(self) -> dict[str, object]:
        return {"policy": self.name, "policy_kind": self.kind}

    @property
    def metrics(self) -> Any:
        """A frozen snapshot of the policy's counters and gauges."""
        raise NotImplementedError

    def update(self, **settings: Any) -> None:
        """Change settings and keep state. If any value is invalid, nothing changes."""
        with self.lock:
            before = self.current_settings
            self.current_settings = before.build(self.title, settings, base=before)
            if self.current_settings != before:
                self.on_settings_changed(before)
                self.refresh_fast_path()

    def on_settings_changed(self, before: S) -> None:
        """Apply new settings to the policy's state. It runs under the lock, so it must not wait."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"
