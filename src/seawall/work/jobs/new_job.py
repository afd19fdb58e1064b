"""`NewJob`: a job whose arguments and options have been checked, and that is about to be stored.

`Task` builds it, and `storage/inserts.py` writes it. `payload` is the JSON of the arguments, and
`metadata` is the JSON of the tracing context.
"""

import os
import time
from typing import NamedTuple


class NewJob(NamedTuple):
    """A job that is checked and not yet stored. Durations are nanoseconds from its insert."""

    id: str
    task: str
    payload: str
    metadata: str | None
    #: If the task already has a job with this key, no new job is stored.
    key: str | None
    #: Jobs with a higher number start first.
    priority: int
    delay: int
    #: No attempt starts later than this.
    expires: int | None
    #: The job's group, such as a tenant. Empty if the job has none.
    partition: str = ""
    #: The earliest time for its start, in nanoseconds since the epoch.
    at: int = 0
    #: Set in place of `key` for a debounced job. Until a worker claims the job, an enqueue with the
    #: same key replaces its arguments, and restarts its `delay`.
    debounce_key: str | None = None


def new_id() -> str:
    """Return a new job id. Ids rise with time, which keeps inserts at one end of the index."""
    return f"{time.time_ns() // 1000:013x}{os.urandom(7).hex()}"
