"""Finds what `seawall worker` needs in the user's modules."""

from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from seawall.cli.user_modules import import_user_module
from seawall.core.errors import ConfigError
from seawall.work import Task
from seawall.work.source import Source

if TYPE_CHECKING:
    from seawall.web.actuator import Actuator

# `type` is used because `isinstance` would evaluate lazy proxies such as Flask's request.


def find_sources(targets: Sequence[str]) -> list[Source]:
    """The queues and workflows that `MODULE` or `MODULE:NAME` names."""
    sources: list[Source] = []
    for target in targets:
        path, _, name = target.partition(":")
        found = [
            value.queue if issubclass(type(value), Task) else value
            for key, value in vars(import_user_module(path)).items()
            if issubclass(type(value), Source | Task) and name in ("", key)
        ]
        if not found:
            raise ConfigError(f"{path} has no queue or workflow{f' called {name!r}' * bool(name)}")
        sources += found
    return list(dict.fromkeys(sources))


def find_around(reference: str) -> Any:
    """Return what `--around MODULE:NAME` refers to. `NAME` may have dots."""
    path, _, name = reference.partition(":")
    module = import_user_module(path)
    try:
        return attrgetter(name)(module)
    except AttributeError:
        raise ConfigError(f"--around takes MODULE:NAME, and {path} has no {name!r}") from None


def find_actuator(targets: Sequence[str]) -> "Actuator":
    """Return the one `Actuator` in the modules. Raises `ConfigError` unless there is just one."""
    from seawall.web.actuator import Actuator

    found: set[Actuator] = {
        value
        for target in targets
        for value in vars(import_user_module(target.partition(":")[0])).values()
        if issubclass(type(value), Actuator)
    }
    if len(found) != 1:
        raise ConfigError(
            f"--actuator needs one seawall.web.Actuator in {' or '.join(targets)}, "
            f"and there are {len(found)}"
        )
    return found.pop()
