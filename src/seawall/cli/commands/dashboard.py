"""`seawall dashboard`: serves the dashboard for a database, without running the application.

It starts an `Actuator` on localhost, and prints a URL that has the access token.
"""

import os
import secrets
from contextlib import suppress

import click

from seawall.cli.store_options import with_store
from seawall.config import Registry
from seawall.health.events import OperatorAction
from seawall.stores import Store
from seawall.web.actuator import Actuator

_TOKEN_VARIABLE = "SEAWALL_DASHBOARD_TOKEN"


@click.command("dashboard")
@with_store
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: a free port.")
@click.option(
    "--read-only", is_flag=True, help="Disable actions. Hide error messages, arguments and results."
)
def command(store: Store, port: int, read_only: bool) -> None:
    """Serve a dashboard of a store's breakers, queues, runs and workers, on localhost only.

    The token is new each time, unless the variable SEAWALL_DASHBOARD_TOKEN has one. With that and
    --port, a page that is open keeps working after a restart.
    """
    store.ping()
    fixed_token = os.environ.get(_TOKEN_VARIABLE, "").strip()
    token = fixed_token or secrets.token_urlsafe(24)
    actuator = Actuator(
        Registry(store=store),
        token=None if read_only else token,
        read_token=token if read_only else None,
    )
    actuator.subscribe(_show, OperatorAction)
    with actuator.serve(port) as server, suppress(KeyboardInterrupt):
        # A token that outlives this process must not end up in a log.
        access = f" and sign in with {_TOKEN_VARIABLE}" if fixed_token else f"#token={token}"
        click.echo(f"Open {server.url}/actuator/dashboard{access}\nPress Ctrl+C to stop.")
        server.wait()


def _show(done: OperatorAction) -> None:
    click.echo(f"{done.action} on {done.target!r} by {done.by!r}, reason: {done.reason!r}")
