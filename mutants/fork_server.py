"""Starts each pytest process as a fork of one that has already imported the large libraries.

Otherwise, importing takes longer than the few tests that kill most mutants.
"""

import ctypes
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

#: CLONE_NEWPID, CLONE_NEWIPC and CLONE_NEWNS of unshare(2).
NAMESPACES = 0x20000000 | 0x08000000 | 0x00020000
#: MS_REC and MS_PRIVATE of mount(2).
PRIVATE_MOUNTS = 0x4000 | 0x40000


class ForkServer:
    """The server's process, which imports `libraries`. It ends when this process does."""

    def __init__(self, libraries):
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, "pytest", *libraries],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def close(self):
        self._process.communicate()

    @contextmanager
    def pytest(self, folder, cwd, env, arguments):
        """Run pytest until the block ends. Its exit code appears in the file `folder`/exit."""
        pid = self._ask({"folder": str(folder), "cwd": str(cwd), "env": env, "args": arguments})
        try:
            yield
        finally:
            self._ask(pid)

    def _ask(self, request):
        with self._lock:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            return int(self._process.stdout.readline())


def _serve():
    """Start a run for each request that describes one, and stop one for each that is its id."""
    running = set()
    try:
        for request in map(json.loads, sys.stdin):
            if isinstance(request, int):
                running.remove(pid := request)
                _stop(pid)
            elif pid := os.fork():
                running.add(pid)
            else:
                try:
                    _run(**request)
                finally:
                    os._exit(1)
            print(pid, flush=True)
    finally:
        for pid in running:
            _stop(pid)


def _stop(pid):
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def _run(folder, cwd, env, args):
    os.setsid()
    os.chdir(cwd)
    os.environ.update(env)
    sys.path[:1] = env["PYTHONPATH"].split(os.pathsep)
    sys.dont_write_bytecode = False  # Or each process compiles the tests again.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open("pytest.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(1, 2)
    _isolate()
    if not (pid := os.fork()):
        os._exit(sys.modules["pytest"].main(args))
    while (ended := os.wait())[0] != pid:
        pass  # Process 1 of a namespace inherits the orphans.
    Path(folder, "exit").write_text(f"{os.waitstatus_to_exitcode(ended[1])}\n")


def _isolate():
    """Continue as process 1 of a new namespace, where the system allows that.

    Broken code can then signal only what its own test started, and all of that ends with the run.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "unshare") or libc.unshare(NAMESPACES):
        return
    if os.fork():
        os.wait()
        os._exit(0)
    if not libc.mount(None, b"/", None, PRIVATE_MOUNTS, None):
        libc.mount(b"proc", b"/proc", b"proc", 0, None)


if __name__ == "__main__":
    for library in sys.argv[1:]:
        importlib.import_module(library)
    gc.freeze()
    _serve()
