"""Finds the error or the web page that a gateway sends, with the status 200, in place of a reply.

The SDKs would return an object with no fields, or the page as a `str`. `llm_events.py` has the
failures of streams, and those that the Responses API reports in a proper reply.
"""

from importlib import import_module
from typing import Any

from seawall.clients.sdk.request import LlmRequest
from seawall.clients.sdk.spares import STATELESS_PATHS
from seawall.core import classify

# The model calls whose reply is always a JSON object. Transcriptions can be text.
_JSON_PATHS = (STATELESS_PATHS - {"/audio/speech"}) | {"/images/edits", "/images/variations"}
# A body with one of these is a reply, even if it also has an `error`.
_REPLY_FIELDS = ("usage", "choices", "content", "data", "output")


def check_body(library: Any, request: LlmRequest, result: Any, response: Any) -> None:
    """Raise an error of the SDK if a POST of a model call was not answered with a reply.

    `result` is `None` if the SDK could not parse the body. `response` is `None` if it is unknown.
    """
    if request.operation not in _JSON_PATHS or request.params.get("stream"):
        return
    if response is None:
        is_model = isinstance(result, library.BaseModel)
        body = (
            {**vars(result), **(getattr(result, "model_extra", None) or {})} if is_model else result
        )
    elif not (response.is_success and response.is_closed) or _is_plain_reply(result, response):
        return
    else:
        try:
            body = response.json()
        except ValueError:
            body = None
    if not isinstance(body, dict):
        message = "The reply is not a JSON object."
        raise library.APIConnectionError(message=message, request=_sent(request, response))
    if body.get("error") and not _is_reply(request, body):
        raise _error_for(library, _sent(request, response), body)


def _is_plain_reply(result: Any, response: Any) -> bool:
    """Whether the body is fine at a glance. This saves parsing each raw response twice."""
    if result is None or isinstance(result, str):
        return False
    return response.content.startswith(b"{") and b'"error"' not in response.content


def _is_reply(request: LlmRequest, body: dict[str, Any]) -> bool:
    is_failed_response = request.operation == "/responses" and body.get("status") == "failed"
    return is_failed_response or any(map(body.get, _REPLY_FIELDS))


def _error_for(library: Any, sent: Any, body: dict[str, Any]) -> Any:
    reported = body["error"]
    text = reported.get("message") if isinstance(reported, dict) else reported
    message = text if text and isinstance(text, str) else "The reply is an error."
    # Each SDK has its own idea of an error's `body`.
    error = library.APIError(message, sent, body=reported if library.__name__ == "openai" else body)
    if classify.is_transient(error) or classify.is_definite(error):
        return error
    # With `stream=True`, the same body is a stream that ends too early, and has this error.
    unknown = library.APIConnectionError(message=message, request=sent)
    unknown.body = error.body
    return unknown


def _sent(request: LlmRequest, response: Any) -> Any:
    """Return the request of httpx or httpx2 that an error of the SDK needs."""
    if response is not None:
        return response.request
    url = request._client._prepare_url(request.operation)
    return import_module(type(url).__module__.partition(".")[0]).Request("POST", url)
