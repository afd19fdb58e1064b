import json
import sys

import jsonschema
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from seawall import Registry
from seawall.cli import main
from seawall.config.report import report
from seawall.testing import ManualClock
from tests.support.configs import config, listed

GOOD = """
    resilience4j:
      retry:
        configs.default:
          waitDuration: 1s
        instances.pay: {enableExponentialBackoff: true, exponentialBackoffMultiplier: 2}
      timelimiter.instances.pay.timeoutDuration: 2s
    ---
    spring.config.activate.on-profile: prod
    resilience4j.retry.instances.pay.maxAttempts: 4
    """


def check(*arguments):
    return CliRunner().invoke(main, ["check", *arguments], catch_exceptions=False)


def test_it_shows_settings_origins_the_chain_and_its_worst_case(write):
    run = check(write(GOOD), "--profile", "prod")
    lines = [" ".join(line.split()) for line in run.output.splitlines()]

    assert run.exit_code == 0
    assert "protect: retry > time limiter > your function" in lines
    assert "worst case: 4 attempts, 15s in all" in lines
    assert "waitDuration 1s application.yml:4" in lines
    assert "maxAttempts 4 application.yml:9" in lines
    assert "cancelRunningFuture true built-in" in lines


def test_the_bound_with_retry_after_is_what_a_throttled_call_takes(write):
    class Throttled(Exception):
        status_code, headers = 429, {"Retry-After": "60"}

    def fail():
        raise Throttled

    path, clock = write("resilience4j.retry.instances.pay.maxAttempts: 3"), ManualClock()
    with pytest.raises(Throttled):
        Registry(path, clock=clock).retry("pay").call(fail)

    (chain,) = report([path])["chains"]
    assert chain["worst_case_with_retry_after"]["waiting"] == sum(clock.sleeps) == 120
    assert "(Retry-After): 3 attempts, 2m of waits" in check(path).output


def test_json(write, monkeypatch):
    monkeypatch.setenv("RESILIENCE4J_RETRY_INSTANCES_PAY_MAXATTEMPTS", "2")

    found = json.loads(check(write(GOOD), "--json").output)

    attempts = found["instances"][0]["settings"]["max_attempts"]
    assert attempts["value"] == 2 and "RESILIENCE4J_RETRY" in attempts["source"]
    assert found["chains"][0]["worst_case"] == {"attempts": 2, "seconds": 5, "waiting": 1}
    assert (found["ok"], found["problems"]) == (True, [])


def test_every_problem_is_listed_at_once(write):
    path = write("""
        resilience4j:
          retry:
            configs.unused: {maxAttempts: 0}
            instances.a:
              maxAtempts: 2
              ignoreExceptions:
                - com.acme.Declined
              waitDuration: 1s
              waitDuration: 2s
          bulkhead.a.maxConcurrentCalls: 1
        """)

    run = check(path, "missing.yml")

    assert run.exit_code == 1
    for place in ("yml:3", "yml:5", "yml:7", "yml:9", "yml:10", "missing.yml"):
        assert f"{place}: error: " in run.output
    assert '    "com.acme.Declined": ...,' in run.output
    assert "6 errors" in run.output


