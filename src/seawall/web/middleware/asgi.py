"""`ASGIMiddleware`: limits the requests of an application such as FastAPI, Starlette or Django.

Users wrap their application in it. For each request it finds the matching policies (`base.py`),
asks them to admit the request, runs the application, and reports the outcome. A time limit applies
only until the response starts.
"""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeAlias

from seawall.core.cancellation import cancel
from seawall.core.event_loops import async_library
from seawall.core.waits import wait
from seawall.policies.timelimiter.policy import TimeLimiter
from seawall.web.http import ASGIHead, Message, Receive, Send, response_start
from seawall.web.middleware.base import Middleware
from seawall.web.middleware.permits import RequestPermits
from seawall.web.middleware.problems import Problem
from seawall.web.middleware.request import Incoming
from seawall.web.middleware.time_limit import TimedTask

App: TypeAlias = Callable[[Message, Receive, Send], Awaitable[None]]

# How many seconds an application has to handle the disconnect that follows a 504.
_DISCONNECT_GRACE = 0.25
_RUN_IN_THREAD = "run_sync_in_worker_thread"


class ASGIMiddleware(Middleware[App]):
    """Applies policies to the requests of an ASGI application.

    It responds with 429 or 503 to a rejected request, and with 504 after a timeout. A request holds
    its permits until the application returns. WebSockets are not limited.
    """

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        request = Incoming(ASGIHead(scope), self._proxies)
        plan = self._plan(request)
        permits = RequestPermits(plan)
        cycle = _RequestCycle(self.app, scope, receive, send, permits)
        try:
            with self._priority_of(request):
                await cycle.serve(request, plan.time_limiters)
        except Exception as error:
            if cycle.has_responded or (problem := self._problem(request, permits, error)) is None:
                raise
            await cycle.send_problem(problem)


class _RequestCycle:
    """One request and its response. It wraps `receive` and `send` to watch the client."""

    def __init__(
        self, app: App, scope: Message, receive: Receive, send: Send, permits: RequestPermits
    ) -> None:
        self._app, self._scope, self._receive, self._send = app, scope, receive, send
        self._permits = permits
        self._status: int | None = None
        self._has_body = self._is_receiving = False
        self._timed: TimedTask | None = None

    @property
    def has_responded(self) -> bool:
        return self._status is not None

    async def serve(self, request: Incoming, time_limiters: Sequence[TimeLimiter]) -> None:
        """Take the permits, run the application, and release the permits."""
        try:
            await wait(self._permits.acquire(request))
            run = partial(self._app, self._scope, self._watched_receive, self._watched_send)
            if time_limiters:
                self._timed = TimedTask(time_limiters, self._permits)
                await self._timed.run(run, self._stop)
            else:
                await run()
        except BaseException as error:
            await wait(self._permits.release(self._status, error))
            raise
        await wait(self._permits.release(self._status, None))

    async def send_problem(self, problem: Problem) -> None:
        """Send the middleware's own error response."""
        body, status, headers = problem
        if self._permits.upload_timed_out and self._scope.get("http_version", "1.1") < "2":
            headers = {**headers, "connection": "close"}
        await self._send(response_start(status, headers.items()))
        await self._send({"type": "http.response.body", "body": body})
        task = None if self._timed is None else self._timed.task
        if task is not None and not task.done():
            # The client has its response. Wait, so that the server knows that the request still
            # runs.
            ended = async_library().Event()
            task.add_done_callback(lambda _: ended.set())
            await ended.wait()

    def _stop(self, task: Any, timed_out: bool) -> None:
        """Cancel the application's task."""
        if timed_out and self._is_receiving:
            # Django stops its view on a disconnect. If Django is cancelled, the view keeps running.
            task.get_loop().call_later(_DISCONNECT_GRACE, _cancel_outside_threads, task)
        elif timed_out:
            _cancel_outside_threads(task)
        else:
            cancel(task)

    async def _watched_receive(self) -> Message:
        permits, self._is_receiving = self._permits, True
        try:
            # After the body, `receive` only waits for a disconnect, while the application works on.
            with nullcontext() if self._has_body else permits:
                message = await self._receive()
        finally:
            self._is_receiving = False
        if permits.upload_timed_out:
            # The client gets a 408, so the application must not process the request.
            return {"type": "http.disconnect"}
        if message["type"] == "http.disconnect":
            permits.client_disconnected = True
            permits.upload_failed |= not (self._has_body or self.has_responded)
        else:
            self._has_body = not message.get("more_body", False)
        return message

    async def _watched_send(self, message: Message) -> None:
        is_start = message["type"] == "http.response.start"
        if self._timed is not None and not await self._timed.may_send(is_start=is_start):
            return
        if is_start:
            self._status = message["status"]
            self._permits.end_time_limit()
            if self._permits.headers:
                extra = response_start(message["status"], self._permits.headers.items())["headers"]
                message = {**message, "headers": [*message.get("headers", ()), *extra]}
        try:
            with self._permits:
                await self._send(message)
        except OSError:
            self._permits.client_disconnected = True
            raise


def _cancel_outside_threads(task: Any) -> None:
    """Cancel the application, but not while a part of it runs on one of anyio's threads.

    FastAPI and Starlette run a plain `def` on such a thread. The thread would continue without its
    permits, and its dependencies, such as a database session, would be closed while it uses them.
    """
    waiter = getattr(task, "_fut_waiter", None)
    if waiter is not None and _is_in_thread(task):
        # The task's own callback comes first, so this runs when the task next waits.
        waiter.add_done_callback(lambda _: _cancel_outside_threads(task))
    else:
        cancel(task)


def _is_in_thread(task: Any) -> bool:
    """Return whether the task waits for a function that is running on one of anyio's threads.

    It is false while the task only waits for a free thread: a request that timed out must not
    start.
    """
    names, awaited = [], task.get_coro()
    while inspect.iscoroutine(awaited):
        names.append(awaited.__name__)
        awaited = awaited.cr_await
    if _RUN_IN_THREAD not in names:
        return False
    # anyio awaits the thread's future itself, or through `asyncio.wait`.
    return names[names.index(_RUN_IN_THREAD) + 1 :][:1] in ([], ["wait"])
