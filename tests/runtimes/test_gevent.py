"""Stores and servers under gevent, which may patch before or after seawall is imported."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.calls import eventually
from tests.web.servers import GUNICORN, Service


def slow(value):
    return pytest.param(value, marks=pytest.mark.chaos)


@pytest.mark.parametrize("patched", ["after", slow("before"), slow("after use")])
def test_greenlets_share_a_store(site, patched):
    program = [sys.executable, Path(__file__).with_name("gevent_stores.py"), patched]

    run = subprocess.run(program, env=site.env, capture_output=True, text=True, timeout=100)

    assert run.stdout == "done\n", run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize("setup", ["preload", slow("no preload"), slow("patch, then preload")])
def test_gunicorns_gevent_workers(tmp_path, monkeypatch, capfd, setup):
    monkeypatch.setenv("PATCH_FIRST", "1" if setup.startswith("patch") else "")
    preload = "" if setup == "no preload" else "--preload"
    with ExitStack() as stack:
        command = f"{GUNICORN} -k gevent {preload} with_greenlets:app"
        service = Service(tmp_path, stack, command, store=True)
        eventually(lambda: service.scrape()("seawall_workers", status="answering") == 2, timeout=60)
        service.pay_in_both()

        assert service.http.get("/slow").status_code == 504
        scrape, paid = service.scrape(), service.made["paid"]
        calls = scrape("resilience4j_circuitbreaker_calls_seconds_count", kind="successful")
        assert calls == paid + (1 if preload else 2)
        assert scrape("resilience4j_timelimiter_calls_total", name="slow", kind="timeout") == 1
        assert scrape("seawall_workers", status="answering") == 2
    errors = capfd.readouterr().err
    assert "Traceback" not in errors, errors


SUITE = """
import sys
from gevent import monkey

class Patch:
    def pytest_collection_finish(self):
        if not monkey.is_module_patched("threading"):
            monkey.patch_all()

if sys.argv[1] == "before":
    monkey.patch_all(aggressive=False)  # Trio, which the suite imports, needs `select.epoll`.
import pytest
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-k", "threads", sys.argv[2]], [Patch()]))
"""


@pytest.mark.parametrize("patched", ["after", slow("before")])
def test_the_suite_of_policies_passes_on_greenlets(patched):
    program = [sys.executable, "-c", SUITE, patched, Path(__file__).with_name("test_policies.py")]

    run = subprocess.run(program, capture_output=True, text=True, timeout=100)

    assert run.returncode == 0, run.stdout + run.stderr
