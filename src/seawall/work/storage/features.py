"""Lists the tables of all of seawall's features, for code that handles a whole database.

`seawall migrate` creates or upgrades each of `SCHEMAS`. A `Schema` is one feature's tables and
their migrations. The Django integration calls `delete_all_work` when Django flushes its database.
"""

import re

from seawall.stores import audit_sql, leases, shared_sql
from seawall.stores.sql import SqlStore
from seawall.work.storage import schema as work_schema

SCHEMAS = (*work_schema.SCHEMAS, leases.SCHEMA, shared_sql.SCHEMA, audit_sql.SCHEMA)


def delete_all_work(store: SqlStore) -> None:
    """For tests: delete every job, run and schedule.

    The leases of elections stay, because their fencing tokens must never go down.
    """
    names: set[str] = set()
    for schema in work_schema.SCHEMAS:
        store.ensure(schema)
        for statement in schema.statements(store.engine, 0):
            names.update(re.findall(r"CREATE TABLE \{(\w+)\}", statement))
    # A migration may have created a table only to rename it.
    tables = [name for name in sorted(names) if store.has_table(name, store.read)]
    store.batch([(f"DELETE FROM {{{name}}}", {}) for name in tables])
