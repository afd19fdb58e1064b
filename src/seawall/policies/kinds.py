"""The registered kinds of policy: the built-in ones, and those that users add.

A *kind* is the declaration of one class of policy, such as `Retry`: its section in configuration
files, its metrics and its position among other policies (`core/kinds.py`). `protect(name)` wraps a
function in all the configured policies of that name, in that order.

Configuration and telemetry read this table. A kind can be registered at any time, so they must
not copy it at import. A program that only builds policies in code never imports this module.
"""

from collections.abc import Callable
from typing import Any

from seawall.core.errors import ConfigError
from seawall.core.kinds import PolicyKind
from seawall.core.policy import Policy
from seawall.core.settings import Instance, relaxed
from seawall.policies.adaptive.kind import ADAPTIVE_BULKHEAD
from seawall.policies.breaker.kind import CIRCUIT_BREAKER
from seawall.policies.budget.kind import BUDGET as BUDGET
from seawall.policies.bulkhead.kind import BULKHEAD
from seawall.policies.chaos.kind import CHAOS as CHAOS
from seawall.policies.hedge.kind import HEDGE
from seawall.policies.last_good.kind import LAST_GOOD
from seawall.policies.limiter.kind import RATE_LIMITER
from seawall.policies.retry.kind import RETRY
from seawall.policies.thread_pool.kind import THREAD_POOL_BULKHEAD
from seawall.policies.timelimiter.kind import TIME_LIMITER

#: The kinds by name. To loop over them, use `all_kinds`.
KINDS: dict[str, PolicyKind] = {}
#: The kinds by their name and by their section in configuration files. The keys are `relaxed`:
#: in lower case, without separators.
BY_SECTION: dict[str, PolicyKind] = {}


def all_kinds() -> tuple[PolicyKind, ...]:
    """Return the kinds in the order of their registration."""
    return tuple(KINDS.values())


def register_kind(kind: PolicyKind) -> Callable[[], None]:
    """Make a kind of policy known to registries, metrics, the actuator and the dashboard.

    Call it before a registry reads a file that uses the kind. Returns a function that undoes the
    registration, for tests. Raises `ConfigError` if another kind has the same name.
    """
    Instance(PolicyKind).check("kind", kind)
    spellings = {relaxed(kind.name), relaxed(kind.section)}
    for spelling in spellings & BY_SECTION.keys():
        owner = BY_SECTION[spelling].policy
        raise ConfigError(
            f"the kind {kind.name!r} is already registered, by {owner.__module__}.{owner.__name__}"
        )
    for event in kind.events:
        if event.kind != kind.name and event.kind not in KINDS:
            raise ConfigError(f"{event.__name__}.kind is {event.kind!r}, not {kind.name!r}")
    KINDS[kind.name] = kind
    BY_SECTION.update(dict.fromkeys(spellings, kind))

    def unregister() -> None:
        if KINDS.get(kind.name) is kind:
            for spelling in spellings:
                del BY_SECTION[spelling]
            del KINDS[kind.name]

    return unregister


def kind_of(given: object) -> PolicyKind:
    """Return the kind for a policy class, or for a name in any spelling."""
    name = given.kind if isinstance(given, type) and issubclass(given, Policy) else given
    if isinstance(name, str) and relaxed(name) in BY_SECTION:
        return BY_SECTION[relaxed(name)]
    raise ConfigError(
        f"{given!r} is not a kind of policy. The kinds are {', '.join(KINDS)}. "
        "To add your own, call seawall.extend.register_kind."
    )


def inside(policy: type[Policy[Any]]) -> float:
    """Return the `order` that makes `protect` put a kind directly inside `policy`."""
    return _order_beside(policy, 1)


def outside(policy: type[Policy[Any]]) -> float:
    """Return the `order` that makes `protect` put a kind directly outside `policy`."""
    return _order_beside(policy, -1)


def _order_beside(policy: type[Policy[Any]], direction: int) -> float:
    """Return the order halfway to the next kind, but less than a whole number away."""
    order = kind_of(policy).order
    distances = [(each.order - order) * direction for each in all_kinds()]
    return order + direction * min([1, *(each for each in distances if each > 0)]) / 2


for _kind in (
    *(RETRY, CIRCUIT_BREAKER, RATE_LIMITER, TIME_LIMITER, BULKHEAD, THREAD_POOL_BULKHEAD),
    *(BUDGET, HEDGE, ADAPTIVE_BULKHEAD, LAST_GOOD, CHAOS),
):
    register_kind(_kind)
