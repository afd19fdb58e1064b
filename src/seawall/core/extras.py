"""Turns a missing optional dependency into an error that says what to install."""

from collections.abc import Iterator
from contextlib import contextmanager

from seawall.core.errors import MissingExtra


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Raise `MissingExtra` if an import in this block fails. `feature` starts the message."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"{feature} needs the package {error.name!r}, which is not installed. "
            f"Install it, or run this in your clone of seawall: pip install '.[{extra}]'"
        ) from None
