"""Middleware for ASGI applications, such as FastAPI, Starlette and Django."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, MutableMapping, Sequence
from contextlib import aclosing, suppress
from typing import Any, TypeAlias

from seawall.core.errors import TimeLimitExceeded
from seawall.core.waiting import wait
from seawall.policies.timelimiter.policy import TimeLimiter
from seawall.web.middleware.base import ErrorResponse, Middleware, Plan
from seawall.web.middleware.incoming import FromScope, Incoming
from seawall.web.middleware.problems import ANSWERED, problem_for
from seawall.web.middleware.timing import await_start, deadline_of

Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
App: TypeAlias = Callable[[Message, Receive, Send], Awaitable[None]]

# The seconds that an application has to act on the disconnect which follows a 504.
_GRACE = 0.25


class ASGIMiddleware(Middleware[App]):
    """Puts policies in front of an ASGI application, and answers for them with 429, 503 or 504.

    A request holds its permits until the application returns. WebSockets pass untouched.
    """

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        request = FromScope(scope, self._proxies)
        with self._priority_of(request):
            await _Visit(self.app, scope, receive, send).serve(request, self._plan(request))


async def _held(request: Incoming) -> AsyncGenerator[None, None]:
    """Policies guard a generator until it ends, so this one holds permits while it is paused."""
    yield


class _Visit:
    """One request and its response."""

    def __init__(self, app: App, scope: Message, receive: Receive, send: Send) -> None:
        self._app, self._scope, self._receive, self._send = app, scope, receive, send
        self._status: int | None = None
        self._client_left = self._is_listening = False
        # The application, if it runs in a task of its own.
        self._work: asyncio.Future[None] | None = None

    async def serve(self, request: Incoming, plan: Plan) -> None:
        try:
            async with aclosing(plan.gates.call(_held, request)) as permits:
                await anext(permits)
                await self._run_holding(permits, plan.timers)
        except ANSWERED as error:
            if self._status is not None:
                raise
            body, status, headers = problem_for(error)
            encoded = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
            await self._send({"type": "http.response.start", "status": status, "headers": encoded})
            await self._send({"type": "http.response.body", "body": body})
            if self._work is not None and not self._work.done():
                # The client has its answer, and the server should still know of the work.
                await asyncio.wait([self._work])

    async def _run_holding(
        self, permits: AsyncGenerator[None, None], timers: Sequence[TimeLimiter]
    ) -> None:
        try:
            if timers:
                await self._run_timed(timers)
            else:
                await self._app(self._scope, self._listen, self._forward)
        except Exception as error:
            # Or anyone could open a breaker by hanging up in the middle of uploads.
            if not self._client_left or isinstance(error, TimeoutError):
                await permits.athrow(error)
            raise
        if (self._status or 0) >= 500:
            with suppress(ErrorResponse):
                await permits.athrow(ErrorResponse(self._status or 0))
        else:
            await anext(permits, None)

    async def _run_timed(self, timers: Sequence[TimeLimiter]) -> None:
        """In a task of its own, so that the 504 need not wait for the application to stop."""
        started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        decided, in_time = asyncio.Event(), False

        def note_start(_: object = None) -> None:
            if not started.done():
                started.set_result(None)

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                note_start()
                await decided.wait()
            if in_time or not decided.is_set():
                await self._forward(message)

        try:
            with deadline_of(timers):
                work = self._work = asyncio.ensure_future(
                    self._app(self._scope, self._listen, send)
                )
                work.add_done_callback(note_start)
                await wait(await_start(started, work, timers[0]))
            in_time = True
        except BaseException as error:
            if self._work is not None:
                self._stop(self._work, timers, isinstance(error, TimeLimitExceeded))
            raise
        finally:
            decided.set()
        await work

    def _stop(self, work: asyncio.Future[None], timers: Sequence[TimeLimiter], late: bool) -> None:
        if late and not all(timer.settings.cancel_running_future for timer in timers):
            return
        if late and self._is_listening:
            # Django stops its view when it hears of a disconnect. Cancelled, it leaves it running.
            work.get_loop().call_later(_GRACE, work.cancel)
        else:
            work.cancel()

    async def _listen(self) -> Message:
        self._is_listening = True
        try:
            message = await self._receive()
        finally:
            self._is_listening = False
        self._client_left |= message["type"] == "http.disconnect"
        return message

    async def _forward(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
        try:
            await self._send(message)
        except OSError:
            self._client_left = True
            raise
