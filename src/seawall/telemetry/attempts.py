"""`AttemptCounter`: counts this process's attempts at jobs and workflow steps, for the exporters.

It also reports the runs that ended and the jobs that died. The database cannot give these totals,
because it deletes old rows. An attempt is `postponed` if it raised `Later`, and `refused` if it
raised a rejection.
"""

import functools
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from seawall.core import classify
from seawall.core.fork import register_after_fork
from seawall.work import hooks, outcomes
from seawall.work.execution.later import is_later
from seawall.work.jobs.schema import WORKFLOW_PREFIX

OUTCOMES = ("successful", "failed", "refused", "postponed")
ENDED_RUNS, DEAD_JOBS = "seawall_workflow_ended_runs_total", "seawall_queue_dead_jobs_total"
ENDINGS = ("completed", "compensated", "needs_attention")
#: The description of each metric.
METRICS = {
    f"seawall_{owner}_attempts_seconds_{part}": f"Attempts at {what} and their seconds, by outcome."
    for owner, what in (("queue", "jobs"), ("workflow", "steps and undos"))
    for part in ("count", "sum")
} | {
    ENDED_RUNS: "Runs that ended, by `status`. A run that is reopened counts each time it ends.",
    DEAD_JOBS: "Jobs that ran out of attempts. A job that an operator retries can count again.",
}


class AttemptCounter:
    """Counts attempts and their seconds, through an execution hook."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self.after_fork()
        register_after_fork(self)
        hooks.install(lambda queue, task: {}, self._around)

    def counts(self) -> dict[str, float]:
        """Return the totals. A key is `"<metric> <outcome> <queue or workflow>"`."""
        ended = {
            f"{ENDED_RUNS if kind == 'workflow' else DEAD_JOBS} {outcome} {name}": count
            for (kind, name, outcome), count in outcomes.totals().items()
        }
        with self._lock:
            return {**self._counts, **ended}

    @contextmanager
    def _around(self, execution: hooks.Execution) -> Iterator[None]:
        """The hook around each attempt: count it and its duration, by outcome."""
        started, outcome = time.monotonic(), "failed"
        try:
            yield
            outcome = "successful"
        except BaseException as error:
            if is_later(error):
                outcome = "postponed"
            elif classify.is_rejection(error):
                outcome = "refused"
            raise
        finally:
            name = execution.queue.removeprefix(WORKFLOW_PREFIX)
            stem = f"seawall_{'queue' if name == execution.queue else 'workflow'}_attempts_seconds"
            took = time.monotonic() - started
            with self._lock:
                self._counts.update(
                    {f"{stem}_count {outcome} {name}": 1, f"{stem}_sum {outcome} {name}": took}
                )

    def after_fork(self) -> None:
        self._lock = threading.Lock()


#: Returns the process's one counter. Counting starts when an exporter first calls this.
attempt_counter = functools.cache(AttemptCounter)
