"""Stores and servers under gevent, which may patch before or after seawall is imported."""

import subprocess
import sys
from pathlib import Path

import pytest


def slow(value):
    return pytest.param(value, marks=pytest.mark.chaos)


@pytest.mark.parametrize("patched", ["after", slow("before"), slow("after use")])
def test_greenlets_share_a_store(site, patched):
    program = [sys.executable, Path(__file__).with_name("gevent_stores.py"), patched]

    run = subprocess.run(program, env=site.env, capture_output=True, text=True, timeout=100)

    assert run.stdout == "done\n", run.stderr
    assert "Traceback" not in run.stderr
