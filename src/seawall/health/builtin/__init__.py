"""The checks that `seawall.checks` offers."""

from seawall.core.deadline import remaining
from seawall.health.check import CheckFunction

_WHEN_CALLED_DIRECTLY = 10.0


def looks_outside(check: CheckFunction) -> CheckFunction:
    """Mark a check that a restart of this process would not mend, so that liveness refuses it."""
    vars(check)["looks_outside"] = True
    return check


def time_left() -> float:
    """A socket timeout that ends with the check's own, so that its thread comes back."""
    left = remaining()
    return _WHEN_CALLED_DIRECTLY if left is None else max(left, 0.001)
