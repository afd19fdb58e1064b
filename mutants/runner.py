"""Runs the tests of a copy of the project, against one mutant or none."""

import functools
import importlib.util
import json
import os
import re
import shutil
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mutants import NOT_BEHAVIOUR
from mutants.probes import insert_probes

#: A test hangs if it takes this long, beyond five times its usual duration.
HANG_SECONDS = 20
#: The longest wait for pytest to start, or to collect a file.
START_SECONDS = 180
#: What running a test costs beyond its body, and what collecting a file costs.
TEST_SECONDS, FILE_SECONDS = 0.02, 0.1
#: In the name of a test that probably starts a server. Its twin on SQLite goes first.
SERVERS = re.compile("postgres|pgbouncer|redis")
#: The tests that compare the Lua and SQL files with their Python twins.
SCRIPT_TESTS = "tests/stores/test_lua.py"


class Failure(NamedTuple):
    test: str
    reason: str


@contextmanager
def _temporary_folder():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        Path(name).chmod(0o755)  # The servers may run as another user.
        yield Path(name)


def _words(text):
    return {word[:5] for word in re.findall("[a-z]{3,}", text.lower())}


def _lines(file):
    """The complete lines of a file that may still be growing."""
    return file.read_text().split("\n")[:-1] if file.exists() else []


def read_probes(folder, addresses):
    fingerprints, tests, reached = {}, {}, defaultdict(set)
    for line in _lines(folder / "collected"):
        fingerprints.update(json.loads(line))
    for line in _lines(folder / "reached"):
        numbers, _, test = line.partition("|")
        reached[test].update(map(int, numbers.split()))
    for test, outcome, seconds, _ in map(json.loads, _lines(folder / "journal")):
        # A test that failed may have stopped early. Without a fingerprint, it is probed again.
        fingerprint = fingerprints[test] if outcome == "passed" else None
        tests[test] = [fingerprint, seconds, sorted(reached[test])]
    return fingerprints, {"addresses": addresses, "tests": tests}


