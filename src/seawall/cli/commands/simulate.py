"""`seawall simulate`: shows how the policies in a configuration file would behave in an incident.

This module reads the options and prints the reports. `seawall.simulation` does the work. A
*scenario* describes the traffic, and how the dependency fails over time.
"""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from rich.console import Console

from seawall.cli.user_modules import import_option, load_names, names_option
from seawall.core.log import log
from seawall.core.wording import printable
from seawall.policies import Pipeline
from seawall.simulation import Configured, Scenario, built_in, load_scenario, simulate
from seawall.simulation.image import check_can_plot, plot
from seawall.simulation.scenario import BUILT_IN
from seawall.simulation.terminal import show


@click.command("simulate")
@click.argument("config")
@click.argument("name")
@click.option(
    "--scenario",
    default="outage",
    metavar="NAME|FILE",
    help=f"One of {', '.join(BUILT_IN)}, or a scenario file. The default is outage.",
)
@click.option("--compare", metavar="CONFIG", help="Run this configuration too, side by side.")
@click.option("--unguarded", is_flag=True, help="Also run with no policies at all.")
@click.option("--processes", type=int, default=1, help="How many processes share the traffic.")
@click.option("--rate", type=float, help="Calls per second under normal load.")
@click.option("--capacity", type=int, help="How many calls the dependency works on at once.")
@click.option(
    "--latency", metavar="DURATION", help="The dependency's median latency, such as 50ms."
)
@click.option("--error-rate", type=float, help="The percentage of calls that normally fail.")
@click.option("--duration", metavar="DURATION", help="The length of the run, such as 10m.")
@click.option("--seed", type=int, default=0, help="The same seed gives the same run.")
@click.option("--profile", "profiles", multiple=True, help="An active profile. Can be repeated.")
@names_option
@import_option
@click.option(
    "--plot",
    "image",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also draw the timeline to this .png, .svg or .pdf file.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the reports as JSON.")
def command(
    config: str,
    name: str,
    scenario: str,
    compare: str | None,
    unguarded: bool,
    processes: int,
    seed: int,
    profiles: tuple[str, ...],
    names: str | None,
    image: Path | None,
    as_json: bool,
    **model: Any,
) -> None:
    """Show what the policies named NAME in CONFIG would do in an incident.

    The real policies run on a virtual clock against a model of the dependency. Nothing is called.
    """
    if compare == config:
        raise click.BadParameter("it is the same file as CONFIG", param_hint="--compare")
    if image is not None:
        check_can_plot(image)
    chosen = _scenario(scenario, {key: it for key, it in model.items() if it is not None})
    mapping = load_names(names)
    builds: dict[str, Any] = {}
    for file in filter(None, (config, compare)):
        builds[file] = Configured(file, name=name, profiles=profiles or None, names=mapping)
        for note in builds[file].notes:
            click.echo(printable(f"note: {file}: {note}"), err=True)
    if unguarded:
        builds["unguarded"] = lambda clock: Pipeline()
    with _without_logging_and_gc():
        reports = {
            title: simulate(build, chosen, processes=processes, seed=seed)
            for title, build in builds.items()
        }
    if as_json:
        listed = [{"config": title, **report.as_dict()} for title, report in reports.items()]
        click.echo(json.dumps(listed, indent=2))
    else:
        show(Console(highlight=False), reports)
    if image is not None:
        try:
            plot(reports, image)
        except OSError as error:
            raise click.FileError(str(image), error.strerror) from None


@contextmanager
def _without_logging_and_gc() -> Iterator[None]:
    """Turn off logging and collect garbage less often. Both slow a run in which most calls fail."""
    thresholds, was_disabled = gc.get_threshold(), log.disabled
    gc.set_threshold(20_000)
    log.disabled = True
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        log.disabled = was_disabled


def _scenario(given: str, overrides: dict[str, Any]) -> Scenario:
    is_file = given not in BUILT_IN and (Path(given).suffix or Path(given).exists())
    return load_scenario(given, **overrides) if is_file else built_in(given, **overrides)
