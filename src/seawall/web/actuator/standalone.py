"""A server of its own, for a process that has none."""

import errno
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from seawall.core.errors import ConfigError
from seawall.core.extras import needs_extra
from seawall.core.fork import register_after_fork
from seawall.core.log import log
from seawall.core.settings import Integer
from seawall.core.threads.start import start_thread
from seawall.telemetry.multiprocess import in_worker


class ActuatorServer:
    """Serves an actuator from a background thread, at `url`, until it is closed.

    The workers of one server all ask for the same port. One process gets it and answers for all,
    and the others stand by to take it over.
    """

    def __init__(self, app: Callable[..., Any], host: str, port: int) -> None:
        with needs_extra("web", "a standalone actuator"):
            import uvicorn

        Integer(0, 65535).check("port", port)
        self._host, self._closed = host, threading.Event()
        self._socket: socket.socket | None = None
        #: The port in use, which the system chose if 0 was asked for.
        self.port = port
        try:
            self._listen()
        except OSError as error:
            if error.errno != errno.EADDRINUSE or not in_worker():
                raise ConfigError(
                    f"cannot listen on port {port} of {host}: {error.strerror}"
                ) from None
            log.info("port %d is taken, so this worker's actuator stands by", port)
        self.url = f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"
        # Logging is left as the application set it up. Even `access_log=False` would change it.
        config = uvicorn.Config(
            app,
            log_config=None,
            interface="asgi3",
            loop="asyncio",
            workers=1,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)
        self._thread = start_thread("seawall-actuator", self._serve)
        register_after_fork(self)

    @property
    def stands_by(self) -> bool:
        """Whether another process has the port."""
        return self._socket is None

    def wait(self) -> None:
        """Block until the server is closed."""
        self._thread.join()

    def close(self) -> None:
        """Stop serving, and free the port."""
        self._server.should_exit = True
        self._closed.set()
        self._thread.join()
        self._free_the_port()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _listen(self) -> None:
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        self._socket = socket.create_server((self._host, self.port), family=family, backlog=2048)
        self.port = self._socket.getsockname()[1]

    def _serve(self) -> None:
        while self._socket is None and not self._closed.wait(1):
            with suppress(OSError):
                self._listen()
        if self._socket is not None:
            self._server.run([self._socket])

    def _free_the_port(self) -> None:
        """Close this process's copy of the listening socket."""
        if self._socket is not None:
            self._socket.close()

    # A child that kept it would hold the port, and leave probes hanging, after its parent.
    after_fork = _free_the_port
