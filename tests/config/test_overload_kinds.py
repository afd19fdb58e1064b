"""Budgets, hedges, adaptive bulkheads, last-good results and chaos, from configuration."""

import contextlib

import pytest

import seawall
from seawall.config.report import report
from tests.support.calls import Script


def config(**kinds):
    return {"seawall": {kind: {"instances": instances} for kind, instances in kinds.items()}}


def messages(source):
    return [(each["severity"], each["message"]) for each in report([source])["problems"]]


def test_protect_gives_each_kind_its_place(mode):
    order = ["last_good", "retry", "hedge", "circuit_breaker", "time_limiter", "bulkhead"]
    order += ["adaptive_bulkhead", "chaos"]
    source = config(**{kind: {"a": {}} for kind in sorted([*order, "retry_budget"])})
    source["seawall"]["last_good"]["instances"]["a"]["key"] = "arguments"
    registry = seawall.Registry(source)
    guard = registry.protect("a")

    assert [policy.kind for policy in guard.policies] == order
    assert report([source])["chains"][0]["kinds"] == order
    assert mode.call(guard, lambda n: n + 1, 1) == 2
    assert registry.retry_budget("a").metrics.calls == 1


def test_last_good_and_chaos_stay_at_the_ends_under_given_orders():
    source = config(chaos={"a": {}}, retry={"a": {}}, last_good={"a": {"key": "arguments"}})
    source["seawall"]["retry"]["retryAspectOrder"] = -(2**31)

    policies = seawall.Registry(source).protect("a").policies

    assert [policy.kind for policy in policies] == ["last_good", "retry", "chaos"]


def test_retries_and_hedges_share_a_budget_by_name(clock):
    drawing = {"budget": "shared", "maxAttempts": 10, "waitDuration": 0}
    source = config(
        retry={"a": drawing, "b": drawing, "c": {}},
        hedge={"a": {"budget": "shared"}},
        retry_budget={"shared": {"maxBurst": 3}, "a": {}},
    )
    registry, script = seawall.Registry(source, clock=clock), Script(OSError())
    for name in "ab":
        with contextlib.suppress(OSError):
            registry.retry(name).call(script)

    assert script.calls == 2 + 3
    assert registry.hedge("a").settings.budget is registry.retry_budget("shared")
    assert registry.retry("c").settings.budget is None
    assert registry.describe()["retry"]["a"]["budget"] == "shared"


def test_names_that_are_not_listed_take_the_budget_of_the_default():
    source = config(retry_budget={"all": {}}) | {"seawall.retry.configs.default.budget": "all"}
    registry = seawall.Registry(source)

    assert registry.retry("any").settings.budget is registry.retry_budget("all")
    assert messages(source) == []


def test_a_reload_attaches_retunes_and_detaches_a_budget():
    source = config(retry={"a": {}})
    registry = seawall.Registry(source)
    retry = registry.retry("a")

    source["seawall"]["retry-budget"] = {"instances": {"a": (settings := {"maxBurst": 7})}}
    registry.reload()
    budget = retry.settings.budget
    retry.call(int)
    settings["maxBurst"] = 9
    registry.reload()

    assert retry.settings.budget is budget is registry.retry_budget("a")
    assert (budget.settings.max_burst, budget.metrics.calls) == (9, 1)

    del source["seawall"]["retry-budget"]
    registry.reload()

    assert retry.settings.budget is None


def test_a_misspelt_budget_is_an_error_even_with_a_default_config():
    source = config(retry={"a": {"budget": "warehose"}}, retry_budget={"warehouse": {}})
    source["seawall"]["retry_budget"]["configs"] = {"default": {"maxBurst": 1}}

    with pytest.raises(seawall.ConfigError, match=r"a\.budget: .* Did you mean warehouse"):
        seawall.Registry(source).retry("a")


def test_a_broken_budget_breaks_only_those_that_draw_on_it():
    registry = seawall.Registry(
        config(retry={"a": {}, "b": {}}, retry_budget={"a": {"maxBurst": 0}})
    )

    with pytest.raises(seawall.ConfigError, match="maxBurst"):
        registry.retry("a")
    assert registry.retry("b").call(int) == 0


