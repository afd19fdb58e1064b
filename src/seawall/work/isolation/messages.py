"""The messages that a worker and its job processes send to each other.

`call.py` is the worker's side, and `child.py` is the other. The messages are pickled, and go over a
private socket. Nothing from the store is ever unpickled.

For each job, the worker sends `Load`, and gets `Loaded` or `Failure`. It then sends `Call`, and
gets `Returned` or `Failure`. Meanwhile it may send `Status`, and get `Progress` and `LogRecord`s.
"""

from typing import Any, NamedTuple

from seawall.work.jobs.claims import Claim


class Load(NamedTuple):
    """Import a task's function and the worker's `around`. Both are from `references.dump`."""

    function: bytes
    around: bytes | None
    #: How to import the main script, if either is defined there.
    main: dict[str, Any]
    #: The name of each of Django's databases, which a test run changes. `None` without Django.
    django_databases: dict[str, str] | None
    #: The levels of the worker's loggers, by name.
    log_levels: dict[str, int]


class Loaded(NamedTuple):
    """The process is ready. `traces` is true if it has tracing hooks of its own."""

    traces: bool


class Call(NamedTuple):
    """Run the job. `limit` is the nanoseconds that are left of its `complete_by`."""

    queue: str
    claim: Claim
    arguments: bytes
    limit: int | None


class Status(NamedTuple):
    """What `current_job().active` needs. The monotonic clock is the same in all processes."""

    stopped: bool
    trusted_until: int


class Progress(NamedTuple):
    """The JSON that the job has given to `current_job().progress`."""

    text: str


class Returned(NamedTuple):
    """The job's result, pickled."""

    result: bytes
