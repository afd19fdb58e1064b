"""A server of its own, for a process that has none."""

import socket
import threading
from collections.abc import Callable
from typing import Any, Self

from seawall.core.errors import ConfigError
from seawall.core.extras import needs_extra
from seawall.core.forking import renew_after_fork
from seawall.core.settings import Whole


class ActuatorServer:
    """Serves an actuator from a background thread, at `url`, until it is closed."""

    def __init__(self, app: Callable[..., Any], host: str, port: int) -> None:
        with needs_extra("web", "a standalone actuator"):
            import uvicorn

        Whole(0, 65535).check("port", port)
        is_v6 = ":" in host
        try:
            self._socket = socket.create_server(
                (host, port), family=socket.AF_INET6 if is_v6 else socket.AF_INET, backlog=2048
            )
        except OSError as error:
            raise ConfigError(f"cannot listen on port {port} of {host}: {error.strerror}") from None
        #: The port in use, which the system chose if 0 was asked for.
        self.port: int = self._socket.getsockname()[1]
        self.url = f"http://[{host}]:{self.port}" if is_v6 else f"http://{host}:{self.port}"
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
        self._thread = threading.Thread(
            target=self._server.run, args=([self._socket],), name="seawall-actuator", daemon=True
        )
        self._thread.start()
        renew_after_fork(self)

    def wait(self) -> None:
        """Block until the server is closed."""
        self._thread.join()

    def close(self) -> None:
        """Stop serving, and free the port."""
        self._server.should_exit = True
        self._thread.join()
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _after_fork(self) -> None:
        # A child that kept it would hold the port, and leave probes hanging, after its parent.
        self._socket.close()
