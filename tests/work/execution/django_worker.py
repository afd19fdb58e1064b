"""Runs jobs, steps and undos that use Django, in a process of its own. Prints what it saw."""

import asyncio
import json
import sys
import tempfile

import django
import psycopg
from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connection

import seawall
from tests.support.servers import until
from tests.work.execution.subjects import SUBJECTS, attempts

url, name, extra = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
parts = psycopg.conninfo.conninfo_to_dict(url)
database = {key.upper(): parts[key] for key in ("user", "password", "host", "port")} | extra
database |= {"ENGINE": "django.db.backends.postgresql", "NAME": parts["dbname"]}
database.setdefault("OPTIONS", {})["application_name"] = name
settings.configure(DATABASES={"default": database})
django.setup()


def query(_):
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_sleep(0.005)")


async def async_orm(_):
    await sync_to_async(query)(_)


async def on_any_thread(_):
    await sync_to_async(query, thread_sensitive=False)(_)
    await asyncio.to_thread(query, _)


def on_backends(expression):
    with psycopg.connect(url, autocommit=True) as admin:
        sql = f"SELECT count({expression}) FROM pg_stat_activity WHERE application_name = %s"
        return admin.execute(sql, [name]).fetchone()[0]


def wave():
    """The errors of one wave of work, in which nothing is retried."""
    handles = [(subject, subject.submit()) for subject in subjects * 2]
    until(lambda: all(subject.outcome(handle) for subject, handle in handles))
    return [each.error(handle) for each, handle in handles if each.outcome(handle) != "done"]


with tempfile.TemporaryDirectory() as folder, seawall.connect(f"{folder}/store.db") as store:
    subjects = [
        kind(store, f"{title} {fn.__name__}").declare(fn, retry=attempts(1))
        for title, kind in SUBJECTS.items()
        for fn in (query, async_orm, on_any_thread)
    ]
    with seawall.Worker(*(each.source for each in subjects)):
        seen = {"before": wave()}
        if connection.pool is not None:
            stats = connection.pool.get_stats
            until(lambda: stats()["pool_available"] == stats()["pool_size"], 10)
            connection.close_pool()
        elif not database.get("CONN_MAX_AGE"):
            until(lambda: on_backends("*") == 0, 10)
        seen["dropped"] = on_backends("pg_terminate_backend(pid, 5000)")
        seen["after"] = wave()
print(json.dumps(seen))
