"""Pickles a function by its name, so that a new process can import it.

A worker uses this for tasks with `isolation="process"`, whose jobs run in child processes. If a
child could not import the function, the worker raises `ConfigError` when it starts.
"""

import ast
import pickle
import sys
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

from seawall.core.errors import ConfigError

_MAX_WRAPPERS = 32


def dump(function: Callable[..., Any], title: str) -> bytes:
    """Return bytes that unpickle to `function`, or raise a `ConfigError` that starts with `title`.

    `pickle` alone refuses a decorated function, because its name refers to the decorator's result.
    """
    module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    for depth in range(_MAX_WRAPPERS if module in sys.modules else 0):
        reference = _Reference(module, [*name.split("."), *["__wrapped__"] * depth])
        try:
            if _find(reference.module, reference.path) is function:
                return pickle.dumps(reference)
        except AttributeError:
            break
    try:
        return pickle.dumps(function)  # Such as a `partial`, or a method of a simple object.
    except Exception:
        raise ConfigError(
            f"{title} runs in another process, which cannot import it. Define it with `def` at the "
            "top level of a module, and apply any guard as a decorator"
        ) from None


def main_script_for(*references: bytes | None) -> dict[str, Any]:
    """Return the argument for `multiprocessing.spawn.prepare` that imports the main script.

    It is empty unless one of `references`, which come from `dump`, is defined in that script.
    """
    if not any(b"__main__" in each for each in references if each):
        return {}
    main = sys.modules["__main__"]
    path = Path(getattr(main, "__file__", None) or "")
    # Without the guard, each job process would run the whole program, and enqueue its jobs again.
    if not path.is_file() or path.stem == "__main__" or not _has_main_guard(path):
        raise ConfigError(
            'a task with isolation="process" is defined in the main script, which each job process '
            "would run again. Move the task to a module, or put the rest of the script under "
            '`if __name__ == "__main__":`'
        )
    if main.__spec__ is not None:
        return {"init_main_from_name": main.__spec__.name, "sys_argv": sys.argv}
    return {"init_main_from_path": str(path), "sys_argv": sys.argv}


def _has_main_guard(path: Path) -> bool:
    statements = ast.parse(path.read_bytes()).body
    return any(
        isinstance(each, ast.If) and "__main__" in ast.dump(each.test) for each in statements
    )


class _Reference:
    """Unpickles to the object that the attribute names in `path` lead to, from `module`."""

    def __init__(self, module: str, path: list[str]) -> None:
        self.module, self.path = module, path

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self.module, self.path)


def _find(module: str, path: list[str]) -> Any:
    return reduce(getattr, path, import_module(module))
