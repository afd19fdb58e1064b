import gc
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import seawall
from seawall import BulkheadFull, Registry, events
from tests.support.calls import eventually, record, types_of
from tests.support.configs import config, listed, refusal

TEXT = """\
resilience4j:
  retry:
    instances:
      pay:
        maxAttempts: {attempts}
        retryExceptions: [java.io.IOException]
  bulkhead:
    instances:
      pay:
        maxConcurrentCalls: {calls}
"""
ATTEMPTS = "resilience4j.retry.instances.pay.maxAttempts"


def text(attempts=2, calls=20):
    return TEXT.format(attempts=attempts, calls=calls)


def values(registry):
    retry, bulkhead = registry.retry("pay").settings, registry.bulkhead("pay").settings
    return retry.max_attempts, bulkhead.max_concurrent_calls


def watchers():
    return [each for each in threading.enumerate() if each.name == "seawall-watch"]


def test_reload_gives_the_keys_that_changed(write, tmp_path, monkeypatch):
    registry = Registry(write(text()))
    heard = record(registry, events.ConfigReloaded)
    monkeypatch.chdir(tmp_path.parent)

    write(text(attempts=5).replace("maxConcurrentCalls", "max-concurrent-calls"))

    assert registry.reload() == [ATTEMPTS]
    assert registry.reload() == []
    assert [event.changed for event in heard] == [(ATTEMPTS,), ()]
    assert values(registry) == (5, 20)


def test_a_removed_key_returns_to_its_default_and_a_value_set_in_code_stays(write):
    registry = Registry(write(text(attempts=9)))
    registry.retry("pay").update(wait_duration=7)

    write(text(attempts=""))

    assert registry.reload() == [ATTEMPTS]
    assert (values(registry), registry.retry("pay").settings.wait_duration) == ((3, 20), 7)


def test_a_policy_built_on_demand_follows_the_default_config():
    default = {"maxAttempts": 2}
    registry = Registry(config(retry={"configs": {"default": default}}))
    retry = registry.retry("any")

    default["maxAttempts"] = 6
    registry.reload()

    assert registry.retry("any") is retry and retry.settings.max_attempts == 6


def test_permits_in_use_are_kept(write):
    registry = Registry(write(text(calls=2)))
    bulkhead = registry.bulkhead("pay")

    with bulkhead.guard():
        write(text(calls=1))
        registry.reload()
        with pytest.raises(BulkheadFull):
            bulkhead.call(int)

    assert bulkhead.metrics.available_concurrent_calls == 1


def test_a_decorated_function_gains_and_loses_kinds(mode):
    source = config(retry=listed(pay={}))
    registry = Registry(source)
    guarded = registry.protect("pay", fallback=lambda error: "full")(mode.function(lambda: "paid"))
    heard = record(registry, events.PolicyAdded, events.PolicyRemoved)
    registry.retry("pay").update(max_attempts=1)
    assert mode.run(guarded) == "paid"
    gc.collect()

    source["resilience4j"]["bulkhead"] = listed(pay={"maxConcurrentCalls": 0})
    registry.reload()
    assert mode.run(guarded) == "full"

    del source["resilience4j"]["bulkhead"]
    registry.reload()
    assert mode.run(guarded) == "paid"
    assert types_of(heard) == ["ADDED", "REMOVED"]


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (text(9, -1), "-1"),
        (text(9) + "        typo: 1\n", "typo"),
        (text(9) + "      new:\n        maxConcurrentCalls: many\n", "many"),
        (text(9).replace("java.io.IOException", "com.acme.New"), "com.acme.New"),
        (text(9).replace("pay", "renamed"), "lists 'pay'"),
        (text(9) + "        shared: true\n", "restart"),
        (text(9)[: text().index("IOEx")], "not valid YAML"),
        (text(9)[: text().index("        retryEx") - 1], "half-written"),
        (text()[:-2], "half-written"),
        ("", "no resilience settings"),
        ("resilience4j:\n", "no resilience settings"),
        (None, "no such file"),
    ],
    ids=lambda value: value if value and len(value) < 25 else "",
)
def test_a_reload_is_all_or_nothing(write, caplog, broken, cause):
    path = Path(write(text()))
    registry = Registry(path)
    guard, heard = registry.protect("pay"), record(registry)
    before = guard.policies

    path.unlink() if broken is None else path.write_text(broken)

    assert cause in refusal(registry.reload)
    assert (values(registry), guard.policies) == ((2, 20), before)
    assert types_of(heard) == ["RELOAD_FAILED"] and cause in str(heard[0].error)
    assert "last good configuration" in caplog.text and cause in caplog.text
    write(text(4))
    assert registry.reload() == [ATTEMPTS]


def test_an_instance_for_java_only_blocks_no_reload(write):
    registry = Registry(write(text()))

    write(text(5) + "  circuitbreaker.instances.java.recordExceptions: com.acme.JavaOnly\n")
    registry.reload()

    assert values(registry) == (5, 20)


