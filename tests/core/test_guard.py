"""What can be decorated, and how layers nest."""

import asyncio
import functools
import inspect
import itertools
import logging
import subprocess
import sys

import pytest

import seawall
from seawall import events
from seawall.core.gate import Gate
from seawall.core.waits import ready
from tests.support.calls import Script, record

GUARDS = {
    "retry": lambda: seawall.Retry("a"),
    "breaker": lambda: seawall.CircuitBreaker("a"),
    "limiter": lambda: seawall.RateLimiter("a", limit_refresh_period=1),
    "bulkhead": lambda: seawall.Bulkhead("a"),
    "time limiter": lambda: seawall.TimeLimiter("a", timeout_duration=60),
    "fallback": lambda: seawall.Fallback(Script("stale")),
    "pipeline": lambda: seawall.Pipeline(*(make() for make in list(GUARDS.values())[:-1])),
}


@pytest.fixture(params=GUARDS)
def guard(request):
    return GUARDS[request.param]()


def test_a_decorated_function_looks_like_the_original(guard, mode):
    def price(sku: str, *, fn: int = 1, self: int = 2) -> int:
        """The price."""
        return sku, fn, self

    guarded = guard(mode.function(price))

    assert (guarded.__name__, guarded.__doc__) == ("price", "The price.")
    assert inspect.signature(guarded) == inspect.signature(price)
    assert inspect.iscoroutinefunction(guarded) == mode.is_async
    for _ in range(3):
        assert mode.run(guarded, "a", fn=3, self=4) == ("a", 3, 4)
        assert mode.method(guard, "call", mode.function(price), "a", fn=3) == ("a", 3, 2)


def test_methods_of_every_kind(guard):
    class Shop:
        @guard
        def plain(self):
            return type(self)

        @guard
        @classmethod
        def of_class(cls):
            return cls

        @guard
        @staticmethod
        def static():
            return Shop

    assert Shop().plain() is Shop().of_class() is Shop().static() is Shop


def test_async_callables_that_are_not_functions_are_awaited_inside_the_guard():
    class Client:
        async def __call__(self, n):
            raise OSError

    breaker = seawall.CircuitBreaker("b")

    for fn in (Client(), functools.partial(Client()), Client().__call__):
        with pytest.raises(OSError):
            asyncio.run(breaker(fn)(1))

    assert breaker.metrics.failed_calls == 3


def test_a_plain_function_that_returns_a_coroutine_is_rejected(guard):
    guarded = guard(lambda: asyncio.sleep(0))

    for call in (guarded, guarded, guarded, lambda: guard.call(lambda: asyncio.sleep(0))):
        with pytest.raises(TypeError, match="returned a coroutine"):
            call()
    with pytest.raises(TypeError, match="call_async"):
        guard.call(asyncio.sleep, 0)


def test_call_async_takes_any_function_that_returns_an_awaitable(guard):
    script = Script("plain")

    assert asyncio.run(guard.call_async(lambda: asyncio.sleep(0, "ok"))) == "ok"
    with pytest.raises(TypeError, match="did not return an awaitable"):
        asyncio.run(guard.call_async(script))
    assert script.calls == 1


@pytest.mark.parametrize("target", [Script, "name", None])
def test_only_functions_can_be_decorated(guard, target):
    with pytest.raises(TypeError):
        guard(target)


class RecordingGate(Gate):
    def __init__(self, name, log, breaks_on=None):
        self.name, self.log, self.breaks_on, self.chain_refs = name, log, breaks_on, {}

    def note(self, what):
        self.log.append(f"{what} {self.name}")
        if what == self.breaks_on:
            raise KeyError

    def admit(self, args, kwargs):
        self.note("enter")
        return ready("ticket")

    def on_success(self, ticket, result):
        self.note("ok")

    def on_error(self, ticket, error):
        self.note("fail")


