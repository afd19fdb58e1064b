"""One policy's way to its store: bounded waits, and knowing when not to ask.

Callers leave errands, and one thread takes all that have gathered to the store together. So a
burst costs few round trips, a process never races itself, and a hung store holds up one thread.
"""

from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum, auto
from threading import RLock
from typing import Any, TypeAlias

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import SECOND, nanos
from seawall.core.errors import ConfigError, StoreUnavailable
from seawall.core.fork import register_after_fork
from seawall.core.log import log
from seawall.core.policy import Policy
from seawall.core.shared_state import MICROSECOND, Membership, SharedRecord, shared_state
from seawall.core.threads.background_loop import BackgroundLoop
from seawall.core.waits import Park, Signal, Steps
from seawall.policies.shared.events import StoreLost, StoreRecovered
from seawall.policies.shared.monitor import BACKGROUND_TIMEOUT, MEMBERSHIP, new_id, pulse_of
from seawall.policies.shared.settings import OnStoreError

_MAX_BATCH_SIZE = 250
_MAX_NAME_LENGTH = 200
# What a refusal for want of the store tells its caller to wait, in seconds.
RETRY_AFTER = 1.0


class NoAnswer(Enum):
    DOWN = auto()
    # The store answers, but has not got to this errand. That is no reason to stop counting.
    BUSY = auto()


# Takes requests and a timeout. Gives a reply to each, or `None` for one to be made again, and the
# nanoseconds after which it wants to run even without a request.
Work: TypeAlias = Callable[[Sequence[Any], int], tuple[Sequence[Any], int | None]]


class _StoreRequest(Signal):
    __slots__ = ("left", "reply", "request", "undo")

    def __init__(self, request: Any, undo: Callable[[Any], None] | None) -> None:
        super().__init__()
        self.request, self.undo = request, undo
        self.reply: Any = NoAnswer.DOWN
        self.left = False


