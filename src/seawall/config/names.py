"""Turns the names in a configuration into exception classes, matchers and functions.

`values.py` uses a `NameResolver` for settings such as `retryExceptions`. `names=` is the mapping
that the user gave to the registry, such as `{"com.shop.OutOfStock": OutOfStock}`. A *matcher* is a
named test of an error. A name from a *remote* source (a config server) never causes an import,
because an import runs code.
"""

import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from seawall.config.java import java_exception
from seawall.core import classify, errors
from seawall.core.errors import ConfigError
from seawall.core.matchers import TRANSIENT, ExceptionEntry, ExceptionMatcher


class UnknownName(Exception):
    """No exception class, matcher or function has this name."""


class ImportFailed(Exception):
    """Importing a module failed. Only the error's type is kept: its text may hold a secret."""


def never(*arguments: object) -> bool:
    """A predicate that is always false. It replaces one that has no Python equivalent."""
    return False


# Stands in a list for a name that is mapped to `None`. An empty list would mean "every error".
NOTHING = ExceptionMatcher("nothing", never)

_TRANSIENT_NAMES = ("seawall.is_transient", "seawall.TRANSIENT")


class NameResolver:
    """Looks up a name: first in `names=`, then in seawall's and Java's names, then in Python."""

    def __init__(self, given: Mapping[str, Any] | None) -> None:
        given = {} if given is None else given
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise ConfigError("names must be a mapping from text to exception classes or functions")
        self._given = {name.replace("$", "."): value for name, value in given.items()}
        self._imported: dict[str, object] = {}

    def __contains__(self, name: str) -> bool:
        return name.replace("$", ".") in self._given

    def mapped(self, name: str, *, tests_errors: bool = False) -> Any:
        """What `names=` has for `name`. The only other function is `seawall.is_transient`."""
        if name not in self:
            if tests_errors and name in _TRANSIENT_NAMES:
                return classify.is_transient
            raise UnknownName
        return self._given[name.replace("$", ".")]

    def exceptions(self, name: str, *, remote: bool) -> list[ExceptionEntry]:
        """The entries of an exception list that `name` stands for."""
        if name in self:
            value = self.mapped(name)
            values = value if isinstance(value, list | tuple) else [value]
            return [_entry(name, each) for each in values or [None]]
        if name in _TRANSIENT_NAMES:
            return [TRANSIENT]
        found = java_exception(name) or _loaded(name)
        if found is None and not remote:
            if name not in self._imported:
                self._imported[name] = _imported(name)
            found = self._imported[name]
        if isinstance(found, ExceptionMatcher):
            return [found]
        if isinstance(found, type) and issubclass(found, BaseException):
            return [found]
        raise UnknownName


def _entry(name: str, value: Any) -> Any:
    if value is None:
        return NOTHING
    return (
        ExceptionMatcher(name, value) if callable(value) and not isinstance(value, type) else value
    )


def _loaded(name: str) -> object:
    """Find `name` in the modules that are already imported, running no code on the way."""
    first, *rest = name.split(".")
    if not rest:
        return vars(sys.modules["builtins"]).get(first) or vars(errors).get(first)
    found: object = errors if first == "seawall" and len(rest) == 1 else sys.modules.get(first)
    for part in rest:
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _imported(name: str) -> object:
    """Import the modules in a dotted name, and return the object, or `None`."""
    *modules, _ = parts = name.split(".")
    # Importing a package's `__main__` would run it as a program.
    if not all(part.isidentifier() and not part.startswith("__") for part in parts):
        return None
    for end in range(1, len(modules) + 1):
        try:
            import_module(".".join(modules[:end]))
        except ImportError:
            break
        except Exception as error:
            raise ImportFailed(type(error).__name__) from None
    return _loaded(name)