def test_names_come_from_the_program(write, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write("NAMES = {'com.acme.Declined': KeyError}", "shop_names.py")
    path = write("resilience4j.retry.instances.a.ignoreExceptions: com.acme.Declined")

    assert check(path, "--names", "shop_names:NAMES").exit_code == 0
    assert check(path, "--names", "shop_names:MISSING").exit_code == 2
    del sys.modules["shop_names"]


def test_a_name_cannot_drive_the_terminal(write):
    path = write(
        'resilience4j.retry.instances: {"a\\e]0;x\\a": {tags: {a: "\\e]0;y\\a"}, "\\e]": 1}}'
    )

    assert "\x1b" not in check(path).output


LIMITER = {"limitForPeriod": 2, "limitRefreshPeriod": "1s"}
TIMED = {"slidingWindowType": "TIME_BASED", "slidingWindowSize": 5}


@pytest.mark.parametrize(
    ("settings", "mended", "warning"),
    [
        (
            {"circuitbreaker": {"slowCallDurationThreshold": "3s"}, "timelimiter": {}},
            {"timelimiter": {"timeoutDuration": "4s"}},
            "never counted as slow",
        ),
        (
            {"circuitbreaker": TIMED, "ratelimiter": LIMITER},
            {"circuitbreaker": {"minimumNumberOfCalls": 10}},
            "can never open",
        ),
        (
            {"circuitbreaker": {"recordExceptions": "java.io.IOException"}, "timelimiter": {}},
            {"circuitbreaker": {"recordExceptions": "java.util.concurrent.TimeoutException"}},
            "as a success",
        ),
        (
            {"circuitbreaker": {"slidingWindowSize": 5, "minimumNumberOfCalls": 9}},
            {"circuitbreaker": {"slidingWindowSize": 9}},
            "5 are enough",
        ),
        (
            {"timelimiter": {}, "bulkhead": {"maxWaitDuration": "1s"}},
            {"bulkhead": {"maxWaitDuration": "10ms"}},
            "leaves the call none",
        ),
        (
            {"retry": {"exponentialBackoffMultiplier": 2}},
            {"retry": {"enableExponentialBackoff": True}},
            "no effect",
        ),
        (
            {"retry": {"enableExponentialBackoff": True, "exponentialMaxWaitDuration": 30}},
            {"retry": {"exponentialMaxWaitDuration": "30s"}},
            "never grow",
        ),
        (
            {"retry": {"retryExceptions": "KeyError", "ignoreExceptions": "LookupError"}},
            {"retry": {"ignoreExceptions": "IndexError"}},
            "they win",
        ),
        ({"timelimiter": {"timeoutDuration": 0}}, {"timelimiter": {"timeoutDuration": 9}}, "every"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_defeat_each_other(settings, mended, warning):
    first, second = (
        config(**{kind: listed(a=values) for kind, values in each.items()})
        for each in (settings, mended)
    )

    found = report([first])

    assert found["ok"] and [warning in each["message"] for each in found["problems"]] == [True]
    assert report([first, second])["problems"] == []


@given(
    st.fixed_dictionaries(
        {
            "maxAttempts": st.integers(1, 6) | st.just(105),
            "waitDuration": st.integers(1, 5000),
            "enableExponentialBackoff": st.booleans(),
            "exponentialBackoffMultiplier": st.sampled_from([0.5, 1, 1.5, 3]),
            "exponentialMaxWaitDuration": st.integers(1, 60_000),
            "enableRandomizedWait": st.booleans(),
        }
    ),
    st.sampled_from([{}, listed(a=LIMITER), listed(a=LIMITER | {"timeoutDuration": 0})]),
)
def test_no_call_waits_longer_or_runs_more_often_than_the_worst_case(retry, limiter):
    source, clock, calls = config(retry=listed(a=retry), ratelimiter=limiter), ManualClock(), []
    bounds = report([source])["chains"][0]["worst_case"]

    def fail():
        calls.append(None)
        raise OSError

    Registry(source, clock=clock).protect("a", fallback=lambda error: None).call(fail)

    assert len(calls) <= bounds["attempts"] == retry["maxAttempts"]
    assert clock.elapsed <= bounds["waiting"] + 1e-6
    if not limiter and not retry["enableRandomizedWait"] and retry["maxAttempts"] < 100:
        assert clock.elapsed == pytest.approx(bounds["waiting"])


@pytest.mark.parametrize(
    ("settings", "is_valid"),
    [
        ({"slidingWindowSize": 5, "sliding-window-type": "time-based", "shared": False}, True),
        ({"wait_duration_in_open_state": "PT1S", "slowCallDurationThreshold": 500}, True),
        ({"failureRateThreshold": "${RATE:50}", "ringBufferSizeInClosedState": "5"}, True),
        ({"recordExceptions": ["KeyError"], "writableStackTraceEnabled": False}, True),
        ({"slidingWindowSise": 5}, False),
        ({"failureRateThreshold": 101}, False),
        ({"slidingWindowType": "WEEKLY"}, False),
        ({"waitDurationInOpenState": {"seconds": 5}}, False),
        ({"waitDurationInOpenState": "5 weeks"}, False),
    ],
)
def test_the_schema_agrees_with_the_loader(settings, is_valid):
    validator = jsonschema.Draft7Validator(json.loads(check("--schema").output))
    document = {"server": {"port": 80}, "resilience4j.circuitbreaker": listed(a=settings)}

    assert validator.is_valid(document) is report([document])["ok"] is is_valid


def test_the_schema_is_a_valid_one():
    jsonschema.Draft7Validator.check_schema(json.loads(check("--schema").output))
