"""Checks of disks and directories."""

import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from seawall.core.errors import ConfigError
from seawall.health.builtin import looks_outside
from seawall.health.check import CheckFunction
from seawall.health.results import CheckFailed

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_SIZE = r"([0-9]{1,20}(?:\.[0-9]+)?)\s*(?:(%)|(?:([kmgt])i?)?b?)"


def disk(
    path: str | os.PathLike[str], *, min_free: int | str = "10MB", writable: bool = True
) -> CheckFunction:
    """Fails when the disk that holds `path` is short of space, or a write there does not work.

    `path` is a directory or a file. `min_free` is bytes, a size such as `"1GB"` (powers of 1024, as
    in Spring), or `"10%"`.
    """
    place = Path(path).absolute()
    size = re.fullmatch(_SIZE, str(min_free).strip().lower())
    # 0.1 is meant as a share of the disk or as gigabytes, and never as a tenth of a byte.
    is_fraction = size is not None and not (size[2] or size[3]) and float(size[1]) % 1 != 0
    if size is None or is_fraction or (size[2] and float(size[1]) > 100):
        raise ConfigError(f"min_free is {min_free!r}, but must be a size such as '1GB' or '10%'")
    amount, percent, unit = size.groups("")

    def check() -> dict[str, Any]:
        total, _, free = shutil.disk_usage(place)
        least = int(float(amount) * (total / 100 if percent else _UNITS[unit]))
        details = {"total": total, "free": free, "threshold": least, "path": str(place)}
        if free < least:
            raise CheckFailed(f"{_in_words(free)} free, below {_in_words(least)}", **details)
        if writable and place.is_dir():
            _write_in(place)
        elif writable:
            _write_beside(place.resolve())
        return details

    return check


def directory(
    path: str | os.PathLike[str], *, contains: str | None = None, writable: bool = False
) -> CheckFunction:
    """Fails when a directory, such as a network share, cannot be listed or hangs.

    A share that is not mounted looks like an empty directory, so name a file that it `contains`.
    """
    folder = Path(path).absolute()

    def check() -> dict[str, Any]:
        with os.scandir(folder) as entries:
            next(entries, None)
        if contains is not None and not (folder / contains).exists():
            raise CheckFailed(f"{contains!r} is missing", path=str(folder))
        if writable:
            _write_in(folder)
        return {"path": str(folder)}

    return looks_outside(check)


def _write_in(folder: Path) -> None:
    # Permission bits miss a read-only mount and a full quota, and NFS reports errors only on sync.
    with tempfile.TemporaryFile(dir=folder, prefix=".seawall-", buffering=0) as file:
        file.write(b"seawall")
        os.fsync(file.fileno())


def _write_beside(file: Path) -> None:
    if not os.access(file, os.W_OK):
        raise CheckFailed("the file cannot be written to", path=str(file))
    # A file may be mounted alone, or lie in a directory where this user can create nothing.
    if file.parent.stat().st_dev == file.stat().st_dev and os.access(file.parent, os.W_OK):
        _write_in(file.parent)


def _in_words(size: int) -> str:
    unit = max((unit for unit in _UNITS if _UNITS[unit] <= max(size, 1)), key=_UNITS.__getitem__)
    return f"{size / _UNITS[unit]:.4g} {unit.upper()}B"
