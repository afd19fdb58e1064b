"""Checks of the store's tables after the load. `sql` runs a query and returns its rows."""

#: These hold only work, so they are empty once all of it has passed its retention.
WORK_TABLES = ("jobs", "partitions", "held_slots", "runs", "journal", "messages", "run_tags")
_UNFINISHED = """SELECT queue, state, count(*) FROM seawall_jobs
    WHERE state <> 'succeeded' GROUP BY queue, state
    UNION ALL SELECT workflow, status, count(*) FROM seawall_runs
    WHERE status NOT IN ('completed', 'compensated') GROUP BY workflow, status"""


def unfinished(sql):
    for name, state, count in sorted(sql(_UNFINISHED)):
        yield f"{name} has {count} that are {state}"


def leftovers(sql):
    for table in WORK_TABLES:
        # Each queue keeps one row for its jobs that have no partition.
        where = "WHERE name <> ''" if table == "partitions" else ""
        if count := sql(f"SELECT count(*) FROM seawall_{table} {where}")[0][0]:
            yield f"seawall_{table} still has {count} rows"
