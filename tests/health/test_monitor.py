import asyncio
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import seawall
from seawall import CheckFailed, ConfigError, Degraded, Health, events
from seawall.core.settings import declared
from seawall.health.check import CheckSettings
from seawall.health.monitor import CheckKeywords
from tests.support.calls import Script, eventually, record


@pytest.fixture
def health(clock):
    return Health(clock=clock)


@pytest.fixture
def hang():
    released = threading.Event()
    yield released
    released.set()


def test_no_checks_is_up(mode):
    assert mode.method(Health(), "run").status == "UP"


@pytest.mark.parametrize("checks_async", [False, True])
@pytest.mark.parametrize(
    ("outcome", "critical", "own", "overall"),
    [
        (None, True, "UP", "UP"),
        (0, True, "DOWN", "DOWN"),
        (False, True, "DOWN", "DOWN"),
        (OSError("refused"), True, "DOWN", "DOWN"),
        (OSError("refused"), False, "DOWN", "DEGRADED"),
        (Degraded("low"), True, "DEGRADED", "DEGRADED"),
    ],
)
def test_statuses(health, mode, checks_async, outcome, critical, own, overall):
    script = Script(outcome)

    async def later():
        return script()

    health.add("other", lambda: None)
    health.add("db", later if checks_async else script, critical=critical)

    report = mode.method(health, "run")

    assert (report.checks["db"].status, report.status) == (own, overall)


def test_a_check_that_exits_has_failed(health):
    health.add("db", Script(SystemExit(3)))

    assert health.run().checks["db"].error == "SystemExit: 3"


def test_a_lambda_that_returns_a_coroutine_is_awaited(health, mode):
    async def ping():
        raise OSError("refused")

    health.add("db", lambda: ping())

    assert mode.method(health, "run").checks["db"].error == "OSError: refused"


def test_details_come_from_a_result_or_an_error(health):
    health.add("a", lambda: {"version": 15, "password": "hunter2"})
    health.add("b", Script(CheckFailed("behind", lag=4.5)))
    health.add("c", Script(OSError("no route to postgresql://app:hunter2@db/orders")))

    checks = health.run().checks

    assert checks["a"].details == {"version": 15, "password": "***"}
    assert (checks["b"].error, checks["b"].details) == ("behind", {"lag": 4.5})
    assert checks["c"].error == "OSError: no route to postgresql://***@db/orders"


def test_errors_survive_pickling():
    assert pickle.loads(pickle.dumps(Degraded("low", free=1))).details == {"free": 1}


def test_a_slow_check_is_degraded(health, clock):
    health.add("db", lambda: clock.advance("600ms"), slow="500ms")

    result = health.run().checks["db"]

    assert (result.status, result.response_time) == ("DEGRADED", 0.6)
    assert result.error == "took 600ms, over 500ms"


def test_checks_run_side_by_side(mode):
    health, together = Health(), threading.Barrier(3, timeout=10)
    for name in "abc":
        health.add(name, lambda: {"place": together.wait()}, timeout="20s")

    assert mode.method(health, "run").status == "UP"


def test_a_result_is_cached(health, clock, mode):
    script = Script(None, OSError())
    health.add("db", script, cache="5s")

    assert [mode.method(health, "run").status for _ in range(3)] == ["UP"] * 3
    clock.advance("5s")
    assert mode.method(health, "run").status == "DOWN"
    assert script.calls == 2


def test_a_hung_check_times_out_and_is_not_started_again(health, clock, hang, mode):
    calls = []
    health.add("db", lambda: calls.append(1) or hang.wait(), timeout="2s")

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(mode.method, health, "run")
        clock.wait_for_waiters()
        eventually(lambda: calls)
        clock.advance("2s")
        assert first.result().checks["db"].error == "timed out after 2s"
    clock.advance("1h")

    assert mode.method(health, "run").status == "DOWN"
    assert calls == [1]
    hang.set()
    eventually(lambda: health.run().status == "UP")


def test_an_async_check_is_cancelled_at_its_timeout(mode):
    health, cancelled = Health(), threading.Event()

    async def stuck():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    health.add("db", stuck, timeout="300ms")

    assert mode.method(health, "run").checks["db"].error == "timed out after 300ms"
    assert cancelled.wait(10)


def test_async_checks_use_the_loop_that_asks():
    health, loops = Health(), []

    async def check():
        loops.append(asyncio.get_running_loop())

    async def main():
        await health.run_async()
        return asyncio.get_running_loop()

    health.add("db", check)

    assert loops == [asyncio.run(main())]


def test_without_a_loop_an_async_check_keeps_one_of_its_own():
    health, loops = Health(), []

    async def check():
        loops.append(asyncio.get_running_loop())

    health.add("db", check, cache=0)
    health.run()
    health.run()

    assert len(loops) == 2 and loops[0] is loops[1]


def test_a_thread_borrows_the_loop_that_asked_last_but_never_blocks_it():
    health, loops = Health(), []

    async def check():
        loops.append(asyncio.get_running_loop())

    async def main():
        await health.run_async()
        await asyncio.to_thread(health.run)
        health.run()

    health.add("db", check, cache=0)
    asyncio.run(main())

    assert loops[0] is loops[1] is not loops[2]


