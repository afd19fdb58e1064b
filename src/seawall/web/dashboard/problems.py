"""Finds the problems that the dashboard's headline lists, such as an open circuit breaker.

`overview.py` calls each `of_...` function. With no problem, the headline says that all is well. A
caller with the read-only token sees these texts. So they have names and counts, but never an
error's message, a key or an operator's reason.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from seawall.core.wording import counted, rough_duration
from seawall.health import HealthReport
from seawall.policies.breaker.state import State
from seawall.work.jobs.schema import WORKFLOW_PREFIX
from seawall.work.loads import Count, QueueLoad, StoreLoad
from seawall.work.schedules.records import ScheduleRecord
from seawall.work.worker_records import WorkerRecord, WorkerState, version_of
from seawall.work.workflow.entries import RunStatus

# In seconds. A lost worker is listed for an hour, but has usually been replaced long before.
_RECENTLY_LOST, _LATE_TICK, _LONG_WAIT = 300, 30, 60
_MANY_SKIPPED_TICKS = 3
_MAX_NAMES = 3


class Tone(StrEnum):
    """How severe a problem is, most severe first. The values are the page's names for colors."""

    ERROR = "bad"
    WARNING = "refused"
    #: An operator has caused it on purpose, as with a paused queue.
    HELD = "held"


class Problem(NamedTuple):
    """One item of the headline. `link` is the `view` of the page that shows it, and its filter."""

    tone: Tone
    text: str
    link: Mapping[str, str] | None = None

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


def most_severe_first(problems: Iterable[Problem]) -> list[Problem]:
    """Sort by tone. Problems of one tone keep their order."""
    return sorted(problems, key=lambda problem: list(Tone).index(problem.tone))


def of_missing_data(
    *, is_store_down: bool, lacks_store: bool, silent_processes: int, unread: int
) -> Iterator[Problem]:
    """Yield the reasons why other problems may be missing from the headline."""
    if is_store_down:
        yield Problem(Tone.ERROR, "The store does not answer")
    if lacks_store:
        yield Problem(Tone.WARNING, "Queues are not shown: the actuator was not given their store")
    if silent_processes:
        yield Problem(Tone.WARNING, f"No answer from {silent_processes} of the server's processes")
    if unread:
        yield Problem(Tone.WARNING, f"Too many queues and workflows: {unread:,} were not checked")


def of_health(report: HealthReport) -> Iterator[Problem]:
    """Yield the health checks that are not up."""
    link = {"view": "health"}
    if report.draining:
        yield Problem(Tone.HELD, "The service is shutting down", link)
    for name, result in report.checks.items():
        if result.status != "UP":
            tone = Tone.ERROR if result.critical and result.status == "DOWN" else Tone.WARNING
            yield Problem(tone, f"Health check {name} is {result.status.lower()}", link)


def of_breaker(breaker: Mapping[str, Any]) -> Iterator[Problem]:
    """Yield the problems of a breaker, from its JSON."""
    name, state, cause = breaker["name"], breaker["state"], breaker.get("cause")
    link, words = {"view": "breakers", "name": name}, state.lower().replace("_", " ")
    if state is State.OPEN:
        yield Problem(Tone.ERROR, f"Breaker {name} is open", link)
    elif state is State.HALF_OPEN:
        yield Problem(Tone.WARNING, f"Breaker {name} is half-open", link)
    elif state in (State.DISABLED, State.METRICS_ONLY) and cause:
        yield Problem(Tone.ERROR, f"Breaker {name} is {words}, and {cause['text']}", link)
    elif state is State.FORCED_OPEN or "override" in breaker:
        yield Problem(Tone.HELD, f"Breaker {name} is {words}", link)
    if keys := breaker["openKeyCount"]:
        yield Problem(Tone.WARNING, f"Breaker {name} is open for {counted(keys, 'key')}", link)


def of_load(load: StoreLoad) -> Iterator[Problem]:
    """Yield the work that nobody does, the work that needs a person, and the workers' problems."""
    # First, because a lost worker is often the cause of the other problems.
    yield from _of_workers(load.workers)
    for queue in sorted(load.queues, key=lambda each: -each.due.number):
        yield from _of_queue(queue)
    for queue in load.workflow_queues:
        yield from _of_workflow(queue)
    if runs := load.runs_with(RunStatus.NEEDS_ATTENTION):
        text = f"{_counted(runs, 'run')} need{'s' * (runs.number == 1)} attention"
        yield Problem(Tone.ERROR, text, {"view": "runs", "status": RunStatus.NEEDS_ATTENTION})
    if with_dead := [queue for queue in load.queues if queue.dead]:
        dead = _counted(Count.total(queue.dead for queue in with_dead), "dead job")
        where = with_dead[0].name if len(with_dead) == 1 else counted(len(with_dead), "queue")
        yield Problem(Tone.WARNING, f"{dead} in {where}", {"view": "errors"})


