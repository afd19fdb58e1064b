"""The settings of an election, and the timing that follows from its lease."""

from dataclasses import dataclass

from seawall.core.durations import MILLISECOND
from seawall.core.settings import Duration, Settings, setting

# As fractions of the lease. A leader trusts its lease for less time than the store honours it,
# which leaves room for clocks that run at different rates, and for work to stop.
TRUSTED = 0.8
RENEW_AFTER = 0.2
# A call that takes longer is given up, so that the next can try a new connection.
TIMEOUT_FRACTION = 0.4

# The longest pause between two looks at the lease, which is how soon a resignation is noticed.
POLL = 300 * MILLISECOND


@dataclass(frozen=True, kw_only=True, slots=True)
class ElectionSettings(Settings):
    lease: float = setting(
        15.0, Duration(100 * MILLISECOND), "How long the others wait for a leader that is silent."
    )
    progress_timeout: float | None = setting(
        None,
        Duration(MILLISECOND),
        "A leader that has not called `term.progress()` for this long loses its term.",
    )
