"""The LLM gateway, as its README says to run it."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

GATEWAY = Path(__file__).parents[2] / "examples/llm_gateway"


@pytest.mark.parametrize("workers", [1, pytest.param(4, marks=pytest.mark.chaos)])
def test_tenants_are_kept_apart_and_an_outage_fails_over(workers):
    command = [sys.executable, "-m", "gateway", "--workers", str(workers)]
    env = {name: value for name, value in os.environ.items() if name != "SEAWALL_STORE"}

    run = subprocess.run(command, cwd=GATEWAY, env=env, capture_output=True, text=True)

    assert run.returncode == 0, run.stderr
    lines = [ast.literal_eval(line.partition(": ")[2]) for line in run.stdout.splitlines()]
    first, noisy, quiet, throttled, outage, spent = lines
    assert (first, quiet, throttled, outage) == ({"main": 1}, {"main": 3}, 0, {"spare": 3})
    assert noisy.keys() == {"main", "HTTP 503"}
    assert spent == {"HTTP 429": 1}
