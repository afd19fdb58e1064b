"""A TCP relay on loopback that stands in for a network, in tests and benchmarks.

    with Relay(postgres.port, rtt=0.002) as relay:
        store = seawall.connect(relay.url(postgres.url))
        before = relay.counts()
        store.ping()
        assert relay.counts().round_trips - before.round_trips == 1

It runs in a process of its own, so its timing does not depend on the caller's GIL. A method has
taken effect when it returns. Nothing here needs pytest.
"""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path
from threading import Lock
from typing import NamedTuple

#: Matches PostgreSQL's reply to a statement that changed a row.
WROTE = r"(INSERT 0|UPDATE|DELETE) [1-9]\d*\x00"


class Counts(NamedTuple):
    """Totals since the relay started."""

    #: Times that a client spoke first, or spoke again after a reply. Handshakes count.
    round_trips: int
    #: Connections that were accepted, that clients hold now, and that they ever held at once.
    opened: int
    open: int
    peak: int
    #: Bytes from clients, and from the server.
    sent: int
    received: int
    #: Replies dropped by `cut_replies`.
    cuts: int


class Relay:
    """Relays `self.port` to the port `target`, both on 127.0.0.1. See `shape` for the keywords."""

    def __init__(self, target, *, rtt=0.0, bandwidth=None):
        self.target = target
        self._lock = Lock()
        with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
            self.port = listener.getsockname()[1]
            script = Path(__file__).with_name("relay_process.py")
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", script, str(listener.fileno()), str(target)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                # Linux shares the CPU between sessions, so a busy caller does not starve it.
                start_new_session=True,
            )
        self.shape(rtt=rtt, bandwidth=bandwidth)

    def url(self, url):
        """`url`, which names the target's port, with the relay's port in its place."""
        relayed, found = re.subn(rf"(127\.0\.0\.1):{self.target}\b", rf"\1:{self.port}", url)
        assert found, "the URL does not name the relay's target"
        return relayed

    def shape(self, *, rtt=0.0, bandwidth=None):
        """Add `rtt` seconds to each round trip, and limit each direction to `bandwidth` bytes a
        second, which all connections share."""
        self._ask("shape", rtt, bandwidth)

    def black_hole(self):
        """Deliver nothing, not even a close, until `heal`. New connections get no answer."""
        self._ask("black_hole")

    def heal(self):
        """End `black_hole` and `cut_replies`. What was held back arrives late, as with TCP."""
        self._ask("heal")

    def strand(self):
        """Silence the open connections for good, as a NAT that forgets them does. Neither end is
        told. New connections work."""
        self._ask("strand")

    def disconnect(self):
        """Close every connection, at both ends."""
        self._ask("disconnect")

    def cut_replies(self, pattern=WROTE, *, times=1, chance=1.0, seed=0):
        """Drop replies that match `pattern`, each with `chance`, up to `times` (`None`: any).

        The client's connection is closed once the server has finished all that it was sent, so a
        statement outside an explicit transaction has been committed.
        """
        self._ask("cut_replies", pattern, times, chance, seed)

    def retarget(self, port):
        """Send new connections to another port, as a failover behind one address does."""
        self._ask("retarget", port)

    def counts(self):
        return Counts(**self._ask("report"))

    def close(self):
        self.process.kill()
        self.process.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _ask(self, *command):
        with self._lock:
            self.process.stdin.write(json.dumps(command).encode() + b"\n")
            self.process.stdin.flush()
            return json.loads(self.process.stdout.readline())
