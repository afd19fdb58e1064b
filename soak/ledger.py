"""The ledger: files outside the store, in which each process notes what it sent and what it ran.

A note is one `write`, so a process that is killed loses none and leaves no half line.
"""

import atexit
import os
import sys
import threading
import time
from collections import defaultdict
from typing import NamedTuple

from soak.plan import MAX_PAUSE


class Entry(NamedTuple):
    """One line of the ledger.

    | `event` | Meaning | `since` |
    |---|---|---|
    | `job`, `run` | The store acknowledged it. `key` is its id | The first call |
    | `began` | A slow attempt started | Its start |
    | `done`, `failed` | An attempt had its effect, or failed on purpose | Its start |
    | `status` | A worker reported that the run `name` has the status `key` | |
    | `round` | The producer sent the round `name` | |
    | `term` | The process was the leader until the time `name` | The start of that |
    | `paused` | The process got no CPU | The start of that |
    | `exit` | Only the interpreter's own cleanup is left | |
    """

    event: str
    name: str
    key: str
    fence: int
    since: float
    time: float
    pid: int


class Writer:
    """Appends to one process's file."""

    def __init__(self, path):
        self._file, self._pid = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), os.getpid()
        threading.Thread(target=self._watch_for_pauses, daemon=True).start()
        atexit.register(self.note, "exit")

    def note(self, event, name="", key="", fence=0, since=0):
        self.note_all(event, [(name, key)], fence, since)

    def note_all(self, event, names_and_keys, fence=0, since=0):
        rest = f"{fence}\t{since:.6f}\t{time.time():.6f}\t{self._pid}\n"
        lines = "".join([f"{event}\t{name}\t{key}\t{rest}" for name, key in names_and_keys])
        os.write(self._file, lines.encode())

    def _watch_for_pauses(self):
        before = time.time()
        while True:
            time.sleep(0.05)
            if (now := time.time()) - before > MAX_PAUSE:
                self.note("paused", since=before)
            before = now


def _parse(line):
    event, name, key, fence, since, at, pid = line.split("\t")
    return Entry(
        *map(sys.intern, (event, name, key)), int(fence), float(since), float(at), int(pid)
    )


def latest(path):
    """Returns the entries in the last few kilobytes of a file that is being written."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 8192, 0))
        return [_parse(line) for line in file.read().decode().split("\n")[1:-1]]


def read(paths):
    for path in paths:
        with path.open() as file:
            yield from (_parse(line) for line in file if line.endswith("\n"))


class Ledger:
    """All the entries of a soak, indexed for the checks."""

    def __init__(self, entries):
        self._events = defaultdict(list)
        #: The attempts at each job, step and undo, in the order of their fences.
        self.attempts = {}
        for entry in entries:
            if entry.event in ("began", "done", "failed"):
                attempts = self.attempts.setdefault(entry.name, [])
                if attempts and entry.event != "began":
                    start = entry._replace(event="began", time=0)
                    attempts[:] = [it for it in attempts if it._replace(time=0) != start]
                attempts.append(entry)
            else:
                self._events[entry.event].append(entry)
        for attempts in self.attempts.values():
            attempts.sort(key=lambda it: it.fence)

    def events(self, event):
        return self._events[event]

    def recorded(self, name):
        """Returns the attempt whose outcome the store kept, if that had its effect.

        That is the last one, so it held its lease throughout. The others may have lost theirs, and
        limits and order promise nothing about those.
        """
        attempts = self.attempts.get(name)
        return attempts[-1] if attempts and attempts[-1].event == "done" else None
