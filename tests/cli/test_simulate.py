import json
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from seawall.cli import main

RETRY = "seawall.retry.instances.stock.maxAttempts: 3\n"
CAREFUL = """\
seawall:
  retry-budget.instances.stock: {}
  circuitbreaker.instances.stock: {slidingWindowSize: 20, waitDurationInOpenState: 2s}
  adaptive-bulkhead.instances.stock: {}
"""


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.yml").write_text(RETRY)
    Path("[b]$x$.yml").write_text(RETRY + CAREFUL)
    short = ["simulate", "a.yml", "stock", "--duration", "30s", "--rate", "30"]
    return lambda *more, **how: CliRunner(**how).invoke(main, [*short, *more])


def test_two_configurations_stand_side_by_side(simulate):
    result = simulate("--compare", "[b]$x$.yml")
    first, second = json.loads(simulate("--compare", "[b]$x$.yml", "--json").stdout)
    rows = {line[:22].strip(): line[22:].split() for line in result.stdout.splitlines()[:20]}

    assert result.exit_code == 0
    assert rows["load amplification"] == [f"{it['amplification']:.2f}x" for it in (first, second)]
    assert rows["time to trip"][:2] == ["no", "breaker"]
    assert first["during_incidents"]["amplification"] > 2.5
    assert second["during_incidents"]["amplification"] < 0.5
    assert "[b]$x$.yml  retry > circuit breaker > adaptive bulkhead" in result.stdout
    assert all(name in result.stdout for name in ("breakers open", "adaptive limit", "█"))
    assert "\x1b" not in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80


@pytest.mark.parametrize("name", ["outage", "slowdown", "flaky", "spike"])
def test_every_built_in_scenario_hurts_and_its_timeline_adds_up(simulate, name):
    options = ("--scenario", name, "--capacity", "3", "--unguarded", "--json")
    _, report = json.loads(simulate(*options).stdout)

    assert report["answered"] < 0.95 * report["offered"]
    assert (
        sum(each["offered"] for each in report["timeline"]) == report["offered"] == report["load"]
    )


def test_a_terminal_without_block_characters_gets_plain_ones(simulate):
    assert "###" in simulate(charset="latin-1").stdout


def test_a_scenario_file_is_run_and_a_bad_one_gives_its_line(simulate):
    Path("mine.yml").write_text("latency: 2s\ncapacity: 1000\n")
    assert json.loads(simulate("--scenario", "mine.yml", "--json").stdout)[0]["p50"] > 1.8

    Path("mine.yml").write_text("latency: 2s\ncapacity: many\n")
    result = simulate("--scenario", "mine.yml")

    assert result.exit_code == 1
    assert result.stderr.startswith("Error: mine.yml:2: capacity: 'many' is not valid")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--scenario", "outtage"], "the built-in scenarios are outage, slowdown, flaky, spike"),
        (["--scenario", "gone.yml"], "there is no such file"),
        (["--processes", "0"], "processes is 0, but must be"),
        (["--latency", "50"], "such as '250ms'"),
        (["--plot", "out.gif"], "must end in one of .png, .svg, .pdf"),
        (["--compare", "a.yml"], "the same file"),
    ],
)
def test_a_bad_option_is_explained(simulate, options, message):
    result = simulate(*options)

    assert result.exit_code != 0
    assert message in result.stderr
    assert result.stdout == ""


def test_the_image_has_a_column_for_each_configuration(simulate):
    assert simulate("--compare", "[b]$x$.yml", "--plot", "out.svg").exit_code == 0

    image = Path("out.svg").read_text()
    assert all(text in image for text in ("a.yml: ", "[b]$x$.yml: ", "breaker open", "refused"))


def test_without_the_extra_it_gives_the_install_command_before_running(simulate, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = simulate("--plot", "out.png")

    assert "pip install '.[plot]'" in result.stderr
    assert result.stdout == ""
