"""Converts a value from a configuration file into the Python value of a setting.

For example, `"500"` for a duration becomes 0.5 seconds, and `"java.io.IOException"` becomes a test
for I/O errors. The setting's *validator* says which type is wanted (`core/settings.py`).
`Configuration` uses a `Converter` at each load, and `plain` converts back, for reports.

- `Written` is all the entries of one setting: one for a single value, or one for each item of a
  list. Its keys (`tail`) are what follows the setting's name, such as the list index.
- `names=` is the user's mapping from names to exception classes and functions.

See `entries.py` for *entry*, `placeholders.py` for *placeholder*, and `names.py` for *remote*.
"""

import re
import reprlib
from datetime import timedelta
from enum import Enum
from typing import Any

from seawall.config.entries import MAPPING, MAVEN_FIX, MAVEN_TOKEN, ConfigEntry
from seawall.config.java import APPROXIMATE
from seawall.config.merge import Written
from seawall.config.names import ImportFailed, NameResolver, UnknownName, never
from seawall.config.placeholders import Placeholders, UnresolvedPlaceholder
from seawall.config.problems import ConfigProblem, InvalidConfigError, invalid, nearest, relaxed
from seawall.core import settings as validators
from seawall.core.classify import is_transient
from seawall.core.durations import describe, nanos
from seawall.core.matchers import ExceptionMatcher
from seawall.core.policy import Policy
from seawall.core.settings import SettingSpec, Validator

# The result for an empty value: the setting is inherited as if it had not been written.
UNSET: Any = object()

_FLAGS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_UNITS = {"days": "d", "hours": "h", "minutes": "m", "seconds": "s", "millis": "ms", "nanos": "ns"}
_BARE_NUMBER = re.compile(r"[+-]?[\d_.]+")
_QUALIFIED_NAME = re.compile(r"[^\W\d][\w$]*(\.[^\W\d][\w$]*)*")

_quoted = reprlib.Repr()
_quoted.maxstring = 200


