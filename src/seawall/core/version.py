"""The version of seawall that is installed."""

from functools import cache


@cache
def installed_version() -> str:
    """Return the version, such as `1.2.0`."""
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("seawall")
    except PackageNotFoundError:  # A copy of the source, as in a frozen application.
        return "unknown version"
