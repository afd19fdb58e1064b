"""Two payouts to many merchants: one survives a killed worker, and one undoes itself."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console

from seawall.core.errors import SeawallError
from seawall.demo import payout_workflow
from seawall.demo.payout_workflow import MAX_RUNNING
from seawall.demo.trip.services import BookingService
from seawall.stores import connect
from seawall.work import Run, RunRecord

_MERCHANTS, _CLOSED = 200, "shop 120"
_TIMEOUT = 60


def play(console: Console) -> None:
    with ExitStack() as stack:
        path = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "store.db"))
        bank = stack.enter_context(BookingService("bank", (_CLOSED,), delay=lambda item: 0.08))
        payout = payout_workflow.declare(stack.enter_context(connect(path)), bank.port)
        command = [sys.executable, "-m", payout_workflow.__name__, path, str(bank.port)]

        def spawn() -> "subprocess.Popen[bytes]":
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
            stack.callback(process.kill)
            return process

        console.print(
            f"A payout waits until its funds arrive. It then pays {_MERCHANTS} merchants, "
            f"{MAX_RUNNING} at a time."
        )
        console.print("\n[bold]1. Monday: the worker is killed in the middle of the payments[/]")
        worker = spawn()
        run = payout.start([f"merchant {n}" for n in range(_MERCHANTS)], id="monday")
        _follow(console, run, lambda record: bool(record.awaiting))
        console.print("         The run waits for the signal 'funded', and occupies no worker.")
        for _ in range(2):
            payout.signal("monday", "funded", key="webhook-1", by="the bank")
        console.print("         The bank's webhook comes twice. The second one changes nothing.")
        _follow(console, run, lambda _: len(bank.bookings) >= _MERCHANTS // 3)
        worker.kill()
        console.print(f"[bold red]         kill -9 {worker.pid}[/], and two new workers start")
        spawn()
        spawn()
        _follow(console, run, lambda record: record.status.is_final)
        console.print(
            f"         {bank.repeats} payments were sent again with their keys, and made only once."
        )

        console.print("\n[bold]2. Tuesday: one account is closed, so every payment is reversed[/]")
        payout.signal("tuesday", "funded", key="webhook-2", by="the bank")
        console.print("         This time the signal comes before the run starts, and is kept.")
        run = payout.start([f"shop {n}" for n in range(_MERCHANTS)], id="tuesday")
        record = _follow(console, run, lambda record: record.status.is_final)
        console.print(f"         {record.errors[0]}", markup=False, soft_wrap=True)

        console.print("\n[bold]What the bank's own ledger holds[/]")
        for day in ("monday", "tuesday"):
            made = sum(payout_id == day for payout_id, _, _ in bank.bookings.values())
            standing = sum(payout_id == day for payout_id, _, _ in bank.standing())
            console.print(f"  {day:8} {made} made, {made - standing} reversed, {standing} standing")


def _follow(console: Console, run: Run, reached: Callable[[RunRecord], bool]) -> RunRecord:
    """Print the run's progress twice a second, until `reached` is true."""
    give_up_at, print_at, printed = time.monotonic() + _TIMEOUT, 0.0, ""
    while (now := time.monotonic()) < give_up_at:
        record = run.record()
        counts = record.children.get("pay", {})
        text = ", ".join(f"{count} {status}" for status, count in counts.items())
        is_reached = reached(record)
        if text != printed and (is_reached or now >= print_at):
            elapsed = record.updated_at - record.started_at
            console.print(f"{elapsed:6.1f} s {record.status:13} {text}", soft_wrap=True)
            print_at, printed = now + 0.5, text
        if is_reached:
            return record
        time.sleep(0.03)
    raise SeawallError(f"the demo's run {run.id!r} did not progress in time")