class Converter:
    """Converts values. Invalid ones raise `InvalidConfigError`; doubtful ones add `warnings`."""

    def __init__(self, placeholders: Placeholders, names: NameResolver) -> None:
        self._placeholders = placeholders
        self._names = names
        self.warnings: list[ConfigProblem] = []

    def convert(self, setting: SettingSpec, written: Written) -> Any:
        """The setting's value as its validator parses it, or `UNSET`."""
        if isinstance(setting.validator, validators.Exceptions):
            return self._exceptions(setting.validator, written)
        for tail, entry in written.items():
            if tail:
                raise invalid(_nested(setting.validator, tail, entry))
        entry = written[()]
        value, _ = self.resolved(entry)
        if value is None or value == "":
            return UNSET
        is_name = isinstance(value, str) and value not in getattr(setting.validator, "words", ())
        if is_name and isinstance(setting.validator, validators.Function | validators.Instance):
            return self._mapped(setting, value, entry)
        if isinstance(setting.validator, validators.Duration):
            _require_unit(value, entry)
        try:
            return setting.validator.parse(coerce(setting.validator, value))
        except ValueError:
            raise invalid(_wrong(setting.validator, entry)) from None

    def resolved(self, entry: ConfigEntry) -> tuple[Any, bool]:
        """The value with its placeholders filled in, and whether any of it is remote."""
        value, remote = entry.value, entry.origin.remote
        if not isinstance(value, str) or isinstance(value, Enum):
            return value, remote
        if "\ufffd" in value:
            fix = "Save the file as UTF-8."
            raise entry.invalid("the value is not valid UTF-8", fix)
        if "${" not in value:
            return value.strip(), remote
        try:
            text, from_remote = self._placeholders.resolve(value)
        except UnresolvedPlaceholder as error:
            raise entry.invalid(*error.args) from None
        return text.strip(), remote or from_remote

    def _mapped(self, setting: SettingSpec, name: str, entry: ConfigEntry) -> Any:
        """Look up the function or object that `name` refers to in `names=`."""
        arguments = getattr(setting.validator, "arguments", ())
        tests_errors = arguments == ("error",) or (
            arguments == ("error_or_result",) and setting.name != "retry_after"
        )
        try:
            value = self._names.mapped(name, tests_errors=tests_errors)
            if value is None:
                return never if setting.name.endswith("_predicate") else None
            return setting.validator.parse(value)
        except UnknownName:
            what = "function" if isinstance(setting.validator, validators.Function) else "object"
            raise invalid(_unmapped(name, entry, f"your_{what}", setting.validator)) from None
        except ValueError:
            message = f"names= must map {_shown(name, entry)} to {setting.validator.expects}"
            raise entry.invalid(message) from None

    def _exceptions(self, validator: Validator, written: Written) -> tuple[Any, ...]:
        """Convert a list of error names, and report all that are wrong together."""
        found: list[Any] = []
        problems: list[ConfigProblem] = []
        for tail, entry in sorted(written.items(), key=lambda it: (len("".join(it[0])), it[0])):
            try:
                if len(tail) > 1 or (tail and not tail[0].isdecimal()):
                    raise invalid(_nested(validator, tail, entry))
                value, remote = self.resolved(entry)
            except InvalidConfigError as error:
                problems += error.problems
                continue
            for item in _items(value):
                try:
                    is_name = isinstance(item, str)
                    found += validator.parse(
                        self._named(item, entry, remote) if is_name else [item]
                    )
                except UnknownName:
                    problems.append(_unmapped(item, entry, "YourError", validator))
                except ImportFailed as error:
                    message = f"importing {_shown(item, entry)} raised {error}"
                    fix = "Import it in the program, and pass it in names=."
                    problems.append(entry.problem(message, fix))
                except ValueError:
                    message = f"{_shown(item, entry)} does not refer to {validator.expects}"
                    problems.append(entry.problem(message))
        if problems:
            raise invalid(*problems)
        return tuple(dict.fromkeys(found))

    def _named(self, name: str, entry: ConfigEntry, remote: bool) -> list[Any]:
        if name in APPROXIMATE and name not in self._names:
            message = f"{name} is read as {APPROXIMATE[name]}, which is not an exact match"
            fix = f'To choose for yourself, add names={{"{name}": YourError}}.'
            self.warnings.append(entry.warning(message, fix))
        return self._names.exceptions(name, remote=remote)


