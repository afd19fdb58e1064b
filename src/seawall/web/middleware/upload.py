"""Wraps the body of a WSGI request, to detect a client that is slow or disconnects.

The WSGI middleware gives the application an `Upload` in place of `wsgi.input`. A slow or broken
upload is the client's fault, and must not open the service's circuit breaker.
"""

from collections.abc import Callable, Iterator
from threading import Lock
from typing import Any
from wsgiref.types import WSGIEnvironment

from seawall.web.middleware.permits import RequestPermits


class RequestAborted(BrokenPipeError):
    """The request has timed out, or the server has closed the response."""


class Upload:
    """Replaces `wsgi.input`, and reports waits and failed uploads to the request's permits."""

    def __init__(self, environ: WSGIEnvironment, permits: RequestPermits) -> None:
        self._stream, self._permits = environ["wsgi.input"], permits
        declared = str(environ.get("CONTENT_LENGTH") or "")
        self._bytes_left = int(declared) if declared.isdecimal() and len(declared) < 20 else 0
        self._read_lock = Lock()
        self._is_revoked = self._has_raised = False

    def revoke(self) -> None:
        """Make all further reads raise `RequestAborted`.

        After a timeout, the server reads its next request from the same connection. An abandoned
        application must not take those bytes.
        """
        self._is_revoked = True
        with self._read_lock:  # Wait for a read in progress, which cannot be interrupted.
            pass

    def read(self, *size: int) -> bytes:
        data = self._read(self._stream.read, size)
        self._count(data, is_short=_is_under(len(data), *size))
        return data

    def readline(self, *size: int) -> bytes:
        data = self._read(self._stream.readline, size)
        self._count(data, is_short=not data.endswith(b"\n") and _is_under(len(data), *size))
        return data

    def readlines(self, hint: int = -1) -> list[bytes]:
        return list(self)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.readline, b"")

    def __getattr__(self, name: str) -> Any:
        # Pass on methods such as `seek`. Hide the other ways to read, so that frameworks use
        # `read`.
        if name.startswith(("read", "_")):
            raise AttributeError(name)
        return getattr(self._stream, name)

    def _read(self, read: Callable[..., bytes], size: tuple[int, ...]) -> bytes:
        with self._read_lock:
            self._raise_if_aborted()
            try:
                with self._permits:
                    data = read(*size)
            except Exception:
                # A reset, or the server's own error for a chunked body that is cut or malformed.
                self._permits.upload_failed = self._has_raised = True
                raise
            # The client gets a 408, which says that its request did not arrive. So the application
            # must not process it.
            self._raise_if_aborted()
            return data

    def _raise_if_aborted(self) -> None:
        if self._is_revoked or self._permits.upload_timed_out:
            raise RequestAborted("the request has timed out")

    def _count(self, data: bytes, *, is_short: bool) -> None:
        """Detect a short body. After a clean close, servers return less and do not raise."""
        self._bytes_left -= len(data)
        # Some servers return only what has arrived so far, so later data clears the failure.
        if (data or is_short) and not self._has_raised:
            self._permits.upload_failed = is_short and self._bytes_left > 0


def _is_under(length: int, size: int | None = None) -> bool:
    return size is None or size < 0 or length < size
