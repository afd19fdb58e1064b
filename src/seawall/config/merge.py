"""Merges the keys of all configuration sources, and groups them by policy.

`Configuration` adds each document in turn, and later ones override earlier ones. A key has the form
`resilience4j.<section>.<instances or configs>.<name>.<setting>`. A key that does not fit is
reported with a suggested fix. Values are not converted here.

See `entries.py` for *entry*, `core/kinds.py` for *kind*, and `configuration.py` for *instance*.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from seawall.config.entries import (
    INSTANCE_SECTIONS,
    ConfigEntry,
    Document,
    DuplicateKey,
    duplicate,
    segments,
)
from seawall.config.problems import ConfigProblem, Origin, camel, nearest, relaxed
from seawall.config.work_kinds import WORK_SECTIONS, WorkKind, section_kind
from seawall.core.kinds import PolicyKind
from seawall.policies.kinds import CHAOS, all_kinds

# Parts of Resilience4j that configure the JVM.
_OTHER_MODULES = ("micrometer", "scheduled")
_GROUPS = (*INSTANCE_SECTIONS, "configs")

# What was written for one option, by whatever follows it in the key: a list index, or nothing.
Written: TypeAlias = dict[tuple[str, ...], ConfigEntry]


@dataclass(eq=False, slots=True)
class ConfigBlock:
    """One item of `configs` or `instances`. Its `problems` are inherited with its settings."""

    key: str
    origin: Origin
    options: dict[str, Written] = field(default_factory=dict)
    # The number of the document that gave each option.
    ranks: dict[str, int] = field(default_factory=dict)
    tags: dict[str, ConfigEntry] = field(default_factory=dict)
    problems: list[ConfigProblem] = field(default_factory=list)


@dataclass(slots=True)
class Section:
    """Everything that is written for one kind of policy, such as `resilience4j.retry`."""

    configs: dict[str, ConfigBlock] = field(default_factory=dict)
    instances: dict[str, ConfigBlock] = field(default_factory=dict)
    tags: dict[str, ConfigEntry] = field(default_factory=dict)
    order: ConfigEntry | None = None


class MergedConfig:
    """The merged documents, with unconverted values.

    `problems` has the problems that do not belong to a single instance.
    """

    def __init__(self) -> None:
        self.sections = {kind: Section() for kind in all_kinds()}
        sections, groups = "|".join(kind.section for kind in self.sections), "|".join(_GROUPS)
        self._outside_root = re.compile(rf"(?:^|\.)({sections})\.(?:{groups})\.", re.I)
        self.problems: list[ConfigProblem] = []
        # Every `chaos.enabled`, since a later one does not undo a `false`.
        self.chaos_switches: list[ConfigEntry] = []
        self._rank = 0
        self._misplaced: set[tuple[str, ...]] = set()
        # The settings of the document that is being added: those under today's names, and those
        # under deprecated names.
        self._current: dict[ConfigBlock, dict[str, Written]] = {}
        self._old: dict[ConfigBlock, dict[str, Written]] = {}

    def names(self) -> list[str]:
        """Return the names of all configs and instances."""
        groups = [it for each in self.sections.values() for it in (each.configs, each.instances)]
        return [name for group in groups for name in group]

    def add(self, document: Document) -> None:
        """Merge `document` over the documents that were added before it."""
        for entry in document:
            if isinstance(entry.value, DuplicateKey):
                self.problems.append(duplicate(entry, entry.value.line))
            elif entry.is_ours:
                self._add_entry(entry)
            elif misplaced := self._outside_root.search(entry.key):
                message = "it looks like a policy's setting, but is not under resilience4j"
                fix = f"To use it, write resilience4j.{entry.key[misplaced.start(1) :]}."
                self._report(entry, (entry.key[: misplaced.end()],), message, fix, warning=True)
        # A list is replaced whole, and within a document a current name overrides an old one.
        for pending in (self._old, self._current):
            for block, options in pending.items():
                block.options |= options
                block.ranks |= dict.fromkeys(options, self._rank)
            pending.clear()
        self._rank += 1

    def _add_entry(self, entry: ConfigEntry) -> None:
        """Add one entry whose key starts with `resilience4j` or `seawall`."""
        parts = [part for key in entry.path for part in segments(key)]
        if "\ufffd" in entry.key:
            self._report(entry, parts, "the key is not valid UTF-8", "Save the file as UTF-8.")
        elif len(parts) < 2:
            self._require_empty(entry, parts)
        elif (kind := section_kind(relaxed(parts[1]))) is None:
            self._add_unknown_kind(entry, parts)
        elif len(parts) > 2:
            self._add_to_section(entry, parts, kind)
        else:
            self._require_empty(entry, parts)

    def _add_unknown_kind(self, entry: ConfigEntry, parts: list[str]) -> None:
        """Report an unknown section. It is an error only if it looks like a policy's."""
        if relaxed(parts[1]) in _OTHER_MODULES:
            return
        sections = [*(kind.section for kind in all_kinds()), *WORK_SECTIONS]
        near = nearest(parts[1], sections)
        fix = f"Did you mean {near[0]}?" if near else f"The kinds are {', '.join(sections)}."
        fix += "" if near else " If the kind is your own, import its module first."
        # Applications keep keys of their own under the root, and those are ignored.
        words = [relaxed(part) for part in parts[1:]]
        is_a_policy = bool(near) or any(word in _GROUPS for word in words)
        is_a_policy = is_a_policy or any(words[-1] in kind.keys for kind in all_kinds())
        message = f"{parts[1]!r} is not a kind of policy"
        self._report(entry, parts[:2], message, fix, warning=not is_a_policy)

    def _add_to_section(self, entry: ConfigEntry, parts: list[str], kind: PolicyKind) -> None:
        """Add an entry below a section, by the third part of its key, such as `instances`."""
        section, word = self.sections.setdefault(kind, Section()), relaxed(parts[2])
        is_policy = not isinstance(kind, WorkKind)
        if word in _GROUPS and len(parts) > 3:
            self._add_to_block(entry, parts, kind)
        elif word == "tags" and len(parts) > 3 and is_policy:
            section.tags[".".join(parts[3:])] = entry
        elif word in (*_GROUPS, "tags"):
            self._require_empty(entry, parts)
        elif word in aspect_order_keys(kind) and is_policy:
            section.order = entry
        elif word == "enabled" and kind is CHAOS and len(parts) == 3:
            self.chaos_switches.append(entry)
        elif word == "enabled" and word not in kind.keys and str(entry.value).lower() == "false":
            fix = f"To go without a {kind.label}, remove its instance."
            self._report(entry, parts, "this has no effect", fix, warning=True)
        elif word not in ("metrics", "enabled") or word in kind.keys:
            start = ".".join(parts[:2])
            if word in kind.keys:
                fix = f"To set it for every {kind.label}, write {start}.configs.default.{parts[2]}."
            elif near := nearest(parts[2], [*_GROUPS, "tags", camel(f"{kind.name}_aspect_order")]):
                fix = f"Did you mean {start}.{near[0]}?"
            else:
                group = "configs" if parts[2] == "default" else "instances"
                fix = f"A level is missing: write {start}.{group}.{'.'.join(parts[2:])}."
            self._report(
                entry, parts[:3], f"{parts[2]!r} is not allowed directly under {start}", fix
            )

    def _add_to_block(self, entry: ConfigEntry, parts: list[str], kind: PolicyKind) -> None:
        """Add one setting to its instance or config, and create that block if it is new."""
        end = _end_of_name(entry, parts, kind)
        name, rest = ".".join(parts[3:end]), parts[end:]
        section = self.sections[kind]
        blocks = section.configs if relaxed(parts[2]) == "configs" else section.instances
        if not name or _is_item(entry, parts):
            fix = "Write each name as a key, with no dash before it."
            self._report(entry, parts[:3], f"{parts[2]} must be a mapping by name", fix)
            return
        if not rest and not _is_empty(entry):
            fix = f"Put it under a name: {'.'.join(parts[:3])}.NAME.{name}. Check the indentation."
            self._report(entry, parts, "expected a name with settings, but found a value", fix)
            return
        if (block := blocks.get(name)) is None:
            block = blocks[name] = ConfigBlock(".".join(parts[:end]), entry.origin)
        if not rest:
            return
        word = relaxed(rest[0])
        if word == "tags" and len(rest) > 1 and word in kind.keys:
            block.tags[".".join(rest[1:])] = entry
        elif word not in kind.keys:
            message = f"a {kind.label} has no setting {rest[0]!r}"
            fix = _suggest_setting(kind, word)
            if relaxed(parts[-1]) in kind.keys and len(rest) > 1:
                fix = (
                    f"Check the indentation. A name with dots goes in brackets: [{name}.{rest[0]}]."
                )
            block.problems.append(entry.problem(message, fix))
        for option in kind.keys.get(word, ()) if word != "tags" or len(rest) == 1 else ():
            pending = self._current if relaxed(option) == word else self._old
            written = pending.setdefault(block, {}).setdefault(option, {})
            first = written.setdefault(tuple(rest[1:]), entry)
            if first is not entry and first.value != entry.value:
                self.problems.append(duplicate(entry, first.origin.line))

    def _require_empty(self, entry: ConfigEntry, parts: list[str]) -> None:
        if not _is_empty(entry):
            self._report(entry, parts, "it has a value, but should have keys under it", "")

    def _report(
        self,
        entry: ConfigEntry,
        place: Sequence[str],
        message: str,
        fix: str,
        *,
        warning: bool = False,
    ) -> None:
        """Report once for all the entries under `place`."""
        if (mark := (*place, str(warning))) not in self._misplaced:
            self._misplaced.add(mark)
            self.problems.append((entry.warning if warning else entry.problem)(message, fix))


