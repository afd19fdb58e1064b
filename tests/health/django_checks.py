"""Checks that use Django's connection to PostgreSQL. For a process of their own."""

import asyncio

import django
import psycopg
from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connection, connections

from seawall import Health, TimeLimiter, checks

NAME = "django-health-checks"


def set_up(url):
    options = psycopg.conninfo.conninfo_to_dict(url)
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": options.pop("dbname", "postgres"),
    }
    settings.configure(DATABASES={"default": {**database, "OPTIONS": options}})
    django.setup()
    settings.DATABASES["default"]["OPTIONS"]["application_name"] = NAME


def query():
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")


async def query_async():
    await sync_to_async(query)()


CHECKS = {
    "plain": lambda: query,
    "async": lambda: query_async,
    "ready-made": lambda: checks.sql(connection),
    "ready-made, by alias": lambda: checks.sql(connections["default"]),
}


def statuses_after_a_drop(url, kind, max_age):
    """The status before the server drops every connection, and in the three runs after that."""
    settings.DATABASES["default"]["CONN_MAX_AGE"] = max_age
    health = Health()
    health.add("db", CHECKS[kind](), cache=0, timeout="30s")

    async def main():
        statuses = [(await health.run_async()).status]
        drop_all(url)
        return statuses + [(await health.run_async()).status for _ in range(3)]

    statuses = asyncio.run(main())
    # Time limiters use the same threads.
    TimeLimiter("other", timeout_duration="30s").call(query)
    drop_all(url)
    return statuses


def drop_all(url):
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute(
            "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity"
            " WHERE application_name = %s",
            [NAME],
        )
