"""`seawall breakers`."""

import json
import os

import pytest
from click.testing import CliRunner

import seawall
from seawall.cli import main
from tests.support.calls import eventually
from tests.support.servers import PASSWORD, free_port
from tests.support.stores import on

SOURCE = {"seawall": {"circuitbreaker": {"instances": {"payments": {"slidingWindowSize": 5}}}}}


@pytest.fixture
def breakers(site, store):
    return lambda *words: CliRunner().invoke(main, ["breakers", *words], env=site.env)


@pytest.fixture
def payments(site, breakers):
    with seawall.Registry(SOURCE, store=site.connect()) as registry:
        eventually(lambda: "payments" in breakers("list").output)
        yield registry.circuit_breaker("payments")


def test_force_open_list_and_release(breakers, payments):
    forced = breakers("force-open", "payments", "--for", "30m", "--reason", "outage", "--by", "ada")

    assert forced.output.startswith("payments: FORCED_OPEN for 30m, by ada: outage\n")
    assert "of 1 live processes have confirmed" in forced.output
    eventually(lambda: breakers("list").output.count("FORCED_OPEN") == 2)
    [entry] = json.loads(breakers("list", "--json").output)
    assert entry["override"]["until"] - entry["override"]["since"] == pytest.approx(1800, abs=1)
    assert [(each["pid"], each["state"]) for each in entry["processes"]] == [
        (os.getpid(), "FORCED_OPEN")
    ]

    assert breakers("release", "payments", "--reason", "mended").output == "payments: released\n"
    eventually(lambda: payments.state == "CLOSED")


@on("sqlite")
def test_a_mistyped_name_changes_nothing(breakers, payments):
    forced, released = breakers("force-open", "paymnts"), breakers("release", "payments")

    assert (forced.exit_code, released.exit_code) == (1, 1)
    assert "Did you mean 'payments'?" in forced.output
    assert "has no override" in released.output
    assert "paymnts" not in breakers("list").output
    assert (
        "No live process has reported this breaker"
        in breakers("force-open", "paymnts", "--unknown").output
    )


@on("sqlite")
def test_markup_and_escape_codes_show_as_text(breakers):
    assert "listed only if it was built with this store" in breakers("list").output
    forced = breakers("force-open", "[red]x", "--reason", "[/b]\x1b[2J\n")

    for output in (forced.output, breakers("list").output):
        assert "[red]x" in output
        assert "[/b]\\x1b[2J\\n" in output


@on("sqlite")
def test_bad_input_and_a_store_that_is_down_give_one_line(breakers):
    down = breakers("list", "--store", f"redis://:{PASSWORD}@127.0.0.1:{free_port()}")
    bare = breakers("force-open", "payments", "--for", "30")

    assert (down.exit_code, bare.exit_code) == (1, 1)
    assert "is unavailable" in down.output
    assert PASSWORD not in down.output
    assert "must be a duration" in bare.output
