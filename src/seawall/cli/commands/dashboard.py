"""`seawall dashboard`."""

import secrets
from contextlib import suppress

import click

from seawall.cli.store_options import with_store
from seawall.config import Registry
from seawall.health.events import OperatorAction
from seawall.stores import Store
from seawall.web.actuator import Actuator


@click.command("dashboard")
@with_store
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: a free port.")
@click.option(
    "--read-only", is_flag=True, help="Disable actions. Hide error messages, arguments and results."
)
def command(store: Store, port: int, read_only: bool) -> None:
    """Serve a dashboard of a store's breakers, queues, runs and leaders, on localhost only."""
    store.ping()
    token = secrets.token_urlsafe(24)
    actuator = Actuator(
        Registry(store=store),
        token=None if read_only else token,
        read_token=token if read_only else None,
    )
    actuator.subscribe(_show, OperatorAction)
    with actuator.serve(port) as server, suppress(KeyboardInterrupt):
        click.echo(f"Open {server.url}/actuator/dashboard#token={token}\nPress Ctrl+C to stop.")
        server.wait()


def _show(done: OperatorAction) -> None:
    click.echo(f"{done.action} on {done.target!r} by {done.by!r}, reason: {done.reason!r}")
