"""SQL about PostgreSQL's catalogs: where a store's tables are, and who may use them.

`PostgresStore` runs these statements to find its tables, to check its privileges in `ping`, and
before and after a migration. `:name` is a parameter, and `{versions}` is seawall's table of schema
versions.
"""

#: For each schema with the table `:name`: whether it is on the search path, and whether this role
#: could have been using it. A path in the URL is a deliberate choice, which rules that out.
SCHEMAS_WITH_TABLE = """SELECT nspname, nspname = ANY(current_schemas(false)),
        has_table_privilege(c.oid, 'INSERT')
        AND (SELECT source <> 'client' FROM pg_settings WHERE name = 'search_path')
    FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace
    WHERE relname = CAST(:name AS name) AND relkind = 'r' ORDER BY nspname"""

#: Whether the database is read-only, and whether this role may create tables, write to those whose
#: names start with `:prefix`, and alter them. The last two are null if there are none.
RIGHTS = """SELECT current_setting('transaction_read_only'),
        has_schema_privilege(coalesce(min(nspname), current_schema()), 'CREATE'),
        bool_or(has_table_privilege(c.oid, 'INSERT')), bool_and(pg_has_role(relowner, 'USAGE'))
    FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace
    WHERE relname >= CAST(:prefix AS name) AND relname < CAST(:prefix || '~' AS name)
    AND strpos(substr(relname, length(:prefix) + 1), '__') = 0
    AND relkind = 'r' AND nspname = ANY(current_schemas(false))"""

#: Makes other migrations wait for this transaction. The key spells "seawall".
LOCK_MIGRATIONS = "SELECT 1 FROM pg_advisory_xact_lock(32481091610831980)"

MIGRATION_SETTINGS = (
    # Every other statement on a table queues behind one that waits to alter it.
    "SET LOCAL lock_timeout = '2s'",
    "SET LOCAL statement_timeout = 0",
    "SET LOCAL enable_seqscan = on",
    "SET LOCAL enable_hashjoin = on",
    # So that a migration whose client was killed releases its locks. PostgreSQL 13 lacks the
    # setting, and some other systems refuse it.
    """SELECT set_config(name, '1s', true) FROM pg_settings
    WHERE name = 'client_connection_check_interval' AND strpos(version(), 'linux') > 0""",
)

# Without this, a migration under an administrator's role would add tables that the application's
# role cannot use. A table's row type, unlike the table, is not touched by ALTER TABLE.
INHERIT_RIGHTS = """-- Gives what is new the owner and the grants of the existing tables.
DO $body$
DECLARE model pg_class; added record; given record;
BEGIN
    SELECT * INTO model FROM pg_class WHERE oid = CAST($name${versions}$name$ AS regclass);
    FOR added IN
        SELECT CASE relkind WHEN 'r' THEN 'TABLE' ELSE 'TYPE' END AS kind,
            CAST(CAST(c.oid AS regclass) AS text) AS name
        FROM pg_class AS c JOIN pg_type AS t ON t.oid = c.reltype
        WHERE relnamespace = model.relnamespace AND relkind IN ('r', 'c') AND c.oid <> model.oid
        AND starts_with(relname, 'seawall_') AND t.xmin = CAST(pg_current_xact_id() AS xid)
        UNION ALL SELECT 'FUNCTION', CAST(CAST(oid AS regprocedure) AS text)
        FROM pg_proc WHERE pronamespace = model.relnamespace
        AND starts_with(proname, 'seawall_') AND xmin = CAST(pg_current_xact_id() AS xid)
    LOOP
        FOR given IN
            SELECT CASE added.kind WHEN 'TABLE' THEN privilege_type ELSE 'ALL' END AS privilege,
            CASE grantee WHEN 0 THEN 'PUBLIC' ELSE CAST(CAST(grantee AS regrole) AS text) END AS who
            FROM aclexplode(coalesce(model.relacl, acldefault('r', model.relowner)))
            WHERE added.kind = 'TABLE' OR privilege_type = 'INSERT'
        LOOP
            EXECUTE format('GRANT %s ON %s %s TO %s',
                given.privilege, added.kind, added.name, given.who);
        END LOOP;
        IF pg_has_role(model.relowner, 'MEMBER')
            AND has_schema_privilege(model.relowner, model.relnamespace, 'CREATE') THEN
            EXECUTE format('ALTER %s %s OWNER TO %s',
                added.kind, added.name, CAST(model.relowner AS regrole));
        END IF;
    END LOOP;
END $body$"""
