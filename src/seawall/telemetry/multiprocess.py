"""Helpers for `ProcessGroup`: detects a server process, and manages the group's shared files.

A *server process* is one of the processes that gunicorn, uvicorn, Hypercorn, Granian or `seawall
worker` starts. The processes of one server share a directory that only their user can enter.
"""

import hashlib
import json
import os
import shutil
import socket
import stat
import sys
import tempfile
import threading
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

Counts: TypeAlias = Mapping[str, float]

GROUP_VARIABLE = "SEAWALL_WORKER_GROUP"
MAX_RETIRED_COUNTS = 50_000
_MAX_ROOT_LENGTH = 35
# A process is a server process if one of these functions is on its stack.
_SERVER_FRAMES = {
    ("gunicorn.arbiter", "spawn_worker"),
    ("granian.server.mp", "wrapped"),
    ("seawall.cli.worker_processes", "_child"),
    ("uvicorn._subprocess", "subprocess_started"),
}
_HYPERCORN_FRAMES = {
    ("hypercorn.asyncio.run", name) for name in ("asyncio_worker", "uvloop_worker")
}


def in_server_process() -> bool:
    """Return whether this is a server process, judging by the main thread's stack."""
    frames = _main_frames()
    # With `--workers 0`, Hypercorn runs these in its only process, whose parent is no server.
    is_child = ("multiprocessing.process", "_bootstrap") in frames
    return bool(frames & _SERVER_FRAMES or (is_child and frames & _HYPERCORN_FRAMES))


def being_spawned() -> bool:
    """Return whether `multiprocessing` is still importing the parent's script in this process.

    Until that ends, the stack does not show whether this will be a server process.
    """
    return ("multiprocessing.spawn", "prepare") in _main_frames()


def _main_frames() -> set[tuple[str | None, str]]:
    # Under gevent the main thread's id is a greenlet's, and the application is loaded on that.
    frame = sys._current_frames().get(threading.main_thread().ident or 0) or sys._getframe()
    stack = traceback.walk_stack(frame)
    return {(each.f_globals.get("__name__"), each.f_code.co_name) for each, _ in stack}


def group_directory(number: int) -> Path:
    """Create or find the directory of this process's group. Removes those of servers that ended."""
    _base_directory().mkdir(mode=0o700, exist_ok=True)
    base = _require_private(_base_directory())
    for old in base.iterdir():
        if not is_alive(old.name):
            shutil.rmtree(old, ignore_errors=True)
    named = os.environ.get(GROUP_VARIABLE)
    directory = base / f"{f'g{_digest(named)}' if named else _group_name(os.getppid())}-{number}"
    directory.mkdir(exist_ok=True)
    return directory


def children_directory(number: int) -> Path | None:
    """Return the directory of the server processes that this process started, if there is one.

    `number` tells apart the groups of a process that has several.
    """
    with suppress(OSError, AttributeError):
        if (
            directory := _require_private(_base_directory())
            / f"{_group_name(os.getpid())}-{number}"
        ).is_dir():
            return directory
    return None


def _base_directory() -> Path:
    # On macOS, the temporary directory's path is too long for a socket inside it.
    root = usual if len(os.fsencode(usual := tempfile.gettempdir())) <= _MAX_ROOT_LENGTH else "/tmp"
    # The host name separates containers that share a temporary directory but not their pids.
    return Path(root, f"seawall-{os.getuid()}-{_digest(socket.gethostname())}")


def _require_private(directory: Path) -> Path:
    """Return the path, or raise `PermissionError` unless only this user can enter it."""
    found = directory.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{directory} is not a private directory of this user")
    return directory


def _group_name(parent: int) -> str:
    return f"{parent}-{_digest(_start_time(parent))}"


def _start_time(pid: int) -> str:
    """Return a process's start time on Linux. A restarted container reuses the same pids."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    except OSError:
        return ""


def _digest(text: str) -> str:
    """Return a short hash. The path of a Unix socket may have only about 100 bytes."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def is_alive(name: str) -> bool:
    """Return whether the process exists whose pid starts `name`. True if `name` has no pid."""
    try:
        with suppress(ValueError, PermissionError):
            os.kill(int(name.partition("-")[0]), 0)
    except ProcessLookupError:
        return False
    return True


@contextmanager
def locked(directory: Path, *, exclusive: bool) -> Iterator[None]:
    """Lock the directory. A shared lock waits. An exclusive one raises `OSError` if it is busy."""
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
        yield
    finally:
        # Closing alone would leave it held by a child that was forked meanwhile.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def add(counts: Iterable[Counts]) -> Counts:
    """Return the sum of these counters, by key."""
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return total


def add_bounded(earlier: Counts, latest: Counts) -> Counts:
    """Return the sum of both, limited to the `MAX_RETIRED_COUNTS` most recently changed keys.

    The limit is needed because names come and go, as with one policy for each host.
    """
    unchanged = [(key, count) for key, count in earlier.items() if key not in latest]
    changed = [(key, count + earlier.get(key, 0)) for key, count in latest.items()]
    return dict((unchanged + changed)[-MAX_RETIRED_COUNTS:])


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON file. A missing file is empty."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Replace a JSON file atomically."""
    temporary = path.with_suffix(f".{os.getpid()}")
    temporary.write_text(json.dumps(content))
    temporary.replace(path)
