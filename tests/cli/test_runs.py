import json

import pytest
from click.testing import CliRunner

from seawall.cli import main
from tests.work.workflow.shop import Shop


@pytest.fixture
def shop(sql_store):
    return Shop(sql_store)


@pytest.fixture
def runs(sql_site, sql_store):
    def runs(*words, status=0):
        result = CliRunner().invoke(main, ["runs", *words], env=sql_site.env)
        assert result.exit_code == status, result.output
        return result

    return runs


def test_an_empty_store(runs):
    assert "No such runs" in runs("list").output
    assert json.loads(runs("list", "--json").stdout) == []
    assert "there is no run 'r'" in runs("show", "r", status=1).output


def test_approvals_are_listed_answered_and_attributed(shop, runs):
    shop.workflow()
    shop.step("pay", approval="manager")
    shop.run(id="yes")
    shop.run(id="no")
    assert runs("list", "--status", "waiting").output.count("awaits manager") == 2

    runs("approve", "yes", "manager", "--by", "ann", "--reason", "within budget")
    runs("reject", "no", "manager")
    shop.work()

    assert "approval manager granted by ann: within budget" in runs("show", "yes").output
    refused = json.loads(runs("show", "no", "--json").stdout)
    assert refused["status"] == "compensated"
    assert all(entry["by"] for entry in refused["history"][1:])
    assert "too late" in runs("approve", "yes", "manager", status=1).output
    assert "has completed" in runs("cancel", "yes", status=1).output
    assert "is compensating" in runs("compensate", "yes").output


def test_a_stuck_run_is_shown_safely_and_rescued(shop, runs):
    shop.workflow()
    shop.step("pay", pivot=True)
    shop.step("ship")
    shop.does["ship"] = OSError("[bold]\x1b[2J\nforged")
    run = shop.run(id="[red]r")

    for output in (runs("list").output, runs("show", run.id, "--tracebacks").output):
        assert r"[bold]\x1b[2J\nforged" in output
        assert "[red]r" in output
        assert "\x1b" not in output
    runs("retry", run.id)
    shop.work()
    assert "not JSON" in runs("resolve", run.id, "--result", "by hand", status=2).output
    runs("resolve", run.id, "--result", '"by hand"')
    shop.work()

    assert run.record().results["ship"] == "by hand"


def test_stranded_runs_are_pointed_out(shop, runs):
    shop.workflow("pay", version=3).start()

    assert "no worker has version 3" in runs("list").stderr
