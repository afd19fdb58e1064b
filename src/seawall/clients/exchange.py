"""The rules of HTTP under policies: what has failed, what may be sent again, what to close."""

import inspect
import time
from collections.abc import Callable
from functools import partial
from threading import Lock
from typing import Any, NamedTuple

from seawall.clients.errors import BadStatus, NotRepeatable
from seawall.clients.request import OutgoingRequest
from seawall.clients.router import Router
from seawall.core import classify, deadline, effects
from seawall.core.durations import MILLISECOND, SECOND, nanos
from seawall.core.waits import Steps, block, wait
from seawall.policies.hedge.policy import Hedge
from seawall.policies.limiter.quota import Quota
from seawall.policies.repeatable import Repeatable

_SAFE = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "QUERY"})
_IDEMPOTENT = _SAFE | {"PUT", "DELETE"}
# Timers are no finer than this. With it added, a socket never times out ahead of the deadline.
_TIMER_SLACK = 2 * MILLISECOND


class _ClientCall(NamedTuple):
    """A step that is one call to the client."""

    call: Callable[[], Any]

    def block(self) -> Any:
        return self.call()

    async def wait(self) -> Any:
        result = self.call()
        return await result if inspect.isawaitable(result) else result


class _UsageError(BaseException):
    """Carries the caller's own mistake out. Policies neither retry nor record what is no Exception.

    Otherwise a few requests with a bad header could open the breaker for everyone.
    """


