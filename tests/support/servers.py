"""Throwaway PostgreSQL, PgBouncer and Redis servers on free loopback ports.

    with Postgres() as server:
        store = seawall.connect(server.url)
        server.pause(); server.resume(); server.kill(); server.start(); server.restart()

Nothing here needs pytest, so benchmarks use it too. The fixtures are in `stores.py`.
"""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

PASSWORD = "hunter2-not-for-logs"

CONDA_PREFIX = Path(__file__).parents[2] / ".servers"

_FOLDERS = [
    CONDA_PREFIX / "bin",
    *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True),
    *sorted(Path("/opt/homebrew/opt").glob("postgresql*/bin"), reverse=True),
    *sorted(Path("/usr/local/opt").glob("postgresql*/bin"), reverse=True),
    Path("/usr/sbin"),
]


class MissingServer(Exception):
    """A server's program is not installed."""


def program(*names):
    path = os.pathsep.join([os.environ.get("PATH", ""), *map(str, _FOLDERS)])
    for name in names:
        if found := shutil.which(name, path=path):
            return found
    raise MissingServer(f"{names[0]} is not installed; `make servers` installs it")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, seconds=60, pause=0.01):
    """Wait for `condition()` to be true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {seconds} s: {condition}")
        time.sleep(pause)
    return value


class Server:
    """A process with a folder and a port, both of which it keeps across restarts."""

    stop_signal = abort_signal = signal.SIGTERM
    #: How many seconds it may take to start.
    patience = 60

    def __init__(self):
        self.port = free_port()
        self.process = self.folder = None
        self._paused = []

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="seawall-server-"))
        self._identity = {}
        if os.geteuid() == 0:  # PostgreSQL and PgBouncer refuse to run as root.
            user = pwd.getpwnam("nobody")
            os.chown(self.folder, user.pw_uid, user.pw_gid)
            self._identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        try:
            self._prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop(self.abort_signal)
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    def start(self):
        """Start the server unless it runs, and wait until it answers."""
        self.resume()
        failures = []

        def answers():
            if not self.running:
                # After a kill, the old processes can hold the port or the folder for a moment.
                failures.append(self.process)
                if len(failures) > 20:
                    raise RuntimeError((self.folder / "log").read_text()[-2000:])
                self.process = self._spawn(self._command())
            return self._answers()

        until(answers, self.patience, 0.03)

    def stop(self, how=None):
        """Shut down gracefully."""
        if self.running:
            self.resume()
            self.process.send_signal(how or self.stop_signal)
            try:
                self.process.wait(20)
            except subprocess.TimeoutExpired:
                self.kill()

    def kill(self):
        """kill -9, of the server and all its children."""
        if self.running:
            self.pause()
            self._signal(self._paused, signal.SIGKILL)
            self._paused = []
            self.process.wait()

    def restart(self):
        """Kill the server and start it again."""
        self.kill()
        self.start()

    def pause(self):
        """Freeze the server: connections stay open, and nothing answers."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        children = _children(self.process.pid)
        self._signal(children, signal.SIGSTOP)
        self._paused = [*children, self.process.pid]

    def resume(self):
        self._signal(self._paused, signal.SIGCONT)
        self._paused = []

    def _signal(self, pids, number):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def _spawn(self, command):
        with (self.folder / "log").open("ab") as log:
            return subprocess.Popen(
                command,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "LC_ALL": "C"},
                **self._identity,
            )

    def _prepare(self):
        pass


def _children(pid):
    listed = Path(f"/proc/{pid}/task/{pid}/children")
    if listed.exists():
        return [int(child) for child in listed.read_text().split()]
    found = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True)
    return [int(child) for child in found.stdout.split()]


class _SpeaksPostgres(Server):
    @property
    def url(self):
        return f"postgresql://seawall:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def sql(self, statement):
        """Run `statement` as the superuser, and return its rows."""
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as db:
            cursor = db.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def _answers(self):
        import psycopg

        with suppress(psycopg.OperationalError), psycopg.connect(self.url, connect_timeout=5) as db:
            return db.execute("SELECT true").fetchone()[0]


