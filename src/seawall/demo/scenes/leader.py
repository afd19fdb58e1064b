"""Three processes elect a leader. The leader is killed, and its successor resigns."""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from queue import Empty, SimpleQueue

from rich.console import Console

from seawall.core.errors import SeawallError
from seawall.core.threads.start import start_thread
from seawall.election import LeaderElection, Term
from seawall.stores import connect

_LEASE = 2
_NAMES = ("amber", "birch", "cedar")


def play(console: Console) -> None:
    console.print(f"[bold]Three processes, one billing job, a lease of {_LEASE} s[/]\n")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        lines: SimpleQueue[str] = SimpleQueue()
        path = str(Path(folder, "store.db"))
        candidates = {name: _spawn(stack, path, name, lines) for name in _NAMES}

        first = _follow(console, lines, None, time.monotonic())
        console.print(f"\n[red]kill -9 {first}[/]: the others wait for its lease to expire")
        candidates[first].kill()
        second = _follow(console, lines, first, time.monotonic())
        console.print(f"\n[yellow]{second} shuts down[/] and resigns: nobody has to wait")
        candidates[second].communicate()
        _follow(console, lines, second, time.monotonic())
    console.print("\nEach term had a larger fence, so a database can reject a former leader.")


def _spawn(
    stack: ExitStack, path: str, name: str, lines: SimpleQueue[str]
) -> "subprocess.Popen[str]":
    process = subprocess.Popen(
        [sys.executable, "-m", __name__, path, name],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    stack.callback(process.wait)
    stack.callback(process.kill)
    output, process.stdout = process.stdout, None

    def relay() -> None:
        for line in output or ():
            lines.put(line)

    start_thread("seawall-demo", relay)
    return process


def _follow(console: Console, lines: SimpleQueue[str], former: str | None, since: float) -> str:
    """Print the first three lines of work from the next leader, and return its name."""
    rounds = 0
    while True:
        try:
            name, fence = lines.get(timeout=20).split()
        except (Empty, ValueError):
            raise SeawallError("the demo's candidates did not report") from None
        if name == former:
            continue
        if not rounds:
            console.print(f"[green]{name} is elected[/] after {time.monotonic() - since:.1f} s")
        console.print(f"  {name} bills, with fence {fence}")
        rounds += 1
        if rounds == 3:
            return name


def _run_candidate(path: str, name: str) -> None:
    def bill(term: Term) -> None:
        while term.active:
            print(name, term.fence, flush=True)
            term.sleep(0.4)

    with LeaderElection("billing", connect(path), lease=_LEASE, holder=name).campaign(bill):
        sys.stdin.read()


if __name__ == "__main__":
    _run_candidate(*sys.argv[1:])
