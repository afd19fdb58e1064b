"""The permits of one request, and what the policies are told when it ends.

Policies in front of a service must measure the service. So the time that a request waits for its
own client is not latency, and a failure that the client caused is not counted. Otherwise anyone
could open a breaker with uploads that stall or break off.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from threading import RLock
from typing import Any, NamedTuple

from seawall.core import abandoned, classify
from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.durations import nanos
from seawall.core.gate import NO_RESULT, UNTRACKED, Gate
from seawall.core.policy import Policy
from seawall.core.threads.offload import FutureLike, Promise
from seawall.core.waits import Steps
from seawall.policies.timelimiter.policy import TimeLimiter
from seawall.web.middleware.request import Incoming


class RequestPlan(NamedTuple):
    """`gates` hold a request until its response ends, `timers` until its response starts."""

    gates: tuple[Gate, ...]
    timers: tuple[TimeLimiter, ...]


class ErrorResponse(Exception):
    """What the gates are told when the application answers with a 5xx."""

    def __init__(self, status_code: int) -> None:
        super().__init__(status_code)
        self.status_code = status_code


class _ClientFault(BaseException):
    """What the gates are told when the client is to blame. They treat it as a cancellation."""


@dataclass(slots=True)
class _HeldTicket:
    """A gate's ticket. `clock` is the one on which the gate measures latency, if it does."""

    gate: Gate
    ticket: Any
    clock: Clock
    stopped_at: int = 0


class RequestPermits:
    """What one request holds. Use it as a `with` block around each wait for the client.

    Those waits may overlap, and may be on another thread than `release`.
    """

    def __init__(self, plan: RequestPlan) -> None:
        #: The request's body did not arrive in full.
        self.upload_failed = False
        #: The client has closed the connection.
        self.client_left = False
        #: The time limit ran out in the middle of an upload that had used most of it.
        self.upload_timed_out = False
        self._plan, self._lock = plan, RLock()
        self._clock = plan.timers[0].clock if plan.timers else SYSTEM_CLOCK
        self._held: list[_HeldTicket] = []
        self._abandoned: Sequence[Promise] = ()
        self._waits = self._waiting_since = self._waited = self._started = 0
        # `None` until the response starts or the time limit runs out.
        self._client_used_limit: bool | None = None

    def acquire(self, request: Incoming) -> Steps[None]:
        """Take a permit of every gate, or raise the refusal. Call `release` in either case."""
        for gate in self._plan.gates:
            if (ticket := gate.try_admit()) is None:
                ticket = yield from gate.admit((request,), {})
            if ticket is not UNTRACKED:
                clock = gate.clock if isinstance(gate, Policy) else SYSTEM_CLOCK
                self._held.append(_HeldTicket(gate, ticket, clock))
        self._started = self._clock.now()

    def __enter__(self) -> None:
        with self._lock:
            self._waits += 1
            if self._waits == 1:
                self._waiting_since = self._clock.now()
                for held in self._held:
                    held.stopped_at = held.clock.now()
                    held.gate.pause_timing(held.ticket)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._waits -= 1
            if not self._waits:
                self.resume_timing()

    def end_time_limit(self, *, expired: bool = False) -> None:
        """Note that the response starts, or that the time limit has `expired` before that."""
        with self._lock:
            if not self._plan.timers or self._client_used_limit is not None:
                return
            now = self._clock.now()
            limit = nanos(min(timer.settings.timeout_duration for timer in self._plan.timers))
            waited = self._waited + (now - self._waiting_since if self._waits else 0)
            is_late = expired or now - self._started >= limit
            self._client_used_limit = is_late and 2 * waited >= limit
            self.upload_timed_out = expired and self._client_used_limit and self._waits > 0

    def keep_until_done(self, work: FutureLike) -> FutureLike:
        """Have bulkheads keep their permits until the abandoned request `work` ends.

        Returns a future of that moment. `work` itself would also stand for the calls that the
        application has abandoned, which may never end.
        """
        ended = Promise()

        def finish(_: object) -> None:
            if not work.cancelled():
                work.exception()  # Or asyncio reports it as never retrieved.
            ended.set_result(None)

        work.add_done_callback(finish)
        self._abandoned = (ended,)
        return ended

    @property
    def is_abandoned(self) -> bool:
        """Whether the middleware has stopped waiting for the request."""
        return bool(self._abandoned)

    def release(self, status: int | None, error: BaseException | None) -> Steps[None]:
        """Tell the gates how the request ended. `status` is `None` if no response started."""
        self.end_time_limit()
        with self._lock:
            if self._waits:
                self.resume_timing()
            held, self._held = self._held, []
        return self._release(held, self._failure(status, error))

    def resume_timing(self) -> None:
        self._waited += self._clock.now() - self._waiting_since
        for held in self._held:
            held.ticket = held.gate.resume_timing(held.ticket, held.clock.now() - held.stopped_at)

    def _failure(self, status: int | None, error: BaseException | None) -> BaseException | None:
        if self.upload_failed:
            return _ClientFault()
        if error is None and status is not None and status < 500:
            return None
        # Frameworks react to a disconnect by raising, or by returning without a response.
        was_cut_off = status is None if error is None else not classify.is_timeout(error)
        if self._client_used_limit or (self.client_left and was_cut_off):
            return _ClientFault()
        return ErrorResponse(status or 500) if error is None else error

    def _release(self, held: list[_HeldTicket], failure: BaseException | None) -> Steps[None]:
        """Innermost first. A gate that raises does not keep the others from being told."""
        if not held:
            return
        last = held.pop()
        try:
            # A hung call that the application has abandoned must not take a permit of the site.
            with abandoned.restrict_to(*self._abandoned):
                if failure is None:
                    steps = last.gate.on_success(last.ticket, NO_RESULT)
                else:
                    steps = last.gate.on_error(last.ticket, failure)
            yield from steps or ()
        finally:
            yield from self._release(held, failure)
