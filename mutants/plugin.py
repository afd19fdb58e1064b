"""A pytest plugin that writes each test's outcome to `--journal`, as a line of JSON.

With `--plan`, it runs the tests in that file in their order, and collects a test's file only when
its turn comes, since the first few tests kill most mutants. It stops at the first failure.
With `--mapped`, it records the statements that each test runs (see probes.py).
"""

import functools
import inspect
import json
import os
import sys
import zlib
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--journal")
    parser.addoption("--plan")
    parser.addoption("--mapped")


def pytest_configure(config):
    config.pluginmanager.register(Journal(config.option))
    if config.option.mapped:
        config.pluginmanager.register(Mapper(Path(config.option.mapped)))


def pytest_sessionstart():
    """Any failing example will do. Finding the smallest can take minutes."""
    if hypothesis := sys.modules.get("hypothesis"):
        phases = [hypothesis.Phase.explicit, hypothesis.Phase.generate]
        hypothesis.settings.register_profile("mutants", hypothesis.settings(), phases=phases)
        hypothesis.settings.load_profile("mutants")


@functools.cache
def _fingerprint(function):
    return zlib.crc32(inspect.getsource(function).encode())


class Mapper:
    """Records what each test reaches, unless `file` has the test with its present fingerprint."""

    def __init__(self, file):
        self.file, self.recorder = file, __import__("mutant_recorder")
        self.recorder.pytest_pid = os.getpid()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        mapped = json.loads(self.file.read_text())
        present = {item.nodeid: _fingerprint(item.function) for item in items}
        with self.file.with_name("collected").open("ab", buffering=0) as collected:
            collected.write(json.dumps(present).encode() + b"\n")
        items[:] = [item for item in items if mapped.get(item.nodeid) != present[item.nodeid]]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self.recorder.seen.clear()
        os.environ["MUTANTS_TEST"] = item.nodeid
        try:
            return (yield)
        finally:
            self.recorder.write(item.nodeid, list(self.recorder.seen))


class Journal:
    def __init__(self, options):
        self.options, self.reasons, self.seconds, self.folders = options, {}, {}, {}

    def write(self, test, outcome):
        entry = [test, outcome, self.seconds.get(test, 0), self.reasons.get(test)]
        with Path(self.options.journal).open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def pytest_runtest_logstart(self, nodeid):
        self.write(nodeid, "started")

    def pytest_runtest_logreport(self, report):
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self.reasons.setdefault(report.nodeid, crash.message[:200] if crash else "")
        if report.when == "call":
            self.seconds[report.nodeid] = report.duration

    def pytest_runtest_logfinish(self, nodeid):
        self.write(nodeid, "failed" if nodeid in self.reasons else "passed")

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self):
        return True if self.options.plan else None

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_directory(self, path):
        """Keep a folder's first node, because the fixtures of its conftest.py belong to that."""
        return self.folders.setdefault(path, (yield))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        if not self.options.plan:
            return None
        items = {}
        for test in json.loads(Path(self.options.plan).read_text()):
            if test not in items:
                found = session.perform_collect([test.partition("::")[0]])
                items = {item.nodeid: item for item in found} | items
            if item := items.get(test):
                # With the session as the next item, its fixtures (the servers) stay.
                item.ihook.pytest_runtest_protocol(item=item, nextitem=session)
            else:
                self.reasons[test] = "not collected"
                self.write(test, "failed")
            if self.reasons:
                break
        return True