class StoreClient:
    """While `down`, nothing is asked. `changed()` is called whenever that begins or ends."""

    # Where this member stood among its peers when last seen. `None` until it has joined.
    standing: Membership | None
    # When its first lease was to end. A member whose lease ends later has counted this one.
    _first_lease: int
    _is_known: bool
    _under_way: list[_StoreRequest]
    _round_began: int | None

    def __init__(
        self, policy: Policy[Any], store: object, work: Work, changed: Callable[[], None]
    ) -> None:
        if len(policy.name) > _MAX_NAME_LENGTH or not policy.name.isprintable():
            raise ConfigError(
                f"{policy.title:.80}: with a store, a name is up to {_MAX_NAME_LENGTH} printable "
                "characters"
            )
        self.store = store
        self.state = shared_state(store, policy.title)
        self.name = policy.name
        self.group = f"{policy.kind}:{policy.name}"
        self.down = False
        # Whether the policy has asked since it began to follow the store. For the policy to set.
        self.is_current = False
        # Given this policy's record, and the store's time, at every beat.
        self.watcher: Callable[[SharedRecord | None, int], None] | None = None
        # Given a timeout every second while there are other members, to see what they have taken.
        self.refresher: Callable[[int], None] | None = None
        # Called before the store closes or the process exits, to send what is held back.
        self.flusher: Callable[[], None] | None = None
        self.pulse = pulse_of(self.state)
        self._policy, self._work, self._changed = policy, work, changed
        self._background = BackgroundLoop(policy.kind.replace("_", "-"), self._deliver)
        self.wake = self._background.wake
        self._down_since = 0
        self.after_fork()
        register_after_fork(self)

    @property
    def timeout(self) -> int:
        return nanos(self._policy.settings.store_timeout)

    @property
    def on_error(self) -> OnStoreError:
        on_error: OnStoreError = self._policy.settings.on_store_error
        return on_error

    @property
    def share(self) -> Membership | None:
        """The standing to divide a limit by in an outage, or `None` if this member takes nothing.

        Until all the others have counted a new member, they divide the whole limit without it.
        """
        return self.standing if self._is_known else None

    @property
    def excuse(self) -> str:
        """The message of a refusal for want of an answer."""
        reason = self.pulse.reason if self.down else "its store has more requests than it can serve"
        return f"{self._policy.title} refused the call, because {reason}"

    def ask(
        self, request: Any = None, max_wait: int = 0, undo: Callable[[Any], None] | None = None
    ) -> Steps[Any]:
        """The reply to `request`, or a `NoAnswer`. Only a busy store is given up to `max_wait`.

        With `undo`, a request whose caller has left is not sent, or else its reply is undone.
        """
        errand = _StoreRequest(request, undo)
        if not self._post(errand):
            return NoAnswer.DOWN
        try:
            yield from self._await(errand, max_wait)
        except BaseException:
            if self._leave(errand) and undo is not None and errand.reply is not NoAnswer.DOWN:
                undo(errand.reply)
            raise
        if self._leave(errand):
            return errand.reply
        return NoAnswer.DOWN if self.down else NoAnswer.BUSY

    def tell(self, request: Any) -> None:
        """Send `request` without waiting."""
        self._post(_StoreRequest(request, None))

    def join(self, timeout: int) -> None:
        """Be counted among those who share this policy's limit. For `work` to call."""
        if self.standing is None:
            self.attend(timeout)
            self.pulse.joined()

    def attend(self, timeout: int) -> Membership:
        """Count the members now."""
        groups = [(self.group, self.member)]
        [standing] = self.state.heartbeat(groups, MEMBERSHIP // MICROSECOND, timeout)
        self.counted(standing)
        return standing

    def counted(self, standing: Membership, *, may_shrink: bool = True) -> None:
        """Take note of a count of the members."""
        before = self.standing
        # `min`, in case the store's clock was set back.
        self._first_lease = min(self._first_lease, standing.expires) if before else standing.expires
        if may_shrink or before is None or standing.members >= before.members:
            self.standing = standing
            self._is_known = self._is_known or standing.oldest >= self._first_lease

    def answered(self) -> None:
        """For `work` to call before it runs listeners, whose time is not the store's silence."""
        self._round_began = None

    def flush(self, until: int) -> None:
        """Wait until what was sent without waiting has arrived, unless the store is down."""
        if self.flusher is not None and not self.down:
            self.flusher()
        self._background.flush(0 if self.down else until)

    def take_stock(self) -> None:
        """Follow the pulse into an outage, or out of it."""
        policy, now, reason = self._policy, SYSTEM_CLOCK.now(), self.pulse.reason
        with policy.lock, self._lock:
            down = self.pulse.silence >= self.timeout
            if down == self.down:
                return
            self.down = down
            stranded = [*self._under_way, *self._errands] if down else []
            self._errands.clear()
            outage, self._down_since = (now - self._down_since) / SECOND, now
            if down:
                policy.queue_event(StoreLost, reason, self.on_error.value)
            else:
                policy.queue_event(StoreRecovered, outage)
        self._changed()
        with self._lock:
            for errand in stranded:
                errand.set()
        if down:
            log.warning("%s follows on_store_error=%s: %s", policy.title, self.on_error, reason)
        else:
            log.info("%s has its store back", policy.title)
        policy.deliver_events()

    def _await(self, errand: _StoreRequest, max_wait: int) -> Steps[None]:
        """Wait for the answer, and blame the store only for silence that is its own.

        A process that is short of CPU must not fall back on its share, on top of the store's count.
        """
        timeout, asked = self.timeout, SYSTEM_CLOCK.now()
        until, was_held_up = asked + timeout, False
        # The request may have to wait for the one before it, and each has a whole timeout.
        max_wait = max(max_wait, 2 * timeout)
        while not (yield Park(SYSTEM_CLOCK, errand, until)):
            now = SYSTEM_CLOCK.now()
            heard = max(self._round_began or now, self.state.active_at())
            if (ready := self.pulse.ready_since()) > asked:
                asked, until = ready, ready + timeout
            elif now - until > timeout // 10 and not was_held_up:
                # Woken late, so the answer may be here, with its reader held up too.
                until, was_held_up = now + timeout // 5, True
            elif now - heard >= timeout * 4 // 5:
                self.pulse.timed_out(timeout)
                return
            elif now < asked + max_wait:
                until = min(heard + timeout, asked + max_wait)
            else:
                return

    def _post(self, errand: _StoreRequest) -> bool:
        if self.pulse.resting:
            self.pulse.resume()
        with self._lock:
            if self.down:
                return False
            self._errands.append(errand)
        self.wake()
        return True

    def _leave(self, errand: _StoreRequest) -> bool:
        """Whether the errand was answered. If not, its reply will be undone when it comes."""
        with self._lock:
            errand.left = True
            return errand.is_set

    def _deliver(self) -> int | None:
        with self._lock:
            if self.down:
                return None
            self._under_way = []
            batch = self._under_way
            while self._errands and len(batch) < _MAX_BATCH_SIZE:
                errand = self._errands.popleft()
                if not (errand.left and errand.undo):
                    batch.append(errand)
        self._round_began = SYSTEM_CLOCK.now()
        try:
            replies, delay = self._work(
                [e.request for e in batch], max(self.timeout, BACKGROUND_TIMEOUT)
            )
        except StoreUnavailable as error:
            self.pulse.failed(error)
            return None
        finally:
            self._round_began = None
        again, unclaimed = [], []
        with self._lock:
            self._under_way = []
            for errand, reply in zip(batch, replies, strict=True):
                if reply is None:
                    again += [] if errand.is_set else [errand]
                elif errand.left or errand.is_set:
                    unclaimed.append((errand.undo, reply))
                else:
                    errand.reply = reply
                    errand.set()
            self._errands.extendleft(reversed(again))
        for undo, reply in unclaimed:
            if undo is not None:
                undo(reply)
        return 0 if self._errands else delay

    def after_fork(self) -> None:
        self._lock = RLock()
        self._errands: deque[_StoreRequest] = deque()
        self._under_way = []
        self.member = new_id()
        self.standing = self._round_began = None
        self._first_lease, self._is_known = 0, False
