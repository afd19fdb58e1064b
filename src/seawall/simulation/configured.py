"""Builds, for a simulation, the policies that configuration files list under a name."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from seawall.config.configuration import Configuration, InstanceConfig
from seawall.config.names import NameResolver
from seawall.config.policy_set import PolicySet, one_per_role
from seawall.config.problems import invalid
from seawall.config.sources import Source, Sources
from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.durations import MAX_DURATION, SECOND
from seawall.core.guard import Guard
from seawall.core.settings import Function
from seawall.policies import Bulkhead, LastGood, Pipeline, ThreadPoolBulkhead
from seawall.policies.kinds import all_kinds
from seawall.simulation.dependency import DependencyFailure

# The lists that say which errors a policy acts on. Any of them is taken to cover the dependency's.
_ERROR_LISTS = ("retry_exceptions", "record_exceptions", "serve_on_exceptions")


class Configured:
    """The `build` for `simulate` that gives what `protect(name)` would.

    The arguments are those of `Registry`. `notes` says where the model departs from the files.
    """

    def __init__(
        self,
        *sources: Source,
        name: str,
        profiles: Iterable[str] | None = None,
        names: Mapping[str, Any] | None = None,
    ) -> None:
        self._configuration = configuration = Configuration(
            Sources(sources, profiles).read(), NameResolver(names)
        )
        if configuration.fatal:
            raise invalid(*configuration.fatal)
        kinds = one_per_role([kind for kind in all_kinds() if configuration.listed(kind, name)])
        kinds = sorted(kinds, key=configuration.order)
        if not kinds:
            raise PolicySet(configuration, None, SYSTEM_CLOCK).unknown_name_error(name, all_kinds())
        self._chain = [each for kind in kinds if (each := configuration.listed(kind, name))]
        self.notes = [note for instance in self._chain for note in _notes_on(instance)]
        self._clock: Clock | None = None
        self._shared: dict[str, Guard] = {}

    def __call__(self, clock: Clock) -> Guard:
        if clock is not self._clock:
            self._clock, self._shared = clock, {}
        built: dict[str, Guard] = {}
        return Pipeline(*(self._get(instance, clock, built) for instance in self._chain))

    def _get(self, instance: InstanceConfig, clock: Clock, built: dict[str, Guard]) -> Guard:
        """One object for all processes stands for a shared policy, as if the store took no time."""
        held = self._shared if instance.shared else built
        if instance.title not in held:
            if faults := [each for each in instance.problems if each.unmapped is None]:
                raise invalid(*faults, heading=f"{instance.title} cannot be built:")
            keywords = _modelled(instance)
            if (budget := self._configuration.budget_of(instance)) is not None:
                keywords["budget"] = self._get(budget, clock, built)
            construct: Any = instance.kind.policy
            held[instance.title] = (
                _pool(instance, clock)
                if construct is ThreadPoolBulkhead
                else construct(instance.name, clock=clock, **keywords)
            )
        return held[instance.title]


def _modelled(instance: InstanceConfig) -> dict[str, Any]:
    """The settings without the user's functions, which know only real errors and results."""
    given, functions = instance.keywords, _functions(instance)
    keywords = {name: value for name, value in given.items() if name not in functions}
    if instance.kind.policy is LastGood:
        keywords["key"] = "arguments"
    by_predicate = {"retry_exception_predicate", "record_failure_predicate"} & set(functions)
    for name in _ERROR_LISTS:
        if name in instance.kind.settings and (given.get(name) or by_predicate):
            keywords[name] = (DependencyFailure, *given.get(name, ()))
    return keywords


def _functions(instance: InstanceConfig) -> list[str]:
    settings = instance.kind.settings
    return [
        name
        for name, value in instance.keywords.items()
        if isinstance(settings[name].rule, Function) and not isinstance(value, str)
    ]


def _pool(instance: InstanceConfig, clock: Clock) -> Guard:
    """Threads cannot run on virtual time, so one bulkhead is the pool and another its threads."""
    _, threads = instance.settings.sizes
    places, name = threads + instance.settings.queue_capacity, instance.name
    return Pipeline(
        Bulkhead(name, clock=clock, max_concurrent_calls=places),
        Bulkhead(
            name, clock=clock, max_concurrent_calls=threads, max_wait_duration=MAX_DURATION / SECOND
        ),
    )


def _notes_on(instance: InstanceConfig) -> Sequence[str]:
    left_out = [instance.values[name].key for name in _functions(instance)]
    left_out += [each.key for each in instance.problems if each.unmapped is not None]
    notes = []
    if left_out:
        settings = dict.fromkeys(key.rpartition(".")[2].partition("[")[0] for key in left_out)
        notes.append(
            f"{instance.title} runs without {', '.join(settings)}: functions, and lists with "
            "unknown names, are left out."
        )
    if instance.kind.policy is ThreadPoolBulkhead:
        notes.append(f"{instance.title} is modelled with all of its threads started.")
    return notes
