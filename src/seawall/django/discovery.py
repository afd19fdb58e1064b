"""Finds the queues and workflows of a project, for its worker.

`manage.py seawall worker` must know what to run. Queues and workflows are objects in the project's
modules, so this imports the modules where they are usually declared.
"""

import sys
from importlib import import_module

from django.apps import apps
from django.conf import settings
from django.utils.module_loading import module_has_submodule

from seawall.django import conf
from seawall.work import Queue, Workflow

_MODULE_NAMES = ("tasks", "jobs", "workflows")


def project_modules() -> list[str]:
    """Return each app's `tasks`, `jobs` and `workflows`, and `SEAWALL["MODULES"]`.

    It imports them all. For a package, the submodules that this has imported are included.
    """
    found = [
        f"{app.name}.{name}"
        for app in apps.get_app_configs()
        for name in _MODULE_NAMES
        if module_has_submodule(app.module, name)
    ]
    found += conf.as_list(conf.option("MODULES"))
    for name in found:
        import_module(name)
    packages = tuple(f"{name}." for name in found)
    return [*found, *(name for name in list(sys.modules) if name.startswith(packages))]


def project_workflows() -> list[Workflow]:
    """Return the workflows in the modules of `project_modules`."""
    values = [each for name in project_modules() for each in vars(import_module(name)).values()]
    # `isinstance` would evaluate a lazy object.
    return list(dict.fromkeys(each for each in values if issubclass(type(each), Workflow)))


def backend_queues() -> list[Queue]:
    """Return the queues of every `TASKS` entry whose backend is seawall's."""
    for params in getattr(settings, "TASKS", {}).values():
        if params["BACKEND"].partition(".")[0] not in ("django", "django_tasks"):
            conf.imported(params["BACKEND"])
    # Not imported here: it needs `django.tasks`, which a project without such a backend may lack.
    backend = sys.modules.get("seawall.django.backend")
    return [] if backend is None else list(backend.all_queues())
