"""Checks the conversions that pydantic makes, or leaves out, for a value that a caller gives.

pydantic converts text for a `UUID` in an argument or a dict, but trusts the fields of a dataclass
or a model that exists already. So `adapter.py` takes such a value apart with `unpack`, lets
pydantic build it again, and checks the new one with `find_loss`.
"""

from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from pydantic import RootModel

from seawall.work.conversion.comparison import Path
from seawall.work.conversion.structure import (
    Difference,
    find_difference,
    has_fields,
    parts_of,
    stored_parts,
)


def unpack(value: Any) -> Any:
    """Return `value` with a dict in place of each dataclass and model."""
    if isinstance(value, RootModel):
        return unpack(value.root)
    if (parts := stored_parts(value)) is None:
        return value
    if has_fields(value) or isinstance(value, Mapping):
        return {key: unpack(part) for key, part in parts.items()}
    return (tuple if isinstance(value, tuple) else list)(map(unpack, value))


def find_loss(given: Any, rebuilt: Any) -> Difference | None:
    """Like `find_difference`, but a part may have been converted to its annotated type."""
    parts, new = parts_of(given), parts_of(rebuilt)
    if parts is None or new is None:
        found = find_difference(given, rebuilt)
        is_flat = not any(map(has_fields, (parts or {}).values()))
        return None if found and found.may_convert and is_flat else found
    if has_fields(given) and type(given) is not type(rebuilt):
        return find_difference(given, rebuilt)
    if not parts.keys() <= new.keys():
        if len(parts) != len(new):
            return find_difference(given, rebuilt)
        new = dict(zip(parts, new.values(), strict=True))  # The keys have been converted.
    for index, (key, part) in enumerate(parts.items()):
        if found := find_loss(part, new[key]):
            return found.inside(key, index)
    return None


def find_computed_float(given: Any, loaded: Any) -> Difference | None:
    """Find a float that has become a `Decimal` with the rounding error of float arithmetic.

    A float holds any number of up to 15 digits, so one that needs more was not typed by a person.
    """
    leaves = list(_leaves(given))
    floats = [(at, it) for at, it in leaves if isinstance(it, float) and float(f"{it:.15g}") != it]
    if not floats:
        return None
    # They are matched by value, because an alias or a set gives a part another path.
    converted = {str(it) for _, it in _leaves(loaded) if isinstance(it, Decimal)}
    converted -= {str(it) for _, it in leaves if isinstance(it, Decimal | str)}
    for path, number in floats:
        if str(Decimal(float.__repr__(number))) in converted:
            return Difference(
                path,
                "is a float with more than 15 digits, so a Decimal would keep its rounding error. "
                "Compute with Decimal, or round it first",
            )
    return None


def _leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    parts = dict(enumerate(value)) if isinstance(value, set | frozenset) else parts_of(value)
    if parts is None:
        yield path, value
        return
    for index, (key, part) in enumerate(parts.items()):
        yield from _leaves(part, (*path, key if type(key) is str else index))
