"""Reports to the policies when a download from AWS has been read, has broken, or is closed."""

import functools
from collections.abc import Callable
from typing import Any

from seawall.clients.sdk.open_results import Hold
from seawall.core import classify


def watch_body(body: Any, hold: Hold) -> None:
    """End `hold` when the `StreamingBody` ends. The body keeps its class's other behaviour."""
    body.__class__, body._seawall_hold = _watched_class(body.__class__), hold


@functools.cache
def _watched_class(base: Any) -> type:
    def reading(method: Callable[..., Any], is_last: Callable[..., bool]) -> Callable[..., Any]:
        @functools.wraps(method)
        def read(self: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                result = method(self, *args, **kwargs)
            except Exception as error:
                # A bad argument is not the service's failure, and the body can still be read.
                if not isinstance(error, TypeError | ValueError):
                    self._seawall_hold.end(error)
                raise
            if is_last(result, *args, **kwargs) or self._amount_read == _length_of(self):
                self._seawall_hold.end()
            return result

        return read

    def close(self: Any) -> None:
        try:
            base.close(self)
        finally:
            self._seawall_hold.end()

    def exit_block(self: Any, kind: object, error: BaseException | None, traceback: object) -> Any:
        # A `with` block reads from urllib3's response, so a failed read shows only here.
        is_failure = error is not None and classify.is_network_error(error)
        try:
            return base.__exit__(self, kind, error, traceback)
        finally:
            self._seawall_hold.end(error if is_failure else None)

    members = {
        "read": reading(base.read, lambda data, amt=None: amt is None or (amt > 0 and not data)),
        "readinto": reading(base.readinto, lambda count, b: not count and len(b) > 0),
        "readlines": reading(base.readlines, lambda lines: True),
        "close": close,
        "__exit__": exit_block,
        "__module__": base.__module__,
    }
    return type(base)(base.__name__, (base,), members)  # type: ignore[no-any-return]


def _length_of(body: Any) -> int | None:
    return None if body._content_length is None else int(body._content_length)
