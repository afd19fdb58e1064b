"""`seawall breakers`: lists the circuit breakers of every process, and overrides them.

Processes report their breakers' states to the store, and read overrides from it.
"""

import dataclasses
import time
from collections import Counter

import click

from seawall.cli.action_options import revision_option, with_author
from seawall.cli.output import json_option, print_json, print_rows
from seawall.cli.store_options import with_store
from seawall.core.durations import SECOND, describe
from seawall.core.wording import did_you_mean, printable
from seawall.policies.breaker.state import State
from seawall.policies.overrides import (
    FleetStatus,
    Override,
    fleet_status,
    release_override,
)
from seawall.policies.overrides.storage import OverrideRequest, submit
from seawall.stores import Store

# How long `force-open` waits for the processes to confirm, in seconds.
_CONFIRM_TIMEOUT = 3


@click.group("breakers")
def command() -> None:
    """See the circuit breakers of every process, and override them."""


@command.command("list")
@json_option
@with_store
def list_breakers(store: Store, as_json: bool) -> None:
    """Show each breaker's state in each live process, and any override."""
    status = fleet_status(store)
    if as_json:
        print_json([_entry(status, name) for name in status.names])
        return
    if not status.names:
        click.echo(
            f"No live process has reported a circuit breaker in the namespace {store.namespace!r}. "
            "One is listed only if it was built with this store, or is in a registry that was."
        )
        return
    table = []
    for name in status.names:
        override = status.overrides.get(name)
        note = "" if override is None else _describe_override(override, status.now)
        rows = [
            (each.breakers[name].value, f"{each.host}:{each.pid}")
            for each in status.processes
            if name in each.breakers
        ]
        for state, process in rows or [("-", "none")]:
            table.append((name, state, process, note))
            note = ""
    print_rows(("Breaker", "State", "Process", "Override"), table)


@command.command("force-open")
@click.argument("name")
@click.option(
    "--for",
    "duration",
    metavar="DURATION",
    help="How long, such as 30m. Default: until released.",
)
@with_author
@revision_option
@click.option("--unknown", is_flag=True, help="Continue even if no live process has this breaker.")
@with_store
def force_open(
    store: Store,
    name: str,
    duration: str | None,
    reason: str | None,
    by: str,
    if_revision: str | None,
    unknown: bool,
) -> None:
    """Make the breaker NAME reject every call, in every process."""
    status = fleet_status(store)
    if status.processes and name not in status.names and not unknown:
        hint = did_you_mean(name, status.names)
        raise click.ClickException(
            f"no live process has a circuit breaker {name!r}.{hint} To continue, add --unknown"
        )
    request = OverrideRequest.checked(
        name, State.FORCED_OPEN, duration, by, reason or "", if_revision
    )
    result = submit(store, request)
    held = _describe_override(result.override, result.override.since)
    note = "" if result.changed else "nothing changed. It was already "
    click.echo(printable(f"{name}: {note}{held}"))
    deadline = time.monotonic() + _CONFIRM_TIMEOUT
    while True:
        states = Counter(each.breakers.get(name) for each in fleet_status(store).processes)
        confirmed, total = states[State.FORCED_OPEN], states.total() - states[None]
        if confirmed == total or time.monotonic() > deadline:
            break
        time.sleep(0.1)
    if total:
        click.echo(f"{confirmed} of {total} live processes have confirmed.")
    else:
        click.echo(
            "No live process has reported this breaker. An override applies only to a breaker "
            "that was built with this store, or is in a registry that was."
        )


@command.command("release")
@click.argument("name")
@with_author
@revision_option
@with_store
def release(store: Store, name: str, reason: str | None, by: str, if_revision: str | None) -> None:
    """End the override of the breaker NAME."""
    if release_override(store, name, by=by, reason=reason or "", if_revision=if_revision) is None:
        raise click.ClickException(f"the circuit breaker {name!r} has no override")
    click.echo(f"{name}: released")


def _entry(status: FleetStatus, name: str) -> dict[str, object]:
    override = status.overrides.get(name)
    return {
        "name": name,
        "revision": status.revision_of(name),
        "override": None if override is None else dataclasses.asdict(override),
        "processes": [
            {"host": each.host, "pid": each.pid, "state": each.breakers[name]}
            for each in status.processes
            if name in each.breakers
        ],
    }


def _describe_override(override: Override, now: float) -> str:
    lasts = "until released"
    if override.until is not None:
        left = round(override.until - now)
        lasts = f"for {describe(SECOND * (left if left < 120 else round(left / 60) * 60))}"
    by, why = override.by and f", by {override.by}", override.reason and f": {override.reason}"
    return f"{override.state} {lasts}{by}{why}"
