"""`OpenCause`, which tells an operator why a circuit breaker opened.

The breaker records one each time that it opens, for operators to read. A breaker that
processes share stores it with its state, so every process shows the same cause.
"""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Self


class OpenCause(NamedTuple):
    """Why a breaker opened, such as `6 of 10 calls were slow`, and when and where that was decided.

    `is_failures` is false if no failure led to it. `time` is in seconds since the epoch. It is
    stored as a JSON list, so the order of the fields must not change.
    """

    text: str
    is_failures: bool = False
    time: float | None = None
    host: str | None = None
    pid: int | None = None

    @classmethod
    def read(cls, fields: Sequence[Any]) -> Self:
        """Decode a cause from its JSON list."""
        return cls(*fields[: len(cls._fields)])

    def decided_here(self, time: float) -> Self:
        """Return this cause with `time` and this process, unless it has a time already."""
        if self.time is not None:
            return self
        import socket

        return self._replace(time=time, host=socket.gethostname(), pid=os.getpid())


BY_HAND = OpenCause("it was opened by hand")
