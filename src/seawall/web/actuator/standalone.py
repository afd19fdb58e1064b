"""`ActuatorServer`: an HTTP server for a process that has none, such as a queue worker.

`Actuator.serve` returns one. It runs uvicorn on a thread.
"""

import errno
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from seawall.core.errors import ConfigError
from seawall.core.extras import needs_extra
from seawall.core.fork import register_after_fork
from seawall.core.log import log
from seawall.core.settings import Integer
from seawall.core.threads.start import start_thread
from seawall.telemetry.multiprocess import in_server_process


class ActuatorServer:
    """Serves an actuator at `url`, from a background thread, until it is closed.

    All processes of one server ask for the same port. One gets it, and responds for all of them.
    The others stand by, and try once a second to take the port over.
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
            if error.errno != errno.EADDRINUSE or not in_server_process():
                raise ConfigError(
                    f"cannot listen on port {port} of {host}: {error.strerror}"
                ) from None
            log.info("port %d is in use, so this process's actuator waits until it is free", port)
        self.url = f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"
        # Leave the application's logging as it is. Even `access_log=False` would change it.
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
        self._stopped = threading.Event()
        self._thread = start_thread("seawall-actuator", self._serve)
        register_after_fork(self)

    @property
    def stands_by(self) -> bool:
        """Whether another process has the port."""
        return self._socket is None

    def wait(self) -> None:
        """Block until the server is closed."""
        # Python notices a Ctrl+C that comes just before a wait only when that wait ends, so each
        # is short. It is not `join` or `Event.wait`, whose locks Ctrl+C can leave in a wrong state.
        while not self._stopped.is_set():
            time.sleep(0.2)

    def close(self) -> None:
        """Stop serving, and free the port."""
        self._server.should_exit = True
        self._closed.set()
        self._thread.join()
        self._close_socket()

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
        try:
            if self._socket is not None:
                self._server.run([self._socket])
        finally:
            self._stopped.set()

    def _close_socket(self) -> None:
        """Close this process's copy of the listening socket."""
        if self._socket is not None:
            self._socket.close()

    # A child that kept the socket would hold the port after its parent exits, and probes would
    # hang.
    after_fork = _close_socket
