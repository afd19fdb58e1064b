"""Errors that say what to write in place of Celery's most common methods and task settings."""

from collections.abc import Iterable
from typing import Any

from seawall.core.errors import ConfigError

_RETRY = "use retry=seawall.Retry(...)"
_SETTINGS = {
    "acks_late": "leave it out: every job runs at least once",
    "autoretry_for": _RETRY,
    "bind": "call seawall.current_job() in the task",
    "default_retry_delay": _RETRY,
    "max_retries": _RETRY,
    "rate_limit": "give the queue a rate_limiter=",
    "retry_backoff": _RETRY,
    "soft_time_limit": "use complete_by=",
    "time_limit": 'use complete_by= with isolation="process"',
}


def reject_celery_settings(task: str, names: Iterable[str]) -> None:
    """Raise `ConfigError` if one of `names` is a setting of a Celery task."""
    for name in names:
        if name in _SETTINGS:
            raise ConfigError(f"task {task!r}: {name} is Celery's. In seawall, {_SETTINGS[name]}")


class CeleryMethod:
    """An attribute that is always missing, and whose `AttributeError` names its `replacement`.

    A `__getattr__` would do the same, but would slow down every other attribute of the class.
    """

    def __init__(self, replacement: str) -> None:
        self._replacement = replacement

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        raise AttributeError(f"{self._name}() is Celery's. In seawall, write {self._replacement}")
