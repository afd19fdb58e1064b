"""Partitions under real worker processes that are killed and paused, while jobs fail and arrive."""

import os
import random
import signal
import time
from collections import defaultdict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain

import psycopg
import pytest

import seawall
from tests.support.fleet import fleet
from tests.support.servers import until
from tests.support.stores import on

LEASE = 0.4
CAP = 2
TENANTS = "abc"

WORKER = f"""
import logging
logging.disable()
ledger = os.open(hear(), os.O_WRONLY | os.O_APPEND)
retry = seawall.Retry("jobs", max_attempts=1000, wait_duration="5ms")
settings = dict(lease={LEASE}, retry=retry)
ordered = seawall.Queue("ordered", store, ordered=True, **settings)
capped = seawall.Queue("capped", store, max_running_per_partition={CAP}, **settings)

def work(n, seconds, fails):
    job, began = seawall.current_job(), time.monotonic()
    for pause in (0, seconds):
        time.sleep(pause)
        now = time.monotonic()
        # Read after the time, so the lease was held from `began` until `now`.
        if job.active:
            line = f"{{job.queue}} {{job.partition}} {{n}} {{job.fence}} {{began}} {{now}}"
            os.write(ledger, f"{{line}} {{os.getpid()}}\\n".encode())
    if fails and job.attempt == 1:
        raise ValueError

ordered.task(work)
capped.task(work)
seawall.Worker(ordered, capped).run()
"""

Attempt = namedtuple("Attempt", "began ended n fence pid")


def read_ledger(ledger):
    """Returns the times for which attempts held their leases, by queue and partition."""
    attempts = defaultdict(dict)
    for line in ledger.read_text().split("\n")[:-1]:
        queue, partition, n, fence, began, ended, pid = line.split()
        attempt = Attempt(float(began), float(ended), int(n), int(fence), int(pid))
        attempts[queue, partition][n, fence] = attempt
    return {key: sorted(each.values()) for key, each in attempts.items()}


def most_at_once(attempts):
    changes = sorted([(a.began, 1) for a in attempts] + [(a.ended, -1) for a in attempts])
    running = most = 0
    for _, change in changes:
        running += change
        most = max(most, running)
    return most


def storm(site, tmp_path, faults, seed):
    chance, ledger, store = random.Random(seed), tmp_path / "ledger", site.connect()
    ledger.touch()
    queues = [seawall.Queue("ordered", store, ordered=True), seawall.Queue("capped", store)]
    tasks = [queue.task(name="work")(lambda n, seconds, fails: None) for queue in queues]
    jobs = {(task, tenant): [] for task in tasks for tenant in TENANTS}

    def enqueue(count, seconds):
        for (task, tenant), line in jobs.items():
            for _ in range(count):
                options = task.options(partition=tenant, priority=chance.randrange(3))
                line.append(options.enqueue(len(line), seconds, chance.random() < 0.2))

    def running_last_job():
        """Returns the worker that has started the last job of an ordered partition."""
        last = len(jobs[tasks[0], "a"]) - 1
        pids = [a.pid for a in read_ledger(ledger).get(("ordered", "a"), ()) if a.n == last]
        return next((each for each in workers if each.pid in pids), None)

    def start():
        [worker] = stack.enter_context(fleet(site, WORKER))
        worker.say(ledger)
        return worker

    with ExitStack() as stack:
        workers = [start() for _ in range(3)]
        for fault in faults:
            enqueue(4, 0.02)
            enqueue(1, 0.15)
            victim = until(running_last_job)
            if fault == "kill":
                victim.kill()
                workers[workers.index(victim)] = start()
            else:
                victim.send_signal(signal.SIGSTOP)
                time.sleep(2.5 * LEASE)
                victim.send_signal(signal.SIGCONT)
        enqueue(4, 0.02)
        for job in chain(*jobs.values()):
            job.result(120)

    attempts = read_ledger(ledger)
    for tenant in TENANTS:
        order = [each.n for each in attempts["ordered", tenant]]
        assert order == sorted(order)
        assert most_at_once(attempts["ordered", tenant]) == 1
        assert most_at_once(attempts["capped", tenant]) <= CAP
    assert max(most_at_once(attempts["capped", tenant]) for tenant in TENANTS) == CAP
    assert any(each.fence > 1 for tenant in TENANTS for each in attempts["ordered", tenant])
    return attempts


def test_order_and_cap_hold_through_a_kill(sql_site, tmp_path):
    storm(sql_site, tmp_path, ["kill"], seed=1)


@pytest.mark.chaos
def test_order_and_cap_hold_through_many_kills_and_pauses(sql_site, tmp_path):
    seed = int(os.environ.get("SEED") or random.randrange(10**6))
    print(f"\nSEED={seed}")
    faults = random.Random(seed).choices(["kill", "pause"], k=12)

    attempts = storm(sql_site, tmp_path, faults, seed)

    every = [each for partition in attempts.values() for each in partition]
    print(f"{sql_site.kind}: {len(every)} attempts, {sum(a.fence > 1 for a in every)} repeated")


ECHO_WORKER = """
queue = seawall.Queue("q", store, ordered=True)
queue.task(name="echo")(lambda n: time.monotonic())
seawall.Worker(queue).run()
"""


@pytest.mark.chaos
@on("postgres", "pgbouncer")
def test_no_job_is_stranded_when_its_partition_empties_during_its_commit(site, store):
    """Each producer has a partition, and adds nothing that could repair a missing turn."""
    echo = seawall.Queue("q", store, ordered=True).task(name="echo")(lambda n: None)

    def produce(tenant):
        chance = random.Random(tenant)
        with psycopg.connect(site.url, prepare_threshold=None) as conn:
            conn.isolation_level = psycopg.IsolationLevel(2 + tenant % 2)
            for _ in range(150):
                jobs = []
                for n in range(3):
                    options = {"conn": conn} if chance.random() < 0.5 else {}
                    jobs.append(echo.options(partition=tenant, **options).enqueue(n))
                    conn.commit()
                    time.sleep(chance.uniform(0, 0.004))
                starts = [job.result(30) for job in jobs]
                assert starts == sorted(starts)

    with fleet(site, ECHO_WORKER, 3), ThreadPoolExecutor(6) as pool:
        list(pool.map(produce, range(6)))
