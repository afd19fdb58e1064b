"""Hooks with which tracing and metrics follow a job, from its enqueue to each of its attempts.

`seawall.telemetry` calls `install`. Code that enqueues a job calls `metadata_for`, and a worker
runs each attempt inside `around`. If a hook raises, the error is logged and the job goes on.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from seawall.core.log import log_failure
from seawall.work.payloads import encode

MAX_METADATA_SIZE = 8192


class Execution(Protocol):
    """One attempt at a job or at a workflow's step, as `around` and tracing hooks see it.

    For a step, `id` is the run's id, `queue` is "workflow:NAME", and `task` is the step's name.
    """

    @property
    def id(self) -> str:
        """The job's id."""

    @property
    def queue(self) -> str:
        """The queue's name."""

    @property
    def task(self) -> str:
        """The task's name."""

    @property
    def attempt(self) -> int:
        """The attempt's number, from 1."""

    @property
    def metadata(self) -> Mapping[str, str]:
        """What tracing stored when the job was enqueued."""


class _Hook(NamedTuple):
    on_enqueue: Callable[[str, str], Mapping[str, str]]
    around: Callable[[Execution], AbstractContextManager[object]]


#: Empty unless something traces, so callers can skip `around`.
installed: list[_Hook] = []


def install(
    on_enqueue: Callable[[str, str], Mapping[str, str]],
    around: Callable[[Execution], AbstractContextManager[object]],
) -> Callable[[], None]:
    """Add a pair of hooks for the whole process, and return the function that removes them.

    `on_enqueue(queue, task)` runs in the producer's context and returns metadata to store with the
    job. `around(execution)` is entered in the job's own thread or task, and sees its error.
    """
    hook = _Hook(on_enqueue, around)
    installed.append(hook)
    return lambda: installed.remove(hook)


def metadata_for(queue: str, task: str) -> str | None:
    """Return the metadata that the hooks add to a new job, as JSON, or `None` if they add none."""
    metadata: dict[str, str] = {}
    text = None
    for hook in tuple(installed):
        try:
            merged = {**metadata, **hook.on_enqueue(queue, task)}
            encoded = encode(merged, "metadata")
            if len(encoded) > MAX_METADATA_SIZE:
                raise ValueError(f"a job's metadata is over {MAX_METADATA_SIZE} characters")
            metadata, text = merged, encoded
        except Exception as error:
            log_failure(error, "a hook failed when a job was enqueued on %r", queue)
    return text if metadata else None


class around:
    """A `with` block that enters every installed hook. No hook can suppress the block's error."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._entered: list[AbstractContextManager[object]] = []

    def __enter__(self) -> None:
        for hook in tuple(installed):
            try:
                manager = hook.around(self._execution)
                manager.__enter__()
                self._entered.append(manager)
            except Exception as error:
                log_failure(error, "a hook failed before job %s", self._execution.id)

    def __exit__(self, *exc_info: Any) -> None:
        for manager in reversed(self._entered):
            try:
                manager.__exit__(*exc_info)
            except Exception as error:
                if error is not exc_info[1]:
                    log_failure(error, "a hook failed after job %s", self._execution.id)
