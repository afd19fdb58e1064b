"""Lets the workers of one server ask each other, since a request reaches only one of them.

Each worker answers on a Unix socket, in a directory that only its user can enter. It also saves
its counters there, so that they outlive it. Nothing here runs in a process that is not a worker.
"""

import atexit
import hashlib
import itertools
import json
import os
import shutil
import socket
import stat
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakSet

from seawall.core.log import log

Counts: TypeAlias = Mapping[str, float]

GROUP_VARIABLE = "SEAWALL_WORKER_GROUP"
# The functions inside which a server's workers live.
_WORKER_FRAMES = {
    ("gunicorn.arbiter", "spawn_worker"),
    ("uvicorn._subprocess", "subprocess_started"),
}
_PATIENCE = 2.0
_SAVE_EVERY = 1.0


class Answers(NamedTuple):
    """What the other workers replied, by worker, and how many that live did not."""

    replies: dict[str, Any]
    silent: int


class Workers:
    """This process's place among the workers. `counts` reads its counters, from zero."""

    def __init__(self, counts: Callable[[], Counts]) -> None:
        #: What this worker does when another asks, by topic. Arguments and replies are JSON.
        self.topics: dict[str, Callable[[Any], Any]] = {}
        #: The counts that this worker was forked with, which are not its own.
        self.inherited: Counts = {}
        self._counts = counts
        # Every worker runs the same program, so the order of creation pairs its objects up.
        self._number = next(_numbers)
        self._folder: Path | None = None
        self._listener: socket.socket | None = None
        self._saved: Counts = {}
        self._at_fork: Counts | None = None
        self._saving = threading.Lock()
        _everyone.add(self)

    def start(self) -> None:
        """Join the other workers, if this process is one."""
        if os.environ.get(GROUP_VARIABLE) or _in_worker():
            self._join({})

    def ask(self, topic: str, argument: Any = None, patience: float = _PATIENCE) -> Answers:
        """Put a question to all other workers at once."""
        if self._folder is None:
            return Answers({}, 0)
        ends, replies = time.monotonic() + patience, {}
        others = [path for path in self._folder.glob("*.sock") if path.stem != self._id]
        with ExitStack() as stack:
            lines = {}
            for path in others:
                line = stack.enter_context(socket.socket(socket.AF_UNIX))
                with suppress(OSError):
                    line.settimeout(patience)
                    line.connect(str(path))
                    line.sendall(json.dumps([topic, argument]).encode() + b"\n")
                    lines[path.stem] = line
            for worker, line in lines.items():
                line.settimeout(max(ends - time.monotonic(), 0.05))
                with suppress(OSError, ValueError), line.makefile("rb") as reply:
                    replies[worker] = json.loads(reply.read())
        silent = sum(_lives(path.stem) for path in others if path.stem not in replies)
        return Answers(replies, silent)

    def gather(self, topic: str) -> tuple[Answers, Counts]:
        """Like `ask`, with the saved counts of every worker that did not reply, dead or alive."""
        if self._folder is None:
            return Answers({}, 0), {}
        with _locked(self._folder, exclusive=False):
            answers = self.ask(topic)
            retired = _read(self._folder / "retired")
            counted = {self._id, *answers.replies, *retired.get("workers", ())}
            absent = [path for path in self._folder.glob("*.json") if path.stem not in counted]
            rest = _add([retired.get("counts", {}), *map(_read, absent)])
        with suppress(OSError):
            self._retire_the_dead(self._folder)
        return answers, rest

    def save(self) -> None:
        """Call after reading counters for a reply: what was once reported must never be lost."""
        if self._folder is None:
            return
        with self._saving, suppress(OSError):
            counts = self._counts()
            if counts != self._saved:
                own = {key: count - self.inherited.get(key, 0) for key, count in counts.items()}
                _write(self._folder / f"{self._id}.json", own)
                self._saved = counts

    def _join(self, parents: Counts) -> None:
        self._id = f"{os.getpid()}-{os.urandom(3).hex()}"
        self._saved = {}
        try:
            folder = _folder_of_group(self._number)
            if parents:
                _write(folder / "parent.json", parents)
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(str(folder / f"{self._id}.sock"))
            self._listener.listen()
        except (OSError, AttributeError) as error:  # Windows has neither these users nor sockets.
            log.warning("metrics will cover this worker alone, not all of them: %s", error)
            return
        self._folder = folder
        name = "seawall-workers"
        threading.Thread(target=self._serve, args=(self._listener,), name=name, daemon=True).start()

    def _serve(self, listener: socket.socket) -> None:
        listener.settimeout(_SAVE_EVERY)
        save_at = 0.0
        while True:
            try:
                with suppress(TimeoutError, ConnectionError), listener.accept()[0] as line:
                    line.settimeout(_PATIENCE)
                    with line.makefile("rb") as question:
                        topic, argument = json.loads(question.readline())
                    if topic in self.topics:
                        line.sendall(json.dumps(self.topics[topic](argument)).encode())
                if (started := time.monotonic()) >= save_at:
                    self.save()
                    # With very many policies, saving is held to a fiftieth of the time.
                    save_at = started + max(_SAVE_EVERY, 50 * (time.monotonic() - started))
            except Exception as error:
                log.warning("could not answer another worker: %s", type(error).__name__)
                time.sleep(_SAVE_EVERY)

    def _retire_the_dead(self, folder: Path) -> None:
        """Fold the files of workers that have exited into one, so that they do not pile up."""
        dead = [path for path in folder.glob("*.sock") if not _lives(path.stem)]
        if not dead:
            return
        with _locked(folder, exclusive=True):
            retired = _read(folder / "retired")
            # The file names whom it includes, in case this worker dies before it deletes theirs.
            new = [path for path in dead if path.stem not in retired.get("workers", ())]
            counts = _add(
                [retired.get("counts", {}), *(_read(p.with_suffix(".json")) for p in new)]
            )
            _write(folder / "retired", {"counts": counts, "workers": [p.stem for p in dead]})
            for path in dead:
                path.with_suffix(".json").unlink(missing_ok=True)
                path.unlink(missing_ok=True)

    def _before_fork(self) -> None:
        # Read here, because in the child a lock may be held by a thread that no longer exists.
        starts_worker = os.environ.get(GROUP_VARIABLE) or (self._folder is None and _in_worker())
        self._at_fork = self._counts() if starts_worker else None

    def _in_child(self) -> None:
        parent_reports, self._folder = self._folder is not None, None
        self._saving = threading.Lock()
        if self._listener is not None:
            self._listener.close()
        if self._at_fork is not None:
            self.inherited = self._at_fork
            self._join({} if parent_reports else self.inherited)