def test_a_cancelled_probe_does_not_spoil_the_run_for_others():
    health, go = Health(), asyncio.Event()
    health.add("db", go.wait, timeout="20s")

    async def main():
        first, second = (asyncio.create_task(health.run_async()) for _ in range(2))
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.sleep(0)
        go.set()
        return await second

    assert asyncio.run(main()).status == "UP"


def test_a_check_sees_its_own_deadline_and_not_the_callers(health):
    health.add("db", lambda: {"left": seawall.remaining()}, timeout="3s")

    with seawall.TimeLimiter("t", timeout_duration="1s", inline=True, clock=health.clock).guard():
        assert health.run().checks["db"].details == {"left": 3.0}


def test_a_flood_of_probes_shares_one_run(hang):
    health, calls = Health(), []
    health.add("db", lambda: calls.append(1) or hang.wait(), timeout="200ms", cache=0)
    before = threading.active_count()

    async def main():
        return await asyncio.gather(*(health.run_async() for _ in range(1000)))

    assert {report.status for report in asyncio.run(main())} == {"DOWN"}
    assert eventually(lambda: calls) == [1]
    assert threading.active_count() <= before + 1


def test_groups(health):
    health.add("db", Script(OSError()))
    health.add("loop", lambda: None, groups="liveness")
    health.add("cdn", lambda: None, groups=["edge"])

    assert list(health.run("liveness").checks) == ["loop"]
    assert list(health.run("readiness").checks) == ["db"]
    assert [health.run(each).status for each in health.groups] == ["UP", "UP", "DOWN"]
    with pytest.raises(ConfigError, match="no health group 'egde', only edge, liveness"):
        health.run("egde")


def test_liveness_refuses_a_check_of_something_outside(health):
    with pytest.raises(ConfigError, match="cannot be part of liveness"):
        health.add("db", seawall.checks.tcp("127.0.0.1", 1), groups="liveness")


def test_draining_fails_readiness_at_once_and_never_liveness(health):
    health.add("db", lambda: None)
    health.run()

    health.drain()
    assert [health.run(each).status for each in health.groups] == ["UP", "DOWN"]
    health.resume()
    assert health.run("readiness").status == "UP"


def test_changes_are_emitted_once(health, clock, caplog):
    health.add("db", Script(None, OSError("refused"), OSError("refused"), None))
    received = record(health)

    for _ in range(4):
        health.run()
        clock.advance("1s")

    eventually(lambda: len(received) >= 4)
    assert received == [
        events.HealthCheckChanged(
            "health", received[0].time, "db", "UP", "DOWN", "OSError: refused"
        ),
        events.HealthChanged("health", received[1].time, "UP", "DOWN"),
        events.HealthCheckChanged("health", received[2].time, "db", "DOWN", "UP", None),
        events.HealthChanged("health", received[3].time, "DOWN", "UP"),
    ]
    assert "health check 'db' went from UP to DOWN" in caplog.text


def test_watch_runs_until_stopped(health, clock):
    health.add("db", Script(None, OSError()), timeout="1h")
    received = record(health, events.HealthChanged)

    stop = health.watch(every="10s")
    eventually(lambda: clock.advance("10s") or received)
    stop()

    eventually(lambda: not any(each.name == "seawall-health" for each in threading.enumerate()))
    assert received[0].to_status == "DOWN"


def test_watch_async():
    health, script = Health(), Script(None)
    health.add("db", script, cache=0)

    async def main():
        task = asyncio.create_task(health.watch_async(every="1ms"))
        await asyncio.to_thread(eventually, lambda: script.calls >= 3)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(main())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_does_not_inherit_a_hung_run_and_keeps_watching(hang):
    health, parent, ran = Health(), os.getpid(), []
    health.add("db", lambda: hang.wait() if os.getpid() == parent else ran.append(1), timeout=0.2)
    stop = health.watch(every="20ms")
    assert health.run().status == "DOWN"

    if (child := os.fork()) == 0:
        give_up = time.monotonic() + 10
        while not ran and time.monotonic() < give_up:
            time.sleep(0.01)
        os._exit(0 if ran else 1)
    stop()

    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (("", print), {}, "must be non-empty text"),
        (("db", print), {}, "already a health check 'db'"),
        (("x", None), {}, "must be a plain or async function"),
        (("x", lambda: (yield)), {}, "must be a plain or async function"),
        (("x", print), {"timeout": -1}, "health check 'x': timeout is -1"),
        (("x", print), {"slow": "3s"}, "slow must be shorter than timeout"),
        (("x", print), {"critcal": True}, "Did you mean critical"),
        (("x", print), {"groups": [3]}, "a group's name"),
    ],
)
def test_bad_arguments(health, arguments, settings, message):
    health.add("db", print)

    with pytest.raises(ConfigError, match=message):
        health.add(*arguments, **settings)


def test_keywords_match_settings():
    assert set(CheckKeywords.__annotations__) == set(declared(CheckSettings))
