"""Middleware for ASGI applications, such as FastAPI, Starlette and Django."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeAlias

from seawall.core.cancellation import cancel
from seawall.core.errors import TimeLimitExceeded
from seawall.core.waits import wait
from seawall.policies.timelimiter.policy import TimeLimiter
from seawall.web.http import ASGIHead, Message, Receive, Send, response_start
from seawall.web.middleware.base import Middleware
from seawall.web.middleware.permits import RequestPermits
from seawall.web.middleware.problems import Problem
from seawall.web.middleware.request import Incoming
from seawall.web.middleware.time_limit import await_start, deadline_of

App: TypeAlias = Callable[[Message, Receive, Send], Awaitable[None]]

# The seconds that an application has to act on the disconnect which follows a 504.
_GRACE = 0.25
_RUN_IN_THREAD = "run_sync_in_worker_thread"


class ASGIMiddleware(Middleware[App]):
    """Puts policies in front of an ASGI application, and answers for them with 429, 503 or 504.

    A request holds its permits until the application returns. WebSockets pass untouched.
    """

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        request = Incoming(ASGIHead(scope), self._proxies)
        plan = self._plan(request)
        permits = RequestPermits(plan)
        visit = _RequestCycle(self.app, scope, receive, send, permits)
        try:
            with self._priority_of(request):
                await visit.serve(request, plan.timers)
        except Exception as error:
            if visit.has_responded or (problem := self._problem(request, permits, error)) is None:
                raise
            await visit.answer(problem)


class _RequestCycle:
    """One request and its response."""

    def __init__(
        self, app: App, scope: Message, receive: Receive, send: Send, permits: RequestPermits
    ) -> None:
        self._app, self._scope, self._receive, self._send = app, scope, receive, send
        self._permits = permits
        self._status: int | None = None
        self._has_body = self._is_listening = False
        # The application, if it runs in a task of its own.
        self._work: asyncio.Future[None] | None = None

    @property
    def has_responded(self) -> bool:
        return self._status is not None

    async def serve(self, request: Incoming, timers: Sequence[TimeLimiter]) -> None:
        try:
            await wait(self._permits.acquire(request))
            if timers:
                await self._run_timed(timers)
            else:
                await self._app(self._scope, self._listen, self._forward)
        except BaseException as error:
            await wait(self._permits.release(self._status, error))
            raise
        await wait(self._permits.release(self._status, None))

    async def answer(self, problem: Problem) -> None:
        body, status, headers = problem
        if self._permits.upload_timed_out and self._scope.get("http_version", "1.1") < "2":
            headers = {**headers, "connection": "close"}
        await self._send(response_start(status, headers.items()))
        await self._send({"type": "http.response.body", "body": body})
        if self._work is not None and not self._work.done():
            # The client has its answer, and the server should still know of the work.
            await asyncio.wait([self._work])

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
            with deadline_of(timers, self._permits):
                work = self._work = asyncio.ensure_future(
                    self._app(self._scope, self._listen, send)
                )
                work.add_done_callback(note_start)
                await wait(await_start(started, work, timers[0], self._permits))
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
            work.get_loop().call_later(_GRACE, _cancel_outside_threads, work)
        elif late:
            _cancel_outside_threads(work)
        else:
            cancel(work)

    async def _listen(self) -> Message:
        permits, self._is_listening = self._permits, True
        try:
            # After the body, an application that listens only wants to hear of a disconnect.
            with nullcontext() if self._has_body else permits:
                message = await self._receive()
        finally:
            self._is_listening = False
        if permits.upload_timed_out:
            # The client is told that its request never arrived, so it must not be served.
            return {"type": "http.disconnect"}
        if message["type"] == "http.disconnect":
            permits.client_left = True
            permits.upload_failed |= not (self._has_body or self.has_responded)
        else:
            self._has_body = not message.get("more_body", False)
        return message

    async def _forward(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            self._permits.end_time_limit()
        try:
            with self._permits:
                await self._send(message)
        except OSError:
            self._permits.client_left = True
            raise


def _cancel_outside_threads(work: asyncio.Future[None]) -> None:
    """Cancel the application, but not while one of anyio's threads runs a part of it.

    That is where FastAPI and Starlette run a plain `def`. The thread would go on without its
    permits, and the request's dependencies, such as its session, would be closed under it.
    """
    waiter = getattr(work, "_fut_waiter", None)
    if waiter is not None and _is_in_thread(work):
        # The task's own callback comes first, so this runs when the task next waits.
        waiter.add_done_callback(lambda _: _cancel_outside_threads(work))
    else:
        cancel(work)


def _is_in_thread(task: Any) -> bool:
    """False while the task only queues for a thread: a request that timed out must not start."""
    names, awaited = [], task.get_coro()
    while inspect.iscoroutine(awaited):
        names.append(awaited.__name__)
        awaited = awaited.cr_await
    if _RUN_IN_THREAD not in names:
        return False
    # anyio awaits the thread's future itself, or through `asyncio.wait`.
    return names[names.index(_RUN_IN_THREAD) + 1 :][:1] in ([], ["wait"])
