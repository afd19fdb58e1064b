"""Uses a store from many greenlets. The argument says when gevent patches."""

import sys

from gevent import monkey

if sys.argv[1] == "before":
    monkey.patch_all()

import gc
import sqlite3

import gevent

import seawall

store = seawall.connect()
limiter = seawall.RateLimiter(
    "api",
    store=store,
    limit_for_period=25,
    limit_refresh_period="1d",
    algorithm="sliding_window",
    timeout_duration=0,
    store_timeout=30,
)
timer = seawall.TimeLimiter("t", timeout_duration=60)
has_jobs = not type(store).__name__.startswith("Redis")
if has_jobs:
    queue = seawall.Queue("q", store)
    double = queue.task(name="double")(lambda number: 2 * number)

if sys.argv[1] == "after use":
    timer.call(limiter.acquire)
if sys.argv[1] != "before":
    gc.freeze()
    monkey.patch_all()
if sys.argv[1] != "after use":
    timer.call(limiter.acquire)


def on_greenlets(function, count=40):
    greenlets = [gevent.spawn(function, number) for number in range(count)]
    return [each.get() for each in greenlets]


def is_admitted(_):
    try:
        timer.call(limiter.acquire)
    except seawall.RequestNotPermitted:
        return False
    return True


assert sum(on_greenlets(is_admitted)) == 24

if has_jobs:
    double.enqueue(0)
    # Another connection holds a lock, which a greenlet releases. So every wait must let it run.
    if hasattr(store, "path"):
        other = sqlite3.connect(store.path, isolation_level=None)
        other.execute("BEGIN IMMEDIATE")
    else:
        import os

        import psycopg

        other = psycopg.connect(os.environ["SEAWALL_STORE"])
        other.execute(f"LOCK TABLE seawall_{store.namespace}__jobs")
    gevent.spawn_later(0.1, other.rollback)
    jobs = on_greenlets(double.enqueue)
    seawall.Worker(queue).run_until_idle(timeout=60)
    assert [job.result(timeout=0) for job in jobs] == list(range(0, 80, 2))
print("done")
