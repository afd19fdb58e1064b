"""Encodes the arguments, results and errors of jobs and workflow steps, so that they can be stored.

A *payload* is such an argument or result, as JSON. `encode` accepts only values that would be
decoded unchanged. For example, it rejects a tuple, which would come back as a list. Queues and
workflows call it before they store a value, and workers call `describe_error` after a failure.
"""

import json
import math
import traceback
from typing import Any

from seawall.core import classify
from seawall.core.errors import ConfigError, PermanentError

MAX_PAYLOAD_BYTES = 2**20
MAX_DEPTH = 64
#: How the error ends for a type that an annotation would let seawall convert.
USE_PLAIN_JSON = "Use dict, list, str, int, float, bool or None"
USE_ITS_VALUE = "Use its .value"

# `json.dumps` builds this encoder again for each call, which takes longer than a small payload.
# It writes no spaces, keeps non-ASCII text, and leaves cycles and other types to `_check`.
_to_chunks = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, repr, json.encoder.encode_basestring, None, ":", ",", False, False, False
)
decode = json.JSONDecoder().decode


class InvalidPayload(ConfigError, TypeError, PermanentError):
    """An argument or a result cannot be stored as it is, or does not fit the task's signature."""


class StoredValueMismatch(InvalidPayload):
    """A stored value does not fit its type annotation in the current code. It stays stored."""


class _NotSerializable(Exception):
    """Why a value was rejected. `path` collects the keys that lead to it, innermost first."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[object] = []


_TOO_LARGE = "is over the limit of 1 MiB of JSON"


def encode(value: Any, name: str) -> str:
    """Return `value` as JSON.

    Raises `InvalidPayload` if it would not read back unchanged. The message starts with `name`, and
    never quotes a value.
    """
    try:
        _check(value, MAX_DEPTH, MAX_PAYLOAD_BYTES)
        text = "".join(_to_chunks(value, 0))
        if len(text if text.isascii() else text.encode()) > MAX_PAYLOAD_BYTES:
            raise _NotSerializable(_TOO_LARGE)
    except _NotSerializable as error:
        path = error.path[::-1] if error.reason is not _TOO_LARGE else []
        where = "".join(f"[{key!r:.40}]" for key in path[:8])
        raise InvalidPayload(f"{name}{where} {error.reason}") from None
    except UnicodeEncodeError:
        raise InvalidPayload(f"{name} contains text with a lone surrogate") from None
    except ValueError:
        raise InvalidPayload(f"{name} contains an integer that is too long to read back") from None
    return text


def _check(value: Any, depth: int, budget: int) -> int:
    """Check `value`, and return what is left of `budget`, which stops the walk of a huge value."""
    kind = type(value)
    if kind is str:
        budget -= len(value)
    elif kind is list or kind is dict:
        if not depth:
            raise _NotSerializable(f"is nested more than {MAX_DEPTH} deep, or holds itself")
        for key, item in enumerate(value) if kind is list else value.items():
            if kind is dict:
                if type(key) is not str:
                    raise _NotSerializable(
                        f"has a key of type {type(key).__name__}; JSON keys are str"
                    )
                budget -= len(key)
            try:
                budget = _check(item, depth - 1, budget)
            except _NotSerializable as error:
                error.path.append(key)
                raise
    elif kind is float:
        if not math.isfinite(value):
            raise _NotSerializable(f"is {value}, which JSON does not have")
    elif not (kind is int or kind is bool or value is None):
        raise _NotSerializable(
            f"is of type {kind.__name__}, which would not come back from JSON as it is. "
            + _advice(kind)
        )
    if budget <= 0:
        raise _NotSerializable(_TOO_LARGE)
    return budget - 1


def _advice(kind: type) -> str:
    bases = {f"{base.__module__}.{base.__name__}" for base in kind.__mro__}
    if "django.db.models.base.Model" in bases:
        return "Use its pk, and load the row where it is needed"
    if "django.db.models.query.QuerySet" in bases:
        return "Use a list of primary keys"
    if "django.utils.functional.Promise" in bases:
        return "It is lazy: for text, use str(value)"
    if "django.utils.safestring.SafeString" in bases:  # `str(value)` returns the same object.
        return "For plain text, use value[:]"
    if "enum.Enum" in bases:
        return USE_ITS_VALUE
    return USE_PLAIN_JSON


def describe_error(error: BaseException) -> tuple[str, str]:
    """Return an error's summary (type and message) and its traceback, each cut to a bounded size.

    It never raises, whatever the error does when it is read.
    """
    try:
        report = traceback.TracebackException.from_exception(error)
        summary, trace = "".join(report.format_exception_only()), "".join(report.format())
        if isinstance(error, SyntaxError):  # Python would put a line of source before the type.
            summary = _summarize(error)
        elif isinstance(error, BaseExceptionGroup):  # Its own text says nothing of the cause.
            causes = dict.fromkeys(map(_summarize, classify.leaves(error)))
            summary = f"{summary.strip()}: {'; '.join(causes)}"
    except BaseException:
        summary = _summarize(error)
        trace = f"Traceback (most recent call last):\n{_frames(error)}{summary}\n"
    return _storable(summary.strip(), 2000), _storable(trace, 16_000)


def _summarize(error: BaseException) -> str:
    kind = type(error)
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    try:
        return f"{module}{kind.__qualname__}: {error}"
    except BaseException:
        return f"{module}{kind.__qualname__}: <its text cannot be read>"


def _frames(error: BaseException) -> str:
    try:
        return "".join(traceback.format_tb(error.__traceback__))
    except BaseException:
        return ""


def _storable(text: str, max_length: int) -> str:
    """Cut the middle out of a long `text`, and escape the characters that a database rejects."""
    if len(text) > max_length:
        text = f"{text[: max_length // 2]}\n[...]\n{text[-max_length // 2 :]}"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
