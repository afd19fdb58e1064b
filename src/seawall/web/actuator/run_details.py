"""The actuator's endpoints that search for workflow runs, and show one run in detail.

The dashboard reads them. They name a run in the query string, and page through long lists.
`runs.py` has the endpoints that name a run in the path.
"""

from typing import Any

from seawall.core.redaction import mask
from seawall.web.actuator.context import ActuatorContext, Route
from seawall.web.actuator.messages import HTTPError, Request, iso_time
from seawall.web.actuator.run_timeline import (
    RUN_VIEW,
    actions_json,
    answer_json,
    answers_in,
    attempts_json,
    blocked_children,
    signal_json,
    waits_json,
)
from seawall.web.actuator.searching import (
    MAX_SCANNED,
    PAGING,
    json_text,
    optional_time,
    page_json,
    page_view,
    run_conditions,
)
from seawall.web.actuator.visibility import each, error_type, fields, scalar
from seawall.web.actuator.work import limit_of, store_of
from seawall.work import HistoryEntry, Run, RunRecord, RunSummary
from seawall.work.paging import Position
from seawall.work.workflow import search
from seawall.work.workflow.journal import job_of
from seawall.work.workflow.queries import find_run

_MAX_ATTEMPTS, _MAX_SIGNALS = 200, 50

# What a read-only caller sees. An entry's `text` is hidden, because it quotes results and errors.
_ENTRY_VIEW = fields("number", "time", "kind", "step", "by", error=error_type)


def _search(context: ActuatorContext, request: Request) -> dict[str, Any]:
    """`GET /runs/search`: return a page of the runs that fit the query string."""
    found = search.RunSearch(store_of(context), *run_conditions(request, *PAGING))
    page = found.summaries(limit_of(request), request.parameter("cursor"), MAX_SCANNED)
    names = search.workflow_names(found.store)
    return page_json(page, runs=[_row_json(run) for run in page], workflows=names)


def _row_json(run: RunSummary) -> dict[str, Any]:
    return {**_common_json(run), "stranded": run.stranded, "revision": run.revision}


def _common_json(run: RunSummary | RunRecord) -> dict[str, Any]:
    return {
        "workflow": run.workflow,
        "id": run.id,
        "version": run.version,
        "status": run.status,
        "startedAt": iso_time(run.started_at),
        "updatedAt": iso_time(run.updated_at),
        "awaiting": run.awaiting,
        "errors": mask(run.errors),
        "tags": mask(run.tags),
    }


def _find(context: ActuatorContext, request: Request, *others: str) -> Run:
    request.allow_parameters("workflow", "id", *others)
    workflow, id = request.parameter("workflow"), request.parameter("id")
    if workflow is None or id is None:
        raise HTTPError(400, "workflow and id must name the run")
    return find_run(store_of(context), id, workflow=workflow)


def _run(context: ActuatorContext, request: Request) -> dict[str, Any]:
    """`GET /run`: return one run, with its waits, signals and latest attempts."""
    run = _find(context, request)
    record, job = run.record(), job_of(run.workflow, run.id)
    attempts = attempts_json(record.history)
    blocked, blocked_omitted = blocked_children(run, record)
    return {
        **_common_json(record),
        "stranded": any(it.stranded for it in search.load_summaries(run.store, [job])),
        "revision": record.revision,
        "partition": mask(search.partition_of(run.store, job)),
        "inputJson": json_text(record.input),
        "resultsJson": {step: _result_json(step, it) for step, it in record.results.items()},
        "awaitingSignals": record.awaiting_signals,
        "sleepsUntil": optional_time(record.sleeps_until),
        "waits": waits_json(record.history, attempts),
        **_signals_and_actions_json(run, record),
        "parent": record.parent,
        "children": record.children,
        "blockedChildren": blocked,
        "blockedChildrenOmitted": blocked_omitted,
        "attempts": attempts[-_MAX_ATTEMPTS:],
        "attemptsOmitted": max(len(attempts) - _MAX_ATTEMPTS, 0),
        # The whole journal is read, so a client should poll a long one less often.
        "scanned": len(record.history),
    }


