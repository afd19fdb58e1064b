"""The processes of a soak, what was done to them, and their measurements."""

import os
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg

from soak import ledger
from soak.checks.processes import Disturbance, Sample, Stop
from soak.plan import MAX_PAUSE, PACES, PATIENCE
from tests.support.servers import until

ROOT = Path(__file__).parents[1]


class Node:
    """A process, with its ledger, its log and, on PostgreSQL, its relay."""

    def __init__(self, fleet, name, arguments, env):
        self.name, self._arguments = name, arguments
        self.ledger, self.log = (fleet.folder / f"{name}.{end}" for end in ("ledger", "log"))
        self.ledger.touch()
        url, self.relay = fleet.site.admit(name)
        # The first entry wins over an installed copy, so a copy of the tree tests itself.
        path = os.pathsep.join(str(ROOT / each) for each in ("src", "examples/travel_shop"))
        self._env = os.environ | env | {"SEAWALL_STORE": url, "SEAWALL_POOL_SIZE": "8"}
        self._env |= {"SOAK_LEDGER": str(self.ledger), "PYTHONPATH": path}
        self.start()
        fleet.stack.callback(self.kill)

    def start(self):
        with self.log.open("ab") as log:
            self.process = psutil.Popen(
                [sys.executable, "-m", *map(str, self._arguments)],
                cwd=ROOT,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # As a service of its own has.
            )

    def await_work(self, since=0):
        """Wait until the process has been acknowledged something, or has run something."""

        def has_worked():
            self.require_running()
            entries = (
                it for it in ledger.latest(self.ledger) if it.event in ("job", "run", "done")
            )
            return any(it.pid == self.process.pid and it.time > since for it in entries)

        until(has_worked, PATIENCE, 0.1)

    def require_running(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.name} ended by itself:\n{self.log.read_text()[-2000:]}")

    def stop(self):
        """Sends SIGTERM and waits, as a deploy does."""
        self.require_running()
        began = time.time()
        self.process.terminate()
        with suppress(TimeoutError):
            until(lambda: self.process.poll() is not None, PATIENCE)
        self.kill()
        return Stop(self.name, self.process.pid, began, time.time(), self.process.returncode)

    def kill(self):
        if self.process.poll() is None:
            self.process.kill()
            until(lambda: self.process.poll() is not None)

    def usage(self):
        return {
            f"{self.name} MB": self.process.memory_info().rss / 1e6,
            f"{self.name} threads": self.process.num_threads(),
            f"{self.name} files and sockets": self.process.num_fds(),
        }


class Fleet:
    """The store and the processes. `stack` ends them."""

    def __init__(self, site, folder, pace, stack):
        self.folder, self.stack, self.pace = folder, stack, PACES[pace]
        self.env = {"SOAK_PACE": pace}
        self.site = site(folder, stack)
        self.nodes, self.workers, self.webs = [], [], []
        self.disturbances, self.stops, self.kills, self.samples = [], [], [], []
        #: Sessions that their client can no longer reach, and so cannot end.
        self.stranded = set()

    def add(self, name, *arguments):
        self.nodes.append(Node(self, name, arguments, self.env))
        return self.nodes[-1]

    @property
    def replaceable(self):
        """The workers that are killed and stopped. The others would hide their leaks if so."""
        return self.workers[len(self.workers) // 2 :]

    def cut_off(self, since, node=None):
        """Note that `node`, or everyone, could not renew a lease from `since` until now."""
        self.disturbances.append(Disturbance(node and node.process.pid, since, time.time()))

    def start_sampling(self):
        stopped = threading.Event()
        thread = threading.Thread(target=self._sample, args=(stopped,), daemon=True)
        thread.start()
        self.stack.callback(thread.join)
        self.stack.callback(stopped.set)

    def _sample(self, stopped):
        measured = [self.producer, *self.workers[: len(self.workers) // 2], *self.webs[:1]]
        while not stopped.wait(self.pace.sampling):
            began = time.time()
            with suppress(psycopg.OperationalError, psutil.Error):
                sessions = Counter(
                    it for it, pid in self.site.sessions() if pid not in self.stranded
                )
                if time.time() - began > MAX_PAUSE:  # The machine is too busy for the server.
                    self.cut_off(began)
                figures = {"store MB": self.site.size() / 1e6} if self.pace.is_long else {}
                if sessions:
                    figures["store connections"] = sessions.total()
                for node in measured:
                    figures |= node.usage()
                self.samples.append(Sample(began, sessions, figures))
