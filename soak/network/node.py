"""One producer or worker. It writes what it was told and what it ran to a ledger.

It uses only the public interface, so that it also runs on an earlier release.
"""

import itertools
import json
import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress

import seawall

PRODUCER_THREADS = 12
# A process that was kept from running for this many seconds was not healthy.
MAX_PAUSE = 0.5


def build(store, lease, note=lambda *_, **__: None):
    """Returns the queue, its task and the workflow. No number of lost leases kills their work."""
    retry = seawall.Retry("again", max_attempts=100, wait_duration="100ms")
    queue = seawall.Queue("jobs", store, lease=lease, retry=retry)
    workflow = seawall.Workflow("runs", store, lease=lease, retry=retry)

    def attempt(name, key, seconds):
        note("started", name=name, key=key)
        time.sleep(seconds)
        note("ended", name=name, key=key)
        return name

    @queue.task
    def job(name, seconds):
        return attempt(name, seawall.current_job().id, seconds)

    @workflow.step
    def first(ctx):
        return attempt(f"{ctx.run_id} first", ctx.key, ctx.input)

    @workflow.step
    def second(ctx):
        return attempt(f"{ctx.run_id} second", ctx.key, 0)

    return queue, job, workflow


def produce(thread, job, workflow, lease, note, stopped):
    for n in itertools.count():
        name = f"{os.getpid()}-{thread}-{n}"
        # These outlast their lease, so they run once only if it is renewed.
        seconds = 1.3 * lease if thread < 2 else 0.02
        while True:
            if stopped.wait(lease / 5 if thread < 2 else 0.25):
                return
            try:
                if thread % 3 == 0:
                    job_id = job.options(key=name).enqueue(name, seconds).id
                    note("job", name=name, key=job_id)
                elif thread % 3 == 1:
                    note("run", name=workflow.start(seconds, id=name).id)
                else:
                    note("job", name=name, key=job.enqueue(name, seconds).id)
            except seawall.StoreUnavailable:
                if thread % 3 != 2:  # With a key or an id, it is safe to repeat.
                    continue
            break


def lead(store, lease, note, stopped):
    while not stopped.wait(0.2):
        election = seawall.LeaderElection("leader", store, lease=lease)
        with suppress(seawall.StoreUnavailable, seawall.NotElected), election.lead(0) as term:
            note("term", fence=term.fence)
            term.sleep(0.2)


def watch_for_pauses(note):
    while True:
        before = time.time()
        time.sleep(0.05)
        if time.time() - before > MAX_PAUSE:
            note("paused", since=before)


def main(role, ledger, lease, grace):
    logging.basicConfig(level="WARNING", format="%(created).2f %(message)s")
    file, lease = os.open(ledger, os.O_WRONLY | os.O_APPEND | os.O_CREAT), float(lease)

    def note(event, **facts):
        entry = {"event": event, "time": time.time(), "pid": os.getpid(), **facts}
        os.write(file, json.dumps(entry).encode() + b"\n")

    def spawn(target, *arguments):
        threading.Thread(target=target, args=arguments, daemon=True).start()

    spawn(watch_for_pauses, note)
    store = seawall.connect()
    queue, job, workflow = build(store, lease, note)
    if role == "worker":
        seawall.Worker(queue, workflow, concurrency=40, grace=float(grace)).run()
        return
    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    for thread in range(PRODUCER_THREADS):
        spawn(produce, thread, job, workflow, lease, note, stopped)
    spawn(lead, store, lease, note, stopped)
    # A signal that reaches another thread is handled only when this one wakes.
    while not stopped.is_set():
        time.sleep(0.05)


if __name__ == "__main__":
    main(*sys.argv[1:])
