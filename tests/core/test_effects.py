"""An `EffectWatch` learns of every guarded call inside it that may have changed something."""

import asyncio
import contextlib
import contextvars
import threading
from concurrent.futures import Future

import httpx
import pytest

import seawall
from seawall.core import classify
from seawall.core.effects import EffectWatch
from tests.support.calls import Script
from tests.support.clients import CLIENTS
from tests.support.faulty_server import FaultyServer

GUARDS = {
    "no policy": seawall.Pipeline,
    "retry": lambda: seawall.Retry("r", wait_duration=0),
    "breaker": lambda: seawall.CircuitBreaker("c"),
    "limiter": lambda: seawall.RateLimiter("l", limit_for_period=100, limit_refresh_period=1),
    "bulkhead": lambda: seawall.Bulkhead("b"),
    "adaptive bulkhead": lambda: seawall.AdaptiveBulkhead("a"),
    "time limiter": lambda: seawall.TimeLimiter("t", timeout_duration=60),
    "hedge": lambda: seawall.Hedge("h"),
    "chaos": lambda: seawall.Chaos("c"),
    "fallback": lambda: seawall.Fallback({KeyError: Script(None)}),
    "pipeline": lambda: seawall.Pipeline(*(GUARDS[it]() for it in ("retry", "breaker", "limiter"))),
}


def is_marked_by(action):
    with EffectWatch() as watch, contextlib.suppress(ConnectionError):
        action()
    return watch.succeeded


@pytest.mark.parametrize("name", GUARDS)
def test_a_success_marks_it_and_a_failure_does_not(mode, name):
    guard = GUARDS[name]()
    succeed = guard(mode.function(Script("paid")))
    for _ in range(3):  # Later calls take the fast paths.
        mode.run(succeed)
        assert is_marked_by(lambda: mode.run(succeed))

    assert is_marked_by(lambda: mode.method(guard, "call", mode.function(Script("paid"))))
    assert not is_marked_by(lambda: mode.call(guard, Script(ConnectionRefusedError())))


def test_a_block_marks_it(mode):
    breaker = seawall.CircuitBreaker("c")

    assert is_marked_by(lambda: mode.block(breaker.guard(), int))
    assert not is_marked_by(lambda: mode.block(breaker.guard(), Script(ConnectionError())))


def test_a_stream_marks_it_from_its_first_item_and_a_future_at_once():
    breaker = seawall.CircuitBreaker("c")

    @breaker
    def rows(script):
        yield script()

    assert not is_marked_by(lambda: rows(int))
    assert not is_marked_by(lambda: next(rows(Script(ConnectionError()))))
    assert is_marked_by(lambda: next(rows(int)))
    assert is_marked_by(lambda: breaker.call(lambda: Future()))


@pytest.mark.parametrize(("status", "marks"), [(201, True), (402, False), (409, True), (429, True)])
def test_a_response_marks_it_unless_it_is_a_definite_answer(status, marks):
    call = seawall.CircuitBreaker("c")(Script(httpx.Response(status)))

    assert is_marked_by(call) is marks


@pytest.mark.parametrize(
    ("fault", "marks"),
    [("refused", False), (402, False), ("reset before the reply", True), (502, True)],
)
def test_a_fallback_marks_it_if_the_hidden_error_leaves_doubt(fault, marks):
    pay = seawall.Fallback(lambda error, server: "later")(CLIENTS["requests"])

    with FaultyServer(fault) as server:
        assert is_marked_by(lambda: pay(server)) is marks


def test_it_sees_its_own_tasks_and_threads_and_no_others():
    call = seawall.CircuitBreaker("c")(Script("paid"))

    def on_a_thread(context):
        (thread := threading.Thread(target=context.run, args=(call,))).start()
        thread.join()

    async def in_a_task():
        await asyncio.create_task(asyncio.to_thread(call))

    assert is_marked_by(lambda: asyncio.run(in_a_task()))
    assert is_marked_by(lambda: on_a_thread(contextvars.copy_context()))
    assert not is_marked_by(lambda: on_a_thread(contextvars.Context()))


def test_an_inner_watch_marks_the_outer_one_and_not_the_reverse():
    call = seawall.CircuitBreaker("c")(Script("paid"))

    with EffectWatch() as outer:
        assert is_marked_by(call)
        assert not is_marked_by(int)

    assert outer.succeeded


def leaves_doubt(action):
    with pytest.raises(Exception) as caught, EffectWatch():
        action()
    return classify.may_have_taken_effect(caught.value)


@pytest.mark.parametrize("name", GUARDS)
@pytest.mark.parametrize(
    ("first", "last", "doubt"),
    [
        (ConnectionResetError, ConnectionRefusedError, True),
        (ConnectionRefusedError, ConnectionRefusedError, False),
        (ConnectionResetError, seawall.PermanentError, False),
    ],
)
def test_a_lost_reply_that_was_caught_adds_doubt_to_a_later_error(mode, name, first, last, doubt):
    guard, charge = GUARDS[name](), mode.function(Script(first()))

    def step(call):
        with contextlib.suppress(ConnectionError):
            call()
        raise last("no")

    assert leaves_doubt(lambda: step(lambda: mode.run(guard(charge)))) is doubt
    assert leaves_doubt(lambda: step(lambda: mode.method(guard, "call", charge))) is doubt


def test_so_does_one_in_a_block(mode):
    def step():
        with contextlib.suppress(ConnectionError):
            mode.block(seawall.CircuitBreaker("c").guard(), Script(ConnectionResetError()))
        raise ConnectionRefusedError

    assert leaves_doubt(step)


@pytest.mark.parametrize("way", ["gather", "task group", "another step's task"])
def test_a_call_beside_the_one_that_failed_adds_doubt(way):
    @seawall.CircuitBreaker("c")
    async def charge():
        await asyncio.Event().wait()

    async def refused():
        raise ConnectionRefusedError

    async def step():
        if way == "task group":
            async with asyncio.TaskGroup() as group:
                group.create_task(charge())
                group.create_task(refused())
        await asyncio.gather(*([charge()] if way == "gather" else []), refused())

    async def main():
        other = asyncio.create_task(charge())
        with pytest.raises(Exception) as caught, EffectWatch():
            await step()
        other.cancel()
        return classify.may_have_taken_effect(caught.value)

    assert asyncio.run(main()) is (way != "another step's task")
