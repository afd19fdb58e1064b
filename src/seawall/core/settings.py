"""Settings and their validators. A setting is declared once: type, default, range and meaning.

Validation, configuration files, the JSON Schema and the tables in the docs all read these
declarations through `declared`.

Each policy has a frozen dataclass that extends `Settings`, with fields like this:

    max_attempts: int = setting(3, Integer(1), "How many attempts to make.")
"""

import dataclasses
import functools
import inspect
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, NamedTuple, Self, cast

from seawall.core.durations import MAX_DURATION, SECOND, describe, to_nanos
from seawall.core.errors import ConfigError
from seawall.core.matchers import ExceptionEntry, ExceptionMatcher

#: The default of a setting that must be given.
REQUIRED: Any = dataclasses.MISSING


class Validator(ABC):
    """Checks and converts the value of a setting. A subclass implements `expects` and `parse`."""

    @property
    @abstractmethod
    def expects(self) -> str:
        """The valid values, as the end of the sentence "It must be ..."."""

    @abstractmethod
    def parse(self, value: Any) -> Any:
        """Return `value` in its stored form, or raise `ValueError`."""

    def check(self, name: str, value: Any) -> Any:
        """Like `parse`, but raise a `ConfigError` that names the setting, value and range."""
        try:
            return self.parse(value)
        except ValueError:
            raise ConfigError(
                f"{name} is {_short_repr.repr(value)}, but must be {self.expects}"
            ) from None


_short_repr = reprlib.Repr()
_short_repr.maxstring = _short_repr.maxother = 80


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


class Boolean(Validator):
    """Accepts `True` or `False`."""

    expects = "true or false"

    def parse(self, value: Any) -> bool:
        _require(isinstance(value, bool))
        return bool(value)


class Integer(Validator):
    """Accepts a whole number from `minimum` to `maximum`, both included."""

    def __init__(self, minimum: int, maximum: int = 10**15) -> None:
        self.minimum, self.maximum = minimum, maximum

    @property
    def expects(self) -> str:
        maximum = "10^15" if self.maximum == 10**15 else f"{self.maximum:,}"
        return f"a whole number from {self.minimum} to {maximum}"

    def parse(self, value: Any) -> int:
        _require(isinstance(value, int) and not isinstance(value, bool))
        _require(self.minimum <= value <= self.maximum)
        return int(value)


class Number(Validator):
    """Accepts a number between two bounds. `above` excludes the minimum, `below` the maximum."""

    def __init__(
        self, minimum: float, maximum: float, *, above: bool = False, below: bool = False
    ) -> None:
        self.minimum, self.maximum, self.above, self.below = minimum, maximum, above, below

    @property
    def expects(self) -> str:
        lower = "above" if self.above else "at least"
        upper = "below" if self.below else "at most"
        return f"a number {lower} {self.minimum:,.12g} and {upper} {self.maximum:,.12g}"

    def parse(self, value: Any) -> float:
        _require(isinstance(value, int | float) and not isinstance(value, bool))
        _require(self.minimum < value if self.above else self.minimum <= value)
        _require(value < self.maximum if self.below else value <= self.maximum)
        return float(value)


class Duration(Validator):
    """Accepts a duration of at least `minimum` nanoseconds, and stores it as seconds."""

    def __init__(self, minimum: int = 0) -> None:
        self.minimum = minimum

    @property
    def expects(self) -> str:
        return f"a duration from {describe(self.minimum)} to 100 years, such as '250ms' or '7d'"

    def parse(self, value: Any) -> float:
        duration = to_nanos(value)
        _require(self.minimum <= duration <= MAX_DURATION)
        return duration / SECOND


class Choice(Validator):
    """Accepts one of these enum members, or its name in any case and with `-` for `_`."""

    def __init__(self, *members: Enum) -> None:
        self.members = members

    @property
    def expects(self) -> str:
        return "one of " + ", ".join(str(member.value) for member in self.members)

    def parse(self, value: Any) -> Enum:
        _require(isinstance(value, str))
        for member in self.members:
            if relaxed(member.name) == relaxed(value.strip()):
                return member
        raise ValueError


def relaxed(name: str) -> str:
    """Return what the camel, kebab, snake and upper-case spellings of a name have in common."""
    return name.replace("-", "").replace("_", "").replace(".", "").lower()


