"""Runs one call of an SDK through its policies. Every SDK adapter uses this module."""

from collections.abc import Iterable
from threading import Lock
from typing import Any

from seawall.clients.attempts import UsageError, pause_limiters, timeout_for
from seawall.clients.errors import NotRepeatable
from seawall.clients.sdk.protection import Protection
from seawall.clients.sdk.request import SdkRequest, Usage
from seawall.core import classify, deadline
from seawall.core.shapes import Shape
from seawall.core.waits import Steps, block, wait
from seawall.policies.repeatable import Repeatable
from seawall.policies.retry.policy import Retry


class SdkCall(Repeatable):
    """One call of an SDK, and all of its attempts. An adapter subclasses it.

    The policies call it once for each attempt. Attempts can overlap, and can still run after the
    caller has its result. `files` are the file objects and iterators that the request reads.
    """

    #: The base class of the errors with which the SDK reports a failure of the service.
    service_error: type[Exception]
    seawall_shape = Shape.PLAIN

    def __init__(
        self, protection: Protection, request: SdkRequest, files: Iterable[Any] = ()
    ) -> None:
        self.request, self._protection = request, protection
        self.guard = protection.guard_for(request)
        #: Set when nothing more may be sent, whatever the policies want.
        self.is_final = False
        #: Whether the caller has its result. A later attempt reopens a stream.
        self.has_returned = False
        self._positions = [(file, _position(file)) for file in files] if files else []
        self._lock = Lock()
        self._sent = self._running = self._unanswered = 0

    def send(self, seconds: float | None, usage: Usage) -> Any:
        """Make one attempt, with a timeout of at most `seconds`, and record its `usage`."""
        raise NotImplementedError

    def sdk_would_retry(self, error: Exception) -> bool | None:
        """Return the SDK's own decision on `error`, or `None` to go by its classification."""
        return None

    def repeats_unanswered(self) -> bool:
        """Whether it may be sent again while the server may still work on an earlier attempt."""
        return True

    def is_hedgeable(self) -> bool:
        """Whether a hedge may send two copies."""
        raise NotImplementedError

    def retries(self) -> list[Retry]:
        """Return the retries among the policies."""
        return [layer for layer in self.guard.layers() if isinstance(layer, Retry)]

    def may_repeat(self) -> bool:
        if self.is_final:
            return False
        if self._sent and any(self._running or at is None for _, at in self._positions):
            return False
        return not (self._running or self._unanswered) or self.repeats_unanswered()

    def may_overlap(self) -> bool:
        return self.is_hedgeable() and not self._positions

    def run(self) -> Any:
        """Run the policies, and return their result."""
        try:
            return self.guard.call(self, self.request)
        except UsageError as carrier:
            error = carrier.args[0]
        finally:
            self.has_returned = True
        try:
            raise error
        finally:
            del error  # The traceback holds this frame, which must not hold the error.

    def __call__(self, request: SdkRequest) -> Any:
        limit, usage = self._start_attempt()
        try:
            result = self.send(timeout_for(limit), usage)
        except BaseException as error:
            block(self._after_error(error, limit, usage))
            raise
        if (steps := self._after_result(usage)) is not None:
            block(steps)
        return result

    def note_failure(self, error: Exception, usage: Usage) -> None:
        """Record that an attempt failed before it gave the caller anything."""
        if (retries := self.sdk_would_retry(error)) is True:
            classify.mark_transient(error)
        is_known = classify.is_transient(error) or classify.is_definite(error)
        # By default a retry repeats errors that are neither, which an SDK does not.
        if retries is False or not (is_known or all(map(_names_its_errors, self.retries()))):
            self.is_final = True
        with self._lock:
            self._unanswered += classify.may_still_be_running(error)
        if classify.was_declined(error):
            usage.tokens = 0

    def _is_callers_error(self, error: Exception) -> bool:
        """Whether `error` says nothing about the service, as with an invalid argument."""
        if isinstance(error, self.service_error):
            return classify.is_malformed_request(error)
        return not (classify.is_transient(error) or classify.is_rejection(error))

    def _start_attempt(self) -> tuple[deadline.Deadline | None, Usage]:
        limit = deadline.current()
        if limit is not None and limit.left() <= 0:
            raise limit.error()
        with self._lock:
            if self._sent:
                # An abandoned attempt can start late, and a user's own policy may not check at all.
                if not self.may_repeat():
                    raise NotRepeatable(f"{self.request.operation} may not be sent again")
                for file, position in self._positions:
                    file.seek(position)
            self._sent += 1
            self._running += 1
        self.request._usages.append(usage := Usage())
        return limit, usage

    def _after_result(self, usage: Usage) -> Steps[None] | None:
        with self._lock:
            self._running -= 1
        if usage.has_ended or self._protection.tokens is None:
            return None
        # A stream's headers would be out of date by the time it ends.
        return self._protection.tokens.lower(self.request, usage)

    def _after_error(
        self, error: BaseException, limit: deadline.Deadline | None, usage: Usage
    ) -> Steps[None]:
        """Record an attempt that raised. Raises if the policies must see another error."""
        usage.has_ended, is_cancelled = True, not isinstance(error, Exception)
        try:
            if not isinstance(error, Exception):
                return
            if not self.has_returned and self._is_callers_error(error):
                usage.tokens = usage.tokens or 0
                raise UsageError(error) from None
            self.note_failure(error, usage)
        finally:
            with self._lock:
                self._unanswered += is_cancelled  # The request may have arrived.
                self._running -= 1
        if (max_pause := self._protection.pause_up_to) and classify.is_overload(error):
            seconds = min(classify.requested_wait(error) or 0, max_pause)
            yield from pause_limiters(self.guard, self.request, seconds)
        if limit and limit.active and limit.left() <= 0 and classify.is_timeout(error):
            raise limit.error() from error


class AsyncSdkCall(SdkCall):
    """A call of an asyncio client. Its `send` is a coroutine function."""

    seawall_shape = Shape.COROUTINE

    async def run(self) -> Any:
        try:
            return await self.guard.call_async(self, self.request)
        except UsageError as carrier:
            error = carrier.args[0]
        finally:
            self.has_returned = True
        try:
            raise error
        finally:
            del error

    async def __call__(self, request: SdkRequest) -> Any:
        limit, usage = self._start_attempt()
        try:
            result = await self.send(timeout_for(limit), usage)
        except BaseException as error:
            await wait(self._after_error(error, limit, usage))
            raise
        if (steps := self._after_result(usage)) is not None:
            await wait(steps)
        return result


def is_file(value: object) -> bool:
    """Whether sending `value` uses it up."""
    return hasattr(value, "read") or hasattr(value, "__next__") or hasattr(value, "__aiter__")


def _names_its_errors(retry: Retry) -> bool:
    return bool(retry.settings.retry_exceptions or retry.settings.retry_exception_predicate)


def _position(file: Any) -> int | None:
    """Return where `file` is, or `None` if it cannot be moved back there."""
    try:
        is_seekable = getattr(file, "seekable", lambda: hasattr(file, "seek"))() is True
        return int(file.tell()) if is_seekable else None
    except Exception:
        return None
