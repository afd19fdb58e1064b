"""The `queue` and `workflow` sections of a configuration.

An entry there builds nothing. It overrides settings of the queue or workflow that code declares
under the same name. `seawall.work` is imported only when a source has one of these sections.

A *kind* describes one section of the configuration, such as `retry`: its name and its settings.
These two sections are described by a subclass, `WorkKind`, so that the code which parses policies
parses them too. `work_overrides.py` applies the result.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from seawall.core.kinds import EntryName, PolicyKind
from seawall.core.policy import Policy
from seawall.core.settings import Instance, SettingSpec, declared, relaxed
from seawall.policies.kinds import BY_SECTION, kind_of

WORK_SECTIONS = ("queue", "workflow")

# They decide what a stored job or run means, so all processes must agree on them at every moment.
_ONLY_IN_CODE = ("isolation", "ordered", "undo_order", "version")


@dataclass(eq=False)
class WorkKind(PolicyKind):
    """Describes the section of queues, or of workflows, in the way that a policy's kind does."""

    specs: Mapping[str, SettingSpec] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.key_hints = {
            name: "It can only be set in code." for name in _ONLY_IN_CODE if name in self.specs
        } | {"concurrency": "That is a worker's setting. To limit all workers, use maxRunning."}

    @property
    def name(self) -> str:
        return self.section

    @functools.cached_property
    def references(self) -> Mapping[str, PolicyKind]:
        """The settings that are policies, each with its kind. A file gives the policy's name."""
        return {
            name: kind_of(each.validator.cls)
            for name, each in self.specs.items()
            if isinstance(each.validator, Instance)
        }

    @functools.cached_property
    def settings(self) -> Mapping[str, SettingSpec]:
        # No defaults: a setting that is left out keeps its value from the code.
        specs = {
            n: s._replace(default=None) for n, s in self.specs.items() if n not in _ONLY_IN_CODE
        }
        for name, kind in self.references.items():
            specs[name] = specs[name]._replace(validator=EntryName(f"{kind.section}.instances"))
        return specs

    @functools.cached_property
    def keys(self) -> Mapping[str, tuple[str, ...]]:
        return {relaxed(name): (name,) for name in self.options}


@functools.cache
def work_kinds() -> dict[str, WorkKind]:
    """Return the two kinds, by their section."""
    from seawall.work.queues.settings import QueueSettings
    from seawall.work.workflow.settings import WorkflowSettings

    types: tuple[type, ...] = QueueSettings, WorkflowSettings
    return {
        name: WorkKind(Policy, declared(settings), order=0, section=name, is_layer=False)
        for name, settings in zip(WORK_SECTIONS, types, strict=True)
    }


def section_kind(word: str) -> PolicyKind | None:
    """Return the kind whose section is `word`, in its relaxed spelling. Users' kinds come first."""
    return BY_SECTION.get(word) or (work_kinds()[word] if word in WORK_SECTIONS else None)
