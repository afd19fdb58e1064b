"""The module that real worker processes run. They write what they do to the file `LEDGER`."""

import os
import signal
import time

import seawall
from seawall import events


def define(store, lease, attempts):
    retry = seawall.Retry("jobs", max_attempts=attempts, wait_duration="10ms")
    queue = seawall.Queue("jobs", store, lease=lease, retry=retry)
    queue.task(work)
    queue.task(poison)
    queue.task(fork_and_terminate)
    return queue


def note(what, job, fence=0):
    ledger = os.open(os.environ["LEDGER"], os.O_WRONLY | os.O_APPEND)
    os.write(ledger, f"{what} {job} {fence} {os.getpid()} {time.time()}\n".encode())
    os.close(ledger)


def work(seconds=0, gate=None):
    job = seawall.current_job()
    note("started", job.id, job.fence)
    time.sleep(seconds)
    while gate and not os.path.exists(gate):  # noqa: PTH110
        time.sleep(0.01)
    return job.fence


def fork_and_terminate():
    ready, tell = os.pipe()
    if not (child := os.fork()):
        os.write(tell, b".")
        for _ in range(2000):
            time.sleep(0.01)
        os._exit(0)
    os.read(ready, 1)
    os.kill(child, signal.SIGTERM)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def poison():
    time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


if "LEDGER" in os.environ:
    jobs = define(seawall.connect(), os.environ["LEASE"], int(os.environ["ATTEMPTS"]))
    jobs.subscribe(lambda event: note("settled", event.job), events.JobSucceeded)
    jobs.subscribe(lambda event: note("refused", event.job, event.fence), events.JobLeaseLost)
    # A test run in a shell's background starts with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    note("loaded", "-")
