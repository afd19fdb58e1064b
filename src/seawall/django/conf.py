"""Reads the dict `SEAWALL` in a Django project's settings. The rest of the app uses `option`.

`DEFAULTS` lists every key:
- `DATABASE`, `NAMESPACE`, `POOL_SIZE`: where seawall keeps its tables, and how it connects.
- `MODULES`: further modules in which the worker looks for queues and workflows.
- `CONFIG`, `PROFILES`, `NAMES`, `WATCH`: the arguments of `seawall.configure`.
- `ACTUATOR`: the HTTP API for operators, or the keywords to build it with.
"""

from collections.abc import Mapping
from typing import Any

from django.conf import settings
from django.utils.module_loading import import_string

from seawall.core.errors import ConfigError

DEFAULTS: Mapping[str, Any] = {
    "DATABASE": "default",
    "NAMESPACE": None,
    "POOL_SIZE": None,
    "MODULES": (),
    "CONFIG": None,
    "PROFILES": None,
    "NAMES": None,
    "WATCH": False,
    "ACTUATOR": None,
}


def given() -> Mapping[str, Any]:
    """Return the project's `SEAWALL` setting."""
    values = getattr(settings, "SEAWALL", {})
    if not isinstance(values, Mapping):
        raise ConfigError(f"the setting SEAWALL is a {type(values).__name__}, but must be a dict")
    return values


def option(name: str) -> Any:
    """Return one entry of `SEAWALL`, or its default."""
    return given().get(name, DEFAULTS[name])


def imported(value: Any) -> Any:
    """Return `value`, or what it names if it is a dotted path. Settings cannot import models."""
    try:
        return import_string(value) if isinstance(value, str) else value
    except ImportError as error:
        raise ConfigError(
            f"the settings name {value!r}, which cannot be imported: {error}"
        ) from error


def as_list(value: Any) -> list[Any]:
    """Return a list or tuple as a list, and put any other value into one."""
    return list(value) if isinstance(value, list | tuple) else [value]
