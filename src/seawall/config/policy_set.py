"""`PolicySet`: the policy objects that are built from one version of the configuration.

A `Registry` holds one set. On a reload it builds a new set while the old one is in use, so a failed
reload changes nothing. The new set reuses the old policy objects, so they keep their state.

See `core/kinds.py` for *kind*, and `configuration.py` for *listed*.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from seawall.config.configuration import BACKOFF_FLAGS, Configuration, InstanceConfig, one_per_role
from seawall.config.problems import ConfigProblem, invalid, listing, nearest
from seawall.core import unlisted
from seawall.core.clock import Clock
from seawall.core.context import using
from seawall.core.errors import ConfigError
from seawall.core.kinds import PolicyKind
from seawall.core.policy import Policy
from seawall.policies import Chaos
from seawall.policies.kinds import BUDGET, all_kinds
from seawall.policies.overrides.holds import built_by_registry

if TYPE_CHECKING:
    from seawall.stores import Store

Key: TypeAlias = tuple[PolicyKind, str]

# Names that come from requests would otherwise fill the memory.
MAX_ON_DEMAND = 10_000


class PolicySet:
    """Policies by kind and name. The registry's lock guards every change."""

    def __init__(
        self, configuration: Configuration, store: "Store | None", clock: Clock, alone: bool = False
    ) -> None:
        self.configuration = configuration
        self.store = store
        self.clock = clock
        # In a test no other process exists, so a shared policy can do without a store.
        self._alone = alone
        self.policies: dict[Key, Policy[Any]] = {}
        # What each policy was built from. One that was added in code has no entry.
        self.built_from: dict[Key, InstanceConfig] = {}
        # The policies that the registry has not yet emitted `PolicyAdded` for.
        self.fresh: list[Policy[Any]] = []
        self._on_demand = 0

    def follow(self, before: "PolicySet") -> list[tuple[Policy[Any], dict[str, Any]]]:
        """Reuse the policies of `before` and build the others. Nothing in use is changed.

        Returns the settings updates that the reused policies need. They are already validated.
        """
        updates, errors = [], []
        for key, policy in before.policies.items():
            old, new = before.built_from.get(key), self.configuration.instance(*key)
            if old is None:
                if key in self.configuration.instances:
                    errors.append(f"{policy.title} was added in code, and is configured too")
                self.policies[key] = policy
            elif new is not None:
                try:
                    updates.append((policy, _changed_settings(policy, old, new)))
                except ConfigError as error:
                    errors.append(str(error))
                self._add(key, policy, new)
        if errors:
            raise ConfigError(listing(errors))
        for key, instance in self.configuration.instances.items():
            if key not in self.policies and not self._problems_of(instance):
                self._build(instance)
        # Only now are all the budgets in place.
        for key, old in before.built_from.items():
            if (new := self.built_from.get(key)) is not None and new.budget != old.budget:
                updates.append((self.policies[key], {"budget": self._budget_of(new)}))
        return [(policy, changes) for policy, changes in updates if changes]

    def get(self, kind: PolicyKind, name: str) -> Policy[Any]:
        """The policy, built from a config if it is not listed."""
        if (policy := self.policies.get((kind, name))) is not None:
            return policy
        instance = self.configuration.instance(kind, name)
        if instance is None:
            raise self.unknown_name_error(name, [kind])
        if (policy := self.policies.get((kind, instance.name))) is not None:
            return policy
        if problems := self._problems_of(instance):
            raise invalid(*problems, heading=f"{instance.title} cannot be built:")
        if self._on_demand >= MAX_ON_DEMAND:
            raise ConfigError(
                f"{instance.title} is not listed, and {MAX_ON_DEMAND:,} policies have already "
                "been built from configs. For a limit by user or key, use RateLimiter.for_key."
            )
        return self._build(instance)

    def apply_chaos_switch(self, policies: Iterable[Policy[Any]]) -> None:
        """Makes `seawall.chaos.enabled: false` win over `update` and over policies from code."""
        for policy in policies:
            if isinstance(policy, Chaos):
                policy.switched_off = self.configuration.is_chaos_off

    def forget(self, key: Key) -> None:
        """Drop a policy that is not listed."""
        del self.policies[key]
        if self.built_from.pop(key, None) is not None:
            self._on_demand -= 1

    def chain(self, name: str, kinds: Sequence[PolicyKind] | None) -> list[Policy[Any]]:
        """The policies that guard `name`, outermost first."""
        if kinds is None:
            kinds = one_per_role([kind for kind in all_kinds() if self._is_listed(kind, name)])
            if not kinds:
                raise self.unknown_name_error(name, all_kinds())
        return [self.get(kind, name) for kind in sorted(kinds, key=self.configuration.order)]

    def _is_listed(self, kind: PolicyKind, name: str) -> bool:
        was_added = (kind, name) in self.policies and (kind, name) not in self.built_from
        return was_added or self.configuration.listed(kind, name) is not None

    def _problems_of(self, instance: InstanceConfig) -> Sequence[ConfigProblem]:
        if instance.shared and self.store is None and not self._alone:
            shared = instance.values["shared"]
            fix = "Pass store=seawall.connect(...) to the registry."
            no_store = ConfigProblem(
                shared.origin, shared.key, "a shared policy needs a store", fix
            )
            return (*instance.problems, no_store)
        budget = self.configuration.budget_of(instance)
        return instance.problems if budget is None else (*instance.problems, *budget.problems)

    def _budget_of(self, instance: InstanceConfig) -> Policy[Any] | None:
        return None if instance.budget is None else self.get(BUDGET, instance.budget)

    def _build(self, instance: InstanceConfig) -> Policy[Any]:
        """Create the policy for `instance`, and add it to the set."""
        construct: Any = instance.kind.policy
        sharing: dict[str, Any] = {"store": self.store} if instance.shared else {}
        if instance.budget is not None:
            sharing["budget"] = self._budget_of(instance)
        with using(built_by_registry, True), unlisted.hidden():
            policy: Policy[Any] = construct(
                instance.name, clock=self.clock, **sharing, **instance.keywords
            )
        self._add((instance.kind, instance.name), policy, instance)
        self.fresh.append(policy)
        return policy

    def _add(self, key: Key, policy: Policy[Any], instance: InstanceConfig) -> None:
        self.built_from[key] = instance
        self.policies[key] = policy
        self._on_demand += key not in self.configuration.instances

    def unknown_name_error(self, name: str, kinds: Sequence[PolicyKind]) -> ConfigError:
        """Return the error for a name that is not configured, with suggestions."""
        keys = [*self.configuration.instances, *self.policies]
        names = list(dict.fromkeys(each for kind, each in keys if kind in kinds))
        if len(kinds) == 1:
            kind = kinds[0]
            message = (
                f"no {kind.label} is named {name!r}, and {kind.section} has no configs.default."
            )
            if "default" in names:
                message += " An instance named 'default' is not inherited; move it under configs."
            if others := [each.label for each in all_kinds() if self._is_listed(each, name)]:
                message += f" The name has a {' and a '.join(others)}."
        else:
            message = f"no kind of policy lists {name!r} under instances."
        if near := nearest(name, [each for each in names if each != name], 3):
            message += f" Did you mean {' or '.join(map(repr, near))}?"
        elif names:
            more = ", ..." if len(names) > 10 else ""
            message += f" The names are {', '.join(map(repr, names[:10]))}{more}."
        return ConfigError(message)


def _changed_settings(
    policy: Policy[Any], old: InstanceConfig, new: InstanceConfig
) -> dict[str, Any]:
    """Return only the settings that the sources changed, so other values from `update` stay."""
    if new.problems:
        raise invalid(*new.problems, heading=f"{new.title} would break:")
    if new.shared != old.shared:
        raise ConfigError(f"{new.title}: shared cannot change without a restart")
    if new.settings == old.settings and new.values.keys() == old.values.keys():
        return {}
    changes = {
        name: getattr(new.settings, name)
        for name in new.kind.settings
        if _differ(getattr(new.settings, name), getattr(old.settings, name))
    }
    if any(name.startswith(("exponential_", "randomized_")) for name in changes):
        for flag in BACKOFF_FLAGS & new.kind.settings.keys():
            changes.setdefault(flag, getattr(policy.settings, flag))
    policy.settings.build(new.title, changes, base=policy.settings)
    return changes


def _differ(new: object, old: object) -> bool:
    """Compare types too: a default may have its own type, to differ from a written value."""
    return new != old or (isinstance(new, float) and type(new) is not type(old))
