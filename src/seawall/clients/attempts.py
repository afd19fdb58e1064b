"""Helpers for one attempt at a request, shared by `exchange.py` (HTTP) and `sdk/call.py`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from seawall.core.deadline import Deadline
from seawall.core.durations import MILLISECOND, SECOND, nanos
from seawall.core.guard import Guard
from seawall.core.waits import Steps
from seawall.policies.limiter.quota import Quota

# Added to socket timeouts, so that a coarse timer cannot fire before the deadline.
_TIMER_SLACK = 2 * MILLISECOND


class ClientCall(NamedTuple):
    """A call of the client, to yield from `Steps` (`waits.py`). An async result is awaited."""

    call: Callable[[], Any]

    def block(self) -> Any:
        return self.call()

    async def wait(self) -> Any:
        result = self.call()
        return await result if inspect.isawaitable(result) else result


class UsageError(BaseException):
    """Carries the caller's own mistake, such as a malformed request, past the policies.

    It is not an `Exception`, so policies neither retry it nor record it. Otherwise a few
    requests with a bad header could open the breaker for everyone.
    """


def timeout_for(limit: Deadline | None) -> float | None:
    """Return the seconds that a client may wait under this deadline."""
    return None if limit is None else (max(limit.left(), 0) + _TIMER_SLACK) / SECOND


def pause_limiters(guard: Guard, request: object, seconds: float) -> Steps[None]:
    """Pause the rate limiters in `guard`, each for the key of `request`."""
    for layer in guard.layers() if seconds else ():
        if isinstance(layer, Quota):
            key, _ = layer.permit_spec.demand((request,), {})
            yield from layer.for_key(key).pause_steps(nanos(seconds))