class Exchange(Repeatable):
    """One request and all the attempts at it, which may overlap and may outlive it.

    The policies call the exchange once for each attempt. It owns every response until it hands one
    to the caller, and closes the others.
    """

    __slots__ = (
        "_held",
        "_host",
        "_in_doubt",
        "_lock",
        "_out",
        "_over",
        "_router",
        "_stopped",
        "_unanswered",
        "guard",
    )

    def __init__(self, outgoing: OutgoingRequest, router: Router) -> None:
        self._out = outgoing
        self._host, self.guard = router.route(*outgoing.address())
        self._router = router
        self._lock = Lock()
        # Attempts that have started, less those that are known to have sent nothing.
        self._in_doubt = 0
        # Attempts that are running, or that were given up on while the server may still be at work.
        self._unanswered = 0
        self._stopped = self._over = False
        self._held: list[Any] = []

    def may_repeat(self) -> bool:
        if self._stopped:
            return False
        if not self._in_doubt:
            return True
        request = self._out.request
        if not self._out.body_is_in_memory():
            return False
        if request.method in _SAFE or request.headers.get("Idempotency-Key", "").strip():
            return True
        # If a second copy succeeded first, the slow one could land after the caller's next write.
        return request.method in _IDEMPOTENT and (
            not self._unanswered or _has_precondition(request.headers)
        )

    def may_overlap(self) -> bool:
        # Being idempotent is not enough. A losing PUT could land after the caller's next write,
        # and a server answers 409 to a key that is still in use, which would win the race.
        return self._out.request.method in _SAFE and self._out.body_is_in_memory()

    def asked_wait(self, outcome: Any) -> float | None:
        return outcome.retry_after if isinstance(outcome, BadStatus) else None

    def _conduct(self, through_policies: Callable[[], Any]) -> Steps[Any]:
        """Give the response that the caller gets."""
        response = mistake = None
        try:
            response = yield _ClientCall(through_policies)
        except BadStatus as failure:
            if failure.response is None:  # Injected by a policy, so there is nothing to give.
                raise
            response = failure.response
            effects.note_hidden_error(failure)
        except _UsageError as carrier:
            mistake = carrier.args[0]
        finally:
            with self._lock:
                self._over = True
                ours, self._held = self._held, []
            self._router.release(self._host)
            yield from self._close([each for each in ours if each is not response])
        if mistake is not None:
            raise mistake
        # The response speaks for one attempt at most. A 4xx does not take back the others.
        if self._in_doubt > any(each is response for each in ours):
            effects.note_success()
        if not self._out.adopt(response) and not any(each is response for each in ours):
            raise TypeError(
                f"the fallback for {self._host} returned a {type(response).__name__}, "
                "but must return a response of the client that it guards"
            )
        return response

    def _attempt(self) -> Steps[Any]:
        limit = deadline.current()
        if limit is not None and limit.left() <= 0:
            raise limit.error()
        with self._lock:
            # A retry asks first. But an attempt that a time limiter abandoned before it had begun
            # can arrive after that, and a policy of the user's own may not ask at all.
            if self._over or not self.may_repeat():
                raise NotRepeatable(f"{self._describe()} may not be sent again")
            self._in_doubt += 1
            self._unanswered += 1
            superseded: list[Any] = []
            # When all of its attempts fail, a hedge gives the first one's failure.
            if self._held and not any(isinstance(each, Hedge) for each in self.guard.layers()):
                superseded, self._held = self._held, []
        # Before sending, because this attempt may need the very connection that they hold.
        yield from self._close(superseded)
        response = yield from self._fetch(limit)
        with self._lock:
            if not (late := self._over):
                self._held.append(response)
        if late:
            yield from self._close([response])
        status = self._out.status(response)
        if not classify.is_transient_status(status):
            return response
        asked = classify.wait_in_headers(response.headers, time.time())
        if asked and (longest := self._router.pause_up_to) and status in (429, 503):
            yield from self._pause_limiters(nanos(min(asked, longest)))
        raise BadStatus(
            f"{self._describe()} was answered with {status}",
            status_code=status,
            response=response,
            retry_after=asked,
        )

    def _fetch(self, limit: deadline.Deadline | None) -> Steps[Any]:
        out, response = self._out, None
        seconds = None if limit is None else (max(limit.left(), 0) + _TIMER_SLACK) / SECOND
        try:
            response = yield _ClientCall(partial(out.send, seconds))
            with self._lock:
                # With a 504, a gateway has stopped waiting for a server that may still be at work.
                self._unanswered -= out.status(response) != 504
            if not out.streams and not self._over:
                yield _ClientCall(partial(out.load, response))
            return response
        except BaseException as error:
            if response is not None:
                yield from self._close([response])
            if not isinstance(error, Exception):
                raise
            with self._lock:
                if response is None:
                    unsent = classify.was_never_sent(error)
                    self._in_doubt -= unsent
                    self._unanswered -= unsent or not classify.is_timeout(error)
                self._stopped |= out.is_out_of_time(error)
            if classify.is_malformed_request(error):
                raise _UsageError(error) from None
            if limit is not None and limit.active and limit.left() <= 0:
                raise limit.error() from error
            raise

    def _close(self, responses: list[Any]) -> Steps[None]:
        for response in responses:
            yield _ClientCall(partial(self._out.close, response))

    def _pause_limiters(self, duration: int) -> Steps[None]:
        for layer in self.guard.layers():
            if isinstance(layer, Quota):
                key, _ = layer.permit_spec.demand((self._out.request,), {})
                yield from layer.for_key(key).pause_steps(duration)

    def _describe(self) -> str:
        """Without the path and the query, which often hold secrets."""
        return f"a {self._out.request.method} request to {self._host}"


def _has_precondition(headers: Any) -> bool:
    """Whether the server would refuse this write once a later one has changed the resource."""
    return (
        headers.get("If-Match", "").strip() not in ("", "*")
        or headers.get("If-None-Match", "").strip() == "*"
        or bool(headers.get("If-Unmodified-Since", "").strip())
    )


class SyncExchange(Exchange):
    __slots__ = ()

    def run(self) -> Any:
        return block(self._conduct(partial(self.guard.call, self, self._out.request)))

    def __call__(self, request: Any) -> Any:
        return block(self._attempt())


class AsyncExchange(Exchange):
    __slots__ = ()

    async def run(self) -> Any:
        return await wait(self._conduct(partial(self.guard.call_async, self, self._out.request)))

    async def __call__(self, request: Any) -> Any:
        return await wait(self._attempt())
