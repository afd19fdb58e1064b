"""The client through which one shared policy talks to its store.

Callers queue requests, and one background thread sends all that are queued as a batch. So a burst
of calls costs few round trips, a process never races with itself, and a store that hangs blocks
only that thread. A caller's wait for its reply is always bounded.

A circuit breaker, a rate limiter or a bulkhead with `store=` has one client. The policy's
*backend*, which holds its state, gives it the function that sends a batch. Times are in
nanoseconds.

See `monitor.py` for *monitor*, and `core/waits.py` for `Steps`.
"""

from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum, auto
from threading import RLock
from typing import Any, TypeAlias, TypeVar

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND, nanos
from seawall.core.errors import ConfigError, Rejected, StoreUnavailable
from seawall.core.fork import register_after_fork
from seawall.core.log import log
from seawall.core.policy import Policy
from seawall.core.shared_state import MICROSECOND, Membership, shared_state
from seawall.core.threads.background_loop import BackgroundLoop
from seawall.core.waits import Park, Signal, Steps
from seawall.policies.shared.events import StoreLost, StoreRecovered
from seawall.policies.shared.member import MEMBER_LEASE, Member
from seawall.policies.shared.monitor import BACKGROUND_TIMEOUT, monitor_of
from seawall.policies.shared.settings import OnStoreError

R = TypeVar("R", bound=Rejected)

_MAX_BATCH_SIZE = 250
_MAX_NAME_LENGTH = 200
#: The `retry_after`, in seconds, of a call that is rejected because the store did not answer.
RETRY_AFTER = 1.0


class NoAnswer(Enum):
    """Why a request has no reply."""

    DOWN = auto()
    # The store answers, but has not reached this request. That is not an outage.
    BUSY = auto()


#: Takes the requests and a timeout. Returns a reply for each, or `None` for one to send again. Also
#: returns the nanoseconds after which it must run again, even without a request.
SendBatch: TypeAlias = Callable[[Sequence[Any], int], tuple[Sequence[Any], int | None]]
#: Reverses the effect of a request, given a reply that came after its caller had stopped waiting.
Undo: TypeAlias = Callable[[Any], None]


class _Request(Signal):
    """One queued request. Its signal is set when it has a reply, or when an outage starts."""

    __slots__ = ("is_abandoned", "payload", "reply", "undo")

    def __init__(self, payload: Any, undo: Undo | None) -> None:
        super().__init__()
        self.payload, self.undo = payload, undo
        self.reply: Any = NoAnswer.DOWN
        self.is_abandoned = False


