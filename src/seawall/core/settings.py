"""Settings, each declared once with its type, default, range and meaning.

Validation, the configuration binder, the JSON Schema and the docs' tables all read these
declarations through `declared`.
"""

import dataclasses
import functools
import inspect
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, NamedTuple, Self, cast

from seawall.core.durations import LONGEST, SECOND, describe, to_nanos
from seawall.core.errors import ConfigError
from seawall.core.matching import ExceptionEntry, ExceptionMatcher

REQUIRED: Any = dataclasses.MISSING


class Rule(ABC):
    """The values that a setting accepts."""

    @property
    @abstractmethod
    def expects(self) -> str:
        """Completes the sentence "It must be ..."."""

    @abstractmethod
    def parse(self, value: Any) -> Any:
        """Return `value` in its stored form, or raise `ValueError`."""

    def check(self, name: str, value: Any) -> Any:
        """Like `parse`, but raise a `ConfigError` that names the setting, value and range."""
        try:
            return self.parse(value)
        except ValueError:
            raise ConfigError(
                f"{name} is {_shown.repr(value)}, but must be {self.expects}"
            ) from None


_shown = reprlib.Repr()
_shown.maxstring = _shown.maxother = 80


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


class Flag(Rule):
    expects = "true or false"

    def parse(self, value: Any) -> bool:
        _require(isinstance(value, bool))
        return bool(value)


class Whole(Rule):
    def __init__(self, least: int, most: int = 10**15) -> None:
        self.least, self.most = least, most

    @property
    def expects(self) -> str:
        most = "10^15" if self.most == 10**15 else f"{self.most:,}"
        return f"a whole number from {self.least} to {most}"

    def parse(self, value: Any) -> int:
        _require(isinstance(value, int) and not isinstance(value, bool))
        _require(self.least <= value <= self.most)
        return int(value)


class Number(Rule):
    """A number between two bounds, either of which may be left out of the range."""

    def __init__(
        self, least: float, most: float, *, above: bool = False, below: bool = False
    ) -> None:
        self.least, self.most, self.above, self.below = least, most, above, below

    @property
    def expects(self) -> str:
        lower = "above" if self.above else "at least"
        upper = "below" if self.below else "at most"
        return f"a number {lower} {self.least:g} and {upper} {self.most:g}"

    def parse(self, value: Any) -> float:
        _require(isinstance(value, int | float) and not isinstance(value, bool))
        _require(self.least < value if self.above else self.least <= value)
        _require(value < self.most if self.below else value <= self.most)
        return float(value)


class Duration(Rule):
    """A duration of at least `least` nanoseconds, stored as seconds."""

    def __init__(self, least: int = 0) -> None:
        self.least = least

    @property
    def expects(self) -> str:
        return f"a duration from {describe(self.least)} to 100 years, such as '250ms' or '5s'"

    def parse(self, value: Any) -> float:
        duration = to_nanos(value)
        _require(self.least <= duration <= LONGEST)
        return duration / SECOND


class Choice(Rule):
    """A member of an enum, or its name in any case, with `-` for `_`."""

    def __init__(self, *members: Enum) -> None:
        self.members = members

    @property
    def expects(self) -> str:
        return "one of " + ", ".join(str(member.value) for member in self.members)

    def parse(self, value: Any) -> Enum:
        _require(isinstance(value, str))
        for member in self.members:
            if _relaxed(member.name) == _relaxed(value):
                return member
        raise ValueError


def _relaxed(name: str) -> str:
    return name.strip().replace("-", "").replace("_", "").lower()


class Exceptions(Rule):
    expects = "an exception class or a list of them"

    def parse(self, value: Any) -> tuple[ExceptionEntry, ...]:
        entries = tuple(value) if isinstance(value, Iterable) and value != "" else (value,)
        for entry in entries:
            is_class = isinstance(entry, type) and issubclass(entry, BaseException)
            _require(is_class or isinstance(entry, ExceptionMatcher))
        return entries


class Function(Rule):
    """A plain function of the named arguments."""

    #: Text that is accepted in place of a function. A file gives it without `names=`.
    words: tuple[str, ...] = ()

    def __init__(self, *arguments: str) -> None:
        self.arguments = arguments

    @property
    def expects(self) -> str:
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


class Tags(Rule):
    """Labels for metrics, stored as sorted pairs."""

    expects = "a mapping of text to text"

    def parse(self, value: Any) -> tuple[tuple[str, str], ...]:
        try:
            pairs = dict(value).items()
        except TypeError:
            raise ValueError from None
        _require(all(isinstance(text, str) for pair in pairs for text in pair))
        return tuple(sorted(pairs))


class Instance(Rule):
    """An object of one class, which only code can supply."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    @property
    def expects(self) -> str:
        return f"a {self.cls.__name__}"

    def parse(self, value: Any) -> Any:
        _require(isinstance(value, self.cls))
        return value


class Declared(NamedTuple):
    """One setting. A `default` of `None` means that it may be left unset."""

    name: str
    default: Any
    rule: Rule
    doc: str


def setting(default: Any, rule: Rule, doc: str) -> Any:
    """Declare a field of a `Settings` dataclass."""
    return dataclasses.field(default=default, metadata={"rule": rule, "doc": doc})


@functools.cache
def declared(cls: type) -> Mapping[str, Declared]:
    """The settings of `cls`, by name."""
    return {
        field.name: Declared(field.name, field.default, **field.metadata)
        for field in dataclasses.fields(cls)
    }


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    """A frozen, validated set of settings. Durations are seconds."""

    @classmethod
    def build(cls, owner: str, values: Mapping[str, Any], base: Self | None = None) -> Self:
        """Validate `values` and lay them over `base`, or over the defaults.

        `owner` starts every error message, as in "retry 'pay'".
        """
        known = declared(cast(type, cls))
        try:
            parsed = {name: _parse(known, name, value) for name, value in values.items()}
            for each in known.values():
                if base is None and each.default is REQUIRED and each.name not in parsed:
                    raise ConfigError(f"{each.name} is required, and must be {each.rule.expects}")
            settings = cls(**parsed) if base is None else dataclasses.replace(base, **parsed)
            settings._check_together()
        except ConfigError as error:
            raise ConfigError(f"{owner}: {error}") from None
        return settings

    def _check_together(self) -> None:
        """Raise `ConfigError` if settings that are each valid contradict one another."""


def _parse(known: Mapping[str, Declared], name: str, value: Any) -> Any:
    if name not in known:
        import difflib

        near = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {near[0]}?" if near else f"The settings are {', '.join(known)}."
        raise ConfigError(f"there is no setting {name!r} (given {_shown.repr(value)}). {hint}")
    if value is None and known[name].default is None:
        return None
    return known[name].rule.check(name, value)
