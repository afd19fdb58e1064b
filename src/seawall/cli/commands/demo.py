"""`seawall demo`: runs one of the demonstrations in `seawall.demo`, which are called *scenes*."""

import logging
import pkgutil
from importlib import import_module

import click
from rich.console import Console

from seawall.core.log import log
from seawall.demo import scenes

SCENES = sorted(module.name for module in pkgutil.iter_modules(scenes.__path__))


@click.command("demo")
@click.argument("scene", type=click.Choice(SCENES), required=False)
@click.option(
    "--dashboard", is_flag=True, help="Run a shop until stopped, and serve its dashboard."
)
@click.option("--port", type=click.IntRange(0, 65535), help="For --dashboard. Default: any.")
def command(scene: str | None, dashboard: bool, port: int | None) -> None:
    """Run a demo against real services on this machine. The default scene is flights."""
    # The scenes cause failures on purpose, and report them in their own output.
    log.addHandler(logging.NullHandler())
    console = Console(highlight=False)
    if dashboard and scene is not None:
        raise click.UsageError("--dashboard cannot be combined with a scene")
    if dashboard:
        import_module("seawall.demo.dashboard.app").play(console, port or 0)
    elif port is not None:
        raise click.UsageError("--port needs --dashboard")
    else:
        import_module(f"{scenes.__name__}.{scene or 'flights'}").play(console)
