"""Replays behaviour recorded from Resilience4j itself, through the public API."""

import builtins
import json
import re
from contextlib import suppress
from pathlib import Path

import pytest

import seawall
from tests.support.calls import Script

TRACES = Path(__file__).parents[1] / "data" / "traces"
CORRECTED = {"backoff_without_wait", "cap_without_multiplier"}
# In Resilience4j a multiplier or a factor does nothing without its flag, as in seawall's files.
FLAGS_OFF = {"enableExponentialBackoff": False, "enableRandomizedWait": False}
ERRORS = {"fail": ConnectionError, "ignored": KeyError, "unrecorded": ValueError}


def scenarios(name):
    every = map(json.loads, (TRACES / f"{name}.jsonl").read_text().splitlines())
    kept = [each for each in every if not CORRECTED.intersection(each["quirks"])]
    return pytest.mark.parametrize("scenario", kept, ids=lambda each: each["id"])


def snake(name):
    return re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), name)


def keywords(config):
    def convert(value):
        if isinstance(value, list):
            return [getattr(builtins, name) for name in value]
        return (lambda result: result == "bad") if value == "is_bad" else value

    return {snake(key): convert(value) for key, value in config.items()}


def outcome(name):
    return ERRORS[name]() if name in ERRORS else name


@scenarios("circuitbreaker")
def test_circuit_breaker(scenario, clock, mode):
    breaker = seawall.CircuitBreaker(
        "traced", clock=clock, **keywords(FLAGS_OFF | scenario["config"])
    )

    def work(step):
        clock.advance(f"{step['ms']}ms")
        return Script(outcome(step["outcome"]))()

    for step in scenario["steps"]:
        seen = {}
        if step["op"] == "advance":
            clock.advance(f"{step['ms']}ms")
        elif step["op"] == "reset":
            breaker.reset()
        elif step["op"] == "transition":
            seen["accepted"] = False
            with suppress(seawall.ConfigError):
                breaker.transition_to(step["to"])
                seen["accepted"] = True
        else:
            seen["permitted"] = False
            with suppress(seawall.CallNotPermitted):
                with suppress(*ERRORS.values()):
                    mode.call(breaker, work, step)
                seen["permitted"] = True
        seen["state"], metrics = breaker.state, breaker.metrics
        for key in ("bufferedCalls", "failedCalls", "slowCalls", "notPermittedCalls"):
            seen[key] = getattr(metrics, snake(key))
        for key in ("failureRate", "slowCallRate"):
            rate = getattr(metrics, snake(key))
            seen[key] = -1 if rate is None else pytest.approx(rate, abs=1e-4)
        assert {key: step[key] for key in seen} == seen


@scenarios("ratelimiter")
def test_rate_limiter(scenario, clock):
    limiter = seawall.RateLimiter("traced", clock=clock, **keywords(scenario["config"]))

    for step in scenario["steps"]:
        if "quirk" in step:
            break
        if step["op"] == "advance":
            clock.advance(f"{step['ms']}ms")
        elif step["op"] == "change_limit":
            limiter.update(limit_for_period=step["limit"])
        elif step["op"] == "change_timeout":
            limiter.update(timeout_duration=f"{step['ms']}ms")
        elif step["op"] == "drain":
            limiter.drain()
        else:
            waited = -1
            with suppress(seawall.RequestNotPermitted):
                waited = limiter.reserve(step["permits"]) * 1000
            assert waited == pytest.approx(step["wait_ms"])
        assert limiter.metrics.available_permissions == step["availablePermissions"]


@scenarios("retry")
def test_retry(scenario, clock, mode):
    retry = seawall.Retry("traced", clock=clock, **keywords(FLAGS_OFF | scenario["config"]))

    for step in scenario["steps"]:
        script = Script(*map(outcome, step["script"]))
        clock.sleeps.clear()
        try:
            seen = {"returned": mode.call(retry, script)}
        except seawall.MaxRetriesExceeded:
            seen = {"raised": "MaxRetriesExceededException"}
        except tuple(ERRORS.values()) as error:
            seen = {"raised": type(error).__name__}
        seen |= {"attempts": script.calls, "waits_ms": [round(s * 1000, 6) for s in clock.sleeps]}
        assert {key: step.get(key) for key in seen} == seen
