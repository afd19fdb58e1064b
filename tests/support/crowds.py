"""Fills a store with many jobs and runs by SQL, far faster than a worker could."""

import seawall
from seawall.core.durations import DAY, SECOND
from seawall.work.storage.schema import JOBS

_NUMBERS = """WITH RECURSIVE numbers (n) AS (
    SELECT CAST(0 AS BIGINT) UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < :count)"""
# Oldest first: 10% dead, 20% ready, 10% delayed and 60% succeeded. So the newest jobs do not help
# to find any other state. Ten jobs finish at each time, as in a worker's batch.
_JOBS = f"""{_NUMBERS}, shaped AS (SELECT n, :start + n / 10 * :step AS at, CASE
        WHEN n < :count / 10 THEN 'dead' WHEN n < :count * 3 / 10 THEN 'ready'
        WHEN n < :count * 4 / 10 THEN 'delayed' ELSE 'succeeded' END AS state FROM numbers)
    INSERT INTO {{jobs}} (id, queue, task, state, run_at, enqueued_at, finished_at, fence,
        attempts, key, payload, error)
    SELECT '0' || (100000000 + n), 'queue' || (n % 3), 'task' || (n % 2), state,
        at + n % 10 + CASE WHEN state = 'delayed' THEN {DAY} ELSE 0 END, at,
        CASE WHEN state IN ('dead', 'succeeded') THEN at END, 1, 1,
        CASE WHEN n % 10 = 0 THEN 'key' || n END, '[[' || n || '],{{}}]',
        CASE WHEN state = 'dead' THEN 'OSError: order ' || n END
    FROM shaped"""
_COPY = "FROM numbers CROSS JOIN %s AS original WHERE original.%s = :original"
_STATUS = "CASE WHEN n < :count / 10 THEN 'needs_attention' ELSE 'completed' END"
_AT = ":start + n * :step"
_RUNS = (
    f"""INSERT INTO {{runs}} (job, workflow, plan, status, length, writer, started_at, updated_at)
        SELECT :prefix || n, workflow, plan, {_STATUS}, length, writer, {_AT}, {_AT}
        {_COPY % ("{runs}", "job")}""",
    f"""INSERT INTO {{jobs}} (id, queue, task, state, run_at, enqueued_at, finished_at)
        SELECT :prefix || n, queue, task,
            CASE WHEN n < :count / 10 THEN 'dead' ELSE 'succeeded' END, {_AT}, {_AT}, {_AT}
        {_COPY % ("{jobs}", "id")}""",
    f"""INSERT INTO {{journal}} (job, base, at, entries) SELECT :prefix || n, base, at, entries
        {_COPY % ("{journal}", "job")}""",
    f"""INSERT INTO {{run_tags}} (workflow, name, value, started_at, job)
        SELECT 'order', 'customer', 'c' || (n / 5), {_AT}, :prefix || n FROM numbers""",
    f"""INSERT INTO {{run_tags}} (workflow, name, value, started_at, job)
        SELECT 'order', 'region', 'eu', {_AT}, :prefix || n FROM numbers""",
)
_TIMEOUT, _HOUR = 300 * SECOND, 3600 * SECOND


def job_id(number):
    return f"0{100_000_000 + number}"


def _values(store, count):
    """Spreads the times over the hour before the last, so that no retention has passed."""
    [(now,)] = store.read("SELECT {now}")
    return {"count": count, "start": now - 2 * _HOUR, "step": _HOUR // count}


def add_jobs(store, count):
    """Adds jobs of `task0` and `task1` to `queue0` to `queue2`. Every tenth has the key `keyN`."""
    store.ensure(JOBS)
    store.execute(_JOBS, _values(store, count), timeout=_TIMEOUT)


def add_runs(store, count):
    """Adds the runs `0`, `1`, ... of `order`. Five share each tag `customer`, and all `region`.

    They are copies of one real run. The oldest tenth is listed as `needs_attention`.
    """
    order = seawall.Workflow("order", store)
    order.step(name="pay")(lambda ctx: None)
    order.start(id="original")
    seawall.Worker(order).run_until_idle()
    values = _values(store, count)
    values.update(original="workflow:order:original", prefix="workflow:order:")
    store.batch([(f"{_NUMBERS} {sql}", values) for sql in _RUNS], timeout=_TIMEOUT)
