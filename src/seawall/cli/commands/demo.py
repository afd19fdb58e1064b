"""`seawall demo`."""

import pkgutil
from importlib import import_module

import click
from rich.console import Console

from seawall.demo import scenes

SCENES = sorted(module.name for module in pkgutil.iter_modules(scenes.__path__))


@click.command("demo")
@click.argument("scene", type=click.Choice(SCENES), default="flights")
def command(scene: str) -> None:
    """Watch seawall at work against real services on this machine."""
    import_module(f"{scenes.__name__}.{scene}").play(Console(highlight=False))
