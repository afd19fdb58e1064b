"""`Route`, which declares an endpoint, and `ActuatorContext`, which every handler receives.

`app.py` builds one context for each actuator, and collects the routes of the other modules.
`visibility.py` explains a route's `view`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

from seawall.config import Registry
from seawall.core.durations import SECOND
from seawall.core.threads.pool import BoundedThreadPool
from seawall.core.waits import Steps
from seawall.health import Health
from seawall.stores import Store
from seawall.stores.calls import StoreCall
from seawall.telemetry.snapshots import Observer
from seawall.telemetry.store_stats import StoreStats
from seawall.web.actuator.access import Access
from seawall.web.actuator.history import EventHistory
from seawall.web.actuator.messages import EventSource, HTTPError
from seawall.web.actuator.shared_read import SharedRead
from seawall.web.actuator.visibility import View

T = TypeVar("T")

_TIMEOUT = 30 * SECOND


class Route(NamedTuple):
    """An endpoint. `pattern` is a regular expression for its path.

    `handler(context, request, **groups)` returns JSON, an `EventSource` or a `Response`. A plain
    function may block, so it runs off the event loop. A generator function is run as `Steps`.

    `view` selects what a read-only caller sees. Without a view, that caller gets a 403. A
    `Response` is already encoded and cannot be filtered, so its view must be `unfiltered`.

    A route with `is_public` needs no credentials. Its handler decides what to show without them.
    A route with `keeps_slashes` ends in a name, so slashes at the end of the path are part of it.
    """

    method: str
    pattern: str
    handler: Callable[..., Any]
    view: View | None = None
    is_public: bool = False
    keeps_slashes: bool = False


@dataclass(frozen=True)
class ActuatorContext:
    """The objects that one actuator's handlers share."""

    registry: Registry
    health: Health
    store: Store | None
    tags: Mapping[str, str]
    observer: Observer
    history: EventHistory
    indicators: SharedRead[dict[str, Any]]
    stats: SharedRead[StoreStats] | None
    #: What the dashboard shows of the store.
    store_data: SharedRead[Any]
    #: Logs and publishes what an operator did: `announce(action, target, by, reason)`.
    announce: Callable[[str, str, str, str], None]
    access: Access
    open_streams: WeakSet[EventSource] = field(default_factory=WeakSet)
    # The actuator has its own threads, because it is needed most when the application's are all
    # busy.
    _threads: BoundedThreadPool = field(default_factory=BoundedThreadPool)

    def run_blocking(self, work: Callable[[], T]) -> Steps[T]:
        """Call `work`, on another thread if this is an event loop. There, a timeout gives a 504."""

        def timeout_error(_: int) -> HTTPError:
            return HTTPError(504, "the request timed out; an action may still take effect")

        result: T = yield StoreCall(self._threads, work, _TIMEOUT, timeout_error, None)
        return result