@pytest.mark.parametrize(
    ("broken", "step"), list(itertools.product(range(5), ["enter", "ok", "fail"]))
)
def test_every_gate_that_admitted_a_call_records_exactly_once_how_it_ended(mode, broken, step):
    log = []
    gates = [RecordingGate(n, log, step if n == broken else None) for n in range(5)]

    with pytest.raises(KeyError):
        mode.call(seawall.Pipeline(*gates), Script(OSError() if step == "fail" else "ok"))

    entered = broken + 1 if step == "enter" else 5
    ended = range(broken if step == "enter" else 5)[::-1]
    assert log == [f"enter {n}" for n in range(entered)] + [
        f"{'ok' if step == 'ok' and n >= broken else 'fail'} {n}" for n in ended
    ]


@pytest.mark.parametrize("step", ["enter", "ok", "fail"])
@pytest.mark.parametrize(("broken", "count"), [(n, m) for m in (1, 2, 3) for n in range(m)])
def test_so_does_a_gate_on_the_fast_path_under_a_retry(mode, broken, count, step):
    log = []
    gates = [RecordingGate(n, log) for n in range(count)]
    script = Script("ok", "ok", OSError() if step == "fail" else "ok")
    guard = seawall.Pipeline(seawall.Retry("r", max_attempts=1), *gates)
    call = functools.partial(mode.run, guard(mode.function(script)))
    assert (call(), call()) == ("ok", "ok")
    assert log[: 2 * count] == log[2 * count :]
    log.clear()
    gates[broken].breaks_on = step

    with pytest.raises(KeyError):
        call()

    entered = broken + 1 if step == "enter" else count
    ended = range(broken if step == "enter" else count)[::-1]
    assert log == [f"enter {n}" for n in range(entered)] + [
        f"{'ok' if step == 'ok' and n >= broken else 'fail'} {n}" for n in ended
    ]


@pytest.mark.parametrize(("order", "recorded"), [(1, 3), (-1, 1)])
def test_a_pipeline_nests_as_written(mode, clock, order, recorded):
    breaker = seawall.CircuitBreaker("b")
    outer, inner = [seawall.Retry("r", clock=clock), breaker][::order]
    pipeline = seawall.Pipeline(seawall.Pipeline(outer), inner)

    with pytest.raises(OSError):
        mode.call(pipeline, Script(OSError()))

    assert (pipeline.policies, breaker.metrics.failed_calls) == ((outer, inner), recorded)


def test_listeners_choose_their_events_and_can_unsubscribe():
    breaker, received = seawall.CircuitBreaker("b"), []
    guarded = breaker(int)
    guarded()
    resets = record(breaker, events.CircuitBreakerReset)
    unsubscribe = breaker.subscribe(received.append)

    guarded()
    unsubscribe()
    unsubscribe()
    guarded()
    breaker.reset()

    assert ([event.type for event in received], len(resets)) == (["SUCCESS"], 1)


def test_a_failing_listener_is_logged_and_harms_no_call(caplog):
    bulkhead = seawall.Bulkhead("h")
    bulkhead.subscribe(Script(KeyError()))
    received = record(bulkhead)

    with caplog.at_level(logging.ERROR, "seawall"):
        assert bulkhead.call(int) == 0

    assert len(received) == caplog.text.count("a listener of bulkhead 'h' failed") == 2


@pytest.mark.parametrize("arguments", [(asyncio.sleep,), (print, "SUCCESS"), (lambda: 0,)])
def test_a_listener_that_could_never_be_called_is_rejected(arguments):
    with pytest.raises(seawall.ConfigError):
        seawall.Retry("r").subscribe(*arguments)


def test_mypy_sees_the_real_signature(tmp_path):
    (tmp_path / "user.py").write_text(
        "import seawall\n"
        "@seawall.Pipeline(seawall.Retry('r', wait_duration='1s'))\n"
        "@seawall.protect('name')\n"
        "async def price(sku: str) -> int: return 1\n"
        "reveal_type(price)\n"
        "reveal_type(seawall.Bulkhead('h').call(len, 'a'))\n"
        "seawall.Retry('r', max_atempts=2)\n"
    )

    report = subprocess.run(
        [sys.executable, "-m", "mypy", "user.py"], cwd=tmp_path, capture_output=True, text=True
    ).stdout.replace("builtins.", "")

    assert "def (sku: str) -> typing.Coroutine[Any, Any, int]" in report
    assert 'user.py:6: note: Revealed type is "int"' in report
    assert 'Unexpected keyword argument "max_atempts"' in report
    assert "Found 1 error" in report
