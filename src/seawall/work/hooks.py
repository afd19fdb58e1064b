"""Lets tracing follow a job from where it is enqueued to where it runs.

A hook that raises is logged, and harms no job.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol

from seawall.core.log import log
from seawall.work.payloads import encode

MOST_METADATA = 8192


class Execution(Protocol):
    """One attempt at a job, or at a workflow's step."""

    @property
    def id(self) -> str: ...
    @property
    def queue(self) -> str: ...
    @property
    def task(self) -> str: ...
    @property
    def attempt(self) -> int: ...
    @property
    def metadata(self) -> Mapping[str, str]: ...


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

    `on_enqueue(queue, task)` runs in the producer's context and gives metadata to keep with the
    job. `around(execution)` is entered in the job's own thread or task, and sees its error.
    """
    hook = _Hook(on_enqueue, around)
    installed.append(hook)
    return lambda: installed.remove(hook)


def metadata_for(queue: str, task: str) -> str | None:
    """What the hooks want kept with a new job, as JSON."""
    kept: dict[str, str] = {}
    text = None
    for hook in tuple(installed):
        try:
            merged = {**kept, **hook.on_enqueue(queue, task)}
            encoded = encode(merged, "metadata")
            if len(encoded) > MOST_METADATA:
                raise ValueError(f"a job's metadata is over {MOST_METADATA} characters")
            kept, text = merged, encoded
        except Exception:
            log.exception("a hook failed when a job was enqueued on %r", queue)
    return text if kept else None


@contextmanager
def around(execution: Execution) -> Iterator[None]:
    """Run a block inside every hook. None of them can swallow its error."""
    entered = []
    for hook in tuple(installed):
        try:
            manager = hook.around(execution)
            manager.__enter__()
            entered.append(manager)
        except Exception:
            log.exception("a hook failed before job %s", execution.id)
    error = None
    try:
        yield
    except BaseException as raised:
        error = raised
        raise
    finally:
        for manager in reversed(entered):
            try:
                if error is None:
                    manager.__exit__(None, None, None)
                else:
                    manager.__exit__(type(error), error, error.__traceback__)
            except Exception:
                log.exception("a hook failed after job %s", execution.id)
        error = None
