"""`RequestPermits`: takes one incoming request through its policies, and reports its outcome.

The ASGI and WSGI middleware and the gRPC interceptors create one for each request. They call
`acquire` before the application runs, and `release` when the response has ended. Each `Gate`, such
as a rate limiter or a breaker, admits or rejects the request.

A request is *abandoned* if the client has got a 504, but the application still runs.

Policies in front of a service must measure the service, not its clients. Time spent waiting for the
client is not latency, and a failure that the client caused is not counted. Otherwise anyone could
open a breaker with uploads that stall or are cut off.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from threading import RLock
from typing import Any, NamedTuple

from seawall.core import abandoned, classify
from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.durations import nanos
from seawall.core.errors import RequestNotPermitted
from seawall.core.gate import NO_RESULT, UNTRACKED, Gate
from seawall.core.gate_hooks import as_steps
from seawall.core.policy import Policy
from seawall.core.threads.offload import FutureLike, Promise
from seawall.core.waits import Steps
from seawall.policies.keyed import KeyedPolicy
from seawall.policies.limiter.group import LimiterGroup
from seawall.policies.limiter.quota import Quota
from seawall.policies.timelimiter.policy import TimeLimiter
from seawall.web.middleware import rate_limit_headers
from seawall.web.middleware.problems import mark_inbound
from seawall.web.middleware.request import Incoming


class RequestPlan(NamedTuple):
    """The policies for one request.

    `gates` apply until the response ends. `time_limiters` apply until the response starts.
    `quotas` are the rate limiters among the gates that the response's headers describe.
    """

    gates: tuple[Gate, ...]
    time_limiters: tuple[TimeLimiter, ...]
    quotas: tuple[Quota, ...] = ()


class ErrorResponse(Exception):
    """The error that gates receive when the application responds with a 5xx."""

    def __init__(self, status_code: int) -> None:
        super().__init__(status_code)
        self.status_code = status_code


class _ClientFault(BaseException):
    """The error that gates receive when the client is at fault. They treat it as a cancellation."""


@dataclass(slots=True)
class _HeldTicket:
    """A gate's ticket, and the clock on which that gate measures latency."""

    gate: Gate
    ticket: Any
    clock: Clock
    paused_at: int = 0


class RequestPermits:
    """The permits that one request holds.

    Use it as a `with` block around each wait for the client, so that the wait is not counted as
    latency. Such waits may overlap, and may run on a different thread from `release`.
    """

    def __init__(self, plan: RequestPlan) -> None:
        #: The request's body did not arrive in full.
        self.upload_failed = False
        #: The client has closed the connection.
        self.client_disconnected = False
        #: The time limit ran out in the middle of an upload that had used most of it.
        self.upload_timed_out = False
        #: The `RateLimit` headers for the response. `acquire` sets them.
        self.headers: dict[str, str] = {}
        self._plan, self._lock = plan, RLock()
        self._clock = plan.time_limiters[0].clock if plan.time_limiters else SYSTEM_CLOCK
        self._held: list[_HeldTicket] = []
        self._abandoned: Sequence[Promise] = ()
        self._waits = self._waiting_since = self._waited = self._started = 0
        # `None` until the response starts or the time limit runs out.
        self._client_used_limit: bool | None = None

    def acquire(self, request: Incoming) -> Steps[None]:
        """Take a permit from every gate, or raise the rejection. Call `release` in either case."""
        quotas = self._plan.quotas
        reservations: list[Any] = []
        for gate in self._plan.gates:
            try:
                if (ticket := gate.try_admit()) is None:
                    ticket = yield from as_steps(gate.admit((request,), {}))
            except RequestNotPermitted as error:
                mark_inbound(error)
                self.headers = rate_limit_headers.for_rejected(quotas, error)
                raise
            if isinstance(gate, LimiterGroup):
                reservations += [own for _, own in gate.split(ticket)]
            elif isinstance(gate, Quota):
                reservations.append(ticket)
            if ticket is not UNTRACKED:
                clock = gate.clock if isinstance(gate, Policy | KeyedPolicy) else SYSTEM_CLOCK
                self._held.append(_HeldTicket(gate, ticket, clock))
        if quotas:
            self.headers = rate_limit_headers.for_admitted(quotas, reservations)
        self._started = self._clock.now()

    def __enter__(self) -> None:
        with self._lock:
            self._waits += 1
            if self._waits == 1:
                self._waiting_since = self._clock.now()
                for held in self._held:
                    held.paused_at = held.clock.now()
                    held.gate.pause_timing(held.ticket)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._waits -= 1
            if not self._waits:
                self._end_wait()

    def end_time_limit(self, *, expired: bool = False) -> None:
        """Record that the response starts, or that the time limit has `expired` first.

        If the request is late and spent at least half of the limit waiting for the client, the
        client is at fault.
        """
        with self._lock:
            if not self._plan.time_limiters or self._client_used_limit is not None:
                return
            now = self._clock.now()
            limit = nanos(min(each.settings.timeout_duration for each in self._plan.time_limiters))
            waited = self._waited + (now - self._waiting_since if self._waits else 0)
            is_late = expired or now - self._started >= limit
            self._client_used_limit = is_late and 2 * waited >= limit
            self.upload_timed_out = expired and self._client_used_limit and self._waits > 0

    def keep_until_done(self, work: FutureLike) -> FutureLike:
        """Make bulkheads keep their permits until the abandoned request `work` ends.

        Returns a future that is done at that moment. `work` itself cannot be used for this: it also
        stands for the calls that the application has abandoned, which may never end.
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
        """Report the outcome to the gates. `status` is `None` if no response started."""
        self.end_time_limit()
        with self._lock:
            if self._waits:
                self._end_wait()
            held, self._held = self._held, []
        return self._release(held, self._failure(status, error))

    def _end_wait(self) -> None:
        self._waited += self._clock.now() - self._waiting_since
        for held in self._held:
            held.ticket = held.gate.resume_timing(held.ticket, held.clock.now() - held.paused_at)

    def _failure(self, status: int | None, error: BaseException | None) -> BaseException | None:
        """Return the error to report to the gates, or `None` for a success."""
        if self.upload_failed:
            return _ClientFault()
        if error is None and status is not None and status < 500:
            return None
        # Frameworks react to a disconnect by raising, or by returning without a response.
        was_cut_off = status is None if error is None else not classify.is_timeout(error)
        if self._client_used_limit or (self.client_disconnected and was_cut_off):
            return _ClientFault()
        return ErrorResponse(status or 500) if error is None else error

    def _release(self, held: list[_HeldTicket], failure: BaseException | None) -> Steps[None]:
        """Release the innermost gate first. If one gate raises, the others are still released."""
        if not held:
            return
        last = held.pop()
        try:
            # A hung call that the application has abandoned must not keep the request's permits.
            with abandoned.restrict_to(*self._abandoned):
                if failure is None:
                    steps = last.gate.on_success(last.ticket, NO_RESULT)
                else:
                    steps = last.gate.on_error(last.ticket, failure)
            yield from steps or ()
        finally:
            yield from self._release(held, failure)
