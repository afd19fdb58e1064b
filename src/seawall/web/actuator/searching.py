"""Helpers for the actuator's search endpoints: they parse conditions, and format a page as JSON.

The endpoints for jobs and for workflow runs use them. A caller with the read-only token may not
search by a value that is hidden from it.
"""

import json
from collections.abc import Iterable
from datetime import datetime
from typing import Any, cast

from seawall.core.redaction import mask
from seawall.web.actuator import visibility
from seawall.web.actuator.history import camel_case
from seawall.web.actuator.messages import HTTPError, Request, iso_time
from seawall.work.jobs.search import JobConditions
from seawall.work.paging import Page
from seawall.work.workflow.search import RunConditions

#: The jobs or runs that one request may examine.
MAX_SCANNED = 10_000
PAGING = ("limit", "cursor")
_TIMES = ("since", "until")
# A caller who may not see a value could find it by searching for guesses.
_HIDDEN_CONDITIONS = ("key", "partition", "error", "tag", "text")


def job_conditions(request: Request, *others: str) -> tuple[str | None, JobConditions]:
    """Return the queue and the conditions in the query string, which may also have `others`."""
    names = ("id", "task", "key", "partition", "text", "error", "error_type")
    conditions = _conditions(request, names, ("state",), ("queue", *others))
    conditions["state"] = request.parameters("state") or None
    return request.parameter("queue"), cast(JobConditions, conditions)


def run_conditions(request: Request, *others: str) -> tuple[str | None, RunConditions]:
    """Return the workflow and the conditions in the query string, which may also have `others`."""
    names = ("id", "partition", "text", "error", "error_type")
    conditions = _conditions(request, names, ("status", "tag"), ("workflow", *others))
    conditions.update(status=request.parameters("status") or None, tags=tags_of(request))
    return request.parameter("workflow"), cast(RunConditions, conditions)


def _conditions(
    request: Request, names: Iterable[str], repeatable: tuple[str, ...], others: Iterable[str]
) -> dict[str, Any]:
    known = (*map(camel_case, names), *_TIMES, *repeatable, *others)
    request.allow_parameters(*known, repeatable=repeatable)
    for name in _HIDDEN_CONDITIONS:
        require_full_token(request, name)
    texts = {name: request.parameter(camel_case(name)) for name in names}
    return {**texts, **{name: _time(request, name) for name in _TIMES}}


def require_full_token(request: Request, parameter: str) -> None:
    """Raise a 403 if a read-only caller has sent this parameter."""
    if request.parameter(parameter) is not None and not request.may_act:
        message = f"a search by {parameter} would reveal hidden text, so it needs the full token"
        raise HTTPError(403, message)


def tags_of(request: Request) -> dict[str, str]:
    """Return the tags that the query string asks for."""
    require_full_token(request, "tag")
    pairs = [each.partition("=") for each in request.parameters("tag")]
    tags = {name: value for name, _, value in pairs}
    if len(tags) < len(set(pairs)) or not all(tags.values()):
        raise HTTPError(400, "tag must be NAME=VALUE, with one value for each name")
    return tags


def _time(request: Request, name: str) -> datetime | None:
    text = request.parameter(name)
    try:
        return None if text is None else datetime.fromisoformat(text)
    except ValueError:
        raise HTTPError(400, f"{name} must be a time such as 2030-01-31T08:00:00Z") from None


def page_json(page: Page[Any], **content: Any) -> dict[str, Any]:
    """Return `content`, with the fields that say whether the list is cut."""
    return {**content, "next": page.next, "partial": page.partial, "scanned": page.scanned}


def page_view(*scalars: str, **views: visibility.View) -> visibility.View:
    """Return the view of what `page_json` returns."""
    return visibility.fields("next", "partial", "scanned", *scalars, **views)


def json_text(value: Any) -> str:
    """Return a user's value as JSON text, with secrets masked.

    It is sent as text because JavaScript rounds the large integers in the JSON that it parses.
    """
    return json.dumps(mask(value), indent=2, ensure_ascii=False)


def optional_time(seconds: float | None) -> str | None:
    """Like `iso_time`, for a time that may be absent."""
    return None if seconds is None else iso_time(seconds)
