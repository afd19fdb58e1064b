"""Environment variables, spelt as Spring spells them: RESILIENCE4J_RETRY_INSTANCES_PAY_MAXATTEMPTS.

Underscores may also stand inside the kind, the name and the setting, so the parts are found by what
is known. Variables of any other shape are left alone: they may be there for a placeholder.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from seawall.config.entries import Document, Entry
from seawall.config.kinds import BY_SECTION, INSTANCE_SECTIONS, ROOTS, Kind
from seawall.config.problems import Origin, relaxed


def read_environment(environ: Mapping[str, str], names: Iterable[str]) -> Document:
    """The variables as entries. One reaches each of `names` that it could be a spelling of."""
    ours = sorted(each for each in environ if each.lower().partition("_")[0] in ROOTS)
    known: dict[str, list[str]] = {}
    for name in dict.fromkeys(names) if ours else ():
        known.setdefault(relaxed(name), []).append(name)
    return [
        Entry(path, environ[variable], Origin(f"environment variable {variable}"))
        for variable in ours
        for path in _paths([word for word in variable.lower().split("_") if word], known)
    ]


def _paths(words: list[str], known: dict[str, list[str]]) -> Iterator[tuple[str, ...]]:
    ends = [end for end in range(2, len(words)) if "".join(words[1:end]) in BY_SECTION]
    if not ends:
        return
    kind = BY_SECTION["".join(words[1 : ends[-1]])]
    start, (section, *rest) = (words[0], kind.section), words[ends[-1] :]
    if "".join([section, *rest]).endswith("aspectorder"):
        yield *start, "".join([section, *rest])
    elif section == "tags" and rest:
        yield *start, section, "_".join(rest)
    elif section in (*INSTANCE_SECTIONS, "configs") and len(rest) > 1:
        cut = _end_of_name(kind, rest, known)
        for name in known.setdefault("".join(rest[:cut]), ["_".join(rest[:cut])]):
            yield *start, section, f"[{name}]" if "." in name else name, *_setting(rest[cut:])


def _end_of_name(kind: Kind, words: Sequence[str], known: Mapping[str, list[str]]) -> int:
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
