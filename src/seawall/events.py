"""Every event class. Pass them to `subscribe` to choose what a listener receives.

Each class is defined in the `events.py` of its feature, and is imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from seawall.core.events import Event as Event
from seawall.core.events import event_classes

if TYPE_CHECKING:
    from seawall.config.events import *
    from seawall.election.events import *
    from seawall.health.events import *
    from seawall.policies.adaptive.events import *
    from seawall.policies.breaker.events import *
    from seawall.policies.budget.events import *
    from seawall.policies.bulkhead.events import *
    from seawall.policies.chaos.events import *
    from seawall.policies.hedge.events import *
    from seawall.policies.last_good.events import *
    from seawall.policies.limiter.events import *
    from seawall.policies.retry.events import *
    from seawall.policies.shared.events import *
    from seawall.policies.timelimiter.events import *
    from seawall.work.queues.events import *
    from seawall.work.workflow.events import *
else:
    # In the order of the import layers, so that a policy's event does not load the stores.
    _MODULES = (
        "policies.adaptive.events",
        "policies.breaker.events",
        "policies.budget.events",
        "policies.bulkhead.events",
        "policies.chaos.events",
        "policies.hedge.events",
        "policies.last_good.events",
        "policies.limiter.events",
        "policies.retry.events",
        "policies.timelimiter.events",
        "policies.shared.events",
        "config.events",
        "election.events",
        "health.events",
        "work.queues.events",
        "work.workflow.events",
    )

    def _classes():
        for module in _MODULES:
            yield from event_classes(import_module(f"seawall.{module}"))

    def __getattr__(name):
        if name == "__all__":
            return sorted(["Event", *(each.__name__ for each in _classes())])
        for each in () if name.startswith("_") else _classes():
            if each.__name__ == name:
                globals()[name] = each
                return each
        raise AttributeError(f"module 'seawall.events' has no attribute {name!r}")

    def __dir__():
        return __getattr__("__all__")
