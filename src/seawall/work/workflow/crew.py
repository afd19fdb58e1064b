"""Where a worker's agents run, and what becomes of those that come back too late."""

import time
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any

from seawall.core.errors import StoreUnavailable
from seawall.core.log import log
from seawall.policies.offloading import Job
from seawall.policies.timelimiter.threads import THREADS
from seawall.stores.base import IncompatibleStore
from seawall.work.source import Host
from seawall.work.workflow import amendments, journal
from seawall.work.workflow.agent import Agent, Outcome
from seawall.work.workflow.announcing import announce
from seawall.work.workflow.errors import RunNotFound

if TYPE_CHECKING:
    from seawall.work.workflow.definition import Workflow

_RETRY_SECONDS = 0.25


class Crew:
    """The agents of one workflow in one worker."""

    def __init__(self, workflow: "Workflow", host: Host) -> None:
        self._workflow, self._host = workflow, host
        #: Agents that were given up on, until what became of them is in the journal.
        self.abandoned: set[Agent] = set()
        self._reporting: set[Agent] = set()
        # An event loop keeps only weak references to its tasks.
        self._tasks: set[Any] = set()

    def launch(self, agent: Agent, finished: Callable[[Outcome], None]) -> None:
        """Start `agent`. `finished` is called on its thread or its loop."""
        try:
            if agent.action.is_async:
                loop = self._host.loop()
                loop.call_soon_threadsafe(self._spawn, loop, agent, finished, context=Context())
            else:
                # Not `independent`, so that Django's connections are tidied after the step.
                job = Job(agent.run)
                job.future.add_done_callback(lambda done: finished(done.result()))
                THREADS.start(job)
        except RuntimeError as error:  # No thread can be started, or the loop has closed.
            finished(agent.failed(error))

    def abandon(self, agent: Agent) -> None:
        self.abandoned.add(agent)
        agent.abandon()

    def report_late(self, agent: Agent, outcome: Outcome) -> None:
        """Put a refused outcome in the journal, for as long as that takes."""
        if outcome.what == "cancelled" and not agent.strayed:
            self.abandoned.discard(agent)
            return
        self.abandoned.add(agent)
        self._reporting.add(agent)
        THREADS.start(Job(partial(self._report, agent, outcome), independent=True))

    def await_reports(self, seconds: float) -> None:
        give_up_at = time.monotonic() + seconds
        while self._reporting and time.monotonic() < give_up_at:
            time.sleep(0.01)

    def _spawn(self, loop: Any, agent: Agent, finished: Callable[[Outcome], None]) -> None:
        async def run() -> None:
            finished(await agent.run_async())

        task = loop.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _report(self, agent: Agent, outcome: Outcome) -> None:
        workflow, run_id = self._workflow, agent.context.run_id
        job = journal.job_of(workflow.name, run_id)
        decide = partial(amendments.note_late, outcome=outcome, nonce=agent.context._start["nonce"])
        try:
            while True:
                try:
                    draft = journal.revise(workflow.store, job, self._host.id, decide)
                except (RunNotFound, IncompatibleStore):
                    log.error("%s, run %r: a late result has no journal", workflow._title, run_id)
                except StoreUnavailable:
                    time.sleep(_RETRY_SECONDS)
                    continue
                else:
                    announce(workflow, run_id, draft.entries)
                return
        finally:
            self.abandoned.discard(agent)
            self._reporting.discard(agent)
