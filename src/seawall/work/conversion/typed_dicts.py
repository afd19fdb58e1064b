"""Makes pydantic accept every `TypedDict`, and keep the keys that the class does not declare.

`adapter.py` uses this when it builds the converter for a job's argument or result.

On Python 3.11, pydantic refuses `typing.TypedDict`. So it is given an equal class from
`typing_extensions`. A `TypedDict` can be a field of any of the user's classes, and the only way to
replace it there is pydantic's hook on the class. The hook is there only while an adapter is built.
"""

import dataclasses
import types
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Any, Generic, NotRequired, Required

import typing_extensions
from pydantic import ConfigDict

from seawall.core.fork import call_after_fork
from seawall.work.conversion.annotations import Scope

_HOOK = "__get_pydantic_core_schema__"

_lock = RLock()


@call_after_fork
def _reset_lock() -> None:
    global _lock
    _lock = RLock()


@contextmanager
def accepting_typed_dicts(annotation: Any, config: ConfigDict, scope: Scope) -> Iterator[None]:
    """A block in which pydantic can build an adapter for the `TypedDict`s in `annotation`."""
    classes: dict[Any, dict[str, Any]] = {}
    _collect(annotation, scope, classes)
    with _lock:
        hooks = {
            cls: _hook_for(cls, fields, config)
            for cls, fields in classes.items()
            if typing_extensions.is_typeddict(cls) and not hasattr(cls, _HOOK)
        }
        for cls, hook in hooks.items():
            setattr(cls, _HOOK, hook)
        try:
            yield
        finally:
            for cls in hooks:
                delattr(cls, _HOOK)


def _collect(annotation: Any, scope: Scope, classes: dict[Any, dict[str, Any]]) -> None:
    """Add the classes and aliases in `annotation` to `classes`, each with its fields' types."""
    for argument in typing.get_args(annotation):
        _collect(argument, scope, classes)
    cls = typing.get_origin(annotation) or annotation
    if type(cls).__name__ == "TypeAliasType":
        fields = {"": cls.__value__}
    elif isinstance(cls, type) and (dataclasses.is_dataclass(cls) or issubclass(cls, dict | tuple)):
        fields = typing.get_type_hints(cls, localns=scope.local or None, include_extras=True)
    else:
        return
    if cls not in classes:
        classes[cls] = fields
        for field in fields.values():
            _collect(field, scope, classes)


def _hook_for(cls: Any, fields: dict[str, Any], config: ConfigDict) -> Any:
    """Return a pydantic hook that replaces `cls` with an equal `typing_extensions.TypedDict`."""
    # A postponed annotation hides its `Required` or `NotRequired` from `__required_keys__`.
    annotations = {
        name: field
        if typing.get_origin(field) in (Required, NotRequired)
        else (Required if name in cls.__required_keys__ else NotRequired)[field]
        for name, field in fields.items()
    }
    parameters = getattr(cls, "__parameters__", ())
    generic: Any = Generic
    bases = (typing_extensions.TypedDict, *([generic[parameters]] if parameters else []))
    copy: Any = types.new_class(
        cls.__name__, bases, exec_body=lambda body: body.update(__annotations__=annotations)
    )
    copy.__pydantic_config__ = {
        **config,
        "extra": "allow",
        **getattr(cls, "__pydantic_config__", {}),
    }

    def hook(source: Any, handler: Any) -> Any:
        arguments = typing.get_args(source)
        return handler.generate_schema(copy[arguments] if arguments else copy)

    return staticmethod(hook)
