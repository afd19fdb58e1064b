"""The settings of a leader election, and the timing that follows from them.

The *lease* is the right to lead. It expires in the shared database (the *store*) unless the leader
renews it. With the default lease of 15 s, the leader renews every 3 s, and stops leading 12 s after
its last renewal. A *standby* (a process that waits to lead) can take over after 15 s.
"""

from dataclasses import dataclass

from seawall.core.durations import MILLISECOND
from seawall.core.settings import Duration, Settings, setting

# These three are fractions of the lease. A leader trusts its lease for less time than the store
# keeps it. The margin allows for clocks that run at different rates, and for work to stop.
TRUSTED_FRACTION = 0.8
RENEW_FRACTION = 0.2
# The timeout of a store call. It leaves time for another call, on a new connection.
TIMEOUT_FRACTION = 0.4

# The longest that a standby waits between reads of the lease, and so to notice a resignation.
POLL_INTERVAL = 300 * MILLISECOND


@dataclass(frozen=True, kw_only=True, slots=True)
class ElectionSettings(Settings):
    """The settings of a `LeaderElection`. Durations are in seconds."""

    lease: float = setting(
        15.0, Duration(100 * MILLISECOND), "How long the others wait for a dead or frozen leader."
    )
    progress_timeout: float | None = setting(
        None,
        Duration(MILLISECOND),
        "A leader that has not called `term.progress()` for this long loses its term.",
    )