class Project:
    """A copy of the project in `root`, whose package is src/`package`."""

    def __init__(self, root, package, server):
        self.root, self.package, self._server = root, package, server
        #: The usual duration of each test.
        self.seconds = {}

    def source(self, mutant):
        return (self.root / "src" / self.package / mutant.path).read_bytes()

    @contextmanager
    def _scratch(self):
        """A temporary folder, and the copy of the package in it."""
        with _temporary_folder() as folder:
            shutil.copytree(self.root / "src", folder / "src")
            yield folder, folder / "src" / self.package

    def _pytest(self, folder, *arguments):
        options = ["-q", "--tb=no", "-p", "no:cacheprovider", "-p", "no:xdist"]
        # The package has a pytest plugin, so pytest would compile all of it again in each copy.
        options += ["--assert=plain"]
        options += ["-p", "mutants.plugin", f"--journal={folder}/journal", *arguments]
        paths = [folder / "src", self.root, Path(__file__).parents[1]]
        env = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "TMPDIR": str(folder)}
        env |= {"MUTANTS_REACHED": str(folder / "reached"), "PYTHONDONTWRITEBYTECODE": ""}
        return self._server.pytest(folder, self.root, env, options)

    @contextmanager
    def probed(self):
        """A copy of the source with probes. Yields a function that runs test files on it."""
        with self._scratch() as (copy, package):
            yield functools.partial(self._probe, copy / "src", insert_probes(package))

    def _probe(self, source, addresses, mapped, files):
        """Run the tests that are new or changed since `mapped`, and record what they reach.

        Returns the fingerprint of every test in `files`, and a layer for `LineMap`.
        """
        with _temporary_folder() as folder:
            (folder / "src").symlink_to(source)
            (folder / "mapped").write_text(json.dumps(mapped))
            options = ["-k", NOT_BEHAVIOUR, f"--mapped={folder}/mapped"]
            with self._pytest(folder, *options, *files):
                while not (code := _lines(folder / "exit")):
                    time.sleep(0.1)
            if int(code[0]) not in (0, 1, 5):  # Passed, failed, or nothing to run.
                raise SystemExit(f"pytest could not run: see {self.root / 'pytest.log'}")
            return read_probes(folder, addresses)

    def choose(self, mutant, tests, budget, killers=()):
        """The nearest and quickest of `tests`, up to `budget` seconds. `killers` come first.

        `tests` has the focus of each, from `LineMap.focus_on`.
        """
        above = self.source(mutant)[: mutant.end].decode()
        names = re.findall(r"(?m)(?:^\s*(?:async )?def |^class |^(?=\w+ =))(\w+)", above)
        words = _words(" ".join([mutant.path, *names[-1:], above.rpartition("\n")[2]]))
        in_names = Counter(word for test in tests for word in _words(test) & words)
        variants, ranks = Counter(), {}

        def cost(test):
            return self.seconds[test] + 0.1 + 0.3 * bool(SERVERS.search(test))

        for test in sorted(tests, key=cost):
            # A word that few of the tests have in their names says more.
            nearness = sum(1.5 - in_names[word] / len(tests) for word in _words(test) & words)
            nearness += 4 * tests[test] + 5 * (test in killers)
            nearness += 5 * (test.startswith(SCRIPT_TESTS) and not mutant.path.endswith(".py"))
            variants[function := test.partition("[")[0]] += 1
            ranks[test] = cost(test) * variants[function] / (1 + nearness) ** 3
        chosen, files = [], set()
        for test in sorted(ranks, key=ranks.get):
            if budget <= 0:
                break
            file = test.partition("::")[0]
            budget -= self.seconds[test] + TEST_SECONDS + FILE_SECONDS * (file not in files)
            files.add(file)
            chosen.append(test)
        return chosen

    def find_killer(self, tests, mutant):
        """Returns the tests that did not kill the mutant, and the `Failure` of one that did.

        A test kills if it fails with the mutant, then passes without it, and then fails with it
        again. The last two runs have a process of their own. So a test that is broken, or that
        depends on another, kills nothing, and one that is flaky or starved of CPU very rarely does.
        """
        left = list(tests)
        while left and (suspect := self._first_failure(left, mutant)):
            position = left.index(suspect.test)
            alone = [suspect.test]
            if not self._first_failure(alone) and (failure := self._first_failure(alone, mutant)):
                return tests[: tests.index(suspect.test)], failure
            left = left[position + 1 :]
        return tests, None

    def _first_failure(self, tests, mutant=None):
        """Run the tests in a new process until one fails, crashes or hangs."""
        with self._scratch() as (folder, package):
            if mutant:
                file = package / mutant.path
                file.write_bytes(mutant.applied_to(self.source(mutant)))
                # Python trusts bytecode if the source has the same size and second.
                Path(importlib.util.cache_from_source(file)).unlink(missing_ok=True)
            (folder / "plan").write_text(json.dumps(tests))
            with self._pytest(folder, f"--plan={folder}/plan"):
                events = self._follow(folder)
            for test, outcome, _, reason in events:
                if outcome == "failed":
                    return Failure(test, reason)
            finished = sum(outcome == "passed" for _, outcome, _, _ in events)
            return Failure(tests[finished], "crash or hang") if finished < len(tests) else None

    def _follow(self, folder):
        """The journal's entries, when the process has finished or seems to hang."""
        events, deadline, running = [], time.monotonic() + START_SECONDS, True
        while running:
            time.sleep(0.1)
            running = not _lines(folder / "exit") and time.monotonic() < deadline
            for line in _lines(folder / "journal")[len(events) :]:
                events.append(json.loads(line))
                test, outcome, _, _ = events[-1]
                limit = HANG_SECONDS + 5 * self.seconds.get(test, 0)
                deadline = time.monotonic() + (limit if outcome == "started" else START_SECONDS)
        return events
