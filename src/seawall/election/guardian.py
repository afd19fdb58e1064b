"""Runs a command, and stops it when its leader's term runs out. A program, started by `command`.

    guardian.py LINK MARGIN COMMAND...

It is a process of its own because the leader may be killed or paused, and then stops nothing. The
leader sends a line over the socket `LINK` whenever it has a new deadline, in nanoseconds of the
monotonic clock, which all processes share. When the deadline passes or the link closes, the whole
process group gets SIGTERM, and `MARGIN` seconds later SIGKILL. If the command ends by itself, its
exit status goes back over the link.
"""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from threading import Thread


def main(link: int, margin: float, command: list[str]) -> None:
    early: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        # Unlike SIG_IGN, a handler is not passed on to the command.
        signal.signal(number, lambda received, _: early.append(received))
    deadline = _newest(link)
    if early or deadline <= time.monotonic_ns():
        return
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        print(f"Error: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        os.write(link, b"127" if isinstance(error, FileNotFoundError) else b"126")
        return
    ended, say_ended = os.pipe()

    def await_child() -> None:
        child.wait()
        os.close(say_ended)

    Thread(target=await_child, daemon=True).start()
    try:
        while (left := deadline - time.monotonic_ns()) > 0:
            readable, _, _ = select.select([link, ended], [], [], left / 1e9)
            if ended in readable:
                status = child.returncode
                os.write(link, b"%d" % (128 - status if status < 0 else status))
                break
            if readable:
                deadline = _newest(link)
        os.killpg(0, signal.SIGTERM)
        select.select([ended], [], [], margin)
    finally:
        os.killpg(0, signal.SIGKILL)


def _newest(link: int) -> int:
    """The last deadline that was sent, or 0 if the leader is gone."""
    received = b""
    with suppress(ConnectionError):
        while chunk := os.read(link, 4096):
            received += chunk
            if received.endswith(b"\n"):
                return int(received.split()[-1])
    return 0


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
