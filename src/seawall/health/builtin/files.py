"""Health checks of disks and directories: `seawall.checks.disk` and `seawall.checks.directory`.

See `__init__.py` for *check* and `mark_external`.
"""

import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from seawall.core.errors import ConfigError
from seawall.health.builtin import mark_external
from seawall.health.check import CheckFunction
from seawall.health.results import CheckFailed

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_SIZE = r"([0-9]{1,20}(?:\.[0-9]+)?)\s*(?:(%)|(?:([kmgt])i?)?b?)"


def disk(
    path: str | os.PathLike[str], *, min_free: int | str = "10MB", writable: bool = True
) -> CheckFunction:
    """Return a check that fails when the disk that holds `path` is nearly full or not writable.

    `path` is a directory or a file. `min_free` is a number of bytes, a size such as `"1GB"` (powers
    of 1024, as in Spring), or a percentage such as `"10%"`. `writable=False` skips the test write.
    """
    target = Path(path).absolute()
    size = re.fullmatch(_SIZE, str(min_free).strip().lower())
    # Somebody who writes 0.1 means a share of the disk or gigabytes, never a tenth of a byte.
    is_fraction = size is not None and not (size[2] or size[3]) and float(size[1]) % 1 != 0
    if size is None or is_fraction or (size[2] and float(size[1]) > 100):
        raise ConfigError(f"min_free is {min_free!r}, but must be a size such as '1GB' or '10%'")
    amount, percent, unit = size.groups("")

    def check() -> dict[str, Any]:
        total, _, free = shutil.disk_usage(target)
        threshold = int(float(amount) * (total / 100 if percent else _UNITS[unit]))
        details = {"total": total, "free": free, "threshold": threshold, "path": str(target)}
        if free < threshold:
            raise CheckFailed(
                f"{_format_size(free)} free, below {_format_size(threshold)}", **details
            )
        if writable and target.is_dir():
            _write_in(target)
        elif writable:
            _write_beside(target.resolve())
        return details

    return check


def directory(
    path: str | os.PathLike[str], *, contains: str | None = None, writable: bool = False
) -> CheckFunction:
    """Return a check that fails when listing a directory, such as a network share, fails or hangs.

    A share that is not mounted looks like an empty directory. To detect that, set `contains` to the
    name of a file that must exist. `writable=True` also tests a write.
    """
    root = Path(path).absolute()

    def check() -> dict[str, Any]:
        with os.scandir(root) as entries:
            next(entries, None)
        if contains is not None and not (root / contains).exists():
            raise CheckFailed(f"{contains!r} is missing", path=str(root))
        if writable:
            _write_in(root)
        return {"path": str(root)}

    return mark_external(check)


def _write_in(root: Path) -> None:
    """Write a temporary file in `root`. This raises `OSError` if that fails."""
    # Really write: permission bits do not show a read-only mount or a full quota, and NFS reports
    # errors only on sync.
    with tempfile.TemporaryFile(dir=root, prefix=".seawall-", buffering=0) as file:
        file.write(b"seawall")
        os.fsync(file.fileno())


def _write_beside(file: Path) -> None:
    """Test that `file` is writable, without changing it: write a temporary file next to it."""
    if not os.access(file, os.W_OK):
        raise CheckFailed("the file cannot be written to", path=str(file))
    # A file may be mounted alone, or lie in a directory where this user can create nothing.
    if file.parent.stat().st_dev == file.stat().st_dev and os.access(file.parent, os.W_OK):
        _write_in(file.parent)


def _format_size(size: int) -> str:
    unit = max((unit for unit in _UNITS if _UNITS[unit] <= max(size, 1)), key=_UNITS.__getitem__)
    return f"{size / _UNITS[unit]:.4g} {unit.upper()}B"
