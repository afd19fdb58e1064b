"""Reads how long a dependency has asked its caller to wait, as in a `Retry-After` header.

Retries, rate limiters and HTTP clients use the answer, mostly through `requested_wait` in
`predicates.py`. Results are in seconds, and `now` is always Unix time.
"""

import math
import re
from datetime import UTC, datetime, timedelta
from typing import Any

from seawall.core.durations import SECOND, to_nanos

_MAX_DATE_LENGTH = 64
_MAX_SECONDS = 1e18
_NUMBER = r"[0-9]+(\.[0-9]+)?"
_MILLISECOND_HEADERS = ("retry-after-ms", "x-amz-retry-after")


def wait_in_error(error: Any, now: float) -> float | None:
    """The seconds that one error asks for: in an attribute, in headers or in gRPC's trailers."""
    if (wait := seconds_asked(getattr(error, "retry_after", None), now)) is not None:
        return wait
    if hasattr(error, "trailing_metadata"):
        for name, value in error.trailing_metadata() or ():
            if name == "grpc-retry-pushback-ms":
                # gRPC defines a negative or unreadable pushback as "do not retry".
                wait = _milliseconds(value)
                return math.inf if wait is None else wait
        return None
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    else:
        headers = getattr(error if response is None else response, "headers", None)
    return wait_in_headers(headers, now) if headers else None


def wait_in_headers(headers: Any, now: float) -> float | None:
    """The seconds that a response's headers ask for.

    A date is counted from the response's own `Date`, so the two clocks need not agree.
    """
    values = {name.lower(): value for name, value in headers.items()}
    for name in _MILLISECOND_HEADERS:
        if name in values and (wait := _milliseconds(values[name])) is not None:
            return wait
    date = str(values.get("date", ""))
    sent_at = seconds_asked(date, 0) if date.endswith("GMT") else None
    return seconds_asked(values.get("retry-after"), sent_at or now)


def seconds_asked(value: object, now: float) -> float | None:
    """The seconds in a number, `timedelta`, `datetime` or `Retry-After` header. Never negative.

    `now` is in seconds since the epoch. The value comes from another machine, so what cannot be
    read gives `None` rather than an error, and what is too large for a float gives infinity.
    """
    if value is None:
        return None
    if type(value) is float and 0 <= value < _MAX_SECONDS:
        return value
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
        return float(value) if value < _MAX_SECONDS else math.inf
    return None


def _milliseconds(text: object) -> float | None:
    number = re.fullmatch(_NUMBER, str(text).strip())
    return None if number is None else float(number[0]) / 1000


def _read_text(text: str) -> float | datetime | None:
    """Parse a header's value: seconds, an HTTP date, or a duration such as `1.5s`."""
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if len(text) > _MAX_DATE_LENGTH:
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
