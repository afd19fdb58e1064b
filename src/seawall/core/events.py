"""`Event`, the base of every event, and `Emitter`, which delivers events to listeners.

Every object that users can `subscribe` to, such as a policy or a queue, extends `Emitter`. Each
feature defines its event classes in its own `events.py`. Metrics and the actuator (the HTTP API for
operators) are listeners like any other.

A *routine* event is one that every successful call emits. Policies have a faster path for
successful calls, which they use only while nobody listens to routine events.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass
from threading import RLock
from types import ModuleType
from typing import Any, ClassVar, TypeAlias, TypeVar, overload

from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.durations import SECOND
from seawall.core.errors import ConfigError
from seawall.core.fork import register_after_fork
from seawall.core.log import Throttle, Title, log, log_failure
from seawall.core.settings import Function, Instance
from seawall.core.threads.start import start_thread


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened to the object named `policy`, at `time` seconds since the epoch.

    A subclass is a frozen dataclass with two class attributes. `kind` is the kind of object, such
    as `"retry"`. `type` is the event's name in the actuator, such as `"SUCCESS"`.
    """

    kind: ClassVar[str]
    type: ClassVar[str]
    # True for an event that every successful call emits. A listener for it slows each call.
    routine: ClassVar[bool] = False

    policy: str
    time: float


E = TypeVar("E", bound=Event)
Listener: TypeAlias = Callable[[Any], object]
Unsubscribe: TypeAlias = Callable[[], None]
Subscription: TypeAlias = tuple[Listener, tuple[type[Event], ...]]


_LISTENER = Function("event")
_CLOCK = Instance(Clock)

_LOG_THROTTLE = Throttle(per_minute=5)


