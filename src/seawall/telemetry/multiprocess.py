"""Where the workers of one server meet: which process is one, and the files that they share."""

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
# The functions inside which a server's workers live.
_WORKER_FRAMES = {
    ("gunicorn.arbiter", "spawn_worker"),
    ("granian.server.mp", "wrapped"),
    ("seawall.cli.worker_processes", "_child"),
    ("uvicorn._subprocess", "subprocess_started"),
}
_HYPERCORN_FRAMES = {
    ("hypercorn.asyncio.run", name) for name in ("asyncio_worker", "uvloop_worker")
}


def in_worker() -> bool:
    frames = _main_frames()
    # With `--workers 0`, Hypercorn runs these in its only process, whose parent is no server.
    is_child = ("multiprocessing.process", "_bootstrap") in frames
    return bool(frames & _WORKER_FRAMES or (is_child and frames & _HYPERCORN_FRAMES))


def being_spawned() -> bool:
    """A spawned process imports its parent's script before it learns what it is there for."""
    return ("multiprocessing.spawn", "prepare") in _main_frames()


def _main_frames() -> set[tuple[str | None, str]]:
    # Under gevent the main thread's id is a greenlet's, and the application is loaded on that.
    frame = sys._current_frames().get(threading.main_thread().ident or 0) or sys._getframe()
    stack = traceback.walk_stack(frame)
    return {(each.f_globals.get("__name__"), each.f_code.co_name) for each, _ in stack}


def folder_of_group(number: int) -> Path:
    """Make, or find, the folder of this worker's group, and remove those of servers that ended."""
    _base().mkdir(mode=0o700, exist_ok=True)
    base = _private(_base())
    for old in base.iterdir():
        if not lives(old.name):
            shutil.rmtree(old, ignore_errors=True)
    named = os.environ.get(GROUP_VARIABLE)
    folder = base / f"{f'g{_digest(named)}' if named else _group_of(os.getppid())}-{number}"
    folder.mkdir(exist_ok=True)
    return folder


def folder_of_children(number: int) -> Path | None:
    """The folder of this process's own workers, if it has any."""
    with suppress(OSError, AttributeError):
        if (folder := _private(_base()) / f"{_group_of(os.getpid())}-{number}").is_dir():
            return folder
    return None


def _base() -> Path:
    # On macOS, for one, the temporary directory's name leaves no room for the path of a socket.
    root = usual if len(os.fsencode(usual := tempfile.gettempdir())) <= _MAX_ROOT_LENGTH else "/tmp"
    # The host's name keeps apart containers that share a temporary directory but not their pids.
    return Path(root, f"seawall-{os.getuid()}-{_digest(socket.gethostname())}")


def _private(folder: Path) -> Path:
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{folder} is not a private directory of this user")
    return folder


def _group_of(parent: int) -> str:
    return f"{parent}-{_digest(_birth(parent))}"


def _birth(pid: int) -> str:
    """When a process started, on Linux, where a restarted container has the same pids again."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    except OSError:
        return ""


def _digest(text: str) -> str:
    """Short, since the path of a socket may have only about 100 bytes."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def lives(name: str) -> bool:
    """Whether the process whose pid starts this name exists. True if no pid does."""
    try:
        with suppress(ValueError, PermissionError):
            os.kill(int(name.partition("-")[0]), 0)
    except ProcessLookupError:
        return False
    return True


@contextmanager
def locked(folder: Path, *, exclusive: bool) -> Iterator[None]:
    """Readers share the lock. Tidying takes it only if it is free, or raises `OSError`."""
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
        yield
    finally:
        # Closing alone would leave it held by a child that was forked meanwhile.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def add(counts: Iterable[Counts]) -> Counts:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return total


def add_bounded(earlier: Counts, latest: Counts) -> Counts:
    """The sum of both, without the counters that have gone longest without a change.

    Policies for each host come and go, so the names that workers have ever had are unbounded.
    """
    unchanged = [(key, count) for key, count in earlier.items() if key not in latest]
    changed = [(key, count + earlier.get(key, 0)) for key, count in latest.items()]
    return dict((unchanged + changed)[-MAX_RETIRED_COUNTS:])


def read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}


def write(path: Path, content: Mapping[str, Any]) -> None:
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(content))
    draft.replace(path)