def aspect_order_keys(kind: PolicyKind) -> tuple[str, ...]:
    """Return the keys that set this kind's position in a chain."""
    return "aspectorder", f"{relaxed(kind.name)}aspectorder", f"{kind.role}aspectorder"


def _end_of_name(entry: ConfigEntry, parts: list[str], kind: PolicyKind) -> int:
    """A name is one part, unless it was written as a key of its own, like `api.example.com:`."""
    seen = 0
    for key in entry.path:
        if seen >= 3:
            own = segments(key)
            is_name = len(own) > 1 and seen == 3 and seen + len(own) < len(parts)
            if is_name and relaxed(parts[seen + len(own)]) in kind.keys:
                return 4 if relaxed(own[1]) in kind.keys else seen + len(own)
            break
        seen += len(segments(key))
    return 4


def _is_item(entry: ConfigEntry, parts: list[str]) -> bool:
    return parts[3].isdecimal() and f"{parts[2]}[{parts[3]}]" in entry.key


def _is_empty(entry: ConfigEntry) -> bool:
    return entry.value in (None, "", [])


@functools.lru_cache(maxsize=256)
def _suggest_setting(kind: PolicyKind, word: str) -> str:
    """Return the fix for `word`, which is not a setting of this kind."""
    for mistaken, hint in kind.key_hints.items():
        if relaxed(mistaken) == word:
            return hint
    if near := nearest(word, [camel(name) for name in kind.options]):
        guess = f"Did you mean {near[0]}?"
    else:
        guess = "Remove it."
    others = [other.section for other in all_kinds() if other.keys.get(word)]
    if not others:
        return guess
    belongs = f"It belongs under {' or '.join(others)}."
    return f"{belongs} {guess}" if near else belongs
