"""Reads how long a dependency has asked its caller to stay away."""

import math
import re
from datetime import UTC, datetime, timedelta

from seawall.core.durations import SECOND, to_nanos

_LONGEST_DATE = 64


def seconds_asked(value: object, now: float) -> float | None:
    """The seconds in a number, `timedelta`, `datetime` or `Retry-After` header. Never negative.

    `now` is in seconds since the epoch. The value comes from another machine, so what cannot be
    read gives `None` rather than an error, and what is too large for a float gives infinity.
    """
    if isinstance(value, bytes):
        value = value.decode("latin-1")
    if isinstance(value, str):
        value = _read_text(value.strip())
    if isinstance(value, datetime):
        # HTTP dates are in GMT, even in the one form that does not say so.
        return max(value.replace(tzinfo=value.tzinfo or UTC).timestamp() - now, 0.0)
    if isinstance(value, timedelta):
        value = value.total_seconds()
    # The comparison is also false for NaN.
    if isinstance(value, int | float) and not isinstance(value, bool) and value >= 0:
        return float(value) if value < 1e18 else math.inf
    return None


def _read_text(text: str) -> float | datetime | None:
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return float(text)
    if len(text) > _LONGEST_DATE:
        return None

    from email.utils import parsedate_to_datetime

    try:
        return parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        pass
    try:
        return to_nanos(text) / SECOND
    except ValueError:
        return None
