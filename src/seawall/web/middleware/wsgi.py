"""`WSGIMiddleware`: limits the requests of an application such as Flask or Django.

Users wrap their application in it. For each request it finds the matching policies (`base.py`),
asks them to admit the request, runs the application, and reports the outcome. A time limit applies
only until the response starts. Under one, the application runs on another thread, unless the
limiter is `inline`.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from seawall.core.waits import block
from seawall.policies.timelimiter.policy import TimeLimiter
from seawall.web.http import WSGIHead, status_line
from seawall.web.middleware.base import Middleware
from seawall.web.middleware.permits import RequestPermits
from seawall.web.middleware.request import Incoming
from seawall.web.middleware.threaded_response import ThreadedResponse
from seawall.web.middleware.time_limit import deadline_of
from seawall.web.middleware.upload import Upload


class WSGIMiddleware(Middleware[WSGIApplication]):
    """Applies policies to the requests of a WSGI application.

    It responds with 429 or 503 to a rejected request, and with 504 after a timeout. A request holds
    its permits until its response has been sent or closed.
    """

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        request = Incoming(WSGIHead(environ), self._proxies)
        plan = self._plan(request)
        permits = RequestPermits(plan)
        deferred = _DeferredHeaders(start_response, permits)
        chunks = self._serve(request, environ, deferred, plan.time_limiters, permits)
        try:
            with self._priority_of(request):
                next(chunks)
        except Exception as error:
            if deferred.is_sent or (problem := self._problem(request, permits, error)) is None:
                raise
            body, status, headers = problem
            start_response(status_line(status), list(headers.items()))
            return [body]
        return chunks

    def _serve(
        self,
        request: Incoming,
        environ: WSGIEnvironment,
        deferred: "_DeferredHeaders",
        time_limiters: Sequence[TimeLimiter],
        permits: RequestPermits,
    ) -> Generator[bytes, None, None]:
        """Yield one empty chunk when the response has started, and then yield the body.

        The caller takes the empty chunk. Only a generator that has started runs its clean-up when
        the server closes it.
        """
        try:
            block(permits.acquire(request))
            with ExitStack() as stack:
                with deadline_of(time_limiters, permits):
                    chunks = self._call_app(
                        request, environ, deferred, time_limiters, permits, stack
                    )
                    # WSGI requires the application to set its status before the first chunk.
                    chunk = next(chunks, None)
                deferred.send()
                # A server closes the response once it has Content-Length bytes. So an early close
                # is no failure, and the status decides the outcome.
                with suppress(GeneratorExit):
                    yield b""
                    while chunk is not None:
                        with permits:  # The server is writing to the client.
                            yield chunk
                        chunk = next(chunks, None)
        except BaseException as error:
            block(permits.release(None, error))
            raise
        block(permits.release(deferred.status, None))

    def _call_app(
        self,
        request: Incoming,
        environ: WSGIEnvironment,
        deferred: "_DeferredHeaders",
        time_limiters: Sequence[TimeLimiter],
        permits: RequestPermits,
        stack: ExitStack,
    ) -> Iterator[bytes]:
        body: Iterable[bytes]
        if all(each.settings.inline for each in time_limiters):
            if request._has_body():
                environ["wsgi.input"] = Upload(environ, permits)
            body = self.app(environ, deferred.record)
        else:
            body = ThreadedResponse(self.app, environ, deferred.record, time_limiters[0], permits)
        if hasattr(body, "close"):
            stack.callback(body.close)
        return iter(body)


class _DeferredHeaders:
    """Holds back the application's status and headers while an error response may replace them."""

    def __init__(self, start_response: StartResponse, permits: RequestPermits) -> None:
        self._start_response, self._permits = start_response, permits
        self._recorded: tuple[str, list[tuple[str, str]]] | None = None
        self.is_sent = False

    @property
    def status(self) -> int:
        return int(self._recorded[0][:3]) if self._recorded else 500

    def record(
        self, status: str, headers: list[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], object]:
        """The `start_response` that the application gets."""
        if exc_info is not None and self.is_sent:
            raise exc_info[1]
        self._recorded = status, headers
        return self._write_now

    def send(self) -> None:
        """Pass the status and headers to the server, once."""
        if not self.is_sent:
            self._permits.end_time_limit()
            if self._recorded is None:
                raise RuntimeError("the application returned a body without calling start_response")
            status, headers = self._recorded
            self._write = self._start_response(status, [*headers, *self._permits.headers.items()])
            self.is_sent = True

    def _write_now(self, data: bytes) -> None:
        self.send()
        try:
            with self._permits:
                self._write(data)
        except OSError:
            self._permits.client_disconnected = True
            raise
