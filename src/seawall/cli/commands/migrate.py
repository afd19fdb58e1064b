"""`seawall migrate`: creates or upgrades seawall's tables in a database, before a deploy.

Each *feature*, such as queues or the audit trail, has its own tables and its own version number,
which a `Schema` describes.
"""

from functools import partial

import click

from seawall.cli.store_options import with_store
from seawall.stores import Store, migrations
from seawall.stores.base import TIMEOUT
from seawall.stores.schema import Schema
from seawall.stores.sql import SqlStore
from seawall.work.storage.features import SCHEMAS


@click.command("migrate")
@click.option("--check", is_flag=True, help="Change nothing. Exit with 1 if not up to date.")
@click.option("--sql", is_flag=True, help="Change nothing. Print the pending SQL.")
@partial(with_store, creates=lambda given: not (given["check"] or given["sql"]))
def command(store: Store, check: bool, sql: bool) -> None:
    """Create or upgrade the tables of a store.

    Run it before a deploy, under a role that may create tables. Each feature is migrated in one
    transaction, so an interrupted run loses nothing and can be repeated.
    """
    if check and sql:
        raise click.UsageError("give --check or --sql, not both")
    if not isinstance(store, SqlStore):
        store.ping()
        click.echo(f"{store.description} has no tables to migrate.", err=sql)
        return
    # All are read first, so that a store which is too new for one feature is not changed at all.
    found = [(schema, migrations.stored_version(store, schema, TIMEOUT)) for schema in SCHEMAS]
    pending = [(schema, stored) for schema, stored in found if stored < schema.version]
    if sql:
        click.echo(_script(store, pending))
        return
    for schema, stored in found:
        if stored >= schema.version:
            outcome = f"up to date, at version {stored}"
        elif check:
            outcome = f"needs to be {_change(schema, stored)}"
        else:
            migrations.migrate(store, schema, migrations.COMMAND_TIMEOUT)
            outcome = _change(schema, stored)
        click.echo(f"{schema.feature}: {outcome}")
    if check and pending:
        raise click.ClickException("the store needs `seawall migrate`")


def _change(schema: Schema, stored: int) -> str:
    """Describe the migration of `schema` from the version `stored`, which is 0 for none."""
    if not stored:
        return f"created, at version {schema.version}"
    locks_out = schema.oldest_compatible > stored
    effect = "older releases cannot use" if locks_out else "the previous release can still use"
    return f"migrated from version {stored} to {schema.version}, which {effect}"


def _script(store: SqlStore, pending: list[tuple[Schema, int]]) -> str:
    """Return the SQL for `--sql`: all pending migrations, in one transaction."""
    if not pending:
        return "-- The tables are up to date."
    runner, begin = {
        "sqlite": ("sqlite3 -bail", "BEGIN IMMEDIATE;"),
        "postgresql": ("psql -v ON_ERROR_STOP=1", "BEGIN;"),
    }[store.engine]

    def printed(statements: list[str]) -> list[str]:
        return [f"{store.sql_text(each).strip()};" for each in statements]

    lines = [f"-- Run this with `{runner}`, which stops at the first error.", begin]
    lines += printed([*store.migration_lock(), *store.before_migration()])
    for schema, stored in pending:
        lines += ["", f"-- {schema.feature}: to be {_change(schema, stored)}"]
        lines += printed(migrations.statements(store.engine, schema, stored))
    return "\n".join([*lines, "", *printed(store.after_migration()), "COMMIT;"])
