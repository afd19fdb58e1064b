"""`Configuration`: the final settings of each policy, and where each value came from.

It merges what the sources contain, converts the values, and applies inheritance. `PolicySet` builds
policies from the result, and `seawall check` reports on it.

- An *instance* is one named policy under `instances`. A *config* is a set of settings under
  `configs`, which instances inherit. A *block* is either of the two, as it was written.
- An instance is *listed* if it appears under `instances`. Other names get `configs.default`.

An instance takes each setting from the first of these that has it: its own block, its `baseConfig`
(or else the config of its own name), the bases of that config, and `configs.default`.

See `sources.py` for *source*, and `core/kinds.py` for *kind*.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

from seawall.config.entries import ConfigEntry
from seawall.config.environment import read_environment, unread_variables
from seawall.config.merge import ConfigBlock, MergedConfig
from seawall.config.names import NameResolver
from seawall.config.placeholders import Placeholders
from seawall.config.problems import (
    ConfigProblem,
    InvalidConfigError,
    Origin,
    camel,
    invalid,
    nearest,
    relaxed,
)
from seawall.config.snapshots import no_settings
from seawall.config.sources import SourceContents
from seawall.config.values import UNSET, Converter
from seawall.config.work_kinds import WorkKind
from seawall.core.errors import ConfigError
from seawall.core.kinds import PolicyKind
from seawall.core.settings import REQUIRED, Integer, SettingSpec
from seawall.policies.backoff import FLAG_OF
from seawall.policies.kinds import BUDGET, CHAOS, all_kinds

_ORDER = SettingSpec("aspect_order", None, Integer(-(2**31), 2**31 - 1), "")
# The settings that turn a retry's backoff on. In Python code, a multiplier is enough to do that. A
# file must also set the flag, as in Resilience4j.
BACKOFF_FLAGS = frozenset(FLAG_OF.values())
_MAX_CHAIN_LENGTH = 64
# The maximum number of one block's problems that each instance inherits.
_MAX_INHERITED = 50


class ConfigValue(NamedTuple):
    """A converted value, with the key and the place where it was written.

    A value with a higher `rank` comes from a document with higher precedence.
    """

    value: Any
    key: str
    origin: Origin
    rank: int = 0


@dataclass(slots=True)
class BlockValues:
    """The converted values of one block, before inheritance.

    Messages quote `written_base`, not the resolved name, because a placeholder may hold a
    secret.
    """

    values: dict[str, ConfigValue] = field(default_factory=dict)
    tags: dict[str, ConfigValue] = field(default_factory=dict)
    problems: list[ConfigProblem] = field(default_factory=list)
    written_base: object = None
    # The settings that were written but have a problem in place of a value.
    rejected: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class InstanceConfig:
    """The configuration of one policy, after inheritance.

    If it has `problems`, the policy cannot be built and `settings` may be `None`.
    """

    kind: PolicyKind
    name: str
    block: ConfigBlock
    values: Mapping[str, ConfigValue]
    settings: Any
    problems: tuple[ConfigProblem, ...]
    # The name of the listed budget that it uses. Its `settings` and `keywords` have none.
    budget: str | None

    @property
    def title(self) -> str:
        return f"{self.kind.label} {self.name!r}"

    @property
    def shared(self) -> bool:
        return "shared" in self.values and self.values["shared"].value

    @property
    def keywords(self) -> dict[str, Any]:
        return _keywords(self.kind, self.values)


class Configuration:
    """The settings of all instances, from one read of the sources.

    A registry builds its policies from this, and `seawall check` reports on it. Problems are
    collected, not raised. `fatal` has the errors that make the whole configuration unusable.
    """

    def __init__(self, contents: SourceContents, names: NameResolver) -> None:
        self.contents = contents
        merged = MergedConfig()
        for document in contents.documents:
            merged.add(document)
        overrides = MergedConfig()
        overrides.add(contents.overrides)
        written = dict.fromkeys([*merged.names(), *overrides.names()])
        merged.add(read_environment(contents.environ, written))
        merged.add(contents.overrides)
        # A variable's name has lost its case, so it matches any spelling.
        self._spellings = {relaxed(name): name for name in merged.names() if name not in written}
        self._sections = merged.sections
        placeholders = Placeholders(
            [*contents.documents, contents.overrides], contents.environ, contents.consulted
        )
        self._converter = Converter(placeholders, names)
        self._general = [*contents.problems, *merged.problems]
        self._common = {kind: self._bind_section(kind) for kind in self._sections}
        self._chaos_off = self._bind_chaos_switch(merged)
        self._levels = {block: self._bind(kind, block) for kind, block in self._blocks()}
        self._general += self._converter.warnings
        # The rest of a Spring file may hold passwords, and is not needed again.
        del self._converter
        contents.documents.clear()
        contents.overrides.clear()
        #: The kinds of queues and workflows, if the sources mention them.
        self.work_kinds = [kind for kind in self._sections if isinstance(kind, WorkKind)]
        #: The listed policies, and the listed queues and workflows, which refer to policies.
        self.instances: dict[tuple[PolicyKind, str], InstanceConfig] = {}
        self.instances |= self._listed_under(k for k in self._sections if k not in self.work_kinds)
        self.work = self._listed_under(self.work_kinds)
        self._general += [
            replace(no_settings(origin), severity="warning")
            for origin in contents.unused
            if origin.source not in placeholders.consulted
        ]
        self._general += unread_variables(contents.environ, placeholders.consulted)
        self._general += self._instances_named_default()
        self.fatal = [each for each in self._general if each.severity == "error"]

    @property
    def problems(self) -> list[ConfigProblem]:
        """Every error and warning, without duplicates. Unused configs are checked too."""
        found = [*self._general, *(it for each in self._levels.values() for it in each.problems)]
        for kind, section in self._sections.items():
            for block in section.configs.values():
                found += self._inherited(kind, "default", block)[1]
        defaults = filter(None, map(self.default, self.work_kinds))
        for instance in (*self.instances.values(), *self.work.values(), *defaults):
            found += instance.problems
        return list(dict.fromkeys(found))

    @property
    def is_chaos_off(self) -> bool:
        """Whether a source says `seawall.chaos.enabled: false`."""
        return self._chaos_off is not None

    def listed(self, kind: PolicyKind, name: str) -> InstanceConfig | None:
        """Return the instance of this name under `instances`, if there is one."""
        listed = self.work if isinstance(kind, WorkKind) else self.instances
        return listed.get((kind, name)) or listed.get(
            (kind, self._spellings.get(relaxed(name), ""))
        )

    def instance(self, kind: PolicyKind, name: str) -> InstanceConfig | None:
        """Return the listed instance, or make one from the config of that name or the default."""
        if listed := self.listed(kind, name):
            return listed
        block = self._config(kind, name) or self._config(kind, "default")
        return self._inherit(kind, name, block) if block else None

    def default(self, kind: PolicyKind) -> InstanceConfig | None:
        """Return the configuration for names that are not listed, if there is one."""
        block = self._config(kind, "default")
        return self._inherit(kind, "default", block) if block else None

    def named_configs(self, kind: PolicyKind) -> Iterator[tuple[InstanceConfig, bool]]:
        """Yields what the name of each config would get, and whether others inherit from it."""
        section = self._sections[kind]
        blocks = [*section.configs.values(), *section.instances.values()]
        named = [self._levels[each].values.get("base_config") for each in blocks]
        bases = {self._config(kind, each.value) for each in named if each}
        for name, block in section.configs.items():
            if name != "default":
                is_base = block in bases or name in section.instances
                yield self._inherit(kind, name, block), is_base

    def budget_of(self, instance: InstanceConfig) -> InstanceConfig | None:
        """Return the retry budget that a retry or hedge uses."""
        return None if instance.budget is None else self.instances[BUDGET, instance.budget]

    def order(self, kind: PolicyKind) -> tuple[float, float]:
        """Return a sort key that puts the outermost kind first."""
        # A kind that was registered after the files were read has no section.
        peers = [kind] if kind in self._common else []
        peers += [each for each in self._common if kind.role and each.role == kind.role]
        given = [value for each in peers for value in self._common[each].values.values()]
        return given[0].value if given else kind.order, kind.order

    def chain(self, name: str) -> list[InstanceConfig]:
        """Return the listed policies that `protect(name)` puts around a call, outermost first."""
        listed = {kind: each for kind in all_kinds() if (each := self.listed(kind, name))}
        return [listed[kind] for kind in sorted(one_per_role(list(listed)), key=self.order)]

    def changes_since(self, before: "Configuration") -> list[str]:
        """The keys, as they are written, that were added, removed or given another value."""
        old, new = dict(before._all_values()), dict(self._all_values())
        changed = {new[each].key for each in new if each not in old}
        for each, was in old.items():
            if each not in new or new[each].value != was.value:
                changed.add(new.get(each, was).key)
        return sorted(changed - {""})

    def problems_since(self, before: "Configuration") -> list[ConfigProblem]:
        """Return the new problems that do not block a reload. Raise if any new one does.

        An unmapped name does not block it, because the instance may be for Java services only.
        """
        known = {(each.key, each.message) for each in before.problems}
        new = [each for each in self.problems if (each.key, each.message) not in known]
        errors = [each for each in new if each.severity == "error" and each.unmapped is None]
        if self.fatal or errors:
            raise invalid(*dict.fromkeys([*self.fatal, *errors]))
        return new

    def _listed_under(
        self, kinds: Iterable[PolicyKind]
    ) -> dict[tuple[PolicyKind, str], InstanceConfig]:
        return {
            (kind, name): self._inherit(kind, name, block)
            for kind in kinds
            for name, block in self._sections[kind].instances.items()
        }

    def _all_values(self) -> Iterator[tuple[tuple[object, ...], ConfigValue]]:
        """Yield every written value, with an identity that is the same after a reload."""
        if self._chaos_off:
            yield (CHAOS, "enabled"), self._chaos_off
        for kind, section in self._sections.items():
            places: dict[object, BlockValues] = {None: self._common[kind]}
            for group, blocks in enumerate((section.configs, section.instances)):
                for name, block in blocks.items():
                    level = places[group, name] = self._levels[block]
                    # A block with no settings has only its own key to show that it came or went.
                    key = "" if level.values else block.key
                    yield (kind, group, name), ConfigValue(None, key, block.origin)
            for place, level in places.items():
                yield from (((kind, place, name), it) for name, it in level.values.items())
                yield from (((kind, place, "tags", name), it) for name, it in level.tags.items())

    def _blocks(self) -> Iterator[tuple[PolicyKind, ConfigBlock]]:
        for kind, section in self._sections.items():
            for block in (*section.configs.values(), *section.instances.values()):
                yield kind, block

    def _bind_section(self, kind: PolicyKind) -> BlockValues:
        section, level = self._sections[kind], BlockValues()
        self._bind_tags(section.tags, level)
        if section.order is not None:
            self._bind_option(_ORDER, {(): section.order}, level)
        self._general += level.problems
        return level

    def _bind_chaos_switch(self, merged: MergedConfig) -> ConfigValue | None:
        """Returns the value that turns every chaos off, if a source has one."""
        for entry in merged.chaos_switches:
            level = BlockValues()
            self._bind_option(CHAOS.options["enabled"], {(): entry}, level)
            self._general += level.problems
            if (switch := level.values.get("enabled")) and not switch.value:
                return switch
        return None

    def _bind(self, kind: PolicyKind, block: ConfigBlock) -> BlockValues:
        level = BlockValues(problems=list(block.problems))
        for option, written in block.options.items():
            self._bind_option(kind.options[option], written, level, block.ranks[option])
        self._bind_tags(block.tags, level)
        if "base_config" in level.values:
            level.written_base = block.options["base_config"][()].value
        block.options.clear()
        block.ranks.clear()
        return level

    def _bind_option(
        self,
        option: SettingSpec,
        written: dict[tuple[str, ...], ConfigEntry],
        level: BlockValues,
        rank: int = 0,
    ) -> None:
        """Convert one written setting into `level`, or add its problems there."""
        try:
            value = self._converter.convert(option, written)
        except InvalidConfigError as error:
            level.problems += error.problems
            level.rejected += (option.name,)
            return
        if value is not UNSET:
            tail, entry = next(iter(written.items()))
            key = entry.key.rpartition("[")[0] if tail and entry.key[-1] == "]" else entry.key
            level.values[option.name] = ConfigValue(value, key, entry.origin, rank)

    def _bind_tags(self, tags: Mapping[str, ConfigEntry], level: BlockValues) -> None:
        for name, entry in tags.items():
            try:
                value, _ = self._converter.resolved(entry)
            except InvalidConfigError as error:
                level.problems += error.problems
                continue
            text = str(value).lower() if isinstance(value, bool) else str(value)
            level.tags[name] = ConfigValue("" if value is None else text, entry.key, entry.origin)

    def _config(self, kind: PolicyKind, name: str) -> ConfigBlock | None:
        configs = self._sections[kind].configs if kind in self._sections else {}
        return configs.get(name) or configs.get(self._spellings.get(relaxed(name), ""))

    def _inherited(
        self, kind: PolicyKind, name: str, block: ConfigBlock
    ) -> tuple[list[BlockValues], list[ConfigProblem]]:
        """Return the blocks from `block` up to `configs.default`, and any inheritance errors."""
        has_base = "base_config" in self._levels[block].values
        starts = (block, None if has_base else self._config(kind, name))
        chain: dict[ConfigBlock, None] = {}
        problems: list[ConfigProblem] = []
        for start in (*starts, self._config(kind, "default")):
            if start is not None and start not in chain:
                chain |= dict.fromkeys(self._ancestry(kind, start, problems))
        return [self._levels[each] for each in chain], problems

    def _ancestry(
        self, kind: PolicyKind, block: ConfigBlock, problems: list[ConfigProblem]
    ) -> list[ConfigBlock]:
        """`block` and the configs that its `baseConfig` leads to."""
        chain = [block]
        while base := self._levels[chain[-1]].values.get("base_config"):
            parent = self._config(kind, base.value)
            if parent is not None and parent not in chain and len(chain) <= _MAX_CHAIN_LENGTH:
                chain.append(parent)
                continue
            # As in Resilience4j, `default` always exists.
            if parent is not None or base.value != "default":
                message, fix = self._base_config_error(kind, base, chain)
                problems.append(ConfigProblem(base.origin, base.key, message, fix))
            break
        return chain

    def _base_config_error(
        self, kind: PolicyKind, base: ConfigValue, chain: list[ConfigBlock]
    ) -> tuple[str, str]:
        """Return the message and the fix for a `baseConfig` that cannot be followed."""
        parent = self._config(kind, base.value)
        if parent is None:
            configs = self._sections[kind].configs if kind in self._sections else {}
            near = nearest(base.value, islice(configs, 50))
            fix = f"Did you mean {near[0]}?" if near else f"Add it under {kind.section}.configs."
            return f"there is no config named {self._levels[chain[-1]].written_base!r}", fix
        if parent not in chain:
            return f"baseConfig leads through more than {_MAX_CHAIN_LENGTH} configs", ""
        cycle = [each.key.split(".", 3)[3] for each in (*chain[chain.index(parent) :], parent)]
        return f"baseConfig forms a cycle: {' -> '.join(cycle)}", "Remove one of its links."

    def _inherit(self, kind: PolicyKind, name: str, block: ConfigBlock) -> InstanceConfig:
        """Return an instance's configuration: `block`, merged over all that it inherits."""
        levels, problems = self._inherited(kind, name, block)
        values: dict[str, ConfigValue] = {}
        tags = dict(self._common[kind].tags)
        for level in reversed(levels):
            values |= level.values
            tags |= level.tags
            problems += level.problems[:_MAX_INHERITED]
        values.pop("base_config", None)
        if isinstance(kind, WorkKind):
            problems += self._unknown_references(kind, values)
            return InstanceConfig(kind, name, block, values, None, tuple(problems), None)
        if kind is CHAOS and "enabled" in values:
            values["enabled"] = self._chaos_off or _chaos_enabled(levels)
        if tags:
            texts = {tag: each.value for tag, each in tags.items()}
            values["tags"] = next(reversed(tags.values()))._replace(value=texts)
        budget = self._budget_name(name, values, problems) if kind.uses_budget else None
        settings = None
        absent = [each for each in kind.settings.values() if each.default is REQUIRED]
        absent = [each for each in absent if each.name not in values]
        if _only_unmapped(problems):
            rejected = {option for level in levels for option in level.rejected}
            problems += [_missing(each, block) for each in absent if each.name not in rejected]
        if _only_unmapped(problems) and not absent:
            keywords = _keywords(kind, values)
            try:
                settings = kind.policy.settings_type.build(f"{kind.label} {name!r}", keywords)
            except ConfigError as error:
                problems.append(ConfigProblem(block.origin, block.key, str(error)))
        return InstanceConfig(kind, name, block, values, settings, tuple(problems), budget)

    def _unknown_references(
        self, kind: WorkKind, values: Mapping[str, ConfigValue]
    ) -> Iterator[ConfigProblem]:
        for setting, used in kind.references.items():
            if (given := values.get(setting)) and not self.listed(used, given.value):
                yield self._unlisted(used, given)

    def _unlisted(self, kind: PolicyKind, given: ConfigValue) -> ConfigProblem:
        near = nearest(given.value, islice(self._sections[kind].instances, 50))
        fix = f"Did you mean {near[0]}?" if near else f"Add it under {kind.section}.instances."
        return ConfigProblem(given.origin, given.key, f"no {kind.label} has this name", fix)

    def _budget_name(
        self, name: str, values: Mapping[str, ConfigValue], problems: list[ConfigProblem]
    ) -> str | None:
        """Return the name of the instance's budget, which must be listed under `instances`.

        If a budget could be made from a config, a misspelled name would silently get its own.
        """
        listed, given = self._sections[BUDGET].instances, values.get("budget")
        wanted = name if given is None else given.value
        for spelling in (wanted, self._spellings.get(relaxed(wanted))):
            if spelling in listed:
                return spelling
        if given is not None:
            problems.append(self._unlisted(BUDGET, given))
        return None

    def _instances_named_default(self) -> Iterator[ConfigProblem]:
        for section in self._sections.values():
            if block := section.instances.get("default"):
                message = "this is one instance named 'default', and no other inherits from it"
                path = f"{block.key.rsplit('.', 2)[0]}.configs.default"
                fix = f"To set defaults, write {path}."
                yield ConfigProblem(block.origin, block.key, message, fix, "warning")


