"""Reads what the dashboard's overview needs from the store, and converts it to JSON.

`overview.py` and `changes.py` share one `StoreData`, which is read about once a second.
`STORE_VIEW` lists the fields that a caller with the read-only token may see.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from seawall.election import Leader, leaders
from seawall.policies.overrides import FleetStatus
from seawall.policies.overrides.reports import BreakerReport, fleet_reports
from seawall.stores import Store
from seawall.stores.sql import require_durable
from seawall.web.actuator.audit import recent_entries
from seawall.web.actuator.context import ActuatorContext
from seawall.web.actuator.messages import iso_time
from seawall.web.actuator.visibility import each, error_type, fields, scalar
from seawall.web.actuator.work import LEADER_VIEW, record_json
from seawall.work.loads import Count, QueueLoad, StoreLoad, read_load
from seawall.work.schedules.records import ScheduleRecord, list_schedules
from seawall.work.worker_records import count_by_status
from seawall.work.workflow.entries import RunStatus

_MAX_QUEUES, _MAX_LEADERS, _MAX_TASKS = 200, 30, 20
#: How many of the latest actions are read.
MAX_ACTIONS = 20
_STATES = ("ready", "delayed", "running", "dead")

STORE_VIEW = fields(
    *("durable", "stale", "readAt", "queuesOmitted", "leadersOmitted"),
    error=error_type,
    workers=each(scalar),
    workflows=each(scalar),
    runCounts=each(scalar),
    runCountsAtLeast=each(scalar),
    leaders=each(LEADER_VIEW),
    totals=fields("queues", *_STATES, atLeast=each(scalar)),
    queues=each(
        fields(
            *("name", "paused", "revision", "depth", *_STATES),
            *("oldestAge", "successRate", "workers"),
            atLeast=each(scalar),
            unserved=each(scalar),
        )
    ),
)


class StoreData(NamedTuple):
    """One reading of the store, at the time `read_at`. The defaults mean that nothing is known."""

    read_at: float | None = None
    fleet: FleetStatus = FleetStatus(0, {}, ())
    #: The JSON of the latest entries of the audit trail.
    actions: Sequence[dict[str, Any]] = ()
    reports: Sequence[BreakerReport] = ()
    load: StoreLoad = StoreLoad()
    schedules: Sequence[ScheduleRecord] = ()
    leaders: Sequence[Leader] = ()


def read_store(context: ActuatorContext) -> StoreData:
    """Read the store. This blocks, so it runs in a `SharedRead`."""
    registry, store = context.registry, context.store
    data = StoreData(time.time(), registry.overrides.status(), recent_entries(context, MAX_ACTIONS))
    if store is None:
        return data
    data = data._replace(reports=fleet_reports(registry.store or store))
    if not store.is_durable:
        store.ping()
        return data
    load = read_load(require_durable(store, "a queue"))
    return data._replace(load=load, schedules=list_schedules(store), leaders=leaders(store))


def store_json(
    data: StoreData, store: Store | None, error: str | None, wanted_queue: str | None
) -> dict[str, Any]:
    """Return the JSON of `data`. With an `error`, it is the last reading that succeeded.

    If there are too many queues, it keeps `wanted_queue` and the most urgent ones.
    """
    load = data.load
    ranked = sorted(load.queues, key=lambda it: (it.name != wanted_queue, _urgency(it)))
    shown = sorted(ranked[:_MAX_QUEUES], key=lambda it: it.name)
    totals = {it: Count.total(getattr(queue, it) for queue in load.queues) for it in _STATES}
    runs = {str(status): load.runs_with(status) for status in RunStatus}
    return {
        "durable": store is not None and store.is_durable,
        "stale": error is not None,
        "error": error,
        "readAt": None if data.read_at is None else iso_time(data.read_at),
        "workers": count_by_status(load.workers),
        "queues": [_queue_json(queue) for queue in shown],
        "queuesOmitted": len(load.queues) - len(shown),
        "totals": {"queues": len(load.queues), **_counts_json(totals)},
        "workflows": list(load.runs),
        "runCounts": {status: count.number for status, count in runs.items() if count},
        "runCountsAtLeast": [status for status, count in runs.items() if count.at_least],
        "leaders": [record_json(leader) for leader in data.leaders[:_MAX_LEADERS]],
        "leadersOmitted": max(len(data.leaders) - _MAX_LEADERS, 0),
    }


def _urgency(queue: QueueLoad) -> tuple[bool, ...]:
    """Return a sort key that puts queues with a problem first, if the list must be cut."""
    return not queue.without_worker, not queue.paused, not queue.dead, not queue.due


def _queue_json(queue: QueueLoad) -> dict[str, Any]:
    counts = {state: getattr(queue, state) for state in _STATES}
    return {
        "name": queue.name,
        "paused": queue.paused,
        "revision": queue.revision,
        **_counts_json({**counts, "depth": Count.total([queue.ready, queue.delayed])}),
        "oldestAge": queue.oldest_age,
        "successRate": queue.success_rate,
        "workers": queue.workers,
        "unserved": sorted(queue.unserved)[:_MAX_TASKS],
    }


def _counts_json(counts: Mapping[str, Count]) -> dict[str, Any]:
    numbers = {name: count.number for name, count in counts.items()}
    return {**numbers, "atLeast": [name for name, count in counts.items() if count.at_least]}
