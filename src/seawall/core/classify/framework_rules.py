"""Rules for the errors of Flask, Django, Starlette, FastAPI, aiohttp's server, Celery and seawall.

`resolve.py` looks up `RULES` when a policy or a worker asks what an error means.

*Control flow* is an exception that reports no failure, such as a redirect or Celery's `Retry`.

The application raises a framework's errors itself, perhaps after it has called a service. So such
an error never proves that the call had no effect.

See `classification.py` for *rule*.
"""

from typing import Any

from seawall.core.classify.classification import (
    CONNECTION_LOST,
    CONTROL_FLOW,
    DEFINITE,
    NEITHER,
    TIMED_OUT,
    TRANSIENT,
    Classification,
    Rules,
    for_status,
)
from seawall.core.errors import PermanentError, Rejected


def _own_response(status: int | None) -> Classification:
    """Classify an HTTP response that a view raised. A status below 400 is not a failure."""
    if status is None or status < 400:
        return CONTROL_FLOW
    return for_status(status, remote=False) or NEITHER


def permanent_error(error: Any) -> Classification:
    """Classify a `PermanentError`.

    A user who raises it promises that the call had no effect. seawall's own subclasses make no such
    promise, unless they are rejections.
    """
    raised_by_seawall = any(
        _is_part_of_seawall(each.__module__)
        for each in type(error).__mro__
        if each is not PermanentError and issubclass(each, PermanentError)
    )
    no_effect = not raised_by_seawall or isinstance(error, Rejected)
    return Classification(definite=True, permanent=True, no_effect=no_effect)


def _is_part_of_seawall(module: str) -> bool:
    # The demo's errors are treated as a user's errors, although it is inside this package.
    return module.partition(".")[0] == "seawall" and not module.startswith("seawall.demo.")


RULES: Rules = {
    "werkzeug.HTTPException": lambda error: _own_response(error.code),
    "starlette.HTTPException": lambda error: _own_response(error.status_code),
    "aiohttp.HTTPException": lambda error: _own_response(error.status_code),
    "starlette.ClientDisconnect": CONTROL_FLOW,
    "starlette.WebSocketDisconnect": CONTROL_FLOW,
    "starlette.WebSocketException": CONTROL_FLOW,
    "fastapi.RequestValidationError": _own_response(422),
    "django.BadRequest": _own_response(400),
    "django.SuspiciousOperation": _own_response(400),
    "django.PermissionDenied": _own_response(403),
    "django.Http404": _own_response(404),
    "django.ValidationError": DEFINITE,
    "django.RequestAborted": CONTROL_FLOW,
    # Retry, Ignore and Reject.
    "celery.TaskPredicate": CONTROL_FLOW,
    "celery.MaxRetriesExceededError": CONTROL_FLOW,
    "celery.TimeoutError": TIMED_OUT,
    "billiard.SoftTimeLimitExceeded": CONTROL_FLOW._replace(lost_reply=True),
    "kombu.OperationalError": CONNECTION_LOST,
    "seawall.Later": CONTROL_FLOW,
    "seawall.Rejected": Classification(rejection=True, no_effect=True),
    "seawall.TimeLimitExceeded": TIMED_OUT,
    "seawall.StoreUnavailable": lambda error: TRANSIENT if error.transient else NEITHER,
    "seawall.BadStatus": lambda error: for_status(error.status_code, remote=True),
}
