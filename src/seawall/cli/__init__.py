"""The `seawall` command line. `main` is its entry point.

Each subcommand is a module in `commands/`. The other modules here have the options and the output
that several subcommands share. A `SeawallError` is printed as one line, with no traceback.
"""

import pkgutil
from importlib import import_module
from typing import Any

import click

from seawall.cli import commands
from seawall.core.errors import SeawallError


class _Commands(click.Group):
    """Finds each subcommand in `commands/` and imports only the one that runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(f"{commands.__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SeawallError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="seawall")
def main() -> None:
    """Keep a service working when what it depends on is slow, down or overloaded."""
