"""A pytest plugin that writes each test's outcome to `--journal`, as a line of JSON.

With `--plan`, it runs the tests in that file in their order, and collects a test's file only when
its turn comes, since the first few tests kill most mutants. It repeats a test that fails, and stops
if that fails too, unless `--keep-going` is given.
"""

import json
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--journal")
    parser.addoption("--plan")
    parser.addoption("--keep-going", action="store_true")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # With xdist, the main process writes for all.
        config.pluginmanager.register(Journal(config.option))


class Journal:
    def __init__(self, options):
        self.options, self.failed, self.seconds = options, False, {}

    def write(self, test, outcome, seconds=0):
        with Path(self.options.journal).open("a") as file:
            file.write(json.dumps([test, outcome, seconds]) + "\n")

    def pytest_runtest_logstart(self, nodeid):
        self.failed = False
        self.write(nodeid, "started")

    def pytest_runtest_logreport(self, report):
        self.failed |= report.failed
        if report.when == "call":
            self.seconds[report.nodeid] = report.duration

    def pytest_runtest_logfinish(self, nodeid):
        self.write(nodeid, "failed" if self.failed else "passed", self.seconds.get(nodeid, 0))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self):
        return True if self.options.plan else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        if not self.options.plan:
            return None
        items = {}
        for test in json.loads(Path(self.options.plan).read_text()):
            if test not in items:
                found = session.perform_collect([test.partition("::")[0]])
                items = {item.nodeid: item for item in found} | items
            for _ in range(2):
                if item := items.get(test):
                    # With the session as the next item, its fixtures (the servers) stay.
                    item.ihook.pytest_runtest_protocol(item=item, nextitem=session)
                else:
                    self.failed = True
                    self.write(test, "failed")
                if not self.failed:
                    break
            if self.failed and not self.options.keep_going:
                break
        self.write(None, "done")
        return True
