"""`python -m soak`."""

import random
import shutil
import subprocess
import sys
from collections import Counter

import click
from rich.console import Console
from rich.table import Table

from soak.invariants import busiest
from soak.run import Soak

ENGINES = ("sqlite", "postgres")


@click.command(context_settings={"show_default": True})
@click.option("--store", type=click.Choice(ENGINES), help="Only this one.")
@click.option("--minutes", type=click.FloatRange(2, 1440), default=10)
@click.option("--rate", type=click.IntRange(1, 100), default=5, help="Orders a second.")
@click.option("--seed", type=int, default=lambda: random.randrange(10**6))
def main(store, minutes, rate, seed):
    """Soak the travel shop. Exits with 1, and keeps the logs, if anything is wrong."""
    if store is None:
        command = [sys.executable, "-m", "soak", *sys.argv[1:], "--store"]
        both = [subprocess.Popen([*command, engine]) for engine in ENGINES]
        sys.exit(int(any([each.wait() for each in both])))  # noqa: C419 - waits for both

    soak = Soak(store, minutes, rate, seed)
    figures, problems = soak.run()

    table = Table("By quarter", "1", "2", "3", "4", title=f"{store}, seed {seed}")
    for name, values in figures.items():
        table.add_row(name, *(f"{value:.1f}" for value in values))
    Console().print(table)
    print("Orders:", dict(Counter(order.status for order in soak.customers.orders)))
    print("Replies:", dict(soak.customers.replies))
    print("Faults:", dict(sorted(soak.faults.items())))
    print(f"Airline: at most {busiest(soak.partners.airline_calls, 10)} calls in 10 s")
    if problems:
        print(*problems[:30], sep="\n")
        sys.exit(f"{store}: {len(problems)} problems. The logs are in {soak.folder}")
    shutil.rmtree(soak.folder)
    print(f"{store}: passed")


main()
