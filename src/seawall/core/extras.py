"""Turns a missing optional dependency into the command that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager

from seawall.core.errors import MissingExtra


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Wrap the imports that `feature` takes from `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"{feature} needs the package {error.name!r}, which is not installed. "
            f"Install it with: pip install 'seawall[{extra}]'"
        ) from None
