"""Which Spring profiles are active, and which documents they select."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from seawall.config.entries import DEEPEST, Document, Entry
from seawall.config.placeholders import Placeholders, Unresolved
from seawall.config.problems import Problem, invalid, relaxed
from seawall.core.errors import ConfigError

_ON_PROFILE = ("spring.config.activate.on-profile", "spring.profiles")
_ON_PLATFORM = "spring.config.activate.on-cloud-platform"
_PLATFORM_VARIABLES = {
    "kubernetes": "KUBERNETES_SERVICE_HOST",
    "cloudfoundry": "VCAP_APPLICATION",
    "heroku": "DYNO",
}


def parse_profiles(given: str | Iterable[str]) -> list[str]:
    """Profile names from a list, or from text with commas."""
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise ConfigError(f"profiles is {given!r}, but must be a name or a list of names")
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


def active_profiles(
    given: Sequence[str] | None, documents: Sequence[Document], environ: Mapping[str, str]
) -> list[str]:
    """The profiles in force, weakest first, with those that they include."""
    common = [each for each in documents if not is_conditional(each)]
    placeholders = Placeholders(common, environ)
    lists = [_lists(each) for each in common]

    def named(key: str) -> list[str]:
        entries = next((each[relaxed(key)] for each in lists[::-1] if relaxed(key) in each), [])
        try:
            return parse_profiles([placeholders.resolve(str(each.value)).text for each in entries])
        except Unresolved as error:
            fix = f"{error.args[1]} Or name the profiles yourself.".lstrip()
            raise invalid(Problem(entries[0].origin, entries[0].key, error.args[0], fix)) from None

    if given is None:
        given = parse_profiles(environ.get("SPRING_PROFILES_ACTIVE", ""))
        given = given or named("spring.profiles.active")
    chosen = [*named("spring.profiles.include"), *given] or named("spring.profiles.default")
    waiting, active = (chosen or ["default"])[::-1], dict[str, None]()
    while waiting:
        if (name := waiting.pop()) not in active:
            active[name] = None
            waiting += named(f"spring.profiles.group.{name}")[::-1]
    return list(active)


def is_conditional(document: Document) -> bool:
    lists = _lists(document)
    return any(relaxed(key) in lists for key in (*_ON_PROFILE, _ON_PLATFORM))


def is_selected(document: Document, active: Collection[str], environ: Mapping[str, str]) -> bool:
    lists = _lists(document)
    for entry in lists.get(relaxed(_ON_PLATFORM), ()):
        if _PLATFORM_VARIABLES.get(relaxed(str(entry.value)), "") not in environ:
            return False
    conditions = [entry for key in _ON_PROFILE for entry in lists.get(relaxed(key), ())]
    return not conditions or any(_holds(entry, active) for entry in conditions)


def _lists(document: Document) -> Mapping[str, list[Entry]]:
    """The values under `spring`, by relaxed key without a list index."""
    found: dict[str, list[Entry]] = {}
    latest = {relaxed(each.key): each for each in document if each.path[0].startswith("spring")}
    for key, entry in latest.items():
        if entry.value:
            found.setdefault(re.sub(r"\[\d+\]$", "", key), []).append(entry)
    return found


def _holds(entry: Entry, active: Collection[str]) -> bool:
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
        token = tokens.pop() if tokens and depth < DEEPEST else ")"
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
    malformed = invalid(Problem(entry.origin, entry.key, "not a profile expression", fix))
    result = either(0)
    if tokens:
        raise malformed
    return result
