"""Cancels a run's child runs, and theirs, in the transaction that cancels the run itself.

Otherwise a child would learn of it only from its parent's worker, and could start a pivot until
then. The runs are locked from the top down. A locked run starts no child, so none is missed.

The items of a fan-out have no pivot and no children, so they are left to the parent's worker.
"""

from seawall.core.audit import NewEntry
from seawall.core.durations import SECOND
from seawall.stores.base import TIMEOUT
from seawall.stores.dialect import Execute
from seawall.stores.sql import SqlStore
from seawall.work.storage import runs
from seawall.work.workflow import commands, journal
from seawall.work.workflow.state import JournalDraft, RunState

#: The children whose journals are in memory at once.
_BATCH_SIZE = 200
#: What each unfinished child adds to the transaction's timeout.
_TIME_PER_CHILD = SECOND // 100


def append_cancel(store: SqlStore, job: str, draft: JournalDraft, entry: NewEntry) -> bool:
    """Like `journal.append_draft`, for a run that is being undone. Its descendants are told too.

    `draft` is empty if the run was being undone already. Its descendants may still not know that.
    """
    cause = draft.state.cause or ""

    def write(execute: Execute) -> bool:
        if draft.entries and not journal.draft_write(store, job, draft, entry).run_in(execute):
            return False
        parents = [job]
        while parents:
            children, parents = runs.lock_open_children(parents).run_in(execute), []
            for first in range(0, len(children), _BATCH_SIZE):
                batch = children[first : first + _BATCH_SIZE]
                parents += _tell(store, execute, batch, cause, draft.by)
        return True

    unfinished = sum(each.active for each in draft.state.children.values())
    return store.transaction(write, timeout=TIMEOUT + unfinished * _TIME_PER_CHILD)


def _tell(
    store: SqlStore, execute: Execute, jobs: list[str], cause: str, by: str | None
) -> list[str]:
    """Tell these locked runs of `cause`. Returns those whose own children have to be told."""
    appends, woken, parents = [], [], []
    for job, stored in journal.load_with(lambda read: read.run_in(execute), jobs).items():
        state = RunState.of(stored.entries)
        commands.tell_of_cancel(draft := JournalDraft(state, stored.now, by), cause)
        if draft.entries:
            appends.append(journal.to_append(job, draft))
            woken += [job] * (state.ended is None)
        # A run that has reached its pivot only moves forward, and needs its children for that.
        if state.children and (state.cause or commands.follows_parent(state)):
            parents.append(job)
    if appends:
        queues = set(map(journal.queue_of, woken))
        runs.append_locked(appends, woken).notifying(store, *queues).run_in(execute)
    return parents
