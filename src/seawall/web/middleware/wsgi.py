"""Middleware for WSGI applications, such as Flask and Django."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from http import HTTPStatus
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from seawall.policies.timelimiter.policy import TimeLimiter
from seawall.web.middleware.base import ErrorResponse, Middleware, Plan
from seawall.web.middleware.detached import Detached
from seawall.web.middleware.incoming import FromEnviron, Incoming
from seawall.web.middleware.problems import ANSWERED, problem_for
from seawall.web.middleware.timing import deadline_of


class WSGIMiddleware(Middleware[WSGIApplication]):
    """Puts policies in front of a WSGI application, and answers for them with 429, 503 or 504.

    A request holds its permits until its response has been sent or closed.
    """

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        request, head = FromEnviron(environ, self._proxies), _Head(start_response)
        chunks = self._serve(request, self._plan(request), environ, head)
        try:
            with self._priority_of(request):
                next(chunks)
        except ANSWERED as error:
            if head.is_sent:
                raise
            body, status, headers = problem_for(error)
            start_response(f"{status} {HTTPStatus(status).phrase}", list(headers.items()))
            return [body]
        return chunks

    def _serve(
        self, request: Incoming, plan: Plan, environ: WSGIEnvironment, head: "_Head"
    ) -> Generator[bytes, None, None]:
        """Pauses once when the response has started, and then yields its body.

        Having begun, the generator is sure to clean up when the server closes it.
        """
        with closing(plan.gates.call(_held, request)) as permits:
            next(permits)
            try:
                with ExitStack() as stack:
                    chunks, first = self._start(environ, head, plan.timers, stack)
                    head.send()
                    # Servers close a response early when they have all that its length promised,
                    # so a closed one is judged by its status like any other.
                    with suppress(GeneratorExit):
                        yield b""
                        if first is not None:
                            yield first
                        # Not `yield from`, which would close the application's iterator twice.
                        for chunk in chunks:  # noqa: UP028
                            yield chunk
            except Exception as error:
                permits.throw(error)
                raise
            if head.status >= 500:
                with suppress(ErrorResponse):
                    permits.throw(ErrorResponse(head.status))
            else:
                next(permits, None)

    def _start(
        self,
        environ: WSGIEnvironment,
        head: "_Head",
        timers: Sequence[TimeLimiter],
        stack: ExitStack,
    ) -> tuple[Iterator[bytes], bytes | None]:
        """Run the application as far as its first chunk, by when it must have given its status."""
        with deadline_of(timers):
            body: Iterable[bytes]
            if all(timer.settings.inline for timer in timers):
                body = self.app(environ, head.record)
            else:
                body = Detached(self.app, environ, head.record, timers[0])
            if hasattr(body, "close"):
                stack.callback(body.close)
            chunks = iter(body)
            return chunks, next(chunks, None)


def _held(request: Incoming) -> Generator[None, None, None]:
    """Policies guard a generator until it ends, so this one holds permits while it is paused."""
    yield


class _Head:
    """Keeps the status and headers from the server for as long as a problem may replace them."""

    def __init__(self, start_response: StartResponse) -> None:
        self._start_response = start_response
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
        return lambda data: self.send()(data)

    def send(self) -> Callable[[bytes], object]:
        if not self.is_sent:
            if self._recorded is None:
                raise RuntimeError("the application gave a body without calling start_response")
            self._write = self._start_response(*self._recorded)
            self.is_sent = True
        return self._write
