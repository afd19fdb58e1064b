"""The `seawall` logger, and helpers that limit how much it writes.

Log names with `%r`, so that a line break in a name cannot forge a log line. Log an error by its
type, because its text may contain a URL with a password. `log_failure` does that for an error from
a user's callback.

A record also has fields, such as `record.policy`, for JSON formatters and error trackers. They come
from `extra=fields(...)`, from a `Title` among the message's arguments, and from the functions given
to `add_field_source`, in that order of precedence. Their values are names, ids and numbers.
"""

import logging
import time
import traceback
from collections.abc import Callable, Mapping
from threading import RLock
from typing import cast

from seawall.core.fork import register_after_fork

_PERIOD_SECONDS = 60
_MAX_KEYS = 1000
_MAX_FRAMES = 20
_FIELDS = "seawall_fields"

log = logging.getLogger("seawall")
_field_sources: list[Callable[[], Mapping[str, object]]] = []


class Title(str):
    """An object's name in messages. As an argument of a message, it adds `fields` to the record."""

    fields: Mapping[str, object]


def fields(**values: object) -> dict[str, object]:
    """Return the `extra=` that gives a record these attributes. A value of `None` is left out."""
    # Nested, because `logging` raises if the application's record factory has set the same name.
    return {_FIELDS: values}


def add_field_source(source: Callable[[], Mapping[str, object]]) -> None:
    """Add `source()` to the fields of every record. It describes the work that is running."""
    _field_sources.append(source)


def _set_fields(record: logging.LogRecord) -> bool:
    attributes = vars(record)
    titles = [each.fields for each in record.args or () if isinstance(each, Title)]
    for values in (attributes.pop(_FIELDS, {}), *titles, *(each() for each in _field_sources)):
        for name, value in values.items():
            if value is not None:
                attributes.setdefault(name, value)
    return True


log.addFilter(_set_fields)


class Throttle:
    """Allows `per_minute` messages for each key, and counts those that it drops.

    It reads the real clock, because it protects a real terminal or disk.
    """

    def __init__(self, per_minute: int) -> None:
        self._per_minute = per_minute
        self._lock = RLock()
        # For each key: when its minute ends, and the messages so far in that minute.
        self._periods: dict[object, tuple[float, int]] = {}
        register_after_fork(self)

    def admit(self, key: object) -> str | None:
        """Return `None` to drop a message, or else a suffix that says how many were dropped."""
        now = time.monotonic()
        with self._lock:
            if key not in self._periods and len(self._periods) >= _MAX_KEYS:
                self._periods = {k: v for k, v in list(self._periods.items()) if now < v[0]}
                if len(self._periods) >= _MAX_KEYS:
                    key = None  # Keys past the bound share one allowance.
            ends, count = self._periods.get(key, (now, 0))
            if now < ends:
                self._periods[key] = ends, count + 1
                return "" if count < self._per_minute else None
            self._periods[key] = now + _PERIOD_SECONDS, 1
        dropped = count - self._per_minute
        return f" ({dropped} more like this were not logged)" if dropped > 0 else ""

    def after_fork(self) -> None:
        self._lock = RLock()


class _DefaultHandler(logging.Handler):
    """Writes warnings to stderr while the application has no handler that would receive them.

    It does what `logging.lastResort` does, with a prefix and at a bounded rate.
    """

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._throttle = Throttle(per_minute=10)

    def emit(self, record: logging.LogRecord) -> None:
        if logging.lastResort is None or self._has_other_handler():
            return
        if (suffix := self._throttle.admit((record.pathname, record.lineno))) is None:
            return
        try:
            line = f"seawall {record.levelname}: {self.format(record)}{suffix}"
        except Exception:
            self.handleError(record)
        else:
            logging.lastResort.handle(logging.makeLogRecord({"msg": line, "levelno": self.level}))

    def _has_other_handler(self) -> bool:
        logger: logging.Logger | None = log
        while logger is not None:
            if any(handler is not self for handler in logger.handlers):
                return True
            logger = logger.parent if logger.propagate else None
        return False


log.addHandler(_DefaultHandler())


def log_failure(
    error: BaseException,
    message: str,
    *args: object,
    level: int = logging.ERROR,
    throttle: Throttle | None = None,
    extra: Mapping[str, object] | None = None,
) -> None:
    """Log `message % args` with the type of `error` and where it was raised.

    Unlike `log.exception`, it leaves out the error's text, its source lines and the errors chained
    to it. With a `throttle`, each message and type of error is logged at that rate.
    """
    suffix = "" if throttle is None else throttle.admit((message, args, type(error)))
    if suffix is None:
        return
    frames = [
        f'\n  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    details = type(error).__name__, suffix, "".join(frames[-_MAX_FRAMES:])
    given = cast("Mapping[str, object]", (extra or {}).get(_FIELDS, {}))
    extra = fields(**{"error_type": type(error).__name__, **given})
    log.log(level, message + ": %s%s%s", *args, *details, extra=extra, stacklevel=2)
