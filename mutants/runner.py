"""Runs the tests of a copy of the project, against one mutant or none."""

import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

from mutants import NOT_BEHAVIOUR
from mutants.probes import Probes

#: A test hangs if it takes this long, beyond three times its usual duration.
HANG_SECONDS = 25
#: The longest wait for pytest to start, or to collect a file.
START_SECONDS = 300
#: What running a test costs beyond its body, and what collecting a file costs.
TEST_SECONDS, FILE_SECONDS = 0.03, 0.5
#: The tests that compare the Lua and SQL files with their Python twins.
SCRIPT_TESTS = "tests/stores/test_lua.py"


@functools.cache
def _isolation():
    """A prefix for commands, so that broken code can signal only what its own test started."""
    # The shell is process 1, which reaps orphans. When it ends, so does all that it started.
    prefix = ["unshare", "--pid", "--ipc", "--kill-child", "--mount-proc"]
    prefix += ["bash", "-c", '"$@"; exit', "bash"]
    with suppress(OSError, subprocess.CalledProcessError):
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
        return prefix
    return []


def _words(text):
    return {word[:5] for word in re.findall("[a-z]{3,}", text.lower())}


def _lines(file):
    """The complete lines of a file that may still be growing."""
    return file.read_text().split("\n")[:-1] if file.exists() else []


class Project:
    """A copy of the project in `root`, whose package is src/`package`."""

    def __init__(self, root, package):
        self.root, self.package = root, package
        #: The usual duration of each test.
        self.seconds = {}

    def source(self, mutant):
        return (self.root / "src" / self.package / mutant.path).read_bytes()

    @contextmanager
    def _scratch(self):
        """A temporary folder, and the copy of the package in it."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
            folder = Path(name)
            folder.chmod(0o755)  # The servers may run as another user.
            shutil.copytree(self.root / "src", folder / "src")
            yield folder, folder / "src" / self.package

    @contextmanager
    def _pytest(self, folder, *arguments):
        command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-p", "no:cacheprovider"]
        command += ["-p", "mutants.plugin", f"--journal={folder}/journal", *arguments]
        paths = [folder / "src", Path(__file__).parents[1], os.environ.get("PYTHONPATH", ".")]
        env = {**os.environ, "PYTHONPATH": ":".join(map(str, paths)), "TMPDIR": str(folder)}
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each process compiles the tests again.
        with (self.root / "pytest.log").open("a") as log:
            process = subprocess.Popen(
                [*_isolation(), *command],
                cwd=self.root,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def probe(self, mutants, arguments):
        """Run the tests once. Returns their durations, and the tests that reach each mutant."""
        with self._scratch() as (folder, package):
            Probes(package).insert(mutants, folder / "reached")
            with self._pytest(folder, "-k", NOT_BEHAVIOUR, *arguments) as process:
                if process.wait() not in (0, 1):
                    raise SystemExit(f"pytest could not run: see {self.root / 'pytest.log'}")
            journal = map(json.loads, _lines(folder / "journal"))
            seconds = {test: took for test, outcome, took in journal if outcome != "started"}
            reached = defaultdict(set)
            for line in _lines(folder / "reached"):
                numbers, _, test = line.partition("|")
                for number in numbers.split() if test in seconds else ():
                    reached[int(number)].add(test)
        return seconds, [sorted(reached[number]) for number in range(len(mutants))]

    def choose(self, mutant, tests, budget, killers=()):
        """The nearest and quickest of `tests`, up to `budget` seconds. `killers` come first."""
        above = self.source(mutant)[: mutant.end].decode()
        names = re.findall(r"(?m)(?:^\s*(?:async )?def |^class |^(?=\w+ =))(\w+)", above)
        words = _words(" ".join([mutant.path, *names[-1:], above.rpartition("\n")[2]]))
        in_names = Counter(word for test in tests for word in _words(test) & words)
        variants, ranks = Counter(), {}
        for test in sorted(tests, key=self.seconds.get):
            # A word that few of the tests have in their names says more.
            nearness = sum(1.5 - in_names[word] / len(tests) for word in _words(test) & words)
            nearness += 5 * (test in killers)
            nearness += 5 * (test.startswith(SCRIPT_TESTS) and not mutant.path.endswith(".py"))
            variants[function := test.partition("[")[0]] += 1
            ranks[test] = (self.seconds[test] + 0.2) * variants[function] / (1 + nearness) ** 3
        chosen, files = [], set()
        for test in sorted(ranks, key=ranks.get):
            if budget <= 0:
                break
            file = test.partition("::")[0]
            budget -= self.seconds[test] + TEST_SECONDS + FILE_SECONDS * (file not in files)
            files.add(file)
            chosen.append(test)
        return chosen

    def run(self, tests, mutant=None):
        """Returns the tests that passed, and the first that failed twice in a row, if any.

        Without a mutant, all the tests run, and one failure is enough not to have passed.
        """
        tests, passed, failures = list(tests), [], Counter()
        with self._scratch() as (folder, package):
            if mutant:
                (package / mutant.path).write_bytes(mutant.applied_to(self.source(mutant)))
            while tests:
                for test, outcome in self._outcomes(folder, tests, keep_going=not mutant):
                    failures[test] += outcome == "failed"
                    if mutant and failures[test] == 2:
                        return passed, test
                    if test in tests and (outcome == "passed" or not mutant):
                        tests.remove(test)
                        passed += [test] if mutant or not failures[test] else []
        return passed, None

    def _outcomes(self, folder, tests, keep_going):
        """The outcomes from one process. If it hangs or crashes, its next test has failed."""
        (folder / "plan").write_text(json.dumps(tests))
        (folder / "journal").write_text("")
        options = [f"--plan={folder}/plan", *["--keep-going"] * keep_going]
        events, deadline = [], time.monotonic() + START_SECONDS
        with self._pytest(folder, *options) as process:
            running = True
            while running:
                time.sleep(0.1)
                running = process.poll() is None and time.monotonic() < deadline
                for line in _lines(folder / "journal")[len(events) :]:
                    test, outcome, _ = json.loads(line)
                    events.append((test, outcome))
                    limit = HANG_SECONDS + 3 * self.seconds.get(test, 0)
                    deadline = time.monotonic() + (limit if outcome == "started" else START_SECONDS)
                    # Without namespaces, pytest must have the time to stop its servers.
                    running &= outcome != "done" or not _isolation()
        outcomes = [event for event in events if event[1] in ("passed", "failed")]
        if (None, "done") in events:
            return outcomes
        left = [test for test in tests if (test, "passed") not in outcomes]
        started = [test for test, outcome in events[-1:] if outcome == "started"]
        return outcomes + [(test, "failed") for test in (started or left)[:1]]
