"""Django's tasks framework, or its backport `django-tasks` for a version of Django before 6.0.

The rest of the app imports the framework's names from here, and so works with either package.
"""

from importlib import import_module
from types import ModuleType

import django
from django.apps import apps

_IS_BACKPORT = django.VERSION < (6, 0) or (apps.apps_ready and apps.is_installed("django_tasks"))
_PACKAGE = "django_tasks" if _IS_BACKPORT else "django.tasks"


def _module(name: str) -> ModuleType:
    return import_module(f"{_PACKAGE}.{name}")


base, signals, exceptions = map(_module, ("base", "signals", "exceptions"))
task_backends = import_module(_PACKAGE).task_backends
BaseTaskBackend = _module("backends.base").BaseTaskBackend
_utils = import_module("django_tasks.utils" if _IS_BACKPORT else "django.utils.json")
normalize_json = _utils.normalize_json
