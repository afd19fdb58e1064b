"""`LeaderElection` and `leaders`, the public entry points of leader election.

Users need an election when exactly one of several processes must do a job, such as a nightly
export:

    with LeaderElection("export", store).lead() as term:
        while term.active:
            export_next_batch(fence=term.fence)
"""

from seawall.core.durations import DurationLike, nanos
from seawall.core.settings import Duration
from seawall.core.waits import wait
from seawall.election.campaign import Callback, Campaign
from seawall.election.candidate import Candidate
from seawall.election.leadership import LeadershipContext
from seawall.stores.base import Store
from seawall.stores.leases import Leader, held
from seawall.stores.sql import require_durable


class LeaderElection(Candidate):
    """Chooses one leader among the processes that use the same `name` in the same `store`.

    The leader holds a lease and renews it in the background. If it stops, another process takes
    over after `lease`. With `progress_timeout`, a leader must also call `term.progress()` that
    often. `holder` is the name that other processes see; the default is the host and process id.
    """

    def lead(self, timeout: DurationLike | None = None) -> LeadershipContext:
        """Return a context manager that waits to be elected, yields the `Term`, and then resigns.

        Use it in `with` or `async with`. After `timeout` it raises `NotElected`; 0 tries once. If
        the term is lost, an async body is cancelled and the block raises `LeadershipLost`. A sync
        body must check `term.active` itself.
        """
        max_wait = None if timeout is None else nanos(Duration().check("timeout", timeout))
        return LeadershipContext(self, max_wait)

    def campaign(self, on_elected: Callback, on_lost: Callback | None = None) -> Campaign:
        """Return a `Campaign` that calls `on_elected(term)` and `on_lost(term)` for each term.

        The term continues after `on_elected` returns. If `on_elected` raises, the process resigns.
        """
        return Campaign(self, on_elected, on_lost)

    def leader(self) -> Leader | None:
        """Return the current leader according to the store, or `None` if there is none."""
        return next(iter(held(self.store, self.name)), None)

    async def leader_async(self) -> Leader | None:
        """Like `leader`."""
        return await wait(self.store.steps(self.leader))

    def __repr__(self) -> str:
        return f"<LeaderElection {self.name!r}>"


def leaders(store: Store) -> list[Leader]:
    """Return the current leader of every election in `store`, sorted by the election's name."""
    return held(require_durable(store, "an election"))
