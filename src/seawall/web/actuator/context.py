"""What the endpoints work with, and how they are declared."""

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
from seawall.web.actuator.messages import EventSource, HTTPError, Request
from seawall.web.actuator.shared_read import SharedRead
from seawall.web.actuator.visibility import View

T = TypeVar("T")

_TIMEOUT = 30 * SECOND


class Route(NamedTuple):
    """An endpoint.

    `handler(context, request, **groups)` returns JSON, `EventSource` or a `Response`.

    A plain function may block, so it runs off the event loop. A generator is `Steps`. An `open`
    route is reached without credentials, and decides for itself what to show then.

    `view` selects what a caller who may only read is shown. Without one, that caller is refused.
    A `Response` is bytes and cannot be filtered, so its view must be `unfiltered`.
    """

    method: str
    pattern: str
    handler: Callable[..., Any]
    view: View | None = None
    open: bool = False


@dataclass(frozen=True)
class ActuatorContext:
    registry: Registry
    health: Health
    store: Store | None
    tags: Mapping[str, str]
    observer: Observer
    history: EventHistory
    indicators: SharedRead[dict[str, Any]]
    contents: SharedRead[StoreStats] | None
    #: What the dashboard shows of the store.
    panels: SharedRead[dict[str, Any]]
    #: Logs and publishes what an operator did: `audit(action, target, by, reason)`.
    audit: Callable[[str, str, str, str], None]
    access: Access
    open_streams: WeakSet[EventSource] = field(default_factory=WeakSet)
    # The actuator's own, since it is needed most when the application's threads are all taken.
    _threads: BoundedThreadPool = field(default_factory=BoundedThreadPool)

    def off_the_loop(self, work: Callable[[], T]) -> Steps[T]:
        def late(_: int) -> HTTPError:
            return HTTPError(504, "no answer in time; an action may still take effect")

        result: T = yield StoreCall(self._threads, work, _TIMEOUT, late, None)
        return result


def actor(request: Request) -> str:
    """Who acts. A name in the body is only a claim, so it stands beside the credential's."""
    claimed = request.text("by")
    return f"{claimed} ({request.who})" if claimed else str(request.who)
