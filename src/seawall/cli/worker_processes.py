"""Runs a worker in one process or several."""

import logging
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from threading import Thread

import click

from seawall.cli.worker_modules import find_actuator, find_sources
from seawall.core.errors import ConfigError, SeawallError
from seawall.core.log import log
from seawall.work import Worker
from seawall.work.worker import WorkerSettings

_RESTART_SECONDS = 1.0


@dataclass(frozen=True)
class Assignment:
    """What each process is to do. `actuator` is the host and port at which to serve one."""

    targets: Sequence[str]
    settings: WorkerSettings
    until_idle: bool
    actuator: tuple[str, int] | None


def work(assignment: Assignment, started: Callable[[], None] | None = None) -> None:
    """Run a worker in this process. The first of several is given `started` to call."""
    sources, settings = find_sources(assignment.targets), assignment.settings
    _show_logs()
    worker = Worker(*sources, concurrency=settings.concurrency, grace=settings.grace)
    if assignment.actuator is not None:
        host, port = assignment.actuator
        server = find_actuator(assignment.targets).serve(port, host=host)
        if not server.stands_by:
            log.info("the actuator is at %s", server.url)
        elif started is not None:
            raise ConfigError(f"cannot listen on port {port} of {host}: another program has it")
    if started is not None:
        started()
    names = ", ".join(repr(source.name) for source in sources)
    log.info("working on %s, up to %d jobs at once", names, settings.concurrency)
    if assignment.until_idle:
        worker.run_until_idle()
    else:
        worker.run()
    log.info("the worker has stopped")


def supervise(assignment: Assignment, count: int) -> None:
    """Keep `count` processes at work until a signal comes, or until all of them are idle.

    This process never imports the user's modules, so it answers no probe and takes no share of a
    limit. The first child starts alone, so that a mistake is told once, and not by each for ever.
    """
    _show_logs()
    context = multiprocessing.get_context("spawn")
    children: list[BaseProcess] = []
    starts, has_started = [0.0], False
    hears, tells = context.Pipe(duplex=False)
    signals: list[int] = []
    passed_on = 0
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    while children or (starts and not signals):
        while starts and starts[0] <= time.monotonic() and not signals:
            del starts[0]
            children.append(
                context.Process(target=_child, args=(assignment, None if has_started else tells))
            )
            children[-1].start()
        if passed_on < len(signals):
            # Only a further Ctrl-C is passed on as such, to end the grace period.
            forward = signals[passed_on] if passed_on else signal.SIGTERM
            passed_on += 1
            for child in children:
                if child.pid is not None and child.is_alive():
                    os.kill(child.pid, forward)
        wait([child.sentinel for child in children], 0.1)
        ended = [child for child in children if child.exitcode is not None]
        if not has_started and hears.poll():
            starts, has_started = [0.0] * (count - 1), True
        for child in ended:
            children.remove(child)
            if not (has_started or signals):
                log.error("the first worker ended with status %s as it started", child.exitcode)
                raise SystemExit(1)
            if not signals and (child.exitcode or not assignment.until_idle):
                log.warning(
                    "worker %s ended with status %s; replacing it", child.pid, child.exitcode
                )
                starts.append(time.monotonic() + _RESTART_SECONDS)
            child.close()


def _child(assignment: Assignment, tells: Connection | None) -> None:
    def outlive_no_parent() -> None:
        parent = multiprocessing.parent_process()
        if parent is not None:
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    def started(line: Connection) -> None:
        with suppress(BrokenPipeError):
            line.send(None)

    # Ctrl-C goes to the parent's whole group. Hearing it twice would end the grace period.
    os.setpgrp()
    Thread(target=outlive_no_parent, name="seawall-parent", daemon=True).start()
    try:
        work(assignment, None if tells is None else partial(started, tells))
    except SeawallError as error:
        click.ClickException(str(error)).show()
        raise SystemExit(1) from None


def _show_logs() -> None:
    """Log to the terminal, unless the user's module has set logging up."""
    if not logging.getLogger().handlers:
        logging.basicConfig(format="%(asctime)s %(process)d %(levelname)s %(message)s")
        log.setLevel(log.level or logging.INFO)
