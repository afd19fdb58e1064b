"""`IsolatedAttempt`: one call of a job's function in another process, which can be killed.

`JobAttempts` uses it in place of `JobAttempt`. `work/isolation` has the processes and their
messages. `WorkAttempt` documents the methods that this class overrides.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from seawall.core.durations import SECOND
from seawall.core.errors import ProcessDied
from seawall.stores.lazy import LazyStore
from seawall.work.execution import Executor, retries
from seawall.work.isolation.call import ProcessCall
from seawall.work.isolation.messages import Load
from seawall.work.isolation.pool import LOAD_SECONDS, ProcessPool, load_request
from seawall.work.jobs.claims import Claim
from seawall.work.queues.job_attempt import AttemptOwner, JobAttempt


class IsolatedAttempt(JobAttempt):
    """An attempt whose thread only waits for a job process, which `kill` ends.

    The process is ready before the attempt begins, so its start does not count toward the limit.
    """

    __slots__ = ("_call",)

    def __init__(self, pool: ProcessPool, load: Load, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.is_async = False
        self._call = ProcessCall(pool, load)

    @property
    def can_be_stopped(self) -> bool:
        return True

    def enter(self) -> bool:
        if not super().enter():
            return False
        self.start_by = (self.start_by or 0) + LOAD_SECONDS * SECOND
        self._call.prepare()
        return self.context.active

    def leave(self) -> None:
        self._call.release()

    def run(self) -> Any:
        self.around = None  # The job's process enters it.
        try:
            return self.call() if self._call.traces else super().run()
        finally:
            self._call.release()

    def call(self) -> Any:
        context, limit = self.context, None if self.deadline is None else self.deadline.left()
        return self._call.run(
            context.queue, self.claim, self._load_arguments(), limit, lambda: context._stopped
        )

    def kill(self) -> None:
        self._call.kill()

    def not_started(self, reason: str) -> None:
        self._call.kill()  # It may be in the middle of an import that hangs.
        super().not_started(reason)

    def _decide(self, error: BaseException, timed_out: bool) -> retries.RetryDecision:
        if isinstance(error, ProcessDied):
            # Like the death of a worker, it is retried whatever errors the retry lists.
            return self.rules.after(error, self.spent, self._owner.executor.clock.random)
        return super()._decide(error, timed_out)

    def _describe(self, error: BaseException) -> tuple[str, str]:
        return self._call.description_of(error) or super()._describe(error)


def isolated_attempts(
    task: Any, executor: Executor
) -> Callable[[AttemptOwner, Claim, Any, retries.RetryRules, Any], JobAttempt]:
    """Return what makes the attempts of `task`. Raises `ConfigError` if no process could run it."""
    around = None if executor.around is None else executor.around.function
    load = load_request(task.fn, task._title, around)
    store = task.queue.store
    if isinstance(store, LazyStore) and store.is_redirected:
        return JobAttempt  # Another process would escape the test's store, and use the real one.
    if executor.processes is None:
        executor.processes = ProcessPool()
    return partial(IsolatedAttempt, executor.processes, load)