def test_the_environment_switches_chaos_on_and_tunes_a_budget(monkeypatch):
    monkeypatch.setenv("SEAWALL_CHAOS_INSTANCES_A_ENABLED", "true")
    monkeypatch.setenv("SEAWALL_RETRY_BUDGET_INSTANCES_A_MAX_BURST", "2")
    source = config(chaos={"a": {"errorRate": 100, "exceptions": "TimeoutError"}})
    registry = seawall.Registry(source)

    with pytest.raises(TimeoutError):
        registry.protect("a").call(int)
    assert registry.retry_budget("a").settings.max_burst == 2
    assert sorted(messages(source)) == [
        ("warning", "chaos 'a' is on, and will fail or delay real calls"),
        ("warning", "no retry or hedge uses retry budget 'a'"),
    ]


ON, OFF = ({"seawall.chaos.instances.a.enabled": each} for each in (True, False))
DEFAULT_OFF = {"seawall.chaos.configs.default.enabled": False}
SWITCH_OFF, SWITCH_ON = ({"seawall.chaos.enabled": each} for each in ("off", True))


@pytest.mark.parametrize(
    ("sources", "variable", "is_on"),
    [
        ([ON, SWITCH_OFF], None, False),
        ([SWITCH_OFF, SWITCH_ON, ON], None, False),
        ([ON], "SEAWALL_CHAOS_ENABLED", False),
        ([ON], "SEAWALL_CHAOS_CONFIGS_DEFAULT_ENABLED", False),
        ([ON, DEFAULT_OFF], None, False),
        ([DEFAULT_OFF | ON], None, True),
        ([DEFAULT_OFF, ON], None, True),
        ([OFF, SWITCH_ON], None, False),
    ],
)
def test_what_turns_chaos_off(monkeypatch, sources, variable, is_on):
    if variable:
        monkeypatch.setenv(variable, "false")

    assert seawall.Registry(*sources).chaos("a").settings.enabled is is_on
    assert bool(report(sources)["problems"]) is is_on


def test_the_switch_for_chaos_wins_over_code():
    source = {"seawall.chaos.configs.default.errorRate": 100}
    registry = seawall.Registry(source)

    def switched_on(name):
        registry.chaos(name).update(enabled=True)
        added = registry.add(seawall.Chaos(f"{name} in code", enabled=True, error_rate=100))
        return [registry.chaos(name), added]

    policies = switched_on("before")
    source |= SWITCH_OFF
    registry.reload()
    policies += switched_on("after")
    assert [each.call(lambda: 7) for each in policies] == [7] * 4

    del source["seawall.chaos.enabled"]
    registry.reload()
    assert all(each.metrics.enabled for each in policies)


def test_the_switch_for_chaos_acts_on_a_reload_and_must_be_a_flag():
    source = dict(ON)
    registry = seawall.Registry(source)

    source |= SWITCH_OFF

    assert registry.reload() == ["seawall.chaos.enabled"]
    assert not registry.chaos("a").settings.enabled
    with pytest.raises(seawall.ConfigError, match="true or false"):
        seawall.Registry({"seawall.chaos.enabled": "flase"})


@pytest.mark.parametrize(
    ("kinds", "attempts", "seconds"),
    [
        ({"hedge": {"a": {"delay": "100ms", "maxHedges": 2}}}, 3, 1.2),
        ({"hedge": {"a": {}}, "retry": {"a": {"maxAttempts": 2}}}, 4, 4.5),
        ({"retry": {"a": {"maxAttempts": 100, "maxTotalDuration": "5s"}}}, 100, 6),
    ],
)
def test_check_bounds_hedges_and_total_durations(kinds, attempts, seconds):
    (chain,) = report([config(timelimiter={"a": {"timeoutDuration": "1s"}}, **kinds)])["chains"]

    assert (chain["worst_case"]["attempts"], chain["worst_case"]["seconds"]) == (attempts, seconds)


def test_a_last_good_instance_needs_a_key_which_may_be_the_word_arguments(write):
    path = write(
        """
        seawall.last-good.instances:
          a: {key: arguments}
          b: {maxAge: 1m}
          c: {key: argument}
        """
    )
    found = report([path])

    assert seawall.Registry(path).last_good("a").settings.key == "arguments"
    assert found["instances"][0]["settings"]["key"]["value"] == "arguments"
    missing, misspelt = found["problems"]
    assert (missing["line"], missing["message"]) == (3, "key is required")
    assert misspelt["fix"] == "Did you mean arguments?"
