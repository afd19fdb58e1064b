"""Runs an application on another thread, so that the server's thread can send a 504.

A blocking application cannot be interrupted. So the WSGI middleware and the blocking gRPC
interceptor use this when a time limiter applies. The application's thread hands over the response
one chunk at a time. If the first chunk is late, the server's thread gets `TimeLimitExceeded`, and
the application runs on until it tries to send.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from seawall.core.log import Throttle, log
from seawall.core.threads.cache import THREAD_CACHE
from seawall.core.threads.offload import OffloadedCall, Promise, outcome_of
from seawall.core.waits import block
from seawall.policies.timelimiter.policy import TimeLimiter
from seawall.web.middleware.permits import RequestPermits
from seawall.web.middleware.time_limit import await_start
from seawall.web.middleware.upload import RequestAborted, Upload

T = TypeVar("T")

_THROTTLE = Throttle(per_minute=1)
_ROLLED_BACK = (
    "a request left uncommitted writes in a SQLAlchemy session, and they were rolled back. Commit "
    "inside the middleware's application, or give its time limiter inline=True."
)


class ThreadedStream(Iterator[T]):
    """The application's response, produced one chunk at a time as the server asks for it.

    The call, the iteration and `close` all run on the same thread, because frameworks keep request
    state and database connections per thread. That thread runs `produce(send)`. `send` returns when
    the server wants another chunk, and raises `RequestAborted` if it does not.
    """

    def __init__(
        self,
        produce: Callable[[Callable[[T], None]], None],
        time_limiter: TimeLimiter,
        permits: RequestPermits,
    ) -> None:
        # `None` follows the last chunk.
        self._chunks: SimpleQueue[T | None] = SimpleQueue()
        self._demand: SimpleQueue[bool] = SimpleQueue()  # True: next chunk. False: stop.
        self._started = Promise()
        self._is_paused = self._ended = self._is_aborted = False
        # With `strict=False`, database writes that the application leaves uncommitted raise no
        # error. It would come too late, because the response has been sent by then.
        call = OffloadedCall(lambda: produce(self._send_chunk), strict=False)
        self._future = call.future
        self._future.add_done_callback(self._on_done)
        THREAD_CACHE.start(call)
        try:
            block(await_start(self._started, self._future, time_limiter, permits))
        except BaseException:
            self._demand.put(False)
            raise

    def __next__(self) -> T:
        if not self._ended:
            if self._is_paused:
                self._demand.put(True)
            self._is_paused = True
            if (chunk := self._chunks.get()) is not None:
                return chunk
            self._ended = True
            outcome_of(self._future)
        raise StopIteration

    def close(self) -> None:
        if not self._ended:
            self._ended = True
            self._demand.put(False)
            while self._chunks.get() is not None:
                pass
            outcome_of(self._future)

    def _on_done(self, future: Any) -> None:
        # The server's thread does not need the ORM rows that the request loaded.
        sessions, future.seawall_call.leftovers = future.seawall_call.leftovers, []
        is_lost = any(each.lost_writes for each in sessions)
        if is_lost and (suffix := _THROTTLE.admit(None)) is not None:
            log.error("%s%s", _ROLLED_BACK, suffix)
        self._put_chunk(None)

    def _send_chunk(self, chunk: T) -> None:
        if not self._is_aborted:  # An application may catch the error and keep writing.
            self._put_chunk(chunk)
            self._is_aborted = not self._demand.get()
        if self._is_aborted:
            raise RequestAborted

    def _put_chunk(self, chunk: T | None) -> None:
        self._chunks.put(chunk)
        if not self._started.done():
            self._started.set_result(None)


class ThreadedResponse(ThreadedStream[bytes]):
    """The response of a WSGI application."""

    def __init__(
        self,
        app: WSGIApplication,
        environ: WSGIEnvironment,
        start_response: StartResponse,
        time_limiter: TimeLimiter,
        permits: RequestPermits,
    ) -> None:
        upload = Upload(environ, permits)
        produce = partial(_produce, app, {**environ, "wsgi.input": upload}, start_response)
        try:
            super().__init__(produce, time_limiter, permits)
        except BaseException:
            upload.revoke()
            raise


def _produce(
    app: WSGIApplication,
    environ: WSGIEnvironment,
    start_response: StartResponse,
    send: Callable[[bytes], None],
) -> None:
    def start(*details: Any, **named: Any) -> Callable[[bytes], None]:
        start_response(*details, **named)
        return send

    with suppress(RequestAborted):
        body = app(environ, start)
        try:
            for chunk in body:
                send(chunk)
        finally:
            if hasattr(body, "close"):
                body.close()
