"""The supervisor: takes workflow runs back from workers that have died or hang.

A *sweep* finds such runs, and makes them ready for another worker. The supervisor also deletes runs
whose retention has ended. `WorkflowService` creates each worker's `Supervisor`.

Every worker with a workflow is a candidate, and one per store is elected. The supervisor reads only
leases, due times and journals, so it also supervises workflows whose code it does not have. Each
write names the supervisor's term, so a supervisor that has been replaced changes nothing.

Supervisors can die one after another, and a run must not wait for that to end. So any worker stands
in for the supervisor, for runs that have waited longer than one election takes.
"""

from collections.abc import Callable, Sequence

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.errors import StoreUnavailable
from seawall.core.events import Emitter
from seawall.core.log import log
from seawall.election.election import LeaderElection
from seawall.election.term import Term
from seawall.stores.sql import SqlStore
from seawall.work.storage import plans, run_deletion
from seawall.work.storage.operations import WORKER_TIMEOUT
from seawall.work.storage.runs import CHECKPOINT
from seawall.work.workflow import checkpoints, commands, journal
from seawall.work.workflow.events import RunsStranded
from seawall.work.workflow.state import JournalDraft, RunState

ELECTION = "seawall.supervisor"
# Short, because runs that a dead supervisor's own worker held wait for its successor. Losing the
# election by mistake costs nothing.
LEASE = 2 * SECOND
SWEEP_INTERVAL = 200 * MILLISECOND
# A healthy scheduler ends an overdue attempt itself, and so gets this long to do it.
LEEWAY = SECOND
STAND_IN_AFTER = LEASE
_HUNG_AFTER = 3 * WORKER_TIMEOUT
_SETTLES_WITHIN = 500 * MILLISECOND
_PRUNE_INTERVAL = 5 * SECOND
_REPORT_INTERVAL = 300 * SECOND


def sweep(
    store: SqlStore, term: Term | None, by: str, is_own: Callable[[str], bool] = lambda job: False
) -> int:
    """Revoke claims that have expired or are overdue, and return how many.

    With no `term`, it revokes only those that have been so for `STAND_IN_AFTER`. `is_own` says
    whether the worker `by` holds a run. That lease can expire while the store is locked, but the
    worker knows that it is alive.
    """
    found = plans.find_expired_or_overdue(LEEWAY, STAND_IN_AFTER if term is None else 0).run(store)
    stale = [
        (job, claim, worker, expired)
        for job, claim, worker, expired in found
        if not (expired and worker == by and is_own(job))
    ]
    if not stale:
        return 0
    stored, appends, reasons = journal.load(store, [row[0] for row in stale], CHECKPOINT), [], {}
    for job, claim, worker, expired in stale:
        if job in stored and stored[job].claim == claim:
            try:
                draft = JournalDraft(_state_of(store, job, stored[job]), stored[job].now, by)
            except (LookupError, ValueError):  # Unreadable, which its worker has logged.
                continue
            commands.revoke_claim(draft, worker, bool(expired), stand_in=term is None)
            appends.append(journal.to_append(job, draft, claim))
            reasons[job] = draft.entries[-1].data["reason"]
    accepted = journal.requeue(store, appends, term) if appends else set()
    for job in accepted:
        workflow, run_id = journal.run_of(job)
        log.warning("workflow %r, run %r: taken back, because %s", workflow, run_id, reasons[job])
    return len(accepted)


def _state_of(store: SqlStore, job: str, stored: journal.StoredRun) -> RunState:
    state = checkpoints.restore(stored.checkpoint, stored.entries)
    return RunState.of(journal.require(store, job).entries) if state is None else state


class Supervisor:
    """One worker's candidate for supervisor of one store. Its workflows share it."""

    def __init__(
        self,
        store: SqlStore,
        worker: str,
        workflows: Sequence[Emitter],
        is_own: Callable[[str], bool],
    ) -> None:
        self._store, self._worker, self._workflows = store, worker, workflows
        self._is_own = is_own
        self._resume_at = 0
        self._reported: dict[tuple[str, int], int] = {}
        self._election = LeaderElection(
            ELECTION,
            store,
            lease=LEASE / SECOND,
            progress_timeout=_HUNG_AFTER / SECOND,
            holder=worker,
        )
        self.campaign = self._election.campaign(self._lead)

    def await_election(self) -> None:
        """Wait briefly until some worker is elected. Called before the worker's first claim.

        Otherwise the first step runs beside the election's writes. A debugger or a signal that
        stops the process there would stop it with a SQLite file locked, and every worker with it.
        """
        give_up_at = SYSTEM_CLOCK.now() + _SETTLES_WITHIN
        while self.campaign.term is None and SYSTEM_CLOCK.now() < give_up_at:
            leader = self._election.leader()
            if leader is not None and leader.holder != self._worker:
                return
            SYSTEM_CLOCK.sleep(2 * MILLISECOND)

    def pause_sweeps(self) -> None:
        """Give live workers a moment to renew their leases, which may all expire in an outage."""
        self._resume_at = SYSTEM_CLOCK.now() + SECOND

    def stand_in(self) -> None:
        """Sweep without a term. Every worker calls this regularly, whether or not it is elected."""
        if SYSTEM_CLOCK.now() >= self._resume_at:
            sweep(self._store, None, self._worker, self._is_own)

    def _lead(self, term: Term) -> None:
        """Sweep and delete old runs for as long as this worker is the elected supervisor."""
        # Workers that start together get time to register their plans.
        prune_at = SYSTEM_CLOCK.now() + SECOND
        while term.active:
            term.progress()
            now, pause = SYSTEM_CLOCK.now(), SWEEP_INTERVAL
            try:
                if now < self._resume_at:
                    pass
                elif sweep(self._store, term, self._worker, self._is_own) == plans.SWEEP_SIZE:
                    pause = 0
                elif now >= prune_at:
                    self._report_stranded(now)
                    more = run_deletion.prune(self._store, (term.name, term.fence))
                    prune_at, pause = (
                        (now, 10 * MILLISECOND) if more else (now + _PRUNE_INTERVAL, pause)
                    )
            except StoreUnavailable:
                self.pause_sweeps()
            term.sleep(pause / SECOND)

    def _report_stranded(self, now: int) -> None:
        """Warn about stranded runs, at most once in `_REPORT_INTERVAL` for each version."""
        reported, self._reported = self._reported, {}
        for name, version in plans.stranded(self._store):
            again_at = reported.get((name, version), 0)
            if now >= again_at:
                again_at = now + _REPORT_INTERVAL
                log.warning(
                    "workflow %r has runs of version %d, which no worker has", name, version
                )
                for workflow in [each for each in self._workflows if each.name == name][:1]:
                    workflow.emit(RunsStranded, version)
            self._reported[name, version] = again_at
