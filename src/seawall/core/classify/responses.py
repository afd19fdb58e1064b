"""Classifies an HTTP response that a call has returned, rather than raised.

Most HTTP clients return a 503 as an ordinary result. Policies use these functions to treat such a
result as a failure.
"""

from seawall.core.classify.classification import NEITHER, Classification, for_status


def response_status(result: object) -> int | None:
    """The status of `result` if it is an HTTP response, of any client. Otherwise `None`."""
    if not type(result).__name__.endswith("Response"):
        return None
    try:
        status = getattr(result, "status_code", None) or getattr(result, "status", None)
    except Exception:
        return None
    return _meaning_of(status).status


def is_transient_status(status: int | None) -> bool:
    """Whether `status` is 408, 425, 429 or 5xx."""
    return _meaning_of(status).transient


def is_definite_status(status: int | None) -> bool:
    """Whether a server that answers with `status` has declined the request and changed nothing."""
    return _meaning_of(status).no_effect


def is_overload_status(status: int | None) -> bool:
    """Whether `status` reports a timeout or throttling."""
    meaning = _meaning_of(status)
    return meaning.timeout or meaning.throttled


def _meaning_of(status: object) -> Classification:
    return for_status(status, remote=True) or NEITHER