def _result_json(step: str | None, result: Any) -> str:
    """Return a step's result as JSON text. It is masked if the step has a name like `get_token`."""
    (shown,) = mask({step: result}).values()
    return json_text(shown)


def _signals_and_actions_json(run: Run, record: RunRecord) -> dict[str, Any]:
    untaken, count = search.untaken_signals(run.store, job_of(run.workflow, run.id), _MAX_SIGNALS)
    answers = answers_in(record.history)
    shown = [answer_json(entry) for entry in answers[-_MAX_SIGNALS:]]
    shown += [signal_json("signal", it.name, "pending", it.time, it.by, it.data) for it in untaken]
    omitted = max(len(answers) + count - _MAX_SIGNALS, 0)
    actions = actions_json(record, {it.name for it in untaken})
    return {"signals": shown[-_MAX_SIGNALS:], "signalsOmitted": omitted, "actions": actions}


def _journal(context: ActuatorContext, request: Request) -> dict[str, Any]:
    """`GET /run/journal`: return a page of a run's journal."""
    order, limit = request.parameter("order") or "oldest", limit_of(request)
    if order not in ("oldest", "newest"):
        raise HTTPError(400, "order must be oldest or newest")
    history = _find(context, request, "order", *PAGING).record().history
    cursor = request.parameter("cursor")
    entries, cursor = _journal_page(history, limit, cursor, newest_first=order == "newest")
    return {"journal": entries, "total": len(history), "next": cursor, "scanned": len(history)}


def _journal_page(
    history: list[HistoryEntry], limit: int, cursor: str | None, *, newest_first: bool
) -> tuple[list[dict[str, Any]], str | None]:
    """Return the entries that follow the one whose number is in `cursor`, and the next cursor."""
    entries = history[::-1] if newest_first else history
    if cursor is not None:
        (last,) = Position.decode(cursor).key_like(0)
        entries = [it for it in entries if (it.number < last if newest_first else it.number > last)]
    end = Position((), (entries[limit - 1].number,)).encode() if len(entries) > limit else None
    return [_entry_json(entry) for entry in entries[:limit]], end


def _entry_json(entry: HistoryEntry) -> dict[str, Any]:
    details = dict(entry.details)
    error, traceback = details.pop("error", None), details.pop("traceback", None)
    text = entry.text
    if "result" in details:
        (shown,) = mask({entry.step: details["result"]}).values()
        if shown != details["result"]:
            # The text quotes the start of the result, in which a secret is harder to recognize.
            details["result"], text = shown, text.partition(": ")[0]
    return {
        "number": entry.number,
        "time": iso_time(entry.time),
        "kind": entry.kind,
        "step": entry.step,
        "by": entry.by,
        "text": mask(text),
        "error": mask(error),
        "traceback": mask(traceback),
        "detailsJson": json_text(details) if details else None,
    }


def _children(context: ActuatorContext, request: Request) -> dict[str, Any]:
    """`GET /run/children`: return a page of a run's children."""
    run = _find(context, request, "step", "status", *PAGING)
    step, status, cursor = map(request.parameter, ("step", "status", "cursor"))
    job = job_of(run.workflow, run.id)
    page = search.search_children(run.store, job, step, status, limit_of(request), cursor)
    shown = [{**_row_json(it.run), "step": it.step, "index": it.input_index} for it in page]
    return page_json(page, runs=shown)


ROUTES = [
    Route("GET", "runs/search", _search, page_view(runs=each(RUN_VIEW), workflows=each(scalar))),
    Route("GET", "run", _run, RUN_VIEW),
    Route("GET", "run/journal", _journal, page_view("total", journal=each(_ENTRY_VIEW))),
    Route("GET", "run/children", _children, page_view(runs=each(RUN_VIEW))),
]
