"""Reads settings from environment variables, with Spring's naming rules.

An example is RESILIENCE4J_RETRY_INSTANCES_PAY_MAXATTEMPTS. The kind, the name and the setting
may contain underscores too, so a variable is split by matching the known kinds, names and
settings. A variable may also be named like a key, with dots. Any other variable is not an error,
because a placeholder may use it.

`Configuration` merges the result over the files, so a variable wins. `Sources` reads the variables
that choose Spring's profiles and files.

See `entries.py` for *entry*, and `core/kinds.py` for *kind*.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from seawall.config.entries import INSTANCE_SECTIONS, ROOTS, ConfigEntry, Document
from seawall.config.files import parse
from seawall.config.problems import ConfigProblem, Origin, relaxed
from seawall.config.work_kinds import section_kind
from seawall.core.kinds import PolicyKind
from seawall.policies.kinds import CHAOS

JSON_ORIGIN = Origin("environment variable SPRING_APPLICATION_JSON")

_SPRING_VARIABLE = re.compile(
    r"spring[._](profiles[._](?:active|include|default|group[._].+?)"
    r"|config[._](?:import|location|name|additional[-_]?location|on[-_]?not[-_]?found))"
    r"(?:_(\d+)_?|\[(\d+)\])?",
    re.IGNORECASE,
)


def spring_variables(environ: Mapping[str, str]) -> Document:
    """Returns the variables that choose profiles and files, as entries. Empty ones are left out."""
    entries = []
    for variable in sorted(environ, key=lambda name: (len(name), name.swapcase())):
        if (match := _SPRING_VARIABLE.fullmatch(variable)) and environ[variable].strip():
            words = re.split(r"[._]", match[1].lower(), maxsplit=1 + ("group" in match[1].lower()))
            index = [f"[{each}]" for each in match.groups()[1:] if each]
            entries.append(
                ConfigEntry(("spring", *words, *index), environ[variable], origin_of(variable))
            )
    return entries


def application_json(environ: Mapping[str, str]) -> Document:
    """Return the entries of `SPRING_APPLICATION_JSON`, which override all other variables."""
    names = ("SPRING_APPLICATION_JSON", "spring.application.json", "spring_application_json")
    text = next((environ[name] for name in names if environ.get(name, "").strip()), None)
    documents = [] if text is None else parse(text, ".json", JSON_ORIGIN)
    # A null there does not hide the value of a weaker source.
    entries = [entry for each in documents for entry in each if entry.value is not None]
    return [entry._replace(origin=JSON_ORIGIN) for entry in entries]


def read_environment(environ: Mapping[str, str], names: Iterable[str]) -> Document:
    """Return the variables as entries. A variable applies to each of `names` that it matches."""
    ours = _ours(environ)
    known: dict[str, list[str]] = {}
    for name in dict.fromkeys(names) if ours else ():
        known.setdefault(relaxed(name), []).append(name)
    return [
        ConfigEntry(path, environ[variable], origin_of(variable))
        for variable in ours
        for path in _paths(variable, known)
    ]


def unread_variables(
    environ: Mapping[str, str], consulted: Collection[str]
) -> Iterator[ConfigProblem]:
    """Yield a warning for each variable that looks like a setting but is never used."""
    for variable in _ours(environ):
        words, origin = _words(variable), origin_of(variable)
        # SEAWALL_STORE and its like are for the command.
        looks_like_setting = words[0] == "resilience4j" or _ends_of_kind(words)
        if looks_like_setting and not any(_paths(variable, {})) and origin.source not in consulted:
            fix = "A setting is spelled like RESILIENCE4J_RETRY_INSTANCES_NAME_MAXATTEMPTS."
            yield ConfigProblem(
                origin, "", "it names no setting, so it has no effect", fix, "warning"
            )


def origin_of(variable: str) -> Origin:
    """Return the origin that messages show for an environment variable."""
    return Origin(f"environment variable {variable}")


def _ours(environ: Mapping[str, str]) -> list[str]:
    """Return the variables that start with RESILIENCE4J or SEAWALL."""
    starts = tuple(root + mark for root in ROOTS for mark in "_.")
    return sorted(each for each in environ if each.lower().startswith(starts))


def _words(variable: str) -> list[str]:
    return re.findall(r"[^-_]+", variable.lower())


def _ends_of_kind(words: Sequence[str]) -> list[int]:
    """Return each index at which a section's name, starting at the second word, could end."""
    return [end for end in range(2, len(words)) if section_kind("".join(words[1:end]))]


def _paths(variable: str, known: dict[str, list[str]]) -> Iterator[tuple[str, ...]]:
    """Yield the keys that a variable sets. `known` maps relaxed names to their spellings."""
    words = _words(variable)
    if words[0] not in ROOTS:
        yield (variable,)
        return
    ends = _ends_of_kind(words)
    if not ends or (kind := section_kind("".join(words[1 : ends[-1]]))) is None:
        return
    start, (section, *rest) = (words[0], kind.section), words[ends[-1] :]
    if "".join([section, *rest]).endswith("aspectorder") or (
        kind is CHAOS and [section, *rest] == ["enabled"]
    ):
        yield *start, "".join([section, *rest])
    elif section == "tags" and rest:
        yield *start, section, "_".join(rest)
    elif section in (*INSTANCE_SECTIONS, "configs") and len(rest) > 1:
        cut = _end_of_name(kind, rest, known)
        for name in known.setdefault("".join(rest[:cut]), ["_".join(rest[:cut])]):
            yield *start, section, f"[{name}]" if "." in name else name, *_setting(rest[cut:])


def _end_of_name(kind: PolicyKind, words: Sequence[str], known: Mapping[str, list[str]]) -> int:
    """Return how many of `words` are the instance's name. The rest are the setting."""
    cuts = range(1, len(words))
    after_a_name = [cut for cut in cuts if "".join(words[:cut]) in known]
    before_a_key = [cut for cut in cuts if _setting(words[cut:])[0] in kind.keys]
    both = [cut for cut in before_a_key if cut in after_a_name]
    return (both or before_a_key or after_a_name[::-1] or [len(words) - 1])[0]


def _setting(words: Sequence[str]) -> tuple[str, ...]:
    if len(words) > 1 and words[0] == "tags":
        return "tags", "_".join(words[1:])
    if len(words) > 1 and words[-1].isdecimal():
        return "".join(words[:-1]), f"[{words[-1]}]"
    return ("".join(words),)
