"""`supervise`, for `seawall worker --processes`: keeps several worker processes running.

The parent process starts the children, passes signals on to them, and replaces a child that exits.
Each child runs a `WorkerProcess`, and stops if the parent dies.
"""

import multiprocessing
import os
import signal
import time
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import click

from seawall.cli.worker_lifecycle import RESTART_STATUS, WorkerOptions, WorkerProcess, show_logs
from seawall.core.errors import SeawallError
from seawall.core.log import log
from seawall.core.threads.start import start_thread

_FIRST_WAIT_SECONDS = 1.0
_MAX_WAIT_SECONDS = 30.0
# A process that has run for this long has started well, whatever ends it.
_STABLE_SECONDS = 60.0


class Replacement(NamedTuple):
    """When a child is to start, on `time.monotonic`, and how many seconds it waits for that."""

    at: float
    wait: float

    def next(self, status: int | None, now: float) -> "Replacement":
        """Return the replacement for this process, which has ended with `status`.

        The wait doubles while processes fail soon after their start. One that asks to be replaced,
        as it does after `--max-jobs`, has not failed.
        """
        if status == RESTART_STATUS:
            return Replacement(now, 0.0)
        doubled = 0.0 if now - self.at >= _STABLE_SECONDS else 2 * self.wait
        wait = min(max(doubled, _FIRST_WAIT_SECONDS), _MAX_WAIT_SECONDS)
        return Replacement(now + wait, wait)


def supervise(options: WorkerOptions, count: int) -> None:
    """Keep `count` worker processes running until a signal arrives, or all of them are idle.

    This process never imports the user's modules, so it answers no probe and takes no share of a
    limit. The first child starts alone, so a startup error is reported once and ends the
    command.
    """
    show_logs()
    context = multiprocessing.get_context("spawn")
    children: dict[BaseProcess, Replacement] = {}
    pending, has_started = [Replacement(time.monotonic(), 0.0)], False
    ready_reader, ready_writer = context.Pipe(duplex=False)
    signals: list[int] = []
    forwarded = 0
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    while children or (pending and not signals):
        pending.sort()
        while pending and pending[0].at <= time.monotonic() and not signals:
            arguments = options, None if has_started else ready_writer
            process = context.Process(target=_child, args=arguments)
            children[process] = pending.pop(0)
            process.start()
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
            pending, has_started = [Replacement(time.monotonic(), 0.0)] * (count - 1), True
        for child in ended:
            replacement = children.pop(child).next(child.exitcode, time.monotonic())
            if not (has_started or signals):
                log.error("the first worker ended with status %s as it started", child.exitcode)
                raise SystemExit(1)
            if not signals and (child.exitcode or not options.until_idle):
                pending.append(replacement)
                if replacement.wait:
                    message = "worker %s ended with status %s; replacing it in %gs"
                    log.warning(message, child.pid, child.exitcode, replacement.wait)
            child.close()


def _child(options: WorkerOptions, ready_writer: Connection | None) -> None:
    """The program of a child. The first child reports on `ready_writer` that it has started."""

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
