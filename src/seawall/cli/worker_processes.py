"""Keeps several processes of `seawall worker` running."""

import multiprocessing
import os
import signal
import time
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import click

from seawall.cli.worker_lifecycle import WorkerOptions, WorkerProcess, show_logs
from seawall.core.errors import SeawallError
from seawall.core.log import log
from seawall.core.threads.start import start_thread

_RESTART_SECONDS = 1.0


def supervise(options: WorkerOptions, count: int) -> None:
    """Keep `count` worker processes running until a signal arrives, or all of them are idle.

    This process never imports the user's modules, so it answers no probe and takes no share of a
    limit. The first child starts alone, so a startup error is reported once and ends the
    command.
    """
    show_logs()
    context = multiprocessing.get_context("spawn")
    children: list[BaseProcess] = []
    start_times, has_started = [0.0], False
    ready_reader, ready_writer = context.Pipe(duplex=False)
    signals: list[int] = []
    forwarded = 0
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    while children or (start_times and not signals):
        while start_times and start_times[0] <= time.monotonic() and not signals:
            del start_times[0]
            children.append(
                context.Process(
                    target=_child, args=(options, None if has_started else ready_writer)
                )
            )
            children[-1].start()
        if forwarded < len(signals):
            # Only a further Ctrl-C is passed on as such, to end the grace period.
            forward = signals[forwarded] if forwarded else signal.SIGTERM
            forwarded += 1
            for child in children:
                if child.pid is not None and child.is_alive():
                    os.kill(child.pid, forward)
        wait([child.sentinel for child in children], 0.1)
        ended = [child for child in children if child.exitcode is not None]
        if not has_started and ready_reader.poll():
            start_times, has_started = [0.0] * (count - 1), True
        for child in ended:
            children.remove(child)
            if not (has_started or signals):
                log.error("the first worker ended with status %s as it started", child.exitcode)
                raise SystemExit(1)
            if not signals and (child.exitcode or not options.until_idle):
                log.warning(
                    "worker %s ended with status %s; replacing it", child.pid, child.exitcode
                )
                start_times.append(time.monotonic() + _RESTART_SECONDS)
            child.close()


def _child(options: WorkerOptions, ready_writer: Connection | None) -> None:
    def stop_with_parent() -> None:
        parent = multiprocessing.parent_process()
        if parent is not None:
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    def started(writer: Connection) -> None:
        with suppress(BrokenPipeError):
            writer.send(None)

    # Ctrl-C goes to the parent's whole group. Receiving it twice would end the grace period.
    os.setpgrp()
    start_thread("seawall-parent", stop_with_parent)
    try:
        process = WorkerProcess(options, supervised=True)
        process.run(None if ready_writer is None else partial(started, ready_writer))
    except SeawallError as error:
        click.ClickException(str(error)).show()
        raise SystemExit(1) from None
