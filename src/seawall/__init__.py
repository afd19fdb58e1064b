"""Keep a service working when what it depends on is slow, down or overloaded.

A public name is declared once, in the `__all__` of its package, and loads on first use.
"""

from importlib import import_module

TYPE_CHECKING = False  # Importing `typing` for this would cost more than the rest of the file.

if TYPE_CHECKING:
    from seawall import checks as checks
    from seawall import clients as clients
    from seawall import events as events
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
    _GATHERED = ("core", "policies", "config", "stores", "election", "work", "health")
    _MODULES = ("checks", "clients", "events", "telemetry", "testing", "web")

    def _packages():
        return (import_module(f"seawall.{package}") for package in _GATHERED)

    def _load(name):
        if name in _MODULES or name in _GATHERED:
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
        value = globals()[name] = _load(name)
        return value

    def __dir__():
        return [*_load("__all__"), *_MODULES]