def test_a_hundred_reloads_under_sixteen_threads_fail_no_call_and_exceed_no_limit(clock):
    bulkhead = {"maxConcurrentCalls": 4, "maxWaitDuration": "1d"}
    limiter = {"limitForPeriod": 300, "limitRefreshPeriod": "1d", "timeoutDuration": 0}
    source = config(
        bulkhead=listed(pay=bulkhead), ratelimiter=listed(quota=limiter), circuitbreaker={}
    )
    registry = Registry(source, clock=clock)
    running, peaks, stop = [], [], threading.Event()
    take_permit = registry.protect("quota", fallback=lambda error: 0)(lambda: 1)

    @registry.protect("pay")
    def pay():
        running.append(None)
        peaks.append(len(running))
        time.sleep(0.0005)
        running.pop()

    def caller():
        permits = 0
        while not stop.is_set():
            pay()
            permits += take_permit()
        return permits

    with ThreadPoolExecutor(16) as pool:
        callers = [pool.submit(caller) for _ in range(16)]
        try:
            for number in range(100):
                bulkhead["maxConcurrentCalls"] = 3 + number % 2
                limiter["limitForPeriod"] = 299 + number % 2
                source["resilience4j"]["circuitbreaker"] = listed(pay={}) if number % 2 else {}
                assert registry.reload()
                eventually(lambda enough=number * 5: len(peaks) > enough)
        finally:
            stop.set()

    assert sum(each.result() for each in callers) == 300
    assert max(peaks) <= 4
    assert registry.bulkhead("pay").metrics.available_concurrent_calls == 4


def test_nothing_watches_unless_asked_and_close_or_collection_ends_it(write):
    path = write(text())
    with Registry(path):
        assert watchers() == []
    with Registry(path, watch=True):
        assert len(watchers()) == 1
    assert watchers() == []

    Registry(path, watch="5ms")
    gc.collect()

    assert eventually(lambda: not watchers())
    assert "watch is -1" in refusal(Registry, path, watch=-1)


def test_a_watched_file_is_reloaded_and_a_broken_one_reported_once(write):
    with seawall.configure(write(text()), profiles="prod", watch="5ms") as registry:
        heard = record(registry, events.ConfigReloaded, events.ConfigReloadFailed)

        write("resilience4j: [")
        eventually(lambda: heard)
        write(text(5))
        eventually(lambda: values(registry) == (5, 20))
        write(f"{ATTEMPTS}: 7", "application-prod.yml")
        eventually(lambda: values(registry) == (7, 20))

    assert types_of(heard) == ["RELOAD_FAILED", "RELOADED", "RELOADED"]


def test_a_mounted_file_is_followed_when_its_symlink_is_swapped(write, tmp_path):
    for version in (2, 5):
        (tmp_path / f"v{version}").mkdir()
        write(text(version), f"v{version}/application.yml")
    Path("..data").symlink_to("v2")
    Path("application.yml").symlink_to("..data/application.yml")

    with Registry("application.yml", watch="5ms") as registry:
        Path("..next").symlink_to("v5")
        Path("..next").replace("..data")

        assert eventually(lambda: values(registry) == (5, 20))


FORKING = """
import os, pathlib, sys, time, seawall

registry = seawall.configure("application.yml", watch="5ms")
if os.fork() == 0:
    pathlib.Path("next.yml").replace("application.yml")
    for _ in range(4000):
        if registry.retry("pay").settings.max_attempts == 5:
            os._exit(0)
        time.sleep(0.005)
    os._exit(1)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_forked_worker_watches_too(write):
    write(text())
    write(text(5), "next.yml")

    assert subprocess.run([sys.executable, "-c", FORKING], timeout=60).returncode == 0


def test_a_file_that_never_ended_in_a_line_break_is_seen_to_be_half_written():
    path, whole = Path("application.yml"), text(attempts=25).rstrip()
    path.write_text(whole)
    registry = Registry(path)

    path.write_text(whole[: whole.index("25") + 1])
    assert "half-written" in refusal(registry.reload)
    assert values(registry) == (25, 20)

    path.write_text(whole.removesuffix("0"))
    registry.reload()
    assert values(registry) == (25, 2)

    path.write_text(whole[: whole.index("\n  bulkhead")])
    registry.reload()
    assert registry.find("bulkhead", "pay") is None


def test_a_reload_tells_a_written_timeout_from_the_equal_default():
    settings = {"limitRefreshPeriod": "1s"}
    registry = Registry({"seawall.ratelimiter.instances.a": settings})

    settings["timeoutDuration"] = "5s"
    registry.reload()
    assert not registry.rate_limiter("a").settings.has_default_timeout

    del settings["timeoutDuration"]
    registry.reload()
    assert registry.rate_limiter("a").settings.has_default_timeout