def _in_worker() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is not None and any(
        (each.f_globals.get("__name__"), each.f_code.co_name) in _WORKER_FRAMES
        for each, _ in traceback.walk_stack(frame)
    )


def _folder_of_group(number: int) -> Path:
    # The host's name keeps apart containers that share a temporary directory but not their pids.
    base = Path(tempfile.gettempdir(), f"seawall-{os.getuid()}-{_digest(socket.gethostname())}")
    base.mkdir(mode=0o700, exist_ok=True)
    found = base.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{base} is not a private directory of this user")
    for old in base.iterdir():
        if not _lives(old.name):
            shutil.rmtree(old, ignore_errors=True)
    named = os.environ.get(GROUP_VARIABLE)
    group = f"g{_digest(named)}" if named else f"{os.getppid()}-{_digest(_birth(os.getppid()))}"
    folder = base / f"{group}-{number}"
    folder.mkdir(exist_ok=True)
    return folder


def _birth(pid: int) -> str:
    """When a process started, on Linux, where a restarted container has the same pids again."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    except OSError:
        return ""


def _digest(text: str) -> str:
    """Short, since the path of a socket may have only about 100 bytes."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _lives(name: str) -> bool:
    """Whether the process whose pid starts this name exists. True if no pid does."""
    try:
        with suppress(ValueError, PermissionError):
            os.kill(int(name.partition("-")[0]), 0)
    except ProcessLookupError:
        return False
    return True


@contextmanager
def _locked(folder: Path, *, exclusive: bool) -> Iterator[None]:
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


def _add(counts: Iterable[Counts]) -> Counts:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return total


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}


def _write(path: Path, content: Mapping[str, Any]) -> None:
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(content))
    draft.replace(path)


def _for_everyone(method: Callable[[Workers], None]) -> Callable[[], None]:
    def call() -> None:
        for workers in list(_everyone):
            method(workers)

    return call


_numbers = itertools.count()
_everyone: WeakSet[Workers] = WeakSet()
atexit.register(_for_everyone(Workers.save))
if hasattr(os, "register_at_fork"):
    # Registered after the hook that renews policies, so a child's thread finds them working.
    os.register_at_fork(
        before=_for_everyone(Workers._before_fork), after_in_child=_for_everyone(Workers._in_child)
    )
