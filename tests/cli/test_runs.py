import json

import pytest
from click.testing import CliRunner

import seawall
from seawall.cli import main
from tests.support import crowds
from tests.work.workflow.shop import Shop


@pytest.fixture
def shop(sql_store):
    return Shop(sql_store)


@pytest.fixture
def runs(sql_site, sql_store):
    def runs(*words, status=0, input=None):
        result = CliRunner().invoke(main, ["runs", *words], env=sql_site.env, input=input)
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


def test_runs_are_listed_by_tag_and_deleted(shop, runs):
    shop.workflow("pay")
    shop.run(id="first", tags={"customer": "c=9", "shop": "a"})
    shop.trip.start(id="second", tags={"customer": "c=9"})

    found = json.loads(runs("list", "--tag", "customer=c=9", "--tag", "shop=a", "--json").stdout)
    assert [(run["id"], run["tags"]["shop"]) for run in found] == [("first", "a")]
    assert [run["id"] for run in json.loads(runs("list", "--text", "econ", "--json").stdout)] == [
        "second"
    ]
    assert "Tags: customer=c=9, shop=a" in runs("show", "first").output
    assert "NAME=VALUE" in runs("list", "--tag", "customer", status=2).output
    assert "it is pending" in runs("delete", "second", status=1).output
    runs("delete", "first")
    assert [run.id for run in shop.trip.runs()] == ["second"]


def test_cancel_over_a_filter_asks_first_and_reports_what_it_skips(shop, runs):
    shop.workflow()
    shop.step("pay", pivot=True, when=lambda ctx: ctx.input)
    shop.step("ship", approval="stock")
    started = [shop.trip.start(n == 0, tags={"batch": n // 3}) for n in range(4)]
    shop.work()

    for words in (["cancel"], ["cancel", started[1].id, "--tag", "batch=0"]):
        assert "either RUN, or a filter" in runs(*words, status=2).output
    assert "Cancel 3 runs?" in runs("cancel", "--tag", "batch=0", input="n\n", status=1).output
    assert {run.status for run in started} == {"waiting"}

    output = runs("cancel", "--tag", "batch=0", "--by", "ann", input="y\n", status=1).output
    assert "Done for 2 runs" in output
    assert "has reached its pivot" in output
    assert [run.status for run in started] == ["waiting", *["compensating"] * 2, "waiting"]
    assert started[1].history()[-1].by == "ann"


def test_retry_over_a_filter_takes_only_the_runs_that_need_attention(shop, runs):
    shop.workflow("pay")
    done = shop.run()
    shop.does["pay"] = shop.does["undo pay"] = ValueError()
    stuck = [shop.run(), shop.run()]
    shop.does.clear()

    assert "Done for 2 runs" in runs("retry", "--workflow", "trip", "--yes").output
    shop.work()

    assert [run.status for run in (done, *stuck)] == ["completed", "compensated", "compensated"]
    assert "No run fits" in runs("retry", "--status", "needs_attention").output


def test_the_list_of_queues_has_each_workflows_backlog(shop, sql_site):
    shop.workflow()
    shop.step("pay", approval="manager")
    shop.run()
    for _ in range(3):
        shop.trip.start()

    lines = CliRunner().invoke(main, ["queues"], env=sql_site.env).output.splitlines()

    name, ready, _, running, waiting, stuck, _ = lines[1].split()
    assert (name, ready, running, waiting, stuck) == ("trip", "3", "0", "1", "0")


def test_a_signal_is_sent_and_a_stuck_item_is_found_and_resolved(shop, runs):
    shop.workflow()
    shop.step("pay", signal="paid", each=lambda ctx: ctx.signal)
    shop.does["pay"] = shop.does["undo pay"] = lambda ctx: 1 / ctx.item
    run = shop.run(id="o")
    assert "waits for the signal 'paid'" in runs("show", "o").output

    assert "not JSON" in runs("signal", "o", "paid", "one", status=2).output
    runs("signal", "o", "paid", "[1, 0]", "--key", "a")
    runs("signal", "o", "paid", "--data", "[2]", "--key", "a")
    shop.work()

    [item] = run.children("pay", "needs_attention")
    shown = runs("show", "o").output
    assert "pay: 1 needs_attention, 1 compensated" in shown
    assert f"{item.id} of trip: needs_attention" in shown
    assert "by the step pay of run o" in runs("show", item.id).output
    runs("resolve", item.id)
    shop.work()
    assert "is compensated" in runs("signal", "o", "paid", status=1).output
    assert "is deleted with that run" in runs("delete", item.id, status=1).output


def test_runs_are_searched_a_page_at_a_time(sql_store, runs):
    crowds.add_runs(sql_store, 20)

    def ids(*words):
        return [run["id"] for run in json.loads(runs("list", "--json", *words).stdout)]

    notice = runs("list", "--tag", "customer=c1", "--limit", "3").stderr

    assert notice.startswith("The list is cut")
    assert ids("--tag", "customer=c1", "--cursor", notice.split()[-1]) == ["6", "5"]
    assert ids("--status", "needs_attention", "--status", "waiting") == ["1", "0"]
    assert (ids("--id", "7"), ids("--since", "30m")) == (["7"], ["original"])
    assert "No such runs" not in runs("list", "--error", "x", "--max-scanned", "2").output


def test_a_run_whose_child_is_past_its_pivot_is_to_be_resolved(sql_store, runs):
    order, refund = seawall.Workflow("order", sql_store), seawall.Workflow("refund", sql_store)
    refund.step(name="pay", pivot=True)(lambda ctx: None)
    order.child(refund)
    run = order.start(id="r")
    for workflow in (order, refund):
        seawall.Worker(workflow).run_until_idle(timeout=60)
    run.cancel()
    seawall.Worker(order, refund).run_until_idle(timeout=60)

    output = runs("show", "r").output
    assert "input of refund is ready" in output
    assert "Undo its work by hand, and then use `resolve`" in output
    assert "`retry`" not in output
