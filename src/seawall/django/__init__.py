"""seawall as a Django app. Add `"seawall.django"` to `INSTALLED_APPS`.

The app keeps queues and workflows in the project's database (`store`), runs `django.tasks` on them
(`Backend`), and adds `manage.py seawall`. `Middleware` and `rate_limit` are for views. The
`SEAWALL` setting configures it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seawall.django.backend import Backend
    from seawall.django.database import store
    from seawall.django.decorators import rate_limit
    from seawall.django.middleware import Middleware

__all__ = ["Backend", "Middleware", "rate_limit", "store"]

# Imported on first use: `Backend` needs `django.tasks`, which older versions of Django lack.
_MODULES = {
    "Backend": "backend",
    "Middleware": "middleware",
    "rate_limit": "decorators",
    "store": "database",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
