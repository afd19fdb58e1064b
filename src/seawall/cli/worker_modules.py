"""Finds the queues, workflows and other objects that `seawall worker` is told to use.

A *target* is a `MODULE` or `MODULE:NAME` from the command line. These functions import it, and look
through its variables.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from seawall.cli.user_modules import NoSuchModule, import_user_module, set_up_django, uses_django
from seawall.core.errors import ConfigError
from seawall.work import Queue, Task
from seawall.work.source import Source

if TYPE_CHECKING:
    from seawall.web.actuator import Actuator

# `type` is used because `isinstance` would evaluate lazy proxies such as Flask's request.


def find_sources(targets: Sequence[str]) -> list[Source]:
    """The queues and workflows that `MODULE` or `MODULE:NAME` names, or a Django project's."""
    sources: list[Source] = []
    for target in targets or [":"]:
        path, _, name = target.partition(":")
        if not path and uses_django():
            sources += _in_django_project(name)
            continue
        try:
            found = _in_module(path, name)
        except NoSuchModule as error:
            raise ConfigError(f"{error}{_django_hint()}") from None
        if not found:
            called = f" called {name!r}" * bool(name)
            raise ConfigError(f"{path} has no queue or workflow{called}{_django_hint()}")
        sources += found
    return list(dict.fromkeys(sources))


def _django_hint() -> str:
    hint = ". For one queue or workflow, write :NAME. For the whole project, give no module"
    return hint if uses_django() else ""


def _in_module(path: str, name: str = "") -> list[Source]:
    return [
        value.queue if issubclass(type(value), Task) else value
        for key, value in vars(import_user_module(path)).items()
        if issubclass(type(value), Source | Task) and name in ("", key)
    ]


def _in_django_project(name: str) -> list[Source]:
    """The project's queues and workflows, or only those whose own name is `name`."""
    set_up_django()
    from seawall.django import discovery

    found = [source for path in discovery.project_modules() for source in _in_module(path)]
    found = [each for each in found if not isinstance(each, Queue) or each.tasks]
    found = [each for each in (*found, *discovery.backend_queues()) if name in ("", each.name)]
    if not found:
        raise ConfigError(
            f"the project has no queue or workflow{f' called {name!r}' * bool(name)}. Declare "
            "them in an app's tasks.py, jobs.py or workflows.py, or list SEAWALL['MODULES']"
        )
    return found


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

    modules = [target for target in targets if not target.startswith(":")]
    if not modules:
        from seawall.django.actuator import project_actuator

        return project_actuator()
    found: set[Actuator] = {
        value
        for target in modules
        for value in vars(import_user_module(target.partition(":")[0])).values()
        if issubclass(type(value), Actuator)
    }
    if len(found) != 1:
        raise ConfigError(
            f"--actuator needs one seawall.web.Actuator in {' or '.join(targets)}, "
            f"and there are {len(found)}"
        )
    return found.pop()
