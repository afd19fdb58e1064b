"""Helpers for an HTTP response that a guarded call returns, rather than raises.

`Retry`, `Hedge` and the `standard` pipeline use them to treat a response such as a 503 as a
failure, and to close a response that the caller will never see.
"""

from contextlib import suppress
from typing import Any

from seawall.core import classify
from seawall.core.event_loops import in_event_loop
from seawall.core.unfinished import start_in_background


def is_transient_response(result: object) -> bool:
    """Whether `result` is a response with a transient status. Most clients do not raise a 503."""
    status = classify.response_status(result)
    return status is not None and classify.is_transient_status(status)


def close_response(attempt: int, response: Any) -> None:
    """Close a discarded response, so that its connection returns to the client's pool.

    `attempt` is unused. The signature is that of `consume_result_before_retry_attempt`.
    """
    if getattr(response, "is_closed", False):
        return
    try:
        response.close()
    except Exception:  # An async client's response has to be closed on its event loop.
        with suppress(Exception):
            if in_event_loop():
                start_in_background(response.aclose())
