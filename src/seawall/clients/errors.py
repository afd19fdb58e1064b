"""The errors of a protected client."""

from typing import Any

from seawall.core.errors import PermanentError, SeawallError


class BadStatus(SeawallError):
    """A server answered with a transient status: 408, 425, 429 or 5xx.

    Policies, listeners and fallbacks see this error; the caller gets the `response` itself.
    `retry_after` is the number of seconds that the server asked for, or `None`.
    """

    def __init__(
        self,
        message: str = "",
        *,
        status_code: int = 500,
        response: Any = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.response = response
        self.retry_after = retry_after

    def __reduce__(self) -> tuple[Any, ...]:
        # A response may hold a socket, and its request holds credentials.
        return type(self), self.args, {**vars(self), "response": None}


class NotRepeatable(PermanentError):
    """A policy tried to repeat a request that may have been carried out already."""
