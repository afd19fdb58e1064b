"""Finds what `seawall worker` needs in the user's modules."""

import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seawall.core.errors import ConfigError
from seawall.work import Task
from seawall.work.source import Source

if TYPE_CHECKING:
    from seawall.web.actuator import Actuator

# Members are picked by type, because `isinstance` would wake lazy proxies such as Flask's request.


def find_sources(targets: Sequence[str]) -> list[Source]:
    """The queues and workflows that `MODULE` or `MODULE:NAME` names."""
    sources: list[Source] = []
    for target in targets:
        path, _, name = target.partition(":")
        found = [
            value.queue if issubclass(type(value), Task) else value
            for key, value in _members(path).items()
            if issubclass(type(value), Source | Task) and name in ("", key)
        ]
        if not found:
            raise ConfigError(f"{path} has no queue or workflow{f' called {name!r}' * bool(name)}")
        sources += found
    return list(dict.fromkeys(sources))


def find_actuator(targets: Sequence[str]) -> "Actuator":
    from seawall.web.actuator import Actuator

    found: set[Actuator] = {
        value
        for target in targets
        for value in _members(target.partition(":")[0]).values()
        if issubclass(type(value), Actuator)
    }
    if len(found) != 1:
        raise ConfigError(
            f"--actuator needs one seawall.web.Actuator in {' or '.join(targets)}, "
            f"and there are {len(found)}"
        )
    return found.pop()


def _members(given: str) -> dict[str, Any]:
    """Import a module, looking in the working directory first."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    path = given.removeprefix("./").removesuffix(".py").replace("/", ".")
    if not all(part.isidentifier() for part in path.replace("-", "_").split(".")):
        raise ConfigError(f"{given!r} is not the name of a module, such as myapp.jobs")
    try:
        return vars(import_module(path))
    except ModuleNotFoundError as error:
        if not f"{path}.".startswith(f"{error.name}."):
            raise  # The module exists, and its traceback shows what it lacks.
        raise ConfigError(f"there is no module {path!r} in {here} or on Python's path") from None