class Emitter:
    """A named object with a clock, a lock and listeners. Policies, queues and others extend it.

    Publish an event about one call with `emit`. For a change of state, call `queue_event` under the
    lock that made the change, and `deliver_events` after the lock is released. Listeners then
    receive the changes in the order in which they happened.
    """

    __slots__ = (
        "__weakref__",
        "_is_delivering",
        "_queued_events",
        "_title",
        "clock",
        "has_routine_listeners",
        "lock",
        "name",
        "subscriptions",
    )

    kind: ClassVar[str]
    #: When more events than this wait for a slow listener, the oldest are dropped.
    max_queued_events: ClassVar[int] = 1000
    #: After this many events a caller leaves the rest to a thread, so that its own call returns.
    max_deliveries_per_caller: ClassVar[int] = 32

    def __init__(self, name: str, clock: Clock | None = None) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"the name of a {self._label} must be non-empty text, not {name!r}")
        self.name = name
        self.clock: Clock = SYSTEM_CLOCK if clock is None else _CLOCK.check("clock", clock)
        # Reentrant, because the garbage collector can close a suspended generator or coroutine,
        # which returns its permit, on a thread that already holds the lock.
        self.lock = RLock()
        self.subscriptions: tuple[Subscription, ...] = ()
        # Whether anyone listens to routine events. The hot path reads only this.
        self.has_routine_listeners = False
        # Created on demand, because an empty deque takes 600 bytes.
        self._queued_events: deque[tuple[Event, Context]] | None = None
        self._is_delivering = False
        self._title: Title | None = None
        register_after_fork(self)

    @overload
    def subscribe(self, listener: Callable[[Event], object], /) -> Unsubscribe: ...
    @overload
    def subscribe(self, listener: Callable[[E], object], /, *types: type[E]) -> Unsubscribe: ...
    def subscribe(self, listener: Listener, /, *types: type[Event]) -> Unsubscribe:
        """Call `listener(event)` for events of these types, or for all events if none is given.

        Returns a function that unsubscribes. A listener runs on the thread where the event
        happened, except that changes of state are delivered in order, by one thread at a time. An
        error from a listener is logged, and does not reach the call.
        """
        _LISTENER.check("listener", listener)
        for each in types:
            if not (isinstance(each, type) and issubclass(each, Event)):
                raise ConfigError(f"{each!r} is not an event class from seawall.events")
        entry = (listener, types or (Event,))

        def unsubscribe() -> None:
            with self.lock:
                self._set_subscriptions(
                    tuple(each for each in self.subscriptions if each is not entry)
                )

        with self.lock:
            self._set_subscriptions((*self.subscriptions, entry))
        return unsubscribe

    def inherit(
        self, old: Sequence[Subscription], new: Sequence[Subscription], *, is_built: bool = True
    ) -> None:
        """Follow a registry's subscriptions, which have changed from `old` to `new`.

        They are compared by identity, because one listener may be subscribed twice. A constructor
        passes `is_built=False`.
        """
        ended = {*map(id, old)} - {*map(id, new)}
        # A constructor on another thread may not have set what `refresh_fast_path` reads.
        with self.lock, suppress(AttributeError):
            entries = {id(it): it for it in (*self.subscriptions, *new) if id(it) not in ended}
            if ended or len(entries) > len(self.subscriptions):
                self._set_subscriptions(tuple(entries.values()), refresh=is_built)

    @property
    def _label(self) -> str:
        return self.kind.replace("_", " ")

    @property
    def title(self) -> str:
        """The name that messages use for this object, such as `circuit breaker 'stock'`."""
        if self._title is None:  # Each rejection has it in its message.
            self._title = self._new_title()
        return self._title

    def _new_title(self) -> Title:
        title = Title(f"{self._label} {self.name!r}")
        title.fields = self.log_fields
        return title

    @property
    def log_fields(self) -> dict[str, object]:
        """The fields of a log record that names this object by its `title`."""
        return {self.kind: self.name}

    def _set_subscriptions(
        self, entries: tuple[Subscription, ...], *, refresh: bool = True
    ) -> None:
        self.subscriptions = entries
        self.has_routine_listeners = any(
            _includes_routine_events(each) for _, types in entries for each in types
        )
        if refresh:
            self.refresh_fast_path()

    def refresh_fast_path(self) -> None:
        """Recompute whatever the hot path caches. Runs under the lock."""

    def emit(self, event_type: type[Event], *fields: Any) -> None:
        """Publish `event_type(name, time, *fields)`. Never call this under the lock.

        The event is built only if it has a listener.
        """
        for _, types in self.subscriptions:
            if issubclass(event_type, types):
                self.publish(event_type(self.name, self.clock.wall() / SECOND, *fields))
                return

    def queue_event(self, event_type: type[Event], *fields: Any) -> None:
        """Queue a change of state for `deliver_events`. Call it under the lock."""
        event = event_type(self.name, self.clock.wall() / SECOND, *fields)
        if self._queued_events is None:
            self._queued_events = deque(maxlen=self.max_queued_events)
        self._queued_events.append((event, copy_context()))

    @property
    def has_queued_events(self) -> bool:
        """Whether an event is queued or is being delivered."""
        return self._queued_events is not None

    def deliver_events(self) -> None:
        """Publish the queued events, unless a thread is doing so. Never call under the lock."""
        if (queued := self._queued_events) is None:
            return
        if len(queued) == self.max_queued_events and _LOG_THROTTLE.admit(self.title) is not None:
            log.error("a listener of %s hangs or is slow, so events are dropped", self.title)
        with self.lock:
            if self._is_delivering:
                return
            self._is_delivering = True
        while not self._publish_queued():
            try:
                start_thread("seawall-events", self._publish_rest)
            except RuntimeError:  # The process is out of threads, so the caller continues.
                continue
            return

    def _publish_rest(self) -> None:
        while not self._publish_queued():
            pass

    def _publish_queued(self) -> bool:
        """Publish a batch of events. Returns true if the queue is empty and delivery has ended."""
        try:
            for _ in range(self.max_deliveries_per_caller):
                with self.lock:
                    if not self._queued_events:
                        self._queued_events, self._is_delivering = None, False
                        return True
                    event, context = self._queued_events.popleft()
                context.run(self.publish, event)
        except BaseException:
            self._is_delivering = False
            raise
        return False

    def publish(self, event: Event) -> None:
        """Call the listeners of an event that is already built. Never call under the lock."""
        for listener, types in self.subscriptions:
            if isinstance(event, types):
                try:
                    listener(event)
                except Exception as error:
                    names = self.title, type(event).__name__
                    message = "a listener of %s failed on %s"
                    log_failure(error, message, *names, throttle=_LOG_THROTTLE)

    def after_fork(self) -> None:
        """Reset locks and threads in a forked child. An override must call this one too."""
        self.lock = RLock()
        # The parent delivers what it had queued.
        self._queued_events, self._is_delivering = None, False


def event_classes(module: ModuleType) -> list[type[Event]]:
    """Return the public event classes that `module` defines."""
    public = (value for name, value in vars(module).items() if not name.startswith("_"))
    classes = (each for each in public if isinstance(each, type) and issubclass(each, Event))
    return [each for each in classes if each.__module__ == module.__name__]


def _includes_routine_events(event_type: type[Event]) -> bool:
    return event_type.routine or any(map(_includes_routine_events, event_type.__subclasses__()))