def plain(validator: Validator, value: Any) -> Any:
    """Return a setting's value as a file would have it, as JSON-compatible data."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(validator, validators.Duration):
        return describe(nanos(value))
    if isinstance(validator, validators.Tags):
        return dict(value)
    if isinstance(value, tuple):
        return [plain(validator, each) for each in value]
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, ExceptionMatcher | Policy):
        return value.name
    if value is is_transient:
        return "seawall.is_transient"
    # Never a repr: that of a partial or a bound method shows its arguments.
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}".removeprefix("builtins.")


def _require_unit(value: Any, entry: ConfigEntry) -> None:
    """Reject a duration with no unit under the key `seawall` of a Python mapping.

    It is ambiguous: a bare number is seconds in Python code, but milliseconds in a file.
    """
    if entry.origin != MAPPING or entry.root != "seawall" or relaxed(entry.key).endswith("millis"):
        return
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    text = f"{value:.9f}".rstrip("0").rstrip(".") if isinstance(value, float) else str(value)
    if (is_number and value) or (_BARE_NUMBER.fullmatch(text) and re.search("[1-9]", text)):
        number = text if value == entry.value and len(text) < 20 else "2"
        message = f"{_shown(value, entry)} needs a unit"
        fix = f'Write "{number}s" for seconds or "{number}ms" for milliseconds, or use a timedelta.'
        raise entry.invalid(message, fix)


def coerce(validator: Validator, value: Any) -> Any:
    """Convert text from a file to the type that the validator expects."""
    if isinstance(validator, validators.Duration) and not isinstance(value, timedelta | bool):
        text = f"{value:f}" if isinstance(value, float) else str(value)
        return f"{text.replace('_', '')}ms" if _BARE_NUMBER.fullmatch(text) else text
    if isinstance(validator, validators.Integer) and isinstance(value, str | float):
        return int(str(value).removesuffix(".0"))
    if not isinstance(value, str):
        return value
    if isinstance(validator, validators.Boolean):
        return _FLAGS.get(value.lower())
    return float(value) if isinstance(validator, validators.Number) else value


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        items = value.removeprefix("[").removesuffix("]").split(",")
        return [name for item in items if (name := item.strip().strip("\"'"))]
    return [] if value is None or value in ([], (), set()) else [value]


def _shown(value: Any, entry: ConfigEntry) -> str:
    """Quote `value` only if it is written in the source. A placeholder may hold a secret."""
    if isinstance(entry.value, str) and str(value) not in entry.value:
        return f"what {_quoted.repr(re.sub(r':[^{}]*', '', entry.value))} gives"
    return _quoted.repr(value)


def _wrong(validator: Validator, entry: ConfigEntry) -> ConfigProblem:
    """Return the problem for a value that is not valid, with the most likely fix."""
    is_indirect = isinstance(entry.value, str) and "${" in entry.value
    shown = f"{_quoted.repr(entry.value)}{', filled in,' if is_indirect else ''}"
    needs_unit = entry.origin == MAPPING and entry.root == "seawall"
    has_default_unit = isinstance(validator, validators.Duration) and not needs_unit
    fix = "A bare number is milliseconds." if has_default_unit else ""
    if isinstance(entry.value, str) and re.search(r"\s#", entry.value):
        fix = "Put the comment on a line of its own."
    if isinstance(entry.value, str) and re.fullmatch(r"""(["']).*\1""", entry.value.strip()):
        fix = "Remove the quotes, which are part of the value here."
    if isinstance(entry.value, str) and MAVEN_TOKEN.search(entry.value):
        fix = f"It is a Maven token that no build has replaced. {MAVEN_FIX}"
    message = f"{shown} is not valid; it must be {validator.expects}"
    return entry.problem(message, fix)


def _nested(validator: Validator, tail: tuple[str, ...], entry: ConfigEntry) -> ConfigProblem:
    fix = "Check the indentation."
    if isinstance(validator, validators.Duration) and tail[0] in _UNITS:
        amount = re.match(r"\d{1,12}", str(entry.value))
        key = entry.key.removesuffix(f".{tail[0]}").rpartition(".")[2]
        fix = f"Write {key}: {amount[0] if amount else 1}{_UNITS[tail[0]]}."
    message = f"the setting has keys or items under it, but must be {validator.expects}"
    return entry.problem(message, fix)


def _unmapped(name: str, entry: ConfigEntry, example: str, validator: Validator) -> ConfigProblem:
    """Return the problem for the name of a class or a function that is not known."""
    shown = _shown(name, entry)
    if name not in entry.value:
        return ConfigProblem(entry.origin, entry.key, f"{shown} is not a known name", unmapped="")
    is_error = isinstance(validator, validators.Exceptions)
    if is_error and (name.endswith(".class") or not _QUALIFIED_NAME.fullmatch(name)):
        fix = "Write names such as java.io.IOException, with commas between and no .class."
        return entry.problem(f"{shown} is not the name of a class", fix)
    fix = f'Add names={{"{name}": {example}}}, or map it to None if Python has nothing like it.'
    if near := nearest(name, getattr(validator, "words", ())):
        fix = f"Did you mean {near[0]}?"
    if is_error and entry.origin.remote:
        fix += " A server cannot import a module; for a Python class, import it first."
    message = f"{shown} is not a known {'exception' if is_error else 'name'}"
    return ConfigProblem(entry.origin, entry.key, message, fix, unmapped=name)
