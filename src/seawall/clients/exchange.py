"""Runs one HTTP request of a protected client through its policies.

Every client adapter uses this module, so all clients follow the same rules: which responses are
failures, which requests may be sent again, and which responses must be closed.
"""

import time
from collections.abc import Callable
from functools import partial
from threading import Lock
from typing import Any

from seawall.clients.attempts import ClientCall, UsageError, pause_limiters, timeout_for
from seawall.clients.errors import BadStatus, NotRepeatable
from seawall.clients.request import OutgoingRequest
from seawall.clients.router import Router
from seawall.core import classify, deadline, effects
from seawall.core.shapes import Shape
from seawall.core.waits import Steps, block, wait
from seawall.policies.hedge.policy import Hedge
from seawall.policies.repeatable import Repeatable

_SAFE = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "QUERY"})
_IDEMPOTENT = _SAFE | {"PUT", "DELETE"}


class Exchange(Repeatable):
    """One HTTP request and all of its attempts. An adapter creates one for each request.

    The policies call the exchange once for each attempt. Attempts can overlap, and can still run
    after the caller has its result. The exchange returns one response, and closes all others.
    """

    __slots__ = (
        "_finished",
        "_host",
        "_lock",
        "_maybe_sent",
        "_out_of_time",
        "_outgoing",
        "_responses",
        "_router",
        "_unanswered",
        "guard",
    )

    def __init__(self, outgoing: OutgoingRequest, router: Router) -> None:
        self._outgoing = outgoing
        self._host, self.guard = router.route(*outgoing.address())
        self._router = router
        self._lock = Lock()
        # The number of attempts that may have reached the server.
        self._maybe_sent = 0
        # The number of attempts that the server may still be working on.
        self._unanswered = 0
        self._out_of_time = self._finished = False
        self._responses: list[Any] = []

    def may_repeat(self) -> bool:
        if self._out_of_time:
            return False
        if not self._maybe_sent:
            return True
        request = self._outgoing.request
        if not self._outgoing.body_is_in_memory():
            return False
        if request.method in _SAFE or request.headers.get("Idempotency-Key", "").strip():
            return True
        # An unanswered attempt may take effect late, and overwrite the caller's next write.
        return request.method in _IDEMPOTENT and (
            not self._unanswered or _has_precondition(request.headers)
        )

    def may_overlap(self) -> bool:
        # Being idempotent is not enough. With a hedge, the slower PUT could overwrite the caller's
        # next write. Also, a server answers 409 to an idempotency key that is still in use, and the
        # hedge would return that 409.
        return self._outgoing.request.method in _SAFE and self._outgoing.body_is_in_memory()

    def asked_wait(self, outcome: Any) -> float | None:
        return outcome.retry_after if isinstance(outcome, BadStatus) else None

    def _run(self, through_policies: Callable[[], Any]) -> Steps[Any]:
        """Run the policies, and return the response for the caller."""
        response = usage_error = None
        try:
            response = yield ClientCall(through_policies)
        except BadStatus as failure:
            if failure.response is None:  # A chaos policy injected it.
                raise
            response = failure.response
            effects.note_hidden_error(failure)
        except UsageError as carrier:
            usage_error = carrier.args[0]
        finally:
            with self._lock:
                self._finished = True
                received, self._responses = self._responses, []
            self._router.release(self._host)
            yield from self._close([each for each in received if each is not response])
        if usage_error is not None:
            raise usage_error
        # If an attempt other than the one that produced `response` may have reached the server, it
        # may have taken effect. `note_success` reports that to an enclosing workflow step.
        if self._maybe_sent > any(each is response for each in received):
            effects.note_success()
        if not self._outgoing.adopt(response) and not any(each is response for each in received):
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
            # A retry calls `may_repeat` itself. But an abandoned attempt can start late, and a
            # user's own policy may not check at all.
            if self._finished or not self.may_repeat():
                raise NotRepeatable(f"{self._describe()} may not be sent again")
            self._maybe_sent += 1
            self._unanswered += 1
            superseded: list[Any] = []
            # Earlier responses are no longer needed, except with a hedge: if all attempts fail,
            # it raises the first attempt's error, and the caller gets that response.
            if self._responses and not any(isinstance(each, Hedge) for each in self.guard.layers()):
                superseded, self._responses = self._responses, []
        # Close them first, because this attempt may need their connection.
        yield from self._close(superseded)
        response = yield from self._fetch(limit)
        with self._lock:
            if not (late := self._finished):
                self._responses.append(response)
        if late:
            yield from self._close([response])
        status = self._outgoing.status(response)
        if not classify.is_transient_status(status):
            return response
        retry_after = classify.wait_in_headers(response.headers, time.time())
        if retry_after and (max_pause := self._router.pause_up_to) and status in (429, 503):
            yield from pause_limiters(
                self.guard, self._outgoing.request, min(retry_after, max_pause)
            )
        raise BadStatus(
            f"{self._describe()} was answered with {status}",
            status_code=status,
            response=response,
            retry_after=retry_after,
        )

    def _fetch(self, limit: deadline.Deadline | None) -> Steps[Any]:
        outgoing, response = self._outgoing, None
        seconds = timeout_for(limit)
        try:
            response = yield ClientCall(partial(outgoing.send, seconds))
            with self._lock:
                # With a 504, a gateway has stopped waiting for a server that may still be at work.
                self._unanswered -= outgoing.status(response) != 504
            if not outgoing.streams and not self._finished:
                yield ClientCall(partial(outgoing.load, response))
            return response
        except BaseException as error:
            if response is not None:
                yield from self._close([response])
            if not isinstance(error, Exception):
                raise
            with self._lock:
                if response is None:
                    unsent = classify.was_never_sent(error)
                    self._maybe_sent -= unsent
                    self._unanswered -= unsent or not classify.is_timeout(error)
                self._out_of_time |= outgoing.is_out_of_time(error)
            if classify.is_malformed_request(error):
                raise UsageError(error) from None
            if limit is not None and limit.active and limit.left() <= 0:
                raise limit.error() from error
            raise

    def _close(self, responses: list[Any]) -> Steps[None]:
        for response in responses:
            yield ClientCall(partial(self._outgoing.close, response))

    def _describe(self) -> str:
        """Describe the request for an error. Omit the path and query, which may hold secrets."""
        return f"a {self._outgoing.request.method} request to {self._host}"


def _has_precondition(headers: Any) -> bool:
    """Whether the server would refuse this write once a later one has changed the resource."""
    return (
        headers.get("If-Match", "").strip() not in ("", "*")
        or headers.get("If-None-Match", "").strip() == "*"
        or bool(headers.get("If-Unmodified-Since", "").strip())
    )


class SyncExchange(Exchange):
    """An exchange for a client that blocks."""

    __slots__ = ()

    seawall_shape = Shape.PLAIN

    def run(self) -> Any:
        return block(self._run(partial(self.guard.call, self, self._outgoing.request)))

    def __call__(self, request: Any) -> Any:
        return block(self._attempt())


class AsyncExchange(Exchange):
    """An exchange for an asyncio client."""

    __slots__ = ()

    seawall_shape = Shape.COROUTINE

    async def run(self) -> Any:
        return await wait(self._run(partial(self.guard.call_async, self, self._outgoing.request)))

    async def __call__(self, request: Any) -> Any:
        return await wait(self._attempt())
