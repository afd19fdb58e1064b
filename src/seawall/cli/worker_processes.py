"""Keeps several processes of `seawall worker` running."""

import multiprocessing
import os
import signal
import time
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from threading import Thread

import click

from seawall.cli.worker_lifecycle import WorkerOptions, WorkerProcess, show_logs
from seawall.core.errors import SeawallError
from seawall.core.log import log

_RESTART_SECONDS = 1.0


def supervise(assignment: WorkerOptions, count: int) -> None:
    """Keep `count` processes at work until a signal comes, or until all of them are idle.

    This process never imports the user's modules, so it answers no probe and takes no share of a
    limit. The first child starts alone, so that a mistake is told once, and not by each for ever.
    """
    show_logs()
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


def _child(assignment: WorkerOptions, tells: Connection | None) -> None:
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
        process = WorkerProcess(assignment, supervised=True)
        process.run(None if tells is None else partial(started, tells))
    except SeawallError as error:
        click.ClickException(str(error)).show()
        raise SystemExit(1) from None
