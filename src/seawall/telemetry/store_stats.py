"""Reads the metrics of the queues, schedules, workflow runs and leaders in a store.

The exporters call `read` and then `samples` for each scrape. The values come from the store, so
every process exports the same ones.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from seawall.election import Leader, leaders
from seawall.stores import Store
from seawall.stores.sql import require_durable
from seawall.telemetry.samples import MAX_PER_KIND, Gauge, Sample
from seawall.work.jobs.records import QueueStats, queue_stats, workflow_backlogs
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.loads import StoreLoad, read_load
from seawall.work.schedules.records import ScheduleRecord, list_schedules
from seawall.work.worker_records import count_by_status
from seawall.work.workflow.entries import RunStatus
from seawall.work.workflow.queries import count_runs, stranded_versions

GAUGES = (
    _UP := Gauge("seawall_store_up", "1 if the store answered."),
    _WORKERS := Gauge(
        "seawall_store_workers", "Workers whose `status` is alive, stopping or lost."
    ),
    _UNSERVED_JOBS := Gauge(
        "seawall_queue_jobs_without_worker",
        "Due jobs whose task no live worker has. For a large backlog, a lower bound.",
    ),
    _UNSERVED_RUNS := Gauge(
        "seawall_workflow_runs_without_worker",
        "Due runs and items whose version no live worker has. For many, a lower bound.",
    ),
    _JOBS := Gauge("seawall_queue_jobs", "Jobs whose `state` is ready, delayed, running or dead."),
    _AGE := Gauge(
        "seawall_queue_oldest_age_seconds", "How long the oldest ready job has been due."
    ),
    _RATE := Gauge(
        "seawall_queue_job_rate",
        "Jobs a second, over a minute, that arrived, succeeded or are dead.",
    ),
    _PAUSED := Gauge("seawall_queue_paused", "1 while no jobs are started."),
    _OVERDUE := Gauge(
        "seawall_schedule_overdue_seconds", "How long the next tick has been due. 0 while paused."
    ),
    _SKIPPED := Gauge(
        "seawall_schedule_skipped_ticks", "Ticks skipped in a row, because a job is unfinished."
    ),
    _SCHEDULE_PAUSED := Gauge("seawall_schedule_paused", "1 while the schedule is paused."),
    _RUNS := Gauge("seawall_workflow_runs", "Runs in the store, by `status`."),
    _READY := Gauge("seawall_workflow_ready_runs", "Runs and items that wait for a worker."),
    _READY_AGE := Gauge(
        "seawall_workflow_oldest_age_seconds", "How long the oldest ready run or item has been due."
    ),
    _STRANDED := Gauge("seawall_workflow_stranded_versions", "Versions with runs but no worker."),
    _FENCE := Gauge("seawall_leader_fence", "The current term's fence. Absent while nobody leads."),
    _LEASE := Gauge("seawall_leader_lease_seconds", "Seconds left of the leader's lease."),
)


class StoreStats(NamedTuple):
    """A snapshot of a store's queues, workflow runs and leaders."""

    queues: list[QueueStats]
    #: By workflow, then by status.
    runs: dict[str, dict[RunStatus, int]]
    #: The name and version of each workflow that has ready runs, but no worker with that version.
    stranded: list[tuple[str, int]]
    leaders: list[Leader]
    #: The runs that wait for a worker, with one item for each workflow.
    backlogs: list[QueueStats]
    schedules: Sequence[ScheduleRecord] = ()
    load: StoreLoad | None = None


def read(store: Store) -> StoreStats:
    """Query the store. This blocks, and may raise `StoreUnavailable`."""
    if not store.is_durable:
        store.ping()
        return StoreStats([], {}, [], [], [])
    return StoreStats(
        queue_stats(store),
        count_runs(store),
        stranded_versions(store),
        leaders(store),
        workflow_backlogs(store),
        list_schedules(store),
        read_load(require_durable(store, "a queue")),
    )


def samples(stats: StoreStats | None) -> Iterator[Sample]:
    """Yield the store's samples. `None` means that the store is unavailable."""
    yield _UP.sample(stats is not None)
    if stats is None:
        return
    if stats.load is not None:
        yield from _of_load(stats.load)
    for queue in stats.queues[:MAX_PER_KIND]:
        name = queue.name
        for state in ("ready", "delayed", "running", "dead"):
            yield _JOBS.sample(getattr(queue, state), name=name, state=state)
        yield _AGE.sample(queue.oldest_age or 0, name=name)
        yield _RATE.sample(queue.arrival_rate, name=name, kind="arrived")
        yield _RATE.sample(queue.success_rate, name=name, kind="succeeded")
        yield _RATE.sample(queue.death_rate, name=name, kind="dead")
        yield _PAUSED.sample(queue.paused, name=name)
    for schedule in stats.schedules[:MAX_PER_KIND]:
        labels = {"name": schedule.name, "queue": schedule.queue}
        yield _OVERDUE.sample(schedule.overdue, **labels)
        yield _SKIPPED.sample(schedule.skipped, **labels)
        yield _SCHEDULE_PAUSED.sample(schedule.paused, **labels)
    for name, counts in list(stats.runs.items())[:MAX_PER_KIND]:
        for status, count in counts.items():
            yield _RUNS.sample(count, name=name, status=status)
        yield _STRANDED.sample(sum(each == name for each, _ in stats.stranded), name=name)
    for backlog in stats.backlogs[:MAX_PER_KIND]:
        name = backlog.name.removeprefix(WORKFLOW_PREFIX)
        yield _READY.sample(backlog.ready, name=name)
        yield _READY_AGE.sample(backlog.oldest_age or 0, name=name)
    for leader in stats.leaders[:MAX_PER_KIND]:
        yield _FENCE.sample(leader.fence, name=leader.name)
        yield _LEASE.sample(leader.expires_in, name=leader.name)


def _of_load(load: StoreLoad) -> Iterator[Sample]:
    for status, count in count_by_status(load.workers).items():
        yield _WORKERS.sample(count, status=status)
    for gauge, queues in ((_UNSERVED_JOBS, load.queues), (_UNSERVED_RUNS, load.workflow_queues)):
        for queue in queues:
            name = queue.name.removeprefix(WORKFLOW_PREFIX)
            yield gauge.sample(queue.without_worker.number, name=name)
