"""`seawall lead`: runs a command on only one of several machines, or shows the current leaders.

The machines hold a leader election in the store. A *term* is one period of leadership. Its *fence*,
or fencing token, is a number that is larger for each later term.
"""

import dataclasses
import json
import os
import signal
from functools import partial

import click

from seawall.cli.store_options import with_store
from seawall.core.events import Event
from seawall.core.settings import Duration
from seawall.election import LeaderElection, leaders
from seawall.election.command import LeadingCommand
from seawall.election.events import LeaderDeposed, LeaderElected
from seawall.stores import Store


@click.command("lead")
@click.argument("name", required=False)
@click.argument("argv", metavar="[-- COMMAND...]", nargs=-1)
@click.option(
    "--lease",
    default="15s",
    show_default=True,
    help="How long a leader that has died keeps the leadership.",
)
@click.option(
    "--grace",
    default="10s",
    show_default=True,
    help="How long COMMAND may take to exit before it is killed.",
)
@click.option("--holder", help="This candidate's name, as others see it.  [default: host:pid]")
@click.option("--json", "as_json", is_flag=True, help="Without a command: print JSON.")
@partial(with_store, creates=lambda arguments: bool(arguments["argv"]))
def command(
    store: Store,
    name: str | None,
    argv: tuple[str, ...],
    lease: str,
    grace: str,
    holder: str | None,
    as_json: bool,
) -> None:
    """Run COMMAND only while this process leads the election NAME, or show the leaders.

    COMMAND gets the term's fencing token in SEAWALL_FENCE. It is stopped when leadership is lost
    or seawall is killed, and started again in the next term. Its child processes are always
    stopped with it. When COMMAND exits, seawall resigns and exits with the same status.
    """
    if name is None or not argv:
        _show(store, name, as_json)
        return
    if os.name != "posix":
        raise click.UsageError("running a command needs process groups, which Windows lacks")
    election = LeaderElection(name, store, lease=lease, holder=holder)
    leading = LeadingCommand(election, argv, Duration().check("--grace", grace))
    # A wrong address or password must fail now, and not be retried silently.
    store.ping()
    election.subscribe(_report, LeaderElected, LeaderDeposed)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: leading.stop(received))
    raise SystemExit(leading.run())


def _report(event: Event) -> None:
    if isinstance(event, LeaderElected):
        click.echo(f"seawall: leading {event.policy!r} with fence {event.fence}", err=True)
    elif isinstance(event, LeaderDeposed):
        click.echo(f"seawall: lost {event.policy!r}, because {event.reason}", err=True)


def _show(store: Store, name: str | None, as_json: bool) -> None:
    found = [leader for leader in leaders(store) if name in (None, leader.name)]
    if as_json:
        click.echo(json.dumps([dataclasses.asdict(leader) for leader in found], indent=2))
        return
    for leader in found:
        click.echo(
            f"{leader.name} is led by {leader.holder}, with fence {leader.fence} "
            f"and {leader.expires_in:.1f} s of its lease left"
        )
    if not found:
        click.echo("Nobody leads." if name is None else f"Nobody leads {name!r}.")
