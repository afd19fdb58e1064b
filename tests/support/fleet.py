"""Real processes that share a store, each running a few lines that a test gives it."""

import json
import subprocess
import sys
import textwrap
from contextlib import contextmanager

# Generous, so that a loaded machine is not mistaken for a store that is down.
LONG_STORE_TIMEOUT = {"store_timeout": "30s"}

_PRELUDE = """
import json, os, sys, time
import seawall

store = seawall.connect()
LONG_STORE_TIMEOUT = {"store_timeout": "30s"}

def say(value):
    print(json.dumps(value), flush=True)

def hear():
    return sys.stdin.readline().strip()
"""


class Member(subprocess.Popen):
    def hear(self):
        line = self.stdout.readline()
        assert line, "the process has ended"
        return json.loads(line)

    def say(self, text=""):
        self.stdin.write(f"{text}\n")
        self.stdin.flush()


@contextmanager
def fleet(site, code, size=1):
    """Processes that run `code`, where `store`, `say(value)` and `hear()` are defined."""
    command = [sys.executable, "-c", _PRELUDE + textwrap.dedent(code)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    members = [Member(command, env=site.env, **pipes) for _ in range(size)]
    try:
        yield members
    finally:
        for member in members:
            with member:
                member.kill()


def admitted(guard, tries):
    """How many of so many calls `guard` lets through."""
    import seawall

    count = 0
    for _ in range(tries):
        try:
            guard.call(int)
        except seawall.Rejected:
            continue
        count += 1
    return count
