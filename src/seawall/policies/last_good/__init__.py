"""`LastGood`: answers a failed call with an earlier result."""

from seawall.policies.last_good.policy import LastGood

__all__ = ["LastGood"]