class Exceptions(Validator):
    """Accepts exception classes and matchers, one or many, and stores them as a tuple."""

    expects = "an exception class or a list of them"

    def parse(self, value: Any) -> tuple[ExceptionEntry, ...]:
        entries = tuple(value) if isinstance(value, Iterable) and value != "" else (value,)
        for entry in entries:
            is_class = isinstance(entry, type) and issubclass(entry, BaseException)
            _require(is_class or isinstance(entry, ExceptionMatcher))
        return entries


class Function(Validator):
    """Accepts a function, but not a coroutine function, that takes the named arguments."""

    #: Words that are accepted in place of a function. A file can use them without `names=`.
    words: tuple[str, ...] = ()

    def __init__(self, *arguments: str) -> None:
        self.arguments = arguments

    @property
    def expects(self) -> str:
        if not self.arguments:
            return "a plain function that takes no arguments"
        return f"a plain function that takes ({', '.join(self.arguments)})"

    def parse(self, value: Any) -> Any:
        # Called as a predicate, an exception class or a coroutine function would always be true.
        _require(callable(value) and not inspect.iscoroutinefunction(value))
        _require(not (isinstance(value, type) and issubclass(value, BaseException)))
        try:
            signature = inspect.signature(value)
        except ValueError:  # Many built-ins do not publish one.
            return value
        try:
            signature.bind(*self.arguments)
        except TypeError:
            raise ValueError from None
        return value


class Tags(Validator):
    """Accepts labels for metrics, and stores them as sorted pairs."""

    expects = "a mapping of text to text"

    def parse(self, value: Any) -> tuple[tuple[str, str], ...]:
        try:
            pairs = dict(value).items()
        except TypeError:
            raise ValueError from None
        _require(all(isinstance(text, str) for pair in pairs for text in pair))
        return tuple(sorted(pairs))


class Instance(Validator):
    """Accepts an object of one class. Only code can supply it."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    @property
    def expects(self) -> str:
        return f"a {self.cls.__name__}"

    def parse(self, value: Any) -> Any:
        _require(isinstance(value, self.cls))
        return value


class SettingSpec(NamedTuple):
    """The declaration of one setting. If its `default` is `None`, the setting is optional."""

    name: str
    default: Any
    validator: Validator
    doc: str


def setting(default: Any, validator: Validator, doc: str) -> Any:
    """Declare a field of a settings dataclass. With the default `REQUIRED`, it must be given."""
    return dataclasses.field(default=default, metadata={"validator": validator, "doc": doc})


@functools.cache
def declared(cls: type) -> Mapping[str, SettingSpec]:
    """Return the settings of `cls`, by name."""
    return {
        field.name: SettingSpec(field.name, field.default, **field.metadata)
        for field in dataclasses.fields(cls)
    }


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    """A frozen, validated set of settings. Durations are seconds."""

    @classmethod
    def build(cls, owner: str, values: Mapping[str, Any], base: Self | None = None) -> Self:
        """Return `base`, or the defaults, updated with `values`. Raises `ConfigError` if invalid.

        `owner` starts every error message, as in "retry 'pay'".
        """
        known = declared(cast(type, cls))
        try:
            parsed = {name: _parse(known, name, value) for name, value in values.items()}
            for each in known.values():
                if base is None and each.default is REQUIRED and each.name not in parsed:
                    raise ConfigError(
                        f"{each.name} is required, and must be {each.validator.expects}"
                    )
            settings = cls(**parsed) if base is None else dataclasses.replace(base, **parsed)
            settings.check_consistency()
        except ConfigError as error:
            raise ConfigError(f"{owner}: {error}") from None
        return settings

    def check_consistency(self) -> None:
        """Raise `ConfigError` if settings that are each valid contradict one another."""


def _parse(known: Mapping[str, SettingSpec], name: str, value: Any) -> Any:
    if name not in known:
        import difflib

        near = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {near[0]}?" if near else f"The settings are {', '.join(known)}."
        raise ConfigError(f"there is no setting {name!r} (given {_short_repr.repr(value)}). {hint}")
    if value is None and known[name].default is None:
        return None
    return known[name].validator.check(name, value)
