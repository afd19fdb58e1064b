"""Warns about work that has no partition, in a queue or workflow that has `ordered=True`."""

from seawall.core.log import Throttle, log

_THROTTLE = Throttle(per_minute=1)


def warn_unordered(title: str, noun: str) -> None:
    """Log that a `noun` (job or run) of the queue or workflow `title` has no place in any order."""
    if (suffix := _THROTTLE.admit(title)) is not None:
        log.warning(
            "%s has ordered=True, but a %s with no partition= runs in any order. For one order "
            "over all of them, give each the same partition%s",
            title,
            noun,
            suffix,
        )
