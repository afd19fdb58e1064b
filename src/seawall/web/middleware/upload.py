"""The body of a WSGI request, watched for a client that is slow or hangs up."""

from collections.abc import Callable, Iterator
from threading import Lock
from typing import Any
from wsgiref.types import WSGIEnvironment

from seawall.web.middleware.permits import RequestPermits


class RequestAborted(BrokenPipeError):
    """The request has timed out, or the server has closed the response."""


class Upload:
    """Takes the place of `wsgi.input`."""

    def __init__(self, environ: WSGIEnvironment, permits: RequestPermits) -> None:
        self._stream, self._permits = environ["wsgi.input"], permits
        declared = str(environ.get("CONTENT_LENGTH") or "")
        self._missing = int(declared) if declared.isdecimal() and len(declared) < 20 else 0
        self._reading = Lock()
        self._withdrawn = self._has_raised = False

    def withdraw(self) -> None:
        """Refuse all further reads.

        After a timeout the server reads its next request from the same connection, and an
        abandoned application must not read along.
        """
        self._withdrawn = True
        with self._reading:  # A read that has begun cannot be interrupted, only waited for.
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
        # Such as `seek`. Frameworks fall back to `read` when the other ways to read are missing.
        if name.startswith(("read", "_")):
            raise AttributeError(name)
        return getattr(self._stream, name)

    def _read(self, read: Callable[..., bytes], size: tuple[int, ...]) -> bytes:
        with self._reading:
            self._check_wanted()
            try:
                with self._permits:
                    data = read(*size)
            except Exception:
                # A reset, or the server's own error for a chunked body that is cut or malformed.
                self._permits.upload_failed = self._has_raised = True
                raise
            # The client will be told that its request never arrived, so it must not be served.
            self._check_wanted()
            return data

    def _check_wanted(self) -> None:
        if self._withdrawn or self._permits.upload_timed_out:
            raise RequestAborted("the request has timed out")

    def _count(self, data: bytes, *, is_short: bool) -> None:
        """After a clean close, servers return less than was declared and raise nothing."""
        self._missing -= len(data)
        # Some servers return what has arrived so far, so more data takes the verdict back.
        if (data or is_short) and not self._has_raised:
            self._permits.upload_failed = is_short and self._missing > 0


def _is_under(length: int, size: int | None = None) -> bool:
    return size is None or size < 0 or length < size
