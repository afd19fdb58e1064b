"""`seawall monitoring`: prints the Grafana dashboard or the alert rules that ship with seawall."""

from importlib import resources

import click

_FILES = {"grafana": "grafana.json", "alerts": "alerts.yml"}


@click.command("monitoring")
@click.argument("file", type=click.Choice(list(_FILES)))
def command(file: str) -> None:
    """Print a Grafana dashboard, or Prometheus alert rules, for seawall's metrics."""
    path = resources.files("seawall") / "telemetry" / "monitoring" / _FILES[file]
    click.echo(path.read_text("utf-8"), nl=False)
