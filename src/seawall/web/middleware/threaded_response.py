"""Runs a WSGI application on another thread, so that the server's thread can answer 504."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from seawall.core.log import Throttle, log
from seawall.core.threads.cache import THREAD_CACHE
from seawall.core.threads.offload import OffloadedCall, Promise, outcome_of
from seawall.core.waits import block
from seawall.policies.timelimiter.policy import TimeLimiter
from seawall.web.middleware.permits import RequestPermits
from seawall.web.middleware.time_limit import await_start
from seawall.web.middleware.upload import RequestAborted, Upload

_THROTTLE = Throttle(per_minute=1)
_ROLLED_BACK = (
    "a request left uncommitted writes in a SQLAlchemy session, and they were rolled back. Commit "
    "inside the middleware's application, or give its time limiter inline=True."
)


class ThreadedResponse(Iterator[bytes]):
    """The application's response, produced one chunk at a time as the server asks for it.

    The call, the iteration and `close` all run on the one other thread, because frameworks keep
    their request state and their database connections by thread.
    """

    def __init__(
        self,
        app: WSGIApplication,
        environ: WSGIEnvironment,
        start_response: StartResponse,
        timer: TimeLimiter,
        permits: RequestPermits,
    ) -> None:
        # `None` follows the last chunk.
        self._chunks: SimpleQueue[bytes | None] = SimpleQueue()
        self._wanted: SimpleQueue[bool] = SimpleQueue()
        self._started = Promise()
        self._is_paused = self._ended = self._dismissed = False
        upload = Upload(environ, permits)
        own = {**environ, "wsgi.input": upload}
        # Not strict: the response has been sent by the time that an open session could raise.
        job = OffloadedCall(lambda: self._produce(app, own, start_response), strict=False)
        self._work = job.future
        self._work.add_done_callback(self._finish)
        THREAD_CACHE.start(job)
        try:
            block(await_start(self._started, self._work, timer, permits))
        except BaseException:
            self._wanted.put(False)
            upload.withdraw()
            raise

    def __next__(self) -> bytes:
        if not self._ended:
            if self._is_paused:
                self._wanted.put(True)
            self._is_paused = True
            if (chunk := self._chunks.get()) is not None:
                return chunk
            self._ended = True
            outcome_of(self._work)
        raise StopIteration

    def close(self) -> None:
        if not self._ended:
            self._ended = True
            self._wanted.put(False)
            while self._chunks.get() is not None:
                pass
            outcome_of(self._work)

    def _produce(
        self, app: WSGIApplication, environ: WSGIEnvironment, start_response: StartResponse
    ) -> None:
        def start(*details: Any, **named: Any) -> Callable[[bytes], None]:
            start_response(*details, **named)
            return self._hand_over

        with suppress(RequestAborted):
            body = app(environ, start)
            try:
                for chunk in body:
                    self._hand_over(chunk)
            finally:
                if hasattr(body, "close"):
                    body.close()

    def _finish(self, work: Any) -> None:
        # The server's thread has no use for the rows that the request loaded.
        sessions, work.seawall_call.leftovers = work.seawall_call.leftovers, []
        is_lost = any(each.lost_writes for each in sessions)
        if is_lost and (more := _THROTTLE.admit(None)) is not None:
            log.error("%s%s", _ROLLED_BACK, more)
        self._offer(None)

    def _hand_over(self, chunk: bytes) -> None:
        if not self._dismissed:  # An application may swallow the error and write on.
            self._offer(chunk)
            self._dismissed = not self._wanted.get()
        if self._dismissed:
            raise RequestAborted

    def _offer(self, chunk: bytes | None) -> None:
        self._chunks.put(chunk)
        if not self._started.done():
            self._started.set_result(None)
