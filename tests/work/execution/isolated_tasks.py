"""Functions that job processes import."""

import asyncio
import ctypes
import logging
import os
import re
import resource
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from contextvars import ContextVar
from decimal import Decimal
from pathlib import Path

import seawall

AROUND = ContextVar("around", default=None)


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
