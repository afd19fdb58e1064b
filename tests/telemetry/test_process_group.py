"""Processes that name one group are added up. Those of real servers are in test_servers.py."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from seawall.telemetry import multiprocess
from tests.support.actuator import Scrape

WORKER = """
import shutil, sys, prometheus_client, seawall
registry = seawall.Registry()
for name, store in (("fleet", seawall.connect(sys.argv[1])), ("own", None)):
    registry.add(seawall.Bulkhead(name, max_concurrent_calls=5, store=store))
collector = seawall.telemetry.PrometheusCollector(registry)
prometheus_client.REGISTRY.register(collector)
print(flush=True)
if sys.stdin.read():
    print(prometheus_client.generate_latest().decode())
else:
    shutil.rmtree(collector._sources.observer.process_group._directory)
"""


def test_a_shared_pool_counts_once_even_under_a_deep_temporary_directory(tmp_path):
    (deep := tmp_path / ("d" * 60)).mkdir()
    env = {**os.environ, "TMPDIR": str(deep), "SEAWALL_WORKER_GROUP": str(tmp_path)}
    command = [sys.executable, "-c", WORKER, str(tmp_path / "store.db")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        workers = [stack.enter_context(subprocess.Popen(command, env=env, **pipes)) for _ in "ab"]
        for worker in workers:
            worker.stdout.readline()

        scrape = Scrape(workers[0].communicate("scrape")[0])

    assert scrape("seawall_workers", status="answering") == 2
    assert scrape("resilience4j_bulkhead_max_allowed_concurrent_calls", name="own") == 10
    assert scrape("resilience4j_bulkhead_max_allowed_concurrent_calls", name="fleet") == 5


def test_a_folder_that_other_users_can_enter_is_not_used(monkeypatch, tmp_path):
    monkeypatch.setattr(multiprocess, "_base_directory", lambda: tmp_path)
    tmp_path.chmod(0o755)

    with pytest.raises(PermissionError, match="not a private directory"):
        multiprocess.group_directory(0)


def test_the_counts_of_workers_that_have_exited_are_bounded(monkeypatch):
    monkeypatch.setattr(multiprocess, "MAX_RETIRED_COUNTS", 3)
    counts = {}

    for host in "abcde":
        counts = multiprocess.add_bounded(counts, {"pay": 1, host: 2})

    assert counts == {"d": 2, "pay": 5, "e": 2}
