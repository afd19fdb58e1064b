"""The load: `python -m soak.producer INTERVAL FOLDER` sends rounds of jobs, runs and signals.

It sends at most one round in `INTERVAL` seconds, and slows down to the workers' rate. The file
`rounds` in `FOLDER` grows by a byte with each round. It ends when the file `enough` exists there.
"""

import itertools
import os
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import seawall
from soak import plan
from soak.service import invoice, ledger, pace, schedules, tasks, workflows


def persist(call):
    """Repeats a call until the store answers. A key or an id makes that safe."""
    while True:
        with suppress(seawall.StoreUnavailable):
            return call()
        time.sleep(0.1)


def enqueue(task, jobs):
    """`jobs` has the name and the further arguments of each job. Returns the last one."""
    since, task = time.time(), tasks[task]
    prepared = [
        task.options(key=name, partition=name.split("/")[1] or None).prepare(name, *arguments)
        for name, *arguments in jobs
    ]
    stored = persist(lambda: task.queue.enqueue_many(prepared))
    ids = [(name, job.id) for (name, *_), job in zip(jobs, stored, strict=True)]
    ledger.note_all("job", ids, since=since)
    return stored[-1].result


def enqueue_without_keys(number, count):
    """Such a call is not safe to repeat, so each try is a job of its own."""
    tries = itertools.count()

    def send():
        name, since = f"unkeyed//{number}/{next(tries)}", time.time()
        ledger.note("job", name, tasks["plain"].enqueue(name).id, since=since)

    for _ in range(count):
        persist(send)


def start(workflow, variant, number, n):
    name, since = f"{workflow}.{variant}.{number}.{n}", time.time()
    options = {"partition": variant} if workflow == "transfer" else {}
    if variant == "early":
        signal(name)
    run = persist(lambda: workflows[workflow].start(name, id=name, **options))
    ledger.note("run", name, run.id, since=since)
    return None if variant == "slow" else run.wait


def signal(run):
    for n in (1, 1, 2):  # The repeated key must change nothing.
        persist(partial(invoice.signal, run, "paid", n, key=n))


def jobs_of(number):
    """Returns the calls that enqueue the jobs of round `number`."""

    def names(queue, partitions, each):
        return [f"{queue}/{it}/{number}/{n}" for n in range(each) for it in partitions]

    # Partitions come and go, as accounts and tenants do.
    accounts, tenants = range(number, number + 40), range(number % 4 * 5, number % 4 * 5 + 5)
    batches = {
        "ordered": [(it, 0, n % 97 == 0) for n, it in enumerate(names("ordered", accounts, 5))],
        "capped": [(it, 0.01) for it in names("capped", tenants, 16)],
        "tenants": [(it,) for it in names("tenants", [number % 16], 40)],
        "metered": [(it,) for it in names("metered", [""], 0 if number % 10 else 200)],
        "async": [(it,) for it in names("async", [""], 300)],
    }
    unkeyed = 10
    rest = plan.JOBS_PER_ROUND - unkeyed - sum(map(len, batches.values()))
    # The first job of some rounds outlasts its lease, so it runs once only if that is renewed.
    batches["plain"] = [
        (it, 1.3 * pace.lease if (n, number % 5) == (0, 0) else 0, n % 100 == 1)
        for n, it in enumerate(names("plain", [""], rest))
    ]
    calls = [partial(enqueue, task, jobs) for task, jobs in batches.items() if jobs]
    return [*calls, partial(enqueue_without_keys, number, unkeyed)]


def runs_of(number):
    """Returns the calls that start the runs of round `number`."""
    counts = {
        ("order", "fails"): 8,
        ("order", "flaky"): 4,
        ("order", "slow"): number % 5 == 0,
        ("invoice", "early"): 4,
        ("invoice", "late"): 6,
        ("payout", "works"): 3,
        ("payout", "fails"): 1,
        ("basket", "works"): 4,
        ("basket", "fails"): 2,
        **{("transfer", f"account-{n}"): 1 for n in range(12)},
    }
    counts["order", "works"] = plan.RUNS_PER_ROUND - sum(counts.values())
    return [
        partial(start, *kind, number, n) for kind, count in counts.items() for n in range(count)
    ]


def signals_of(number):
    return [partial(signal, f"invoice.late.{number}.{n}") for n in range(6)]


def main(interval, folder):
    unfinished, signals = deque(), []
    with ThreadPoolExecutor(24) as pool:
        for number in itertools.count():
            began, jobs = time.monotonic(), jobs_of(number)
            waits = list(pool.map(lambda call: call(), [*jobs, *runs_of(number), *signals]))
            signals = signals_of(number)
            ledger.note("round", number)
            os.truncate(Path(folder, "rounds"), number + 1)
            if Path(folder, "enough").exists():
                break
            unfinished.append([*waits[: len(jobs)], *waits[len(jobs) :: 20]])
            if len(unfinished) > plan.ROUNDS_AHEAD:
                for wait in filter(None, unfinished.popleft()):
                    with suppress(seawall.JobNotFound, seawall.RunNotFound):  # Past its retention.
                        persist(wait)
            time.sleep(max(began + float(interval) - time.monotonic(), 0))
    ended = time.time()
    for call in signals:
        call()
    for schedule in schedules:
        while (tick := persist(schedule.record).last_tick) is None or tick.timestamp() < ended:
            time.sleep(0.1)
        persist(schedule.pause)


if __name__ == "__main__":
    main(*sys.argv[1:])
