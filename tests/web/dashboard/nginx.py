"""nginx as a TLS proxy that serves an actuator under a path prefix, and signs its users in."""

import socket
from contextlib import suppress

import trustme

from tests.support.servers import PASSWORD, Server
from tests.support.tools import tool

# The `location` is the one in docs/operations/dashboard.md.
_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate tls.pem;
        ssl_certificate_key tls.pem;
        location /ops/shop/ {{
            auth_basic operators;
            auth_basic_user_file users;
            proxy_pass {upstream}/actuator/;
            proxy_set_header Host $http_host;
            proxy_set_header X-Forwarded-User $remote_user;
        }}
    }}
}}
"""


class Nginx(Server):
    """Passes `url` on to the actuator of the server at `upstream`, for these `users`."""

    def __init__(self, upstream, users):
        super().__init__()
        self._program, self._upstream, self._users = tool("nginx"), upstream, users
        self.url = f"https://127.0.0.1:{self.port}/ops/shop"

    def signed_in(self, user):
        """Return the options for a browser in which `user` answers nginx's prompt."""
        credentials = {"username": user, "password": PASSWORD}
        return {"http_credentials": credentials, "ignore_https_errors": True}

    def _prepare(self):
        certificate = trustme.CA().issue_cert("127.0.0.1")
        certificate.private_key_and_cert_chain_pem.write_to_path(self.folder / "tls.pem")
        users = "".join(f"{user}:{{PLAIN}}{PASSWORD}\n" for user in self._users)
        (self.folder / "users").write_text(users)
        config = _CONFIG.format(port=self.port, upstream=self._upstream)
        (self.folder / "nginx.conf").write_text(config)

    def _command(self):
        return [self._program, "-p", str(self.folder), "-c", "nginx.conf", "-e", "stderr"]

    def _answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 5):
            return True