def of_schedule(schedule: ScheduleRecord, workers: Sequence[WorkerRecord]) -> Iterator[Problem]:
    """Yield a problem if the schedule does not tick, and nobody has paused it."""
    if schedule.paused or schedule.next_tick is None:
        return
    title, link = f"Schedule {schedule.name}", {"view": "schedules", "queue": schedule.queue}
    if _has_lost_its_task(schedule, workers):
        text = f"{title} has no worker for {schedule.task}. Forget it if that task was deleted"
        yield Problem(Tone.WARNING, text, link)
    elif schedule.overdue > (_LATE_TICK if schedule.has_worker else 0):
        late = f"{title} is {rough_duration(schedule.overdue)} overdue"
        yield Problem(Tone.ERROR, late + ", and has no worker" * (not schedule.has_worker), link)
    elif not schedule.has_worker:
        yield Problem(Tone.WARNING, f"{title} has no worker", link)
    elif schedule.skipped >= _MANY_SKIPPED_TICKS:
        yield Problem(
            Tone.WARNING, f"{title} has skipped {counted(schedule.skipped, 'tick')}", link
        )


def _has_lost_its_task(schedule: ScheduleRecord, workers: Sequence[WorkerRecord]) -> bool:
    """Whether its queue has a live worker, but not even a lost one has its task.

    The task was probably deleted. A person must decide, because its own workers may be stopped.
    """
    if schedule.has_worker or schedule.task is None:
        return False
    of_queue = [it for it in workers if schedule.queue in it.queues]
    is_served = any(it.status is WorkerState.ALIVE for it in of_queue)
    return is_served and not any(schedule.task in it.queues[schedule.queue] for it in of_queue)


def _of_queue(queue: QueueLoad) -> Iterator[Problem]:
    name, link = queue.name, {"view": "jobs", "queue": queue.name}
    if queue.paused and queue.due:
        text = f"Queue {name} is paused, with {_counted(queue.due, 'job')} waiting"
        yield Problem(Tone.HELD, text, {"view": "queues", "queue": name})
    if waiting := queue.without_worker:
        tasks = f" for {_some(sorted(queue.unserved))}" if queue.workers else ""
        text = f"{_counted(waiting, 'job')} waiting in {name}, with no worker{tasks}"
        yield Problem(Tone.ERROR, text, link)
    elif _is_stuck(queue):
        yield Problem(Tone.WARNING, _stuck_text(queue, "job", name), link)


def _of_workflow(queue: QueueLoad) -> Iterator[Problem]:
    """Yield the problems of one workflow: runs with no worker, or runs that do not start."""
    name = queue.name.removeprefix(WORKFLOW_PREFIX)
    link = {"view": "runs", "workflow": name}
    stranded: defaultdict[int, list[Count]] = defaultdict(list)
    for plan, count in (*queue.unserved.items(), *queue.unserved_later.items()):
        stranded[version_of(plan)].append(count)
    # A run that waits for a timer or a person does not need its worker yet.
    tone = Tone.ERROR if queue.without_worker else Tone.WARNING
    for version, counts in sorted(stranded.items()):
        runs = _counted(Count.total(counts), "run")
        yield Problem(tone, f"{runs} of {name} stranded: no worker has version {version}", link)
    if queue.without_worker and not stranded:
        yield Problem(tone, f"{_counted(queue.due, 'run')} of {name} stranded: no worker", link)
    elif _is_stuck(queue) and not stranded:
        yield Problem(Tone.WARNING, _stuck_text(queue, "run", name), link)


def _is_stuck(queue: QueueLoad) -> bool:
    """Whether jobs wait although they have workers, as when a limit or a breaker holds them."""
    is_idle = not (queue.running or queue.success_rate or queue.paused)
    return is_idle and (queue.oldest_age or 0) > _LONG_WAIT


def _stuck_text(queue: QueueLoad, noun: str, name: str) -> str:
    waiting, age = _counted(queue.due, noun), rough_duration(queue.oldest_age or 0)
    return f"{waiting} waiting in {name} for up to {age}, and none is running"


def _of_workers(workers: Sequence[WorkerRecord]) -> Iterator[Problem]:
    stalled = [it for it in workers if it.stalled and it.status is not WorkerState.LOST]
    lost = [
        it for it in workers if it.status is WorkerState.LOST and it.silent_for < _RECENTLY_LOST
    ]
    is_any_alive = any(it.status is not WorkerState.LOST for it in workers)
    for found, noun in ((stalled, "stalled worker"), (lost, "lost worker")):
        if found:
            text = f"{counted(len(found), noun)} on {_some(sorted({it.host for it in found}))}"
            if is_any_alive:
                yield Problem(Tone.WARNING, text, {"view": "workers"})
            else:
                yield Problem(Tone.ERROR, f"No worker is alive: {text}", {"view": "workers"})


def _counted(count: Count, noun: str) -> str:
    return counted(count.number, noun, at_least=count.at_least)


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MAX_NAMES
    return ", ".join(names[:_MAX_NAMES]) + (f" and {more:,} more" if more > 0 else "")
