"""Applies a registry's `queue` and `workflow` sections to the queues and workflows of the process.

Of the registries that have such a section, the one that was loaded last applies.

Code declares a queue with its settings, and a file can override them by the queue's name. The
`Registry` creates a `WorkOverrides` at each load. Queues and workflows call it, through
`work/live_settings.py`, to get their overridden settings.
"""

from typing import Any

from seawall.config.policy_set import PolicySet
from seawall.config.problems import ConfigProblem, invalid
from seawall.config.work_kinds import work_kinds


class WorkOverrides:
    """The overrides of one `PolicySet`. Raises `ConfigError` if they do not fit the code."""

    def __init__(self, policy_set: PolicySet) -> None:
        self._configuration = policy_set.configuration
        # A copy, because a queue may be created on any thread, without the registry's lock.
        self._policies = dict(policy_set.policies)
        if self._configuration.work_kinds:
            from seawall.work import live_settings

            live_settings.check(self)

    def __call__(self, section: str, name: str) -> dict[str, Any]:
        """Return the settings that the configuration gives to this queue or workflow."""
        kind, configuration = work_kinds()[section], self._configuration
        if (instance := configuration.instance(kind, name)) is None:
            return {}
        values, problems = instance.keywords, [*instance.problems]
        for setting in () if problems else values.keys() & kind.references.keys():
            used = configuration.listed(kind.references[setting], values[setting])
            assert used is not None  # Otherwise the instance has a problem.
            values[setting] = self._policies.get((used.kind, used.name))
            if values[setting] is None:
                written = instance.values[setting]
                message = (
                    f"{used.title} cannot be built. If it is shared, the registry needs a store"
                )
                problems += used.problems or [ConfigProblem(written.origin, written.key, message)]
        if problems:
            raise invalid(*problems, heading=f"{instance.title} cannot be configured:")
        return values

    def apply(self) -> None:
        """Make the queues and workflows follow these overrides, if there are any."""
        if self._configuration.work_kinds:
            from seawall.work import live_settings

            live_settings.publish(self)

    def withdraw(self) -> None:
        """If these overrides apply, give the queues and workflows their code's settings again."""
        if self._configuration.work_kinds:
            from seawall.work import live_settings

            live_settings.publish(None, instead_of=self)
