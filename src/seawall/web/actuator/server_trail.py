"""`ServerTrail`: the audit trail of a server that has several processes and no shared database.

The HTTP API installs it in place of `LocalTrail`, which keeps entries in one process's memory. With
it, every gunicorn process shows the same overrides of circuit breakers, whichever process received
them.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from seawall.core.audit import AuditEntry
from seawall.policies.overrides.trail import LocalTrail
from seawall.telemetry.multiprocess import read_json, write_json
from seawall.telemetry.process_group import ProcessGroup


class ServerTrail(LocalTrail):
    """Keeps the entries in the temporary directory of the server's processes, if there is one."""

    def __init__(self, group: ProcessGroup, earlier: LocalTrail) -> None:
        super().__init__()
        super().replace(earlier.entries())
        self._group = group

    def after_fork(self) -> None:
        super().after_fork()
        self._has_file_lock = False

    @contextmanager
    def locked(self) -> Iterator[None]:
        with super().locked():
            if self._has_file_lock or (directory := self._group.directory) is None:
                yield
                return
            import fcntl

            with (directory / "audit.lock").open("a") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                self._has_file_lock = True
                try:
                    yield
                finally:
                    self._has_file_lock = False
                    # Closing the file is not enough: a child that was forked meanwhile would still
                    # hold the lock.
                    fcntl.flock(file, fcntl.LOCK_UN)

    def entries(self) -> list[AuditEntry]:
        directory = self._group.directory
        stored = {} if directory is None else read_json(directory / "audit")
        return [AuditEntry(*each) for each in stored["entries"]] if stored else super().entries()

    def replace(self, entries: list[AuditEntry]) -> None:
        super().replace(entries)
        if (directory := self._group.directory) is not None:
            write_json(directory / "audit", {"entries": list(map(dataclasses.astuple, entries))})
