"""`Candidate`: the name, store and settings with which a process takes part in a leader election.

`LeaderElection` extends it with the public methods. The other modules of this package depend only
on this base class, which avoids an import cycle.

The *holder* is the name under which other processes see this one as the leader.
"""

import os

from seawall.core.clock import Clock
from seawall.core.durations import DurationLike
from seawall.core.errors import ConfigError
from seawall.core.events import Emitter
from seawall.election.settings import ElectionSettings
from seawall.stores.base import Store
from seawall.stores.leases import SCHEMA
from seawall.stores.sql import require_durable

_MAX_NAME_LENGTH = 200


class Candidate(Emitter):
    """The base of `LeaderElection`: the part that campaigns and lease renewers need."""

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
        """The name by which other processes see this candidate."""
        import socket

        return self._holder or f"{socket.gethostname()}:{os.getpid()}"


def _check_text(what: str, text: object) -> None:
    if not (isinstance(text, str) and 0 < len(text) <= _MAX_NAME_LENGTH and text.isprintable()):
        raise ConfigError(
            f"the {what} of a leader election must be 1 to {_MAX_NAME_LENGTH} printable characters"
        )
