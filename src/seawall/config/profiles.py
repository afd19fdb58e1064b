"""Which Spring profiles are active, and which documents they select.

A *profile* is Spring Boot's name for a variant of the configuration, such as `prod`.
`spring.profiles.active` turns profiles on. A document with
`spring.config.activate.on-profile: prod` applies only while `prod` is active. `sources.py` and
`loader.py` use these functions.

See `entries.py` for *entry*, and `core/settings.py` for *relaxed*.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from seawall.config.entries import MAX_DEPTH, ConfigEntry, Document
from seawall.config.placeholders import Placeholders
from seawall.config.problems import ConfigProblem, InvalidConfigError, invalid, relaxed
from seawall.core.errors import ConfigError

_ACTIVE = "spring.profiles.active"
_INCLUDE = "spring.profiles.include"
_DEFAULT = "spring.profiles.default"
_ON_PROFILE = ("spring.config.activate.on-profile", "spring.profiles")
_ON_PLATFORM = "spring.config.activate.on-cloud-platform"
_PLATFORM_VARIABLES = {
    "kubernetes": "KUBERNETES_SERVICE_HOST",
    "cloudfoundry": "VCAP_APPLICATION",
    "heroku": "DYNO",
    "sap": "HC_LANDSCAPE",
    "nomad": "NOMAD_ALLOC_ID",
    "azureappservice": "WEBSITE_SITE_NAME",
}


def parse_profiles(given: str | Iterable[str]) -> list[str]:
    """Profile names from a list, or from text with commas."""
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise ConfigError(f"profiles is {given!r}, but must be a name or a list of names")
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


def active_profiles(
    given: Sequence[str] | None, documents: Sequence[Document], placeholders: Placeholders
) -> list[str]:
    """Return the active profiles, lowest precedence first. `documents` need no profile."""
    strongest_first = [spring_keys(each) for each in reversed(documents)]

    def names(entries: Iterable[ConfigEntry]) -> list[str]:
        try:
            return parse_profiles([placeholders.text_of(each) for each in entries])
        except InvalidConfigError as error:
            problem = error.problems[0]
            fix = f"{problem.fix} Or name the profiles yourself.".lstrip()
            raise invalid(replace(problem, fix=fix)) from None

    def strongest(key: str) -> list[str]:
        wanted = relaxed(key)
        return names(next((keys[wanted] for keys in strongest_first if wanted in keys), []))

    # Unlike any other list, `include` adds up over all sources.
    included = names(it for keys in strongest_first for it in keys.get(relaxed(_INCLUDE), ()))
    chosen = [*included, *(strongest(_ACTIVE) if given is None else given)]
    waiting, active = (chosen or strongest(_DEFAULT) or ["default"])[::-1], dict[str, None]()
    while waiting:
        if (name := waiting.pop()) not in active:
            active[name] = None
            waiting += strongest(f"spring.profiles.group.{name}")[::-1]
    return list(active)


def needs_profile(document: Document) -> bool:
    """Whether the document applies only under certain profiles."""
    keys = spring_keys(document)
    return any(relaxed(key) in keys for key in _ON_PROFILE)


def is_on_platform(document: Document, environ: Mapping[str, str]) -> bool:
    """Whether the document names no cloud platform, or the one that this process runs on."""
    here = {name for name, variable in _PLATFORM_VARIABLES.items() if variable in environ}
    wanted = spring_keys(document).get(relaxed(_ON_PLATFORM), ())
    return all(relaxed(str(entry.value)) in (here or {"none"}) for entry in wanted)


def matches_profiles(
    document: Document, active: Collection[str], placeholders: Placeholders
) -> bool:
    """Whether the active profiles select the document."""
    keys = spring_keys(document)
    conditions = [entry for key in _ON_PROFILE for entry in keys.get(relaxed(key), ())]
    return not conditions or any(
        _holds(entry._replace(value=placeholders.text_of(entry)), active) for entry in conditions
    )


def late_profile_keys(document: Document) -> Iterator[ConfigProblem]:
    """Yields warnings for the keys of a profile's own document that try to choose profiles."""
    keys = spring_keys(document)
    for key in (_ACTIVE, _INCLUDE, _DEFAULT):
        for entry in keys.get(relaxed(key), [])[:1]:
            message = "it has no effect in a document or file that a profile selects"
            fix = "Write spring.profiles.group in the main file instead."
            yield entry.warning(message, fix)


def spring_keys(document: Document) -> Mapping[str, list[ConfigEntry]]:
    """Returns the values under `spring`, by relaxed key without a list index."""
    found: dict[str, list[ConfigEntry]] = {}
    latest = {relaxed(each.key): each for each in document if each.root == "spring"}
    for key, entry in latest.items():
        if entry.value:
            found.setdefault(re.sub(r"\[\d+\]$", "", key), []).append(entry)
    return found


def _holds(entry: ConfigEntry, active: Collection[str]) -> bool:
    """Evaluate an expression such as `prod & !(eu | us)`. A comma means "or"."""
    tokens = re.findall(r"[()&|!,]|[^()&|!,\s]+", str(entry.value))[::-1]

    def either(depth: int) -> bool:
        result = both(depth)
        while tokens and tokens[-1] in "|,":
            tokens.pop()
            result |= both(depth)
        return result

    def both(depth: int) -> bool:
        result = single(depth)
        while tokens and tokens[-1] == "&":
            tokens.pop()
            result &= single(depth)
        return result

    def single(depth: int) -> bool:
        token = tokens.pop() if tokens and depth < MAX_DEPTH else ")"
        if token == "!":
            return not single(depth + 1)
        if token == "(":
            result = either(depth + 1)
            if tokens and tokens.pop() == ")":
                return result
        elif token not in ")&|,":
            return token in active
        raise malformed

    fix = "Join profile names with !, &, | and parentheses."
    malformed = entry.invalid("not a profile expression", fix)
    result = either(0)
    if tokens:
        raise malformed
    return result
