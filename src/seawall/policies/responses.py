"""Helpers for an HTTP response that a guarded call returns, rather than raises.

`Retry`, `Hedge` and the `standard` pipeline use them to treat a response such as a 503 as a
failure, and to close a response that the caller will never see.
"""

import sys
from contextlib import suppress
from typing import Any

from seawall.core import classify

# The event loop has only weak references to its tasks.
_CLOSING: set[Any] = set()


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
            task = sys.modules["asyncio"].get_running_loop().create_task(response.aclose())
            _CLOSING.add(task)
            task.add_done_callback(_CLOSING.discard)
