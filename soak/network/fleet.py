"""The servers, the processes and the relays between them."""

import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psycopg

import seawall
from soak.network.invariants import Disturbance, Stop
from soak.network.node import MAX_PAUSE, build
from tests.support.relay import Relay
from tests.support.servers import PASSWORD, Postgres, Standby, until

ROOT = Path(__file__).parents[2]
BASE_RTT = 0.002
# What docs/distributed/stores.md allows a process, with the default pool of 8 and one election.
MAX_CONNECTIONS = {"producer": 8 + 3, "worker": 8 + 3 + 3}
_SESSIONS = "SELECT usename, pid FROM pg_stat_activity WHERE backend_type = 'client backend'"


class Node:
    """A process, with a relay and a database role of its own."""

    def __init__(self, fleet, role, number):
        self.role, self.name, self._fleet = role, f"{role}_{number}", fleet
        self.ledger, self.log = (fleet.folder / f"{self.name}.{end}" for end in ("jsonl", "log"))
        self.ledger.touch()
        fleet.primary.sql(f"CREATE ROLE {self.name} LOGIN PASSWORD '{PASSWORD}' IN ROLE app")
        self.relay = fleet.stack.enter_context(Relay(fleet.primary.port, rtt=BASE_RTT))
        url = self.relay.url(fleet.primary.url).replace("//seawall:", f"//{self.name}:")
        self._env = {**os.environ, "SEAWALL_STORE": url, "SEAWALL_POOL_SIZE": "8"}
        self.start()
        fleet.stack.callback(self.kill)

    def start(self):
        pace = self._fleet.pace
        arguments = map(str, (self.role, self.ledger, pace.lease, pace.grace))
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "soak.network.node", *arguments],
                cwd=ROOT,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def await_work(self, since=0):
        """Wait until the process has been acknowledged something, or has started something."""

        def has_worked():
            self.require_running()
            entries = (each for each in self.entries() if each["event"] in ("job", "started"))
            return any(each["pid"] == self.process.pid and each["time"] > since for each in entries)

        until(has_worked, pause=0.1)

    def require_running(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.name} ended by itself:\n{self.log.read_text()[-2000:]}")

    def stop(self):
        self.require_running()
        began = time.time()
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(self._fleet.pace.grace + 30)
        self.kill()
        return Stop(self.name, self.process.pid, began, time.time(), self.process.returncode)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def entries(self):
        return [json.loads(line) for line in self.ledger.read_text().split("\n")[:-1]]


class Fleet:
    """A primary with a synchronous standby, one producer and two workers."""

    def __init__(self, folder, pace):
        self.folder, self.pace, self.stack = folder, pace, ExitStack()
        self.disturbances, self.stops = [], []
        #: The time, and each node's number of sessions on the server.
        self.samples = []
        #: Sessions that their client can no longer reach, and so cannot end.
        self.stranded = set()
        self.standby = None

    def __enter__(self):
        with ExitStack() as on_error:
            on_error.push(self.stack)
            self.primary = self.stack.enter_context(Postgres(fsync="off"))
            self.primary.sql("""CREATE ROLE app; GRANT ALL ON SCHEMA public TO app;
                ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO app""")
            self._create_tables()
            self.producer = Node(self, "producer", 1)
            self.workers = [Node(self, "worker", n) for n in (1, 2)]
            self.nodes = [self.producer, *self.workers]
            self.require_standby()
            self._start_sampling()
            on_error.pop_all()
        return self

    def __exit__(self, *_):
        self.stack.close()

    def require_standby(self):
        if self.standby is None:
            self.replication = self.stack.enter_context(Relay(self.primary.port))
            url = self.replication.url(self.primary.url)
            self.standby = self.stack.enter_context(Standby(self.primary, url, synchronous=True))

    def sessions(self, node):
        return {pid for name, pid in self.primary.sql(_SESSIONS) if name == node.name}

    def cut_off(self, since, node=None):
        """Note that `node`, or everyone, could not renew a lease from `since` until now."""
        self.disturbances.append(Disturbance(node and node.process.pid, since, time.time()))

    def _create_tables(self):
        with seawall.connect(self.primary.url) as store:
            queue, _, workflow = build(store, self.pace.lease)
            with seawall.LeaderElection("leader", store).lead():
                seawall.Worker(queue, workflow).run_until_idle()

    def _start_sampling(self):
        stopped = threading.Event()
        thread = threading.Thread(target=self._sample, args=(stopped,), daemon=True)
        thread.start()
        self.stack.callback(thread.join)
        self.stack.callback(stopped.set)

    def _sample(self, stopped):
        while not stopped.wait(0.25):
            began = time.time()
            with suppress(psycopg.OperationalError):
                rows = self.primary.sql(_SESSIONS)
                counts = Counter(name for name, pid in rows if pid not in self.stranded)
                self.samples.append((began, counts))
            if time.time() - began > MAX_PAUSE:  # The machine is too busy for the server to answer.
                self.cut_off(began)
