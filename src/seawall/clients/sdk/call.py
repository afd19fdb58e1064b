"""Runs one call of an SDK through its policies. Every SDK adapter uses this module."""

from collections.abc import Iterable, Sequence
from typing import Any

from seawall.clients.attempts import UsageError, pause_limiters, timeout_for
from seawall.clients.errors import NotRepeatable
from seawall.clients.sdk.protection import Protection
from seawall.clients.sdk.request import SdkRequest, Usage
from seawall.clients.sdk.tokens import TokenLimit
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
    # `standard` does not look for a database connection inside an SDK's objects.
    may_hold_connection = False

    # The defaults are on the class, because most calls never change them.
    #: Set when nothing more may be sent, whatever the policies want.
    is_final = False
    #: Whether the caller has its result. A later attempt reopens a stream.
    has_returned = False
    #: The SDK's own stream, of the latest attempt, if the result is a stream.
    stream: Any = None
    #: Whether the caller has closed or cancelled that stream.
    is_stream_closed = False
    #: Whether the caller has read to its end, or to its error.
    has_stream_ended = False
    #: Whether the caller has got an item that reports a failure.
    has_stream_failed = False
    # Whether the server may still work on an attempt that the client has stopped waiting for.
    _is_unanswered = False
    _providers_limit: TokenLimit | None = None
    _positions: Sequence[tuple[Any, int | None]] = ()

    def __init__(
        self, protection: Protection, request: SdkRequest, files: Iterable[Any] = ()
    ) -> None:
        self.request, self._protection = request, protection
        if request._estimate is None or protection.tokens is None:
            self.guard = protection.policies
        else:
            metered = protection.fixed_metered or protection.with_tokens(protection.tokens)
            self.guard, self._providers_limit = metered
        # Each attempt that has been sent, by its number. `setdefault` lets only one thread have it.
        self._attempts: dict[int, Usage] = {}
        if files:
            self._positions = [(file, _position(file)) for file in files]

    def send(self, seconds: float | None, usage: Usage) -> Any:
        """Make one attempt, with a timeout of at most `seconds`, and record its `usage`."""
        raise NotImplementedError

    def sdk_would_retry(self, error: Exception) -> bool | None:
        """Return the SDK's own decision on `error`, or `None` to go by its classification."""
        return None

    def repeats_unanswered(self) -> bool:
        """Whether the request may be repeated while the server may still work on an attempt."""
        return True

    def is_hedgeable(self) -> bool:
        """Whether a hedge may send two copies."""
        raise NotImplementedError

    def retries(self) -> list[Retry]:
        """Return the retries among the policies."""
        return [layer for layer in self.guard.layers() if isinstance(layer, Retry)]

    def may_repeat(self) -> bool:
        if self.is_final or self.request._is_out_of_tokens:
            return False
        is_running = any(usage.is_running for usage in list(self._attempts.values()))
        if self._attempts and any(is_running or at is None for _, at in self._positions):
            return False
        return not (is_running or self._is_unanswered) or self.repeats_unanswered()

    def may_overlap(self) -> bool:
        return self.is_hedgeable() and not self._positions

    def run(self) -> Any:
        """Run the policies, and return their result."""
        try:
            return self.guard.wrap_unchecked(self, self.seawall_shape)(self.request)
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
            result = self.send(None if limit is None else timeout_for(limit), usage)
        except BaseException as error:
            block(self._after_error(error, limit, usage))
            raise
        usage.is_running = False
        if usage.remaining is not None:
            block(self._apply_headers(usage))
        return result

    def note_failure(self, error: Exception, usage: Usage) -> None:
        """Record that an attempt failed before it gave the caller anything."""
        if (retries := self.sdk_would_retry(error)) is True:
            classify.mark_transient(error)
        is_known = classify.is_transient(error) or classify.is_definite(error)
        # A retry repeats an unknown error by default, but an SDK does not. So it is repeated only
        # if each retry has its own list of errors, or a predicate.
        if retries is False or not (is_known or all(map(_names_its_errors, self.retries()))):
            self.is_final = True
        if classify.may_still_be_running(error):
            self._is_unanswered = True
        if classify.was_declined(error):
            usage.tokens = 0

    def _is_callers_error(self, error: Exception) -> bool:
        """Whether `error` says nothing about the service, as with an invalid argument."""
        if isinstance(error, self.service_error):
            return classify.is_malformed_request(error)
        return not (classify.is_transient(error) or classify.is_rejection(error))

    def _start_attempt(self) -> tuple[deadline.Deadline | None, Usage]:
        limit = deadline.CURRENT.get() and deadline.current()
        if limit is not None and limit.left() <= 0:
            raise limit.error()
        number, usage = 0, Usage()
        while self._attempts.setdefault(number, usage) is not usage:
            number = len(self._attempts)
            # An abandoned attempt can start late, and a user's own policy may not check at all.
            if not self.may_repeat():
                raise NotRepeatable(f"{self.request.operation} may not be sent again")
        if number:
            self._rewind(usage)
        self.request._usages.append(usage)
        return limit, usage

    def _rewind(self, usage: Usage) -> None:
        try:
            for file, position in self._positions:
                file.seek(position)
        except BaseException:
            usage.is_running = False
            raise

    def _apply_headers(self, usage: Usage) -> Steps[None]:
        # A stream's headers would be out of date by the time it ends.
        if not usage.has_ended and self._providers_limit is not None:
            yield from self._providers_limit.lower(self.request, usage)

    def _after_error(
        self, error: BaseException, limit: deadline.Deadline | None, usage: Usage
    ) -> Steps[None]:
        """Record an attempt that raised. Raises if the policies must see another error."""
        usage.has_ended = usage.has_failed = True
        try:
            if not isinstance(error, Exception):
                self._is_unanswered = True  # It was cancelled, and the request may have arrived.
                return
            if not self.has_returned and self._is_callers_error(error):
                usage.tokens, usage.is_delivered = usage.tokens or 0, True
                raise UsageError(error) from None
            self.note_failure(error, usage)
        finally:
            usage.is_running = False
        if (max_pause := self._protection.pause_up_to) and classify.is_overload(error):
            seconds = min(classify.requested_wait(error) or 0, max_pause)
            for guard in (self._protection.policies, self._providers_limit):
                if guard is not None:
                    yield from pause_limiters(guard, self.request, seconds)
        if limit and limit.active and limit.left() <= 0 and classify.is_timeout(error):
            raise limit.error() from error


class AsyncSdkCall(SdkCall):
    """A call of an asyncio client. Its `send` is a coroutine function."""

    seawall_shape = Shape.COROUTINE

    async def run(self) -> Any:
        try:
            return await self.guard.wrap_unchecked(self, self.seawall_shape)(self.request)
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
            result = await self.send(None if limit is None else timeout_for(limit), usage)
        except BaseException as error:
            await wait(self._after_error(error, limit, usage))
            raise
        usage.is_running = False
        if usage.remaining is not None:
            await wait(self._apply_headers(usage))
        return result


def is_file(value: object) -> bool:
    """Whether `value` is a file or an iterator, which sending consumes."""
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
