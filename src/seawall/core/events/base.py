"""What every event has, and how listeners receive one."""

from collections.abc import Callable
from dataclasses import dataclass
from threading import RLock
from typing import Any, ClassVar, TypeAlias, TypeVar, overload

from seawall.core.clock import SYSTEM_CLOCK, Clock
from seawall.core.durations import SECOND
from seawall.core.errors import ConfigError
from seawall.core.forking import renew_after_fork
from seawall.core.log import log
from seawall.core.settings import Function, Instance


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened to the object named `policy`, at `time` seconds since the epoch.

    `kind` is the kind of object and `type` is Resilience4j's name for the event, or one like it.
    """

    kind: ClassVar[str]
    type: ClassVar[str]
    # True for events that an ordinary successful call emits. Listening to them has a cost.
    routine: ClassVar[bool] = False

    policy: str
    time: float


E = TypeVar("E", bound=Event)
Listener: TypeAlias = Callable[[Any], object]
Unsubscribe: TypeAlias = Callable[[], None]

_LISTENER = Function("event")
_CLOCK = Instance(Clock)


class Emitter:
    """A named object with a clock, a lock and listeners."""

    __slots__ = ("__weakref__", "_lock", "_observed", "_subscriptions", "clock", "name")

    kind: ClassVar[str]

    def __init__(self, name: str, clock: Clock | None = None) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"the name of a {self._label} must be non-empty text, not {name!r}")
        self.name = name
        self.clock: Clock = SYSTEM_CLOCK if clock is None else _CLOCK.check("clock", clock)
        # Reentrant, because the garbage collector can close a suspended generator or coroutine,
        # which returns its permit, on a thread that already holds the lock.
        self._lock = RLock()
        self._subscriptions: tuple[tuple[Listener, tuple[type[Event], ...]], ...] = ()
        # Whether anyone listens to routine events. The hot path reads only this.
        self._observed = False
        renew_after_fork(self)

    @overload
    def subscribe(self, listener: Callable[[Event], object], /) -> Unsubscribe: ...
    @overload
    def subscribe(self, listener: Callable[[E], object], /, *types: type[E]) -> Unsubscribe: ...
    def subscribe(self, listener: Listener, /, *types: type[Event]) -> Unsubscribe:
        """Call `listener(event)` for events of these types, or of all. Returns the unsubscriber.

        Listeners run on the thread where the event happened. One that raises is logged.
        """
        _LISTENER.check("listener", listener)
        for each in types:
            if not (isinstance(each, type) and issubclass(each, Event)):
                raise ConfigError(f"{each!r} is not an event class from seawall.events")
        entry = (listener, types or (Event,))

        def unsubscribe() -> None:
            with self._lock:
                self._listen(tuple(each for each in self._subscriptions if each is not entry))

        with self._lock:
            self._listen((*self._subscriptions, entry))
        return unsubscribe

    @property
    def _label(self) -> str:
        return self.kind.replace("_", " ")

    @property
    def _title(self) -> str:
        """How messages refer to this object: circuit breaker 'stock'."""
        return f"{self._label} {self.name!r}"

    def _listen(self, entries: tuple[tuple[Listener, tuple[type[Event], ...]], ...]) -> None:
        self._subscriptions = entries
        self._observed = any(_covers_routine(each) for _, types in entries for each in types)
        self._refresh()

    def _refresh(self) -> None:
        """Recompute whatever the hot path caches. Runs under the lock."""

    def _emit(self, event_type: type[Event], *fields: Any) -> None:
        """Publish an event, building it only if it has a listener. Never call under the lock."""
        event = None
        for listener, types in self._subscriptions:
            if issubclass(event_type, types):
                event = event or event_type(self.name, self.clock.wall() / SECOND, *fields)
                try:
                    listener(event)
                except Exception:
                    log.exception("a listener of %s failed on %s", self._title, event_type.__name__)

    def _after_fork(self) -> None:
        self._lock = RLock()


def _covers_routine(event_type: type[Event]) -> bool:
    return event_type.routine or any(map(_covers_routine, event_type.__subclasses__()))
