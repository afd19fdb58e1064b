"""The ready-made health checks of `seawall.checks`, and two helpers that they share.

A *check* is a function with no arguments, which users pass to `Health.add`. It passes if it
returns, and a dict that it returns is shown as its details. It raises `CheckFailed` to fail, or
`Degraded` to warn.
"""

from seawall.core.deadline import remaining
from seawall.health.check import CheckFunction

# Seconds. Used when a check is called directly, and so has no deadline.
_DEFAULT_TIMEOUT = 10.0


def mark_external(check: CheckFunction) -> CheckFunction:
    """Mark a check of an external dependency. `Health.add` does not accept it for liveness.

    A failed liveness probe restarts the process, which cannot repair a dependency.
    """
    vars(check)["is_external"] = True
    return check


def time_left() -> float:
    """Return the seconds until the check times out.

    Use it as a socket's timeout, so that a dependency that hangs does not keep the check's thread.
    """
    left = remaining()
    return _DEFAULT_TIMEOUT if left is None else max(left, 0.001)
