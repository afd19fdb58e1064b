"""The interface between `Exchange` and the adapter of each HTTP client."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any


class OutgoingRequest(ABC):
    """One request to one server, in a client's own types. A redirect is another request.

    For an async client, `send`, `load` and `close` return awaitables.
    """

    __slots__ = ()

    # The client's own request object, which has `method` and `headers`.
    request: Any
    # Whether the caller has asked to read the response's body itself.
    streams: bool

    @abstractmethod
    def address(self) -> tuple[str, str, int | None]:
        """The scheme, the host in ASCII, and the port if the URL has one."""

    @abstractmethod
    def body_is_in_memory(self) -> bool:
        """Whether the body can be sent again. True if there is no body."""

    @abstractmethod
    def send(self, seconds: float | None) -> Any:
        """Send the request and return the response. No socket may wait longer than `seconds`."""

    def load(self, response: Any) -> Any:
        """Read the whole body into the response. Not called if the caller `streams`."""
        raise NotImplementedError

    @abstractmethod
    def close(self, response: Any) -> Any:
        """Close the response, which frees its connection."""

    def status(self, response: Any) -> int:
        return int(response.status_code)

    def is_out_of_time(self, error: Exception) -> bool:
        """Whether `error` says that the client's own limit for all attempts has passed."""
        return False

    @abstractmethod
    def adopt(self, answer: Any) -> bool:
        """Make `answer` the response to this request. False if it is not a response object."""


def unguarded(client: Any, method: str) -> Callable[..., Any]:
    """Return the client's original method, before an adapter replaces it.

    It is looked up at each call, because mocking and tracing libraries patch it at any time.
    """
    own: Callable[..., Any] | None = vars(client).get(method)
    return own or (lambda *args, **options: getattr(type(client), method)(client, *args, **options))


def shorter(timeout: float | None, seconds: float) -> float:
    """The smaller of a client's timeout and `seconds`. A timeout of `None` is no limit."""
    return seconds if timeout is None else min(timeout, seconds)
