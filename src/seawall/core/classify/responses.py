"""Classifies an HTTP response that a call has returned, rather than raised.

Most HTTP clients return a 503 as an ordinary result. Policies use these functions to treat such a
result as a failure.
"""

from seawall.core.classify.classification import NEITHER, for_status


def response_status(result: object) -> int | None:
    """The status of `result` if it is an HTTP response, of any client. Otherwise `None`."""
    if not type(result).__name__.endswith("Response"):
        return None
    try:
        status = getattr(result, "status_code", None) or getattr(result, "status", None)
    except Exception:
        return None
    return (for_status(status, remote=True) or NEITHER).status


def is_transient_status(status: int | None) -> bool:
    """Whether `status` is 408, 425, 429 or 5xx."""
    return (for_status(status, remote=True) or NEITHER).transient


def is_definite_status(status: int | None) -> bool:
    """Whether a server that answers with `status` has declined the request and changed nothing."""
    return (for_status(status, remote=True) or NEITHER).definite


def is_overload_status(status: int | None) -> bool:
    """Whether `status` reports a timeout or throttling."""
    meaning = for_status(status, remote=True) or NEITHER
    return meaning.timeout or meaning.throttled
