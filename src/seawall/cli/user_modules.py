"""Imports the user's own modules, for `seawall worker`, `seawall check` and `seawall simulate`.

The working directory is searched first. In a Django project, Django is set up before the import.
The *names* mapping tells seawall which Python class or function a name in a configuration file
stands for.
"""

import os
import pkgutil
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from seawall.core.errors import ConfigError


class NoSuchModule(ConfigError):
    """The module that a command was given does not exist."""


def import_user_module(given: str) -> ModuleType:
    """Import a module that is given as `myapp.jobs` or as `myapp/jobs.py`."""
    here = _search_working_directory()
    set_up_django()
    path = given.removeprefix("./").removesuffix(".py").replace("/", ".")
    if not all(part.isidentifier() for part in path.replace("-", "_").split(".")):
        raise ConfigError(f"{given!r} is not the name of a module, such as myapp.jobs")
    try:
        return import_module(path)
    except ModuleNotFoundError as error:
        if not f"{path}.".startswith(f"{error.name}."):
            raise  # The module exists, and its traceback shows which import is missing.
        raise NoSuchModule(f"there is no module {path!r} in {here} or on Python's path") from None


def uses_django() -> bool:
    """Whether the command runs in a Django project: under `manage.py`, or with its variable set."""
    if getattr(getattr(sys.modules.get("django.apps"), "apps", None), "ready", False):
        return True
    return bool(os.environ.get("DJANGO_SETTINGS_MODULE")) and find_spec("django") is not None


def set_up_django() -> None:
    """Load the project's apps, if there is one. Its modules can then import models."""
    if uses_django() and not import_module("django.apps").apps.ready:
        _search_working_directory()
        import_module("django").setup()


def load_names(reference: str | None) -> Any:
    """Return the mapping that `--names MODULE:NAME` refers to, or `None` without the option."""
    if reference is None:
        return None
    _search_working_directory()
    set_up_django()
    try:
        return pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise click.BadParameter(str(error), param_hint="--names") from None


def _search_working_directory() -> str:
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    return here


import_option = click.option(
    "--import",
    metavar="MODULE",
    multiple=True,
    expose_value=False,
    callback=lambda _, __, modules: [import_user_module(each) for each in modules],
    help="Import this module first, for example one that registers your own kind of policy. "
    "Can be repeated.",
)
names_option = click.option(
    "--names", metavar="MODULE:NAME", help="The mapping that your program passes as names=."
)
