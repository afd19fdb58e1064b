"""Parses and formats durations. The public API uses seconds; seawall uses integer nanoseconds.

Settings accept a number of seconds, a `timedelta`, or text such as `250ms`, and `to_nanos` converts
any of them. Error messages and logs use `describe`.
"""

import re
from datetime import timedelta
from typing import TypeAlias

DurationLike: TypeAlias = float | timedelta | str

MILLISECOND = 1_000_000
SECOND = 1_000_000_000
DAY = 86_400 * SECOND
# Every platform's timed wait accepts this, and a deadline built from it fits in 64 bits.
MAX_DURATION = 36_500 * DAY

_UNITS = {
    "d": DAY,
    "h": 3600 * SECOND,
    "m": 60 * SECOND,
    "s": SECOND,
    "ms": MILLISECOND,
    "us": 1000,
    "ns": 1,
}
_WITH_UNIT = r"([+-]?[0-9]+)(?:\.([0-9]+))?\s*([a-z]+)"
_MAX_TEXT_LENGTH = 64


def to_nanos(value: object) -> int:
    """Return nanoseconds for seconds, a `timedelta`, or text such as `250ms` or `PT1.5S`.

    Raises `ValueError` for anything else.
    """
    if isinstance(value, timedelta):
        return value // timedelta(microseconds=1) * 1000
    if isinstance(value, str) and len(value) <= _MAX_TEXT_LENGTH:
        return _parse(value.strip().lower())
    # The comparison is also false for NaN.
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e18:
        return nanos(value)
    raise ValueError("not a duration")


def nanos(seconds: float) -> int:
    """Convert a valid number of seconds to nanoseconds."""
    return round(seconds * SECOND)


def describe(duration: int) -> str:
    """Format nanoseconds for a message: `250ms`, `1.5s`, `2m`."""
    if duration and duration % _UNITS["m"] == 0:
        unit = next(unit for unit in "dhm" if duration % _UNITS[unit] == 0)
    else:
        size = abs(duration) or SECOND
        unit = (
            "s" if size >= SECOND else "ms" if size >= MILLISECOND else "us" if size > 999 else "ns"
        )
    return f"{duration / _UNITS[unit]:.3f}".rstrip("0").rstrip(".") + unit


def _parse(text: str) -> int:
    """Return the nanoseconds of a number with a unit, or of an ISO 8601 duration."""
    match = re.fullmatch(_WITH_UNIT, text)
    if match and match[3] in _UNITS:
        whole, fraction, unit = match.groups("")
        return int(whole + fraction) * _UNITS[unit] // int(10 ** len(fraction))
    if not text.lstrip("+-").startswith("p") or not text.endswith(tuple("wdhms")):
        raise ValueError("not a duration")

    import isodate

    try:
        parsed = isodate.parse_duration(text.upper())
    except ArithmeticError:
        raise ValueError("not a duration") from None
    # Years and months have no fixed length; isodate gives them a type of its own.
    return to_nanos(parsed)