def one_per_role(kinds: Sequence[PolicyKind]) -> list[PolicyKind]:
    """Return the layers among `kinds`, keeping only the first kind of each role.

    For example, a bulkhead and a thread-pool bulkhead have the same role.
    """
    first = {kind.role or kind.name: kind for kind in reversed(kinds)}
    return [kind for kind in kinds if kind.is_layer and kind in first.values()]


def _keywords(kind: PolicyKind, values: Mapping[str, ConfigValue]) -> dict[str, Any]:
    settings = kind.settings.keys() - ({"budget"} if kind.uses_budget else set())
    given = {name: each.value for name, each in values.items() if name in settings}
    return {**dict.fromkeys(settings & BACKOFF_FLAGS, False), **given}


def _chaos_enabled(levels: Sequence[BlockValues]) -> ConfigValue:
    """Return the nearest `enabled`, unless a higher-precedence source disables a parent."""
    nearest, *inherited = [each.values["enabled"] for each in levels if "enabled" in each.values]
    stronger = (each for each in inherited if each.rank > nearest.rank and not each.value)
    return next(stronger, nearest)


def _only_unmapped(problems: list[ConfigProblem]) -> bool:
    return all(each.unmapped is not None for each in problems)


def _missing(setting: SettingSpec, block: ConfigBlock) -> ConfigProblem:
    keyword = f" ({setting.name})" if "_" in setting.name else ""
    message = f"{camel(setting.name)}{keyword} is required"
    fix = f"Add it here or to a config. It must be {setting.validator.expects}."
    return ConfigProblem(block.origin, block.key, message, fix)
