"""Records which statements each test runs. The probes that probes.py inserts call this module."""

import os
from contextlib import suppress
from pathlib import Path

#: The numbers of the statements that this process has run during the current test.
seen = set()
#: The pytest process, which writes once for each test. Its children may be killed at any time.
pytest_pid = None


def reach(number):
    seen.add(number)
    if os.getpid() != pytest_pid:
        # A child inherits the variable that names the test.
        write(os.environ.get("MUTANTS_TEST", ""), [number])


def write(test, numbers):
    with suppress(OSError, KeyError), Path(os.environ["MUTANTS_REACHED"]).open("ab", 0) as log:
        log.write(f"{' '.join(map(str, numbers))}|{test}\n".encode())