class StoreClient(Member):
    """Sends one backend's requests to the store in batches, and knows when the store is down.

    While `is_down` is set, nothing is sent and each request gets `NoAnswer.DOWN` at once. The
    monitor finds out when the store is back. `on_outage_changed` is called at both changes.

    A backend connects with `client.monitor.add(client)`, once other threads may call it.
    """

    def __init__(
        self,
        policy: Policy[Any],
        store: object,
        send_batch: SendBatch,
        on_outage_changed: Callable[[], None],
    ) -> None:
        if len(policy.name) > _MAX_NAME_LENGTH or not policy.name.isprintable():
            raise ConfigError(
                f"{policy.title:.80}: with a store, a name is up to {_MAX_NAME_LENGTH} printable "
                "characters"
            )
        super().__init__(policy.kind, policy.name)
        self.state = shared_state(store, policy.title)
        self.monitor = monitor_of(self.state)
        self.is_down = False
        #: Called before the store closes or the process exits, to queue what is still unsent.
        self.on_flush: Callable[[], None] | None = None
        self._policy, self._send_batch = policy, send_batch
        self._on_outage_changed = on_outage_changed
        self._loop = BackgroundLoop(policy.kind.replace("_", "-"), self._send_queued)
        self.wake = self._loop.wake
        self._down_since = 0
        self.after_fork()
        register_after_fork(self)

    def after_fork(self) -> None:
        super().after_fork()
        self._lock = RLock()
        self._queue: deque[_Request] = deque()
        self._in_flight: list[_Request] = []
        self._batch_sent_at: int | None = None

    @property
    def timeout(self) -> int:
        return nanos(self._policy.settings.store_timeout)

    @property
    def on_store_error(self) -> OnStoreError:
        """The policy's setting of that name."""
        on_store_error: OnStoreError = self._policy.settings.on_store_error
        return on_store_error

    def rejection(self, error_type: type[R]) -> R:
        """Return the error for a call that is rejected because the store did not answer."""
        busy = "its store has more requests than it can serve"
        reason = self.monitor.reason if self.is_down else busy
        message = f"{self._policy.title} rejected the call, because {reason}"
        error = error_type(message, policy=self.name, retry_after=RETRY_AFTER)
        error.__cause__ = StoreUnavailable(reason)
        return error

    def request(
        self, payload: Any = None, max_wait: int = 0, undo: Undo | None = None
    ) -> Steps[Any]:
        """Send `payload`, and return the reply or a `NoAnswer`.

        `max_wait` extends the wait only while the store is busy. With `undo`, a request whose
        caller has stopped waiting is not sent. If it was already sent, `undo` gets its reply.
        """
        request = _Request(payload, undo)
        if not self._enqueue(request):
            return NoAnswer.DOWN
        try:
            yield from self._await_reply(request, max_wait)
        except BaseException:
            is_answered = self._stop_waiting(request) and request.reply is not NoAnswer.DOWN
            if is_answered and undo is not None:
                undo(request.reply)
            raise
        if self._stop_waiting(request):
            return request.reply
        return NoAnswer.DOWN if self.is_down else NoAnswer.BUSY

    def send(self, payload: Any) -> None:
        """Send `payload` without waiting for the reply."""
        self._enqueue(_Request(payload, None))

    def join(self, timeout: int) -> None:
        """Join the group that shares this policy's limit. Only `send_batch` may call it."""
        if self.membership is None:
            self.heartbeat(timeout)
            self.monitor.recount_soon()

    def heartbeat(self, timeout: int) -> Membership:
        """Count the members now."""
        groups = [(self.group, self.member_id)]
        [membership] = self.state.heartbeat(groups, MEMBER_LEASE // MICROSECOND, timeout)
        self.update_membership(membership)
        return membership

    def mark_sent(self) -> None:
        """Restart the store's timeout. A long `send_batch` calls it between round trips."""
        self._batch_sent_at = SYSTEM_CLOCK.now()

    def mark_answered(self) -> None:
        """Stop timing the store. `send_batch` calls it before it runs listeners."""
        self._batch_sent_at = None

    def flush(self, until: int) -> None:
        if self.on_flush is not None and not self.is_down:
            self.on_flush()
        self._loop.flush(0 if self.is_down else until)

    def sync_outage_state(self) -> None:
        """Enter or leave an outage, to match the monitor. Entering one ends every wait."""
        policy, now, reason = self._policy, SYSTEM_CLOCK.now(), self.monitor.reason
        with policy.lock, self._lock:
            is_down = self.monitor.unresponsive_for >= self.timeout
            if is_down == self.is_down:
                return
            self.is_down = is_down
            unanswered = [*self._in_flight, *self._queue] if is_down else []
            self._queue.clear()
            outage, self._down_since = (now - self._down_since) / SECOND, now
            if is_down:
                policy.queue_event(StoreLost, reason, self.on_store_error.value)
            else:
                policy.queue_event(StoreRecovered, outage)
        self._on_outage_changed()
        with self._lock:
            for request in unanswered:
                request.set()
        if is_down:
            mode = self.on_store_error
            log.warning("%s follows on_store_error=%s: %s", policy.title, mode, reason)
        else:
            log.info("%s has its store back", policy.title)
        policy.deliver_events()

    def _await_reply(self, request: _Request, max_wait: int) -> Steps[None]:
        """Wait for the reply. Report a timeout only if the store caused the delay.

        A process that is short of CPU must not start an outage. It would use its local share on
        top of the permits that the store grants to the others.
        """
        timeout, sent_at = self.timeout, SYSTEM_CLOCK.now()
        until, woke_late = sent_at + timeout, False
        # The request may have to wait for the batch before it, and each has a whole timeout.
        max_wait = max(max_wait, 2 * timeout)
        while not (yield Park(SYSTEM_CLOCK, request, until)):
            now = SYSTEM_CLOCK.now()
            active_at = max(self._batch_sent_at or now, self.state.active_at())
            if (ready := self.monitor.ready_since()) > sent_at:
                sent_at, until = ready, ready + timeout
            elif now - until > timeout // 10 and not woke_late:
                # The reply may have arrived, and the thread that reads it may be late too.
                until, woke_late = now + timeout // 5, True
            elif now - active_at >= timeout * 4 // 5:
                self.monitor.report_timeout(timeout)
                return
            elif now < sent_at + max_wait:
                until = min(active_at + timeout, sent_at + max_wait)
            else:
                return

    def _enqueue(self, request: _Request) -> bool:
        """Queue a request for the background thread. Returns false if the store is down."""
        if self.monitor.is_suspended:
            self.monitor.resume()
        with self._lock:
            if self.is_down:
                return False
            self._queue.append(request)
        self.wake()
        return True

    def _stop_waiting(self, request: _Request) -> bool:
        """Return whether the request was answered. If not, a late reply will be undone."""
        with self._lock:
            request.is_abandoned = True
            return request.is_set

    def _send_queued(self) -> int | None:
        """Send one batch and deliver its replies. Returns the delay until the next, if any."""
        with self._lock:
            if self.is_down:
                return None
            batch = self._in_flight = []
            while self._queue and len(batch) < _MAX_BATCH_SIZE:
                request = self._queue.popleft()
                if not (request.is_abandoned and request.undo):
                    batch.append(request)
        self._batch_sent_at = SYSTEM_CLOCK.now()
        try:
            timeout = max(self.timeout, BACKGROUND_TIMEOUT)
            replies, delay = self._send_batch([each.payload for each in batch], timeout)
        except StoreUnavailable as error:
            self.monitor.report_failure(error)
            return None
        finally:
            self._batch_sent_at = None
        to_resend, late = [], []
        with self._lock:
            self._in_flight = []
            for request, reply in zip(batch, replies, strict=True):
                if reply is None:
                    to_resend += [] if request.is_set else [request]
                elif request.is_abandoned or request.is_set:
                    late.append((request.undo, reply))
                else:
                    request.reply = reply
                    request.set()
            self._queue.extendleft(reversed(to_resend))
        for undo, reply in late:
            if undo is not None:
                undo(reply)
        return 0 if self._queue else delay
