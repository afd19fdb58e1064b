"""`python -m soak`."""

import random
import shutil
import sys
import tempfile
from pathlib import Path

import click

from soak.faults import CYCLES, FAULTS
from soak.plan import PACES
from soak.run import Soak
from soak.sites import SITES

JOBS = {"postgres": 1_000_000, "sqlite": 100_000}


@click.command(context_settings={"show_default": True})
@click.option("--store", type=click.Choice(list(SITES)), default="postgres")
@click.option("--jobs", type=click.IntRange(1, 10**7), help="Unset: 1,000,000; a tenth on SQLite.")
@click.option("--minutes", type=click.FloatRange(0, 1440), default=8, help="At least this long.")
@click.option(
    "--pace", type=click.Choice(list(PACES)), default="full", help="Of faults and leases."
)
@click.option(
    "--fault", "faults", type=click.Choice(list(FAULTS)), multiple=True, help="Only this."
)
@click.option("--seed", type=int, envvar="SEED", default=lambda: random.randrange(10**6))
def main(store, jobs, minutes, pace, faults, seed):
    """Sends jobs, and a tenth as many runs. Exits with 1, and keeps the logs, if a check fails."""
    faults = [FAULTS[name] for name in faults]
    if not set(faults) <= set(CYCLES[store]):
        raise click.UsageError(f"{store} does not have each of those faults")
    folder = Path(tempfile.mkdtemp(prefix=f"seawall-soak-{store}-"))
    print(f"SEED={seed}, in {folder}", flush=True)
    soak = Soak(folder, store, pace, jobs or JOBS[store], minutes * 60, seed, faults)
    soak.run()

    for name, value in soak.figures.items():
        print(f"{name}: {value}")
    for name, levels in soak.levels.items():
        print(f"{name}, by quarter:", *(f"{level:.1f}" for level in levels))
    if soak.problems:
        for check, lines in soak.problems.items():
            print(f"{check}: {len(lines)} problems", *lines[:10], sep="\n  ")
        sys.exit(f"The ledger and the logs are in {folder}")
    shutil.rmtree(folder)
    print("passed")


main()
