"""Finding a module's queues and workflows, and running their worker in one process or several."""

import logging
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from threading import Thread

from seawall.core.errors import ConfigError
from seawall.core.log import log
from seawall.work import Task, Worker
from seawall.work.source import Source
from seawall.work.worker import WorkerSettings

_RESTART_SECONDS = 1.0


def load(targets: Sequence[str]) -> list[Source]:
    """The sources that `MODULE` or `MODULE:NAME` names. The working directory is searched first."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    sources: list[Source] = []
    for target in targets:
        path, _, name = target.partition(":")
        path = path.removeprefix("./").removesuffix(".py").replace("/", ".")
        if not all(part.isidentifier() for part in path.replace("-", "_").split(".")):
            raise ConfigError(f"{target!r} is not the name of a module, such as myapp.jobs")
        try:
            members = vars(import_module(path))
        except ModuleNotFoundError as error:
            if not f"{path}.".startswith(f"{error.name}."):
                raise  # The module exists, and its traceback shows what it lacks.
            raise ConfigError(
                f"there is no module {path!r} in {here} or on Python's path"
            ) from None
        # By type, because `isinstance` would wake lazy proxies such as Flask's `request`.
        found = [
            value.queue if issubclass(type(value), Task) else value
            for key, value in members.items()
            if issubclass(type(value), Source | Task) and name in ("", key)
        ]
        if not found:
            raise ConfigError(f"{path} has no queue or workflow{f' called {name!r}' * bool(name)}")
        sources += found
    return list(dict.fromkeys(sources))


def work(targets: Sequence[str], settings: WorkerSettings, until_idle: bool) -> None:
    """Run a worker in this process."""
    sources = load(targets)
    _show_logs()
    worker = Worker(*sources, concurrency=settings.concurrency, grace=settings.grace)
    names = ", ".join(repr(source.name) for source in sources)
    log.info("working on %s, up to %d jobs at once", names, settings.concurrency)
    if until_idle:
        worker.run_until_idle()
    else:
        worker.run()
    log.info("the worker has stopped")


def supervise(job: Callable[[], None], count: int, until_idle: bool) -> None:
    """Keep `count` processes at `job` until a signal comes, or until all of them are idle."""
    _show_logs()
    # Not forked: the module may have opened connections or started threads.
    context = multiprocessing.get_context("spawn")
    children: list[BaseProcess] = []
    starts = [0.0] * count
    signals: list[int] = []
    passed_on = 0
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    while children or (starts and not signals):
        while starts and starts[0] <= time.monotonic() and not signals:
            del starts[0]
            children.append(context.Process(target=_child, args=(job,)))
            children[-1].start()
        if passed_on < len(signals):
            # Only a further Ctrl-C is passed on as such, to end the grace period.
            forward = signals[passed_on] if passed_on else signal.SIGTERM
            passed_on += 1
            for child in children:
                if child.pid is not None and child.is_alive():
                    os.kill(child.pid, forward)
        wait([child.sentinel for child in children], 0.1)
        for child in [child for child in children if child.exitcode is not None]:
            children.remove(child)
            if not signals and (child.exitcode or not until_idle):
                log.warning(
                    "worker %s ended with status %s; replacing it", child.pid, child.exitcode
                )
                starts.append(time.monotonic() + _RESTART_SECONDS)
            child.close()


def _child(job: Callable[[], None]) -> None:
    def outlive_no_parent() -> None:
        parent = multiprocessing.parent_process()
        if parent is not None:
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    # Ctrl-C goes to the parent's whole group. Hearing it twice would end the grace period.
    os.setpgrp()
    Thread(target=outlive_no_parent, name="seawall-parent", daemon=True).start()
    job()


def _show_logs() -> None:
    """Log to the terminal, unless the user's module has set logging up."""
    if not logging.getLogger().handlers:
        logging.basicConfig(format="%(asctime)s %(process)d %(levelname)s %(message)s")
        log.setLevel(log.level or logging.INFO)
