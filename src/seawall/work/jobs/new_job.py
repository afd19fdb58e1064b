"""A job on its way to the store."""

import os
import time
from typing import NamedTuple


class NewJob(NamedTuple):
    """A job that has been checked and not yet stored. Durations are nanoseconds from then."""

    id: str
    task: str
    payload: str
    metadata: str | None
    key: str | None
    priority: int
    delay: int
    expires: int | None


def new_id() -> str:
    """Ids are roughly in order of time, which keeps inserts at one end of the index."""
    return f"{time.time_ns() // 1000:013x}{os.urandom(7).hex()}"
