"""`GateHooks`: the methods that the author of a gate implements.

A *gate* is a policy that admits or rejects a call and then records its outcome, such as a circuit
breaker. Authors subclass `Gate`, which inherits these methods. They are in a file of their own so
that the code which calls them does not import `gate.py`, which would be a cycle.

- A *ticket* is the object that a gate returns when it admits a call. The gate gets it back when the
  call ends.
- `UNTRACKED` is the ticket of a call whose outcome the gate does not need.

See `waits.py` for `Steps`.
"""

from types import GeneratorType
from typing import Any

from seawall.core.shapes import Args, Kwargs
from seawall.core.waits import Steps, ready


class GateHooks:
    """The part of `Gate` that a subclass overrides.

    A gate admits a call by returning a ticket, which can be any object. For each ticket except
    `UNTRACKED`, seawall later calls exactly one of `on_success` and `on_error`.

    No method may block, because the same code runs on threads and on event loops. To wait, a
    method is a generator that yields a `Sleep` or a `Park`. Many threads may call it at once.
    """

    __slots__ = ()

    def try_admit(self) -> Any:
        """Return a ticket if the call may start at once, or `None` to have `admit` called.

        This is an optional fast path. It is never a generator.
        """
        return None

    def admit(self, args: Args, kwargs: Kwargs) -> Any:
        """Return a ticket when the call may start, or raise a `Rejected`.

        `args` and `kwargs` are the call's arguments. If this method has to wait, it is a generator.
        """
        raise NotImplementedError

    def on_success(self, ticket: Any, result: Any) -> Steps[None] | None:
        """Record that the call returned. `result` is `NO_RESULT` for a block or a stream."""
        return None

    def on_error(self, ticket: Any, error: BaseException) -> Steps[None] | None:
        """Record that the call raised `error`, was cancelled, or was rejected further in."""
        return None

    def on_stream_end(self, ticket: Any, last: Any) -> Steps[None] | None:
        """Record that a stream ran to its end. `on_success` follows.

        `last` is the stream's return value, or else its last item.
        """
        return None

    def pause_timing(self, ticket: Any) -> None:
        """Stop the call's timer, because a web server now waits for its own client.

        The web middleware calls this, so that a slow client does not look like a slow server.
        `resume_timing` follows.
        """

    def resume_timing(self, ticket: Any, duration: int) -> Any:
        """Leave that wait of `duration` nanoseconds out of the latency. Returns the new ticket."""
        return ticket


def as_steps(admission: Any) -> Steps[Any]:
    """Return the steps for what `admit` returned, which is either steps or the ticket itself."""
    return admission if type(admission) is GeneratorType else ready(admission)
