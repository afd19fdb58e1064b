"""The part of a worker that calls users' functions. Queues and workflows share it.

Start reading at `attempt.py` and `executor.py`. `monitor` enforces time limits, `retries` decides
what follows a failure, and `loop` has the event loop for coroutines.

The *executor* runs each attempt on a thread or an event loop, in one of the worker's `concurrency`
*slots*. An attempt is *abandoned* when the worker stops waiting for it, as after a timeout. Its
function may still be running.
"""

from seawall.work.execution.around import Around, AroundFunction
from seawall.work.execution.attempt import WorkAttempt
from seawall.work.execution.executor import Executor
from seawall.work.execution.failure_log import log_failed_attempt
from seawall.work.execution.group import AttemptGroup
from seawall.work.execution.later import MAX_AWAITED_LATER, later_wait
from seawall.work.execution.monitor import SourceStatus, WorkerStatus, worker_statuses
from seawall.work.execution.slots import without_slot

__all__ = [
    "MAX_AWAITED_LATER",
    "Around",
    "AroundFunction",
    "AttemptGroup",
    "Executor",
    "SourceStatus",
    "WorkAttempt",
    "WorkerStatus",
    "later_wait",
    "log_failed_attempt",
    "without_slot",
    "worker_statuses",
]
