"""Builds, for a simulation, the policies that configuration files list under a name.

`seawall simulate` uses `Configured`, so that users can test their real configuration. The
simulation has no threads, no shared database and no real errors. So a thread pool is modelled by
bulkheads, a shared policy is one object, and the user's predicates are left out. An
`InstanceConfig` has the settings of one policy.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from seawall.config.configuration import Configuration, InstanceConfig
from seawall.config.names import NameResolver
from seawall.config.policy_set import PolicySet
from seawall.config.problems import invalid
from seawall.config.sources import Source, Sources
from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.durations import MAX_DURATION, SECOND
from seawall.core.guard import Guard
from seawall.core.settings import Function
from seawall.policies import Bulkhead, LastGood, Pipeline, ThreadPoolBulkhead
from seawall.policies.kinds import all_kinds
from seawall.simulation.dependency import DependencyFailure

# The lists of errors that a policy acts on. Each is assumed to include the dependency's error.
_ERROR_LISTS = ("retry_exceptions", "record_exceptions", "serve_on_exceptions")


class Configured:
    """A `build` function for `simulate` that builds the same policies as `protect(name)`.

    The arguments are those of `Registry`. `notes` lists where the model differs from the files.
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
        self._chain = configuration.chain(name)
        if not self._chain:
            raise PolicySet(configuration, None, SYSTEM_CLOCK).unknown_name_error(name, all_kinds())
        self.notes = [note for instance in self._chain for note in _notes_on(instance)]
        self._clock: Clock | None = None
        self._shared: dict[str, Guard] = {}

    def __call__(self, clock: Clock) -> Guard:
        if clock is not self._clock:
            self._clock, self._shared = clock, {}
        built: dict[str, Guard] = {}
        return Pipeline(*(self._get(instance, clock, built) for instance in self._chain))

    def _get(self, instance: InstanceConfig, clock: Clock, built: dict[str, Guard]) -> Guard:
        """Return the policy. A shared one is one object for all processes, and has no store."""
        held = self._shared if instance.shared else built
        if instance.title not in held:
            if problems := [each for each in instance.problems if each.unmapped is None]:
                raise invalid(*problems, heading=f"{instance.title} cannot be built:")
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
    """Return the settings without the user's functions, which expect real errors and results."""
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
        if isinstance(settings[name].validator, Function) and not isinstance(value, str)
    ]


def _pool(instance: InstanceConfig, clock: Clock) -> Guard:
    """Model a thread pool as two bulkheads, because threads cannot run on virtual time."""
    _, threads = instance.settings.sizes
    permits, name = threads + instance.settings.queue_capacity, instance.name
    return Pipeline(
        Bulkhead(name, clock=clock, max_concurrent_calls=permits),
        Bulkhead(
            name, clock=clock, max_concurrent_calls=threads, max_wait_duration=MAX_DURATION / SECOND
        ),
    )


def _notes_on(instance: InstanceConfig) -> Sequence[str]:
    """Return a sentence for each way in which the model differs from this policy."""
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
