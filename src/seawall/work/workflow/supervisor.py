"""The supervisor: takes runs back from workers that are silent or stuck.

Every worker with a workflow stands for the post, and one per store holds it. It reads only leases,
due times and journals, so it looks after workflows whose code it does not have. Each of its writes
names its term, so a supervisor that has been replaced changes nothing.

Supervisors can die one after another, and a takeover must not wait for that to end. So any worker
stands in for a run that has been left for longer than one change of supervisor takes.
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
from seawall.work.storage import plans
from seawall.work.storage.operations import TIMEOUT
from seawall.work.storage.runs import CHECKPOINT
from seawall.work.workflow import checkpoints, commands, journal
from seawall.work.workflow.events import RunsStranded
from seawall.work.workflow.state import JournalDraft, RunState

ELECTION = "seawall.supervisor"
# Short, because runs that a dead supervisor's own worker held wait for its successor. Losing the
# post by mistake costs nothing.
LEASE = 2 * SECOND
SWEEP_EVERY = 200 * MILLISECOND
# A healthy scheduler ends an overdue attempt itself, and so gets this long to do it.
LEEWAY = SECOND
NEGLECTED_AFTER = LEASE
_HUNG_AFTER = 3 * TIMEOUT
_SETTLES_WITHIN = 500 * MILLISECOND
_TIDY_EVERY = 5 * SECOND
_REPORT_EVERY = 300 * SECOND


def sweep(
    store: SqlStore, term: Term | None, by: str, is_own: Callable[[str], bool] = lambda job: False
) -> int:
    """Take back claims that have lapsed or are overdue, and give how many.

    With no `term`, only those that are neglected. `is_own` says whether the worker `by` is driving
    a run. Its lease can lapse while the store is locked, but that worker knows that it is alive.
    """
    found = plans.find_lapsed_or_overdue(LEEWAY, NEGLECTED_AFTER if term is None else 0).run(store)
    troubled = [
        (job, claim, worker, lapsed)
        for job, claim, worker, lapsed in found
        if not (lapsed and worker == by and is_own(job))
    ]
    if not troubled:
        return 0
    stored, changes = journal.load(store, [row[0] for row in troubled], CHECKPOINT), {}
    for job, claim, worker, lapsed in troubled:
        if job in stored and stored[job].claim == claim:
            try:
                draft = JournalDraft(_progress(store, job, stored[job]), stored[job].now, by)
            except (LookupError, ValueError):  # Its worker has said so. The others go on.
                continue
            commands.revoke_claim(draft, worker, bool(lapsed), stand_in=term is None)
            changes[job] = journal.Change(job, draft, claim)
    accepted = journal.requeue(store, list(changes.values()), term) if changes else set()
    for job in accepted:
        reason = changes[job].draft.entries[-1].data["reason"]
        log.warning("workflow %r, run %r: taken back, because %s", *journal.run_of(job), reason)
    return len(accepted)


def _progress(store: SqlStore, job: str, stored: journal.StoredRun) -> RunState:
    progress = checkpoints.restore(stored.checkpoint, stored.entries)
    return RunState.of(journal.require(store, job).entries) if progress is None else progress


class Supervisor:
    """One worker's candidacy in one store, shared by its workflows."""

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
        self.campaign = self._election.campaign(self._serve)

    def await_election(self) -> None:
        """Wait a moment for the post to be filled, before the worker's first claim.

        Otherwise the first step runs beside the election's writes. A debugger or a signal that
        stops the process there would stop it with a SQLite file locked, and every worker with it.
        """
        give_up_at = SYSTEM_CLOCK.now() + _SETTLES_WITHIN
        while self.campaign.term is None and SYSTEM_CLOCK.now() < give_up_at:
            leader = self._election.leader()
            if leader is not None and leader.holder != self._worker:
                return
            SYSTEM_CLOCK.sleep(2 * MILLISECOND)

    def hold_off(self) -> None:
        """After an outage every lease has lapsed, so live workers get a moment to renew."""
        self._resume_at = SYSTEM_CLOCK.now() + SECOND

    def stand_in(self) -> None:
        """Called now and then by a worker, whether or not it has the post."""
        if SYSTEM_CLOCK.now() >= self._resume_at:
            sweep(self._store, None, self._worker, self._is_own)

    def _serve(self, term: Term) -> None:
        # Workers that start together get time to say what they serve.
        tidy_at = SYSTEM_CLOCK.now() + SECOND
        while term.active:
            term.progress()
            now, pause = SYSTEM_CLOCK.now(), SWEEP_EVERY
            try:
                if now < self._resume_at:
                    pass
                elif sweep(self._store, term, self._worker, self._is_own) == plans.SWEEP_SIZE:
                    pause = 0
                elif now >= tidy_at:
                    self._report_stranded(now)
                    more = plans.prune(self._store, (term.name, term.fence))
                    tidy_at, pause = (now, 10 * MILLISECOND) if more else (now + _TIDY_EVERY, pause)
            except StoreUnavailable:
                self.hold_off()
            term.sleep(pause / SECOND)

    def _report_stranded(self, now: int) -> None:
        reported, self._reported = self._reported, {}
        for name, version in plans.stranded(self._store):
            again_at = reported.get((name, version), 0)
            if now >= again_at:
                again_at = now + _REPORT_EVERY
                log.warning(
                    "workflow %r has runs of version %d, which no worker has", name, version
                )
                for workflow in [each for each in self._workflows if each.name == name][:1]:
                    workflow.emit(RunsStranded, version)
            self._reported[name, version] = again_at
