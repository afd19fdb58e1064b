"""Attempts that return with a Django transaction open."""

import json
import subprocess
import sys
import uuid
from urllib.parse import urlparse

PROGRAM = """
import json, sys
import django, seawall
from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connection, transaction

table, database = sys.argv[1], json.loads(sys.argv[2])
settings.configure(DATABASES={"default": database})
django.setup()
queue = seawall.Queue("q", seawall.connect("jobs.db"))

@queue.task
def write(how):
    if how == "atomic":
        transaction.atomic().__enter__()
    if how == "manual":
        transaction.set_autocommit(False)
    connection.cursor().execute(f"INSERT INTO {table} VALUES (%s)", [how])

@queue.task
async def write_async(how):
    await sync_to_async(write.fn)(how)

ways = ["atomic", "plain", "manual", "plain"]
jobs = write.enqueue_many(ways) + write_async.enqueue_many(ways)
seawall.Worker(queue, concurrency=1).run_until_idle(timeout=60)
print(json.dumps([job.record().error or job.state for job in jobs]))
"""


def test_an_open_transaction_fails_its_own_attempt_and_no_other(postgres, tmp_path):
    url, table = urlparse(postgres.url), f"orders_{uuid.uuid4().hex}"
    postgres.sql(f"CREATE TABLE {table} (how TEXT)")
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": "postgres",
        "USER": url.username,
        "PASSWORD": url.password,
        "HOST": url.hostname,
        "PORT": url.port,
        "OPTIONS": {"pool": {"min_size": 1, "max_size": 1, "timeout": 20}},
    }
    command = [sys.executable, "-c", PROGRAM, table, json.dumps(database)]

    ended = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE)

    outcomes = json.loads(ended.stdout)
    assert ["OutsideTransaction" in each for each in outcomes[::2]] == [True] * 4
    assert outcomes[1::2] == ["succeeded"] * 4
    assert postgres.sql(f"SELECT how FROM {table}") == [("plain",)] * 4
