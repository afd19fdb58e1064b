"""What a caller who may only read is shown: states, counts and the types of errors.

Each route lists the parts of its JSON that such a caller may see, and the dispatcher removes all
others. So a new field stays hidden, and a new route is refused, until somebody lists it.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

#: A function from a JSON value to the part of it that is shown.
View: TypeAlias = Callable[[Any], Any]

HIDDEN = "hidden"
# An error is stored as `Type: text`. A run puts the step that failed in front of that.
_ERROR_TYPE = re.compile(
    r"(?:[^:\n]* (?:failed|gave up)[^:\n]*: )?((?:[\w<>]+\.)+\w+|_*[A-Z]\w*)(?::|\n|\Z)"
)


def unfiltered(value: Any) -> Any:
    """The view of a value that can hold nothing from a call, a job, a run or a check."""
    return value


def scalar(value: Any) -> Any:
    """The view of a number or a name. It hides a value that has become a list or an object."""
    return None if isinstance(value, Mapping | list | tuple) else value


def error_type(text: str | None) -> str | None:
    """The view of a stored error: the name of its class."""
    if text is None:
        return None
    found = _ERROR_TYPE.match(text)
    return HIDDEN if found is None else found[1]


def fields(*scalars: str, **views: View) -> View:
    """The view of an object, of which only these fields are shown."""
    known = dict.fromkeys(scalars, scalar) | views
    return lambda value: (
        None
        if value is None
        else {name: known[name](item) for name, item in value.items() if name in known}
    )


def each(view: View) -> View:
    """The view of a list, or of an object whose keys are names, with `view` for every item."""
    return lambda value: (
        {name: view(item) for name, item in value.items()}
        if isinstance(value, Mapping)
        else [view(item) for item in value]
    )
