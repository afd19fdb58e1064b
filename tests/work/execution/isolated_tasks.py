"""Functions that job processes import."""

import asyncio
import ctypes
import logging
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from contextvars import ContextVar
from decimal import Decimal
from pathlib import Path

import seawall
from tests.support.calls import holds_after_fork

AROUND = ContextVar("around", default=None)
WAS_LOADING = "SEAWALL_LOADING_JOB" in os.environ
EARLIER_JOBS = []


@contextmanager
def around(attempt):
    AROUND.set(attempt.id)
    yield


@seawall.Retry("decorated")
def describe(amount: Decimal) -> tuple[int, Decimal, str, str | None, float | None]:
    job = seawall.current_job()
    job.progress({"done": 1})
    logging.getLogger("shop").info("doubling %s", amount)
    return os.getpid(), amount * 2, job.id, AROUND.get(), seawall.remaining()


async def loop_id() -> tuple[int, int]:
    await asyncio.sleep(0)
    return os.getpid(), id(asyncio.get_running_loop())


def act(what, path=None):
    """Writes its process id, and that of a child, to `path`, and then does `what`."""
    if path:
        child = subprocess.Popen(["sleep", "100"])
        Path(f"{path}.new").write_text(f"{os.getpid()} {child.pid}")
        Path(f"{path}.new").replace(path)
    if what == "hold the GIL":
        re.match("(a*)*b", "a" * 100)
    elif what == "crash":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    elif what == "exit":
        os._exit(3)
    elif what == "sys.exit":
        sys.exit(3)
    elif what == "return a lock":
        return threading.Lock()
    elif what == "wait for a file":
        while not Path(f"{path}.go").exists():
            time.sleep(0.01)
    elif what == "wait until inactive":
        while seawall.current_job().active:
            time.sleep(0.01)
    return os.getpid()


async def sleep(path):
    Path(path).touch()
    try:
        await asyncio.sleep(100)
    finally:
        Path(path).write_text("cleaned up")


class Declined(Exception):
    def __init__(self, *, code):
        super().__init__("declined")
        self.code, self.lock = code, threading.Lock()


def fail(how, url=None):
    class Local(ConnectionError):
        retry_after = 7200

    if url:
        import httpx

        httpx.get(url, trust_env=False).raise_for_status()
    raise {
        "own": Declined(code=51),
        "local": Local("lost"),
        "permanent": seawall.PermanentError("no"),
        "later": seawall.Later("1h"),
        "rejected": seawall.BulkheadFull("full", retry_after=3600),
        "group": ExceptionGroup("both", [Declined(code=1), seawall.PermanentError("no")]),
    }[how]


def surroundings():
    """What the job's process, and a child that it forks, have of the worker."""
    descriptors = list(map(int, sys.argv[2:]))

    def is_detached():
        is_default = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        return is_default and socket_inode not in open_inodes() and holds_after_fork(lambda: True)

    def open_inodes():
        return {each.stat().st_ino for each in Path("/dev/fd").iterdir() if each.exists()}

    socket_inode = os.fstat(descriptors[0]).st_ino
    return {
        "inherited": any(map(os.get_inheritable, descriptors)),
        "fork is detached": holds_after_fork(is_detached),
        "loading": (WAS_LOADING, "SEAWALL_LOADING_JOB" in os.environ),
    }


def write():
    print("printed", end="")
    logging.getLogger("shop").warning("%d", "not a number")
    extra = {"order": 7, "lock": threading.Lock()}
    logging.getLogger("seawall").warning("100%% of %s", "it", exc_info=KeyError("k"), extra=extra)


def report(value):
    for job in EARLIER_JOBS:
        job.progress("stale")
    EARLIER_JOBS.append(seawall.current_job())
    seawall.current_job().progress(value)


def wait_until_active():
    while not seawall.current_job().active:
        time.sleep(0.001)
    seawall.current_job().progress("active")
    act("wait until inactive")


async def clean_up_slowly():
    job = seawall.current_job()
    job.progress("started")
    try:
        await asyncio.sleep(100)
    finally:
        await asyncio.sleep(0.02)
        job.progress("cleaned up")


def leave_a_call():
    seawall.TimeLimiter("a", timeout_duration="1ms")(time.sleep)(100)


def trace():
    seawall.work.hooks.install(lambda queue, task: {}, around)


def leave_a_thread():
    child = sys.modules["seawall.work.isolation.child"]
    child.IDLE_SECONDS = child._EXIT_SECONDS = 0.01
    threading.Thread(target=time.sleep, args=[100]).start()