class Postgres(_SpeaksPostgres):
    """Fully durable, as installed. Keywords are further settings of the server."""

    stop_signal, abort_signal = signal.SIGINT, signal.SIGQUIT

    def __init__(self, **settings):
        super().__init__()
        self._bin = Path(program("initdb")).resolve().parent
        self._settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 200,
            # A killed server leaves no shared memory behind in /dev/shm.
            "dynamic_shared_memory_type": "mmap",
            **settings,
        }

    def require_standby(self, required=True):
        """Make commits wait for a synchronous standby, for ever if there is none."""
        names = "*" * required
        self.sql(f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
        self.sql("SELECT pg_reload_conf()")
        until(lambda: self.sql("SHOW synchronous_standby_names") == [(names,)])
        # Commits learn of the setting from the checkpointer, which has read it once it answers.
        self.sql("CHECKPOINT")

    def _prepare(self):
        (self.folder / "password").write_text(PASSWORD)
        (self.folder / "password").chmod(0o644)
        options = "-D data -U seawall -A scram-sha-256 --pwfile password -E UTF8 --no-sync"
        if self._spawn([self._bin / "initdb", *options.split()]).wait():
            raise RuntimeError((self.folder / "log").read_text())

    def _command(self):
        settings = (f"--{name}={value}" for name, value in self._settings.items())
        return [self._bin / "postgres", "-D", "data", *settings]


class Standby(Postgres):
    """A streaming replica of `primary`, through `url` if given. Commits wait for a `synchronous`
    one."""

    def __init__(self, primary, url=None, *, synchronous=False):
        super().__init__()
        self._settings = {**primary._settings, "port": self.port}
        self.patience = primary.patience
        self.primary, self._source, self._synchronous = primary, url or primary.url, synchronous

    def __enter__(self):
        super().__enter__()
        if self._synchronous:
            self.primary.require_standby()
            is_synchronous = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"
            until(lambda: self.primary.sql(is_synchronous), self.patience)
        return self

    def promote(self):
        assert self.sql(f"SELECT pg_promote(true, {self.patience})") == [(True,)]

    def _prepare(self):
        options = "-D data --write-recovery-conf --checkpoint fast --no-sync -d"
        if self._spawn([self._bin / "pg_basebackup", *options.split(), self._source]).wait():
            raise RuntimeError((self.folder / "log").read_text())


class PgBouncer(_SpeaksPostgres):
    """In transaction mode, handing each transaction to a different session of `postgres`."""

    stop_signal = abort_signal = signal.SIGKILL

    def __init__(self, postgres):
        super().__init__()
        self._program = program("pgbouncer")
        self.postgres = postgres

    def _prepare(self):
        files = {
            "users": f'"seawall" "{PASSWORD}"\n',
            "pgbouncer.ini": f"""[databases]
postgres = host=127.0.0.1 port={self.postgres.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {self.port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users
pool_mode = transaction
server_round_robin = 1
server_login_retry = 1
max_client_conn = 500
""",
        }
        for name, text in files.items():
            (self.folder / name).write_text(text)
            (self.folder / name).chmod(0o644)

    def _command(self):
        return [self._program, "pgbouncer.ini"]


class Redis(Server):
    """Keeps nothing across a restart. Keywords are further settings, with `_` for `-`."""

    def __init__(self, **settings):
        super().__init__()
        self._program = program("redis-server", "valkey-server")
        self._settings = {
            "bind": "127.0.0.1",
            "port": self.port,
            "save": "",
            "requirepass": PASSWORD,
            **settings,
        }

    @property
    def url(self):
        return f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"

    def _command(self):
        pairs = (
            (f"--{key.replace('_', '-')}", str(value)) for key, value in self._settings.items()
        )
        return [self._program, *(word for pair in pairs for word in pair)]

    def _answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 5) as link:
            link.sendall(f"AUTH {PASSWORD}\r\nPING\r\n".encode())
            replies = link.makefile("rb")
            return replies.readline() and replies.readline() == b"+PONG\r\n"
