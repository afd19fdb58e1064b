"""A kind of policy that a user registers, even after the actuator was built."""

import math
from types import SimpleNamespace

import pytest

from seawall.core.measures import Usage, counters
from tests.support.actuator import Scrape

ADMITTED = counters(admitted="Calls that were admitted.")


def test_the_index_links_to_every_kind(operator, registry, add_gate):
    add_gate(registry, "load_shedder")

    links = operator.read("")["_links"]

    assert {"hedges", "hedgeevents", "loadshedderevents"} <= links.keys()
    path = links["loadshedders"]["href"].removeprefix("/actuator/")
    assert operator.read(path) == {"loadShedders": ["own"]}


@pytest.mark.parametrize(
    "metrics",
    [property(lambda self: {}["secret"]), SimpleNamespace(), SimpleNamespace(admitted="secret")],
    ids=["raises", "lacks the key", "is no number"],
)
def test_a_policy_with_broken_metrics_is_left_out(operator, registry, add_gate, metrics, caplog):
    kind = f"broken{id(metrics)}"  # The log is throttled for each policy.
    add_gate(registry, f"{kind}{operator.gateway}", metrics, measures=ADMITTED)
    add_gate(registry, "sound", SimpleNamespace(admitted=7), measures=ADMITTED)

    scrape = Scrape(operator.get("prometheus").text)
    shown = [each["kind"] for each in operator.read("dashboard/data")["policies"]]

    assert scrape("seawall_sound_admitted_total") == 7
    assert "sound" in shown
    assert kind not in scrape.text + str(shown)
    assert caplog.text.count(f"cannot read the metrics of {kind}") == 1
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    "usage", [lambda values: values["missing"], lambda _: Usage(1, math.inf, "calls"), lambda _: 3]
)
def test_a_broken_usage_function_does_not_break_the_dashboard(operator, registry, add_gate, usage):
    add_gate(registry, "metered", usage=usage)

    policies = operator.read("dashboard/data")["policies"]

    assert [each["usage"] for each in policies if each["kind"] == "metered"] == [None]
