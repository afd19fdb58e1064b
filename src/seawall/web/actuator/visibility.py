"""*Views*: functions that remove from a JSON response what a read-only caller may not see.

Such a caller has the actuator's `read_token`, and sees only states, counts and the types of errors.

Each endpoint (`Route`) has a view, which lists the parts of its JSON that such a caller may see.
Everything else is removed. So a new field is hidden, and a new route is forbidden, until somebody
lists it.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from seawall.work.stored_errors import error_type

__all__ = ["View", "each", "error_type", "fields", "scalar", "unfiltered"]

#: A function from a JSON value to the part of it that is shown.
View: TypeAlias = Callable[[Any], Any]


def unfiltered(value: Any) -> Any:
    """Show everything. Use it only for values with no data from a call, job, run or check."""
    return value


def scalar(value: Any) -> Any:
    """Show a number or a string. If the value has become a list or an object, hide it."""
    return None if isinstance(value, Mapping | list | tuple) else value


def fields(*scalars: str, **views: View) -> View:
    """Return the view of an object that shows only these fields."""
    known = dict.fromkeys(scalars, scalar) | views
    return lambda value: (
        None
        if value is None
        else {name: known[name](item) for name, item in value.items() if name in known}
    )


def each(view: View) -> View:
    """Return the view that applies `view` to each item of a list, or each value of an object."""
    return lambda value: (
        {name: view(item) for name, item in value.items()}
        if isinstance(value, Mapping)
        else [view(item) for item in value]
    )
