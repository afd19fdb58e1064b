"""Three real workers that are killed, redeployed and cut off from their store."""

import json
import random
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from itertools import pairwise

import pytest

from seawall.core.durations import MILLISECOND
from tests.support.doc_tables import ROOT
from tests.support.servers import until
from tests.support.stores import on
from tests.work.schedules import fleet_app


@pytest.fixture
def start(site):
    processes = []

    def start(release):
        command = [sys.executable, "-m", "seawall", "worker", fleet_app.__name__]
        env = site.env | {"RELEASE": release}
        processes.append(subprocess.Popen(command, cwd=ROOT, env=env, stderr=subprocess.DEVNULL))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def interrupt(site, store, seconds):
    if site.server is None:
        with closing(sqlite3.connect(store.description.removeprefix("sqlite:///"), 60)) as db:
            db.execute("BEGIN IMMEDIATE")
            time.sleep(seconds)
    else:
        site.server.kill()
        time.sleep(seconds)
        site.server.start()
        store.close()


def storm(site, start, rounds):
    chance, store = random.Random(1), site.connect()
    queue, _, schedules = fleet_app.define(store)

    def catch_up():
        now = time.time()
        for each in schedules:
            until(
                lambda s=each: (r := s.record()) and r.last_tick and r.last_tick.timestamp() > now
            )

    workers = [start("old") for _ in range(3)]
    catch_up()
    for number in range(rounds):
        time.sleep(chance.uniform(0, 0.1))
        workers[number % 3].send_signal(signal.SIGTERM if number % 4 == 3 else signal.SIGKILL)
        workers[number % 3] = start("new" if number >= rounds - 3 else "old")
        if number % 3 == 1:
            interrupt(site, store, chance.uniform(0.2, 0.5))
        if number % 6 == 5:
            workers[0].send_signal(signal.SIGSTOP)
            time.sleep(1)
            workers[0].send_signal(signal.SIGCONT)
        catch_up()
    for each in schedules:
        each.pause()
    until(lambda: (stats := queue.stats()).depth + stats.running == 0)

    jobs = store.read(
        "SELECT scheduled_for, state, payload FROM {jobs} WHERE queue = 'q' ORDER BY 1"
    )
    pages = store.read("SELECT entries FROM {journal} WHERE base = 0")
    runs = sorted(int(page.split('"scheduled_for":')[1].lstrip()[:19]) for (page,) in pages)
    for ticks in ([row[0] for row in jobs], runs):
        assert {later - tick for tick, later in pairwise(ticks)} == {100 * MILLISECOND}
    assert {row[1] for row in jobs} == {"succeeded"}
    assert [json.loads(row[2])[0] for row in (jobs[0], jobs[-1])] == [["old"], ["new"]]


@pytest.mark.chaos
@on("sqlite", "postgres")
def test_every_tick_makes_exactly_one_job(site, start):
    storm(site, start, rounds=24)
