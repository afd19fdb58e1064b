"""Keep a service working when its dependencies are slow, down or overloaded.

Each public name is declared once, in the `__all__` of its package, and is imported on first use.
"""

import os
import time
from _thread import get_ident
from importlib import import_module

TYPE_CHECKING = False  # Importing `typing` for this would cost more than the rest of the file.

if TYPE_CHECKING:
    from seawall import checks as checks
    from seawall import clients as clients
    from seawall import django as django
    from seawall import events as events
    from seawall import extend as extend
    from seawall import telemetry as telemetry
    from seawall import testing as testing
    from seawall import web as web
    from seawall.config import *
    from seawall.core import *
    from seawall.election import *
    from seawall.health import *
    from seawall.policies import *
    from seawall.stores import *
    from seawall.work import *

    __version__: str
else:
    _PACKAGES = ("core", "policies", "config", "stores", "election", "work", "health")
    _MODULES = ("checks", "clients", "django", "events", "extend", "telemetry", "testing", "web")

    def _packages():
        return (import_module(f"seawall.{package}") for package in _PACKAGES)

    def _load(name):
        if name in _MODULES or name in _PACKAGES:
            return import_module(f"seawall.{name}")
        if name == "__version__":
            return import_module("importlib.metadata").version("seawall")
        if name == "__all__":
            return sorted(public for package in _packages() for public in package.__all__)
        if not name.startswith("_"):
            for package in _packages():
                if name in package.__all__:
                    return getattr(package, name)
        raise AttributeError(f"module 'seawall' has no attribute {name!r}")

    def __getattr__(name):
        _loading.append(get_ident())
        try:
            value = globals()[name] = _load(name)
        finally:
            _loading.remove(get_ident())
        return value

    def _finish_loading():
        """Delay a fork while another thread imports. The child would wait forever for it."""
        give_up_at = time.monotonic() + 5
        while set(_loading) - {get_ident()} and time.monotonic() < give_up_at:
            time.sleep(0.001)

    _loading = []
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_finish_loading)

    def __dir__():
        return [*_load("__all__"), *_MODULES]
