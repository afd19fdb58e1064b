"""Three trips: one survives a killed worker, one changes its flight, and one is rolled back."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.text import Text

from seawall.core.errors import SeawallError
from seawall.demo.trip import agency
from seawall.demo.trip.services import BookingService, Unavailable
from seawall.stores import connect
from seawall.work import Run, RunRecord

_STYLES = {
    "succeeded": "green",
    "completed": "bold green",
    "compensated": "bold yellow",
    "failed": "red",
    "lost": "red",
    "recovered": "cyan",
    "requested": "magenta",
    "granted": "magenta",
}
_TIMEOUT = 20


def play(console: Console) -> None:
    with ExitStack() as stack:
        path = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "store.db"))
        airline = BookingService("airline", sold_out=("the morning flight to Lisbon",))
        hotels = BookingService("hotel", delay=lambda item: 1.5 if "Istanbul" in item else 0.3)
        rental = BookingService("rental", sold_out=("a car in Oslo",), delay=lambda item: 0.3)
        services = [stack.enter_context(each) for each in (airline, hotels, rental)]
        ports = [service.port for service in services]
        trip = agency.trip_workflow(stack.enter_context(connect(path)), *ports)
        workers = dict(_spawn(stack, path, ports) for _ in range(2))
        console.print(
            "A trip books a flight, a hotel and a car. Two worker processes share the work."
        )

        console.print("\n[bold]1. Istanbul: a worker is killed in the middle of a step[/]")
        printer = _JournalPrinter(console, trip.start({"to": "Istanbul"}, id="istanbul"))
        record = printer.follow(lambda r: bool(hotels.bookings) and r.history[-1].step == "hotel")
        pid = int(str(record.history[-1].by).split(":")[-2])
        workers[pid].kill()
        console.print(f"[bold red]         kill -9 {pid}[/], after the hotel has taken the booking")
        printer.follow(_has_ended)
        console.print(
            f"         The hotel was asked {1 + hotels.repeats} times under one key, "
            f"and made {len(hotels.bookings)} booking."
        )

        console.print("\n[bold]2. Lisbon: the flight is full, and the traveller accepts another[/]")
        printer = _JournalPrinter(console, trip.start({"to": "Lisbon"}, id="lisbon"))
        printer.follow(lambda record: bool(record.awaiting))
        console.print("         The run occupies no worker while it waits.")
        time.sleep(1)
        printer.run.approve("traveller", by="the traveller")
        printer.follow(_has_ended)

        console.print("\n[bold]3. Oslo: there is no car, so the trip is undone[/]")
        _JournalPrinter(console, trip.start({"to": "Oslo"}, id="oslo")).follow(_has_ended)

        console.print("\n[bold]What the three services' own ledgers hold[/]")
        for name in ("istanbul", "lisbon", "oslo"):
            held = [item for each in services for who, item, _ in each.standing() if who == name]
            console.print(f"  {name:9} {', '.join(held) or 'nothing'}", soft_wrap=True)


def _spawn(stack: ExitStack, path: str, ports: list[int]) -> tuple[int, "subprocess.Popen[bytes]"]:
    command = [sys.executable, "-m", agency.__name__, path, *map(str, ports)]
    process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
    stack.callback(process.kill)
    return process.pid, process


def _has_ended(record: RunRecord) -> bool:
    return record.status.is_final


class _JournalPrinter:
    """Prints a run's journal as it grows."""

    def __init__(self, console: Console, run: Run) -> None:
        self.run, self._console, self._printed = run, console, 0

    def follow(self, reached: Callable[[RunRecord], bool]) -> RunRecord:
        give_up_at = time.monotonic() + _TIMEOUT
        while time.monotonic() < give_up_at:
            record = self.run.record()
            for entry in record.history[self._printed :]:
                text = re.sub(r"(?:the worker )?\S+:(\d+):[0-9a-f]+", r"worker \1", entry.text)
                text = text.replace(f"{Unavailable.__module__}.{Unavailable.__name__}: ", "")
                style = _STYLES.get(entry.kind.partition("_")[2], "")
                line = Text.assemble(f"{entry.time - record.started_at:6.1f} s ", (text, style))
                self._console.print(line, soft_wrap=True)
            self._printed = len(record.history)
            if reached(record):
                return record
            time.sleep(0.03)
        raise SeawallError(f"the demo's run {self.run.id!r} did not progress in time")
