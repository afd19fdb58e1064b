"""Leader election, as its users see it."""

import os

from seawall.core.clock import Clock
from seawall.core.durations import DurationLike, nanos
from seawall.core.errors import ConfigError
from seawall.core.events import Emitter
from seawall.core.settings import Duration
from seawall.core.waits import wait
from seawall.election.campaign import Callback, Campaign
from seawall.election.leadership import LeadershipContext
from seawall.election.settings import ElectionSettings
from seawall.stores.base import Store
from seawall.stores.leases import SCHEMA, Leader, held
from seawall.stores.sql import require_durable

_MAX_NAME_LENGTH = 200


class LeaderElection(Emitter):
    """Chooses one leader among the processes that use this name in this store.

    `holder` is what the others see of this candidate; by default its host and process id.
    """

    kind = "leader_election"

    def __init__(
        self,
        name: str,
        store: Store,
        *,
        lease: DurationLike = 15.0,
        progress_timeout: DurationLike | None = None,
        holder: str | None = None,
        clock: Clock | None = None,
    ) -> None:
        super().__init__(name, clock)
        _check_text("name", name)
        if holder is not None:
            _check_text("holder", holder)
        self.store = require_durable(store, self.title)
        self.store.register_schemas(SCHEMA)
        self.settings = ElectionSettings.build(
            self.title, {"lease": lease, "progress_timeout": progress_timeout}
        )
        self._holder = holder

    @property
    def holder(self) -> str:
        """The name under which this process stands."""
        import socket

        return self._holder or f"{socket.gethostname()}:{os.getpid()}"

    def lead(self, timeout: DurationLike | None = None) -> LeadershipContext:
        """A `with` or `async with` block that waits to be elected, gives the `Term`, then resigns.

        After `timeout` it raises `NotElected`; 0 tries once. If the term is lost, an async body is
        cancelled and the block raises `LeadershipLost`. A plain body must watch `term.active`.
        """
        max_wait = None if timeout is None else nanos(Duration().check("timeout", timeout))
        return LeadershipContext(self, max_wait)

    def campaign(self, on_elected: Callback, on_lost: Callback | None = None) -> Campaign:
        """A `Campaign` that calls `on_elected(term)` and `on_lost(term)` for each term it wins.

        The term goes on after `on_elected` has returned, and is resigned if it raises.
        """
        return Campaign(self, on_elected, on_lost)

    def leader(self) -> Leader | None:
        """Who leads now, according to the store."""
        return next(iter(held(self.store, self.name)), None)

    async def leader_async(self) -> Leader | None:
        """Like `leader`."""
        return await wait(self.store.steps(self.leader))

    def __repr__(self) -> str:
        return f"<LeaderElection {self.name!r}>"


def leaders(store: Store) -> list[Leader]:
    """The leader of every election in `store` that has one, by name."""
    return held(require_durable(store, "an election"))


def _check_text(what: str, text: object) -> None:
    if not (isinstance(text, str) and 0 < len(text) <= _MAX_NAME_LENGTH and text.isprintable()):
        raise ConfigError(
            f"the {what} of a leader election must be 1 to {_MAX_NAME_LENGTH} printable characters"
        )
