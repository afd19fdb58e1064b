"""`python -m soak.network`."""

import random
import shutil
import sys
import tempfile
from pathlib import Path

import click

from soak.network.faults import FAULTS
from soak.network.run import FULL, SHORT, run


@click.command(context_settings={"show_default": True})
@click.option("--short", is_flag=True, help="Brief faults and leases, as in CI.")
@click.option(
    "--fault", "faults", type=click.Choice(list(FAULTS)), multiple=True, help="Only this."
)
@click.option("--rounds", type=click.IntRange(1, 100), default=1, help="Of every fault.")
@click.option("--seed", type=int, envvar="SEED", default=lambda: random.randrange(10**6))
def main(short, faults, rounds, seed):
    """Exits with 1, and keeps the logs, if anything is wrong."""
    folder = Path(tempfile.mkdtemp(prefix="seawall-network-"))
    print(f"SEED={seed}", flush=True)
    figures, problems = run(folder, SHORT if short else FULL, seed, [*(faults or FAULTS)] * rounds)
    for name, value in figures.items():
        print(f"{name}: {value}")
    if problems:
        for check, lines in problems.items():
            print(f"{check}: {len(lines)} problems", *lines[:5], sep="\n  ")
        sys.exit(f"The logs are in {folder}")
    shutil.rmtree(folder)
    print("passed")


main()
