"""`WorkerProcess`: one process of `seawall worker`. It handles signals, and restarts when needed.

With `--processes`, `worker_processes.py` starts several of these, which are then *supervised*.
After a stop, running jobs get a *grace period* to finish. An attempt at a job is *stuck* if it
still runs long after the worker stopped waiting for it, as after a timeout.
"""

import atexit
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from seawall.cli.worker_memory import MemoryLimit
from seawall.cli.worker_modules import find_actuator, find_around, find_sources
from seawall.core.errors import ConfigError
from seawall.core.fork import call_after_fork
from seawall.core.log import log
from seawall.core.threads.start import start_thread, start_timer
from seawall.work import Worker
from seawall.work.execution import Executor
from seawall.work.worker_run import WorkerSettings

#: The exit status of a supervised process that wants to be replaced. It is EX_TEMPFAIL.
RESTART_STATUS = 75
_CHECK_SECONDS = 0.2
# Python's exit waits for every thread of a pool. A stuck one gets this long.
_EXIT_SECONDS = 3.0
_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@dataclass(frozen=True)
class WorkerOptions:
    """The options of each worker process. `actuator` is the host and port to serve it on.

    `around` is a `MODULE:NAME`, and `max_memory` is in bytes.
    """

    targets: Sequence[str]
    settings: WorkerSettings
    until_idle: bool
    actuator: tuple[str, int] | None
    around: str | None
    max_memory: int | None


class WorkerProcess:
    """Runs a worker on a thread. The main thread handles signals and looks for stuck attempts.

    Python cannot kill a thread, so a stuck attempt ends only with its process. The worker first
    stops as it does for SIGTERM. At `max_jobs` or `max_memory` it stops too, after its jobs have
    ended. Then a `supervised` process exits, and its parent replaces it.
    Any other process executes its own command line again, which keeps its process id.
    """

    def __init__(self, options: WorkerOptions, *, supervised: bool) -> None:
        self._options, self._supervised = options, supervised
        self._worker: Worker | None = None
        self._signalled = self._stopping = self._restarting = False
        self._memory = None if options.max_memory is None else MemoryLimit(options.max_memory)
        self._pid = os.getpid()
        # Saved for the restart, because the user's modules may change them.
        self._directory, self._environment = Path.cwd(), dict(os.environ)

    def run(self, started: Callable[[], None] | None = None) -> None:
        """Run until the worker stops. `started` is called once startup has succeeded."""
        # Handlers run in reverse order, so those of the user's modules come before this one.
        atexit.register(self._execute_again)
        self._handle_signals()
        worker = self._prepare(started)
        self._handle_signals()  # The user's modules may have set their own.
        self._worker = worker
        if not self._signalled:  # An import may have swallowed the SystemExit.
            self._work(worker)
        if self._restarting and self._supervised:
            raise SystemExit(RESTART_STATUS)

    def _prepare(self, started: Callable[[], None] | None) -> Worker:
        """Import the user's modules, build the worker, and start the HTTP API if asked to."""
        options = self._options
        sources = find_sources(options.targets)
        show_logs()
        around = None if options.around is None else find_around(options.around)
        worker = Worker(*sources, around=around, **asdict(options.settings))
        if options.actuator is not None:
            host, port = options.actuator
            server = find_actuator(options.targets).serve(port, host=host)
            if not server.stands_by:
                log.info("the actuator is at %s", server.url)
            elif started is not None:
                raise ConfigError(f"cannot listen on port {port} of {host}: another program has it")
        if started is not None:
            started()
        return worker

    def _work(self, worker: Worker) -> None:
        """Run the worker on a thread, and check it regularly until it ends."""
        errors: list[BaseException] = []

        def work() -> None:
            try:
                worker.run_until_idle() if self._options.until_idle else worker.run()
            except BaseException as error:
                errors.append(error)

        names = ", ".join(dict.fromkeys(repr(source.name) for source in worker.sources))
        log.info("working on %s, up to %d jobs at once", names, worker.settings.concurrency)
        thread = start_thread("seawall-worker", work)
        executor = None
        while thread.is_alive():
            if (executor := worker.executor or executor) is not None:
                self._check(worker, executor)
            thread.join(_CHECK_SECONDS if executor else _CHECK_SECONDS / 20)
        if executor is not None and executor.is_retiring and not (errors or self._stopping):
            log.info("this process has made %d attempts, and will be replaced", executor.ended)
            self._restarting = True
        if executor is not None and (executor.running() or self._wants_restart):
            self._exit_soon(1 if errors else RESTART_STATUS if self._wants_restart else 0)
        if errors:
            raise errors.pop()
        log.info("the worker has stopped")

    def _check(self, worker: Worker, executor: Executor) -> None:
        """Stop the worker if the process uses too much memory, or has a stuck attempt."""
        if self._memory is not None:
            self._memory.check(executor)
        if (reason := executor.monitor.reason_to_restart()) is None:
            return
        if not self._stopping:
            log.error("%s, so this process will be replaced", reason)
            self._restarting = True
            self._stop(worker)
        if all(attempt.abandoned_at is not None for attempt in executor.running()):
            worker.stop()  # Only abandoned attempts remain, so skip the grace period.

    def _stop(self, worker: Worker) -> None:
        if not self._stopping:
            self._stopping = True
            worker.stop()

    @property
    def _wants_restart(self) -> bool:
        return self._restarting and not self._signalled

    def _handle_signals(self) -> None:
        for number in _SIGNALS:
            before = signal.getsignal(number)
            if before not in (signal.SIG_IGN, None, self._on_signal):
                signal.signal(number, self._on_signal)
                # When a job forks, its child must still be able to die.
                call_after_fork(partial(signal.signal, number, before))
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)

    def _on_signal(self, number: int, _: object) -> None:
        is_repeat, self._signalled = self._signalled, True
        if self._worker is None:
            self._exit_soon(0)
            raise SystemExit(0)
        # SIGTERM often comes twice: from the platform, and from a parent that passes it on.
        if is_repeat and number == signal.SIGINT:
            self._worker.stop()
        else:
            self._stop(self._worker)

    def _exit_soon(self, status: int) -> None:
        """Make sure that the process ends, even if a thread holds up Python's own exit."""

        def leave() -> None:
            self._execute_again()
            os._exit(status)

        start_timer("seawall-exit", _EXIT_SECONDS, leave)

    def _execute_again(self) -> None:
        """If an unsupervised process must restart, replace it with a new run of its command."""
        if self._supervised or not self._wants_restart or os.getpid() != self._pid:
            return
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        with suppress(OSError):
            os.chdir(self._directory)
        # The new program inherits the mask, so a signal waits until it has handlers.
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            if not self._signalled:
                os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], self._environment)
        except OSError as error:
            log.error("the worker could not start again: %s", error)
            os._exit(RESTART_STATUS)


def show_logs() -> None:
    """Log to the terminal, unless the user's module has set logging up."""
    if not logging.getLogger().handlers:
        logging.basicConfig(format="%(asctime)s %(process)d %(levelname)s %(message)s")
        log.setLevel(log.level or logging.INFO)
