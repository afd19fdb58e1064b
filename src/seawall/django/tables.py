"""Creates and migrates seawall's tables as part of `manage.py migrate`.

seawall's tables are not Django models, and have migrations of their own. So `apps.py` connects
`on_post_migrate` to Django's signal. Django sends the same signal when it flushes a test database,
and then all jobs, workflow runs and audit entries are deleted.
"""

import sys
from contextlib import closing
from typing import Any, cast

from seawall.django import database, under_test
from seawall.stores import migrations
from seawall.stores.base import TIMEOUT
from seawall.stores.sql import SqlStore
from seawall.work.storage.features import SCHEMAS, delete_all_work


def on_post_migrate(using: str, verbosity: int = 1, **details: Any) -> None:
    """Receives Django's signal, which `migrate` sends with a `plan`, and `flush` without one."""
    if (project := database.store_in(using)) is None:
        return
    is_flush = "plan" not in details
    if is_flush and not under_test.is_active():
        return
    borrowed = None
    if under_test.is_active():
        under_test.after_migrate(using)
        borrowed = under_test.store_for(using, project.namespace)
    if borrowed is None and not project.is_usable:
        return
    # Closed afterwards, because a parallel test run copies the database.
    with closing(cast(SqlStore, borrowed or project.open_new())) as store:
        # All are read first, so that a store which is too new for one is not changed at all.
        found = [(schema, migrations.stored_version(store, schema, TIMEOUT)) for schema in SCHEMAS]
        for schema in (schema for schema, stored in found if stored < schema.version):
            migrations.migrate(store, schema, migrations.COMMAND_TIMEOUT)
            if verbosity:
                out = details.get("stdout") or sys.stdout
                out.write(f"  Migrated seawall's {schema.feature} tables\n")
        if is_flush:
            delete_all_work(store)
            store.execute("DELETE FROM {audit}")
