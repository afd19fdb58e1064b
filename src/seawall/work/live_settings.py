"""Lets a configuration file override the settings that code gives to queues and workflows.

`seawall.config` calls `check` and then `publish`, with a function that returns the overrides for a
name. The overrides apply to the queues and workflows that exist, and to those that are created
later. A running worker reads `version` regularly, and applies the new settings when it has risen.
"""

import gc
from collections.abc import Callable, Mapping
from threading import RLock
from typing import Any, Generic, TypeAlias, TypeVar
from weakref import WeakSet

from seawall.core.copies import SharedByCopies
from seawall.core.errors import ConfigError
from seawall.core.events import Emitter
from seawall.core.fork import call_after_fork
from seawall.core.log import log
from seawall.core.settings import Settings
from seawall.stores.sql import SqlStore
from seawall.work.queues.permits import QueuePermits

S = TypeVar("S", bound=Settings)

#: Takes a kind, `queue` or `workflow`, and a name. Raises `ConfigError` if their entry is broken.
Overrides: TypeAlias = Callable[[str, str], Mapping[str, Any]]

#: Rises whenever the settings of a queue or a workflow have changed.
version = 0
_overrides: Overrides | None = None
_followers: "WeakSet[Configurable[Any]]" = WeakSet()
_lock = RLock()


class Configurable(SharedByCopies, Emitter, Generic[S]):
    """The base class of queues and workflows. `settings` is the code's settings plus overrides."""

    settings: S
    store: SqlStore
    _permits: QueuePermits | None = None

    @property
    def permits(self) -> QueuePermits | None:
        """The permits of the `rate_limiter` setting, or `None` if there is no rate limit.

        Only a worker reads this, because creating the permits starts to use the database.
        """
        if (limiter := getattr(self.settings, "rate_limiter", None)) is None:
            self._permits = None
        elif self._permits is None or self._permits.limiter is not limiter:
            self._permits = QueuePermits(limiter, self.store)
        return self._permits

    def follow_configuration(self, in_code: S) -> None:
        """Set `settings`. Call it last in the constructor, because a reload may come at once."""
        self._settings_in_code = self.settings = in_code
        with _lock:
            self._use(self._overridden(_overrides))
            _followers.add(self)

    def on_settings_changed(self) -> None:
        """Update whatever was computed from the settings."""

    def _overridden(self, overrides: Overrides | None) -> S:
        values = {} if overrides is None else overrides(self.kind, self.name)
        return self._settings_in_code.build(self.title, values, base=self._settings_in_code)

    def _use(self, settings: S) -> None:
        global version
        if settings != self.settings:
            self.settings = settings
            self.on_settings_changed()
            version += 1


def check(overrides: Overrides) -> None:
    """Raise `ConfigError` if `overrides` are invalid for a queue or a workflow that exists."""
    if _errors(overrides):
        gc.collect()  # An unreachable queue must not count.
        if errors := _errors(overrides):
            raise ConfigError("\n".join(errors))


def _errors(overrides: Overrides) -> list[str]:
    errors = set()
    with _lock:
        for follower in list(_followers):
            try:
                follower._overridden(overrides)
            except ConfigError as error:
                errors.add(str(error))
    return sorted(errors)


def publish(overrides: Overrides | None, instead_of: Overrides | None = None) -> None:
    """Apply `overrides` to every queue and workflow.

    With `instead_of`, do so only if that is the function that was published last.
    """
    global _overrides
    with _lock:
        if instead_of is not None and instead_of is not _overrides:
            return
        _overrides = overrides
        for follower in list(_followers):
            try:
                follower._use(follower._overridden(overrides))
            except ConfigError as error:  # It was created after the `check`.
                log.error("a configuration was not applied: %s", error)


@call_after_fork
def _reset_lock() -> None:
    global _lock
    _lock = RLock()
