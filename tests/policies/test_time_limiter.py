import asyncio
import contextvars
import threading
from contextlib import suppress

import pytest

import seawall
from seawall.core.classify import may_have_taken_effect
from seawall.core.effects import EffectWatch
from seawall.core.threads.cache import THREAD_CACHE
from seawall.policies.repeatable import Repeatable
from tests.support.calls import Script, eventually, holds_after_fork, record, settle, types_of


@pytest.fixture
def limiter(clock):
    def make(seconds=1, name="t", **settings):
        return seawall.TimeLimiter(name, clock=clock, timeout_duration=seconds, **settings)

    return make


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def hang(clock, gate, mode):
    """This mode's kind of function: lets `seconds` pass, and then never ends."""

    def plain(seconds=1):
        clock.advance(seconds)
        gate.wait()

    async def coroutine(seconds=1):
        clock.advance(seconds)
        await asyncio.Event().wait()

    return coroutine if mode.is_async else plain


def test_results_errors_and_timeouts_are_counted_and_emitted(limiter, mode, hang):
    policy, error = limiter(), TimeoutError("the function's own")
    heard = record(policy)

    assert mode.call(policy, Script("ok")) == "ok"
    with pytest.raises(TimeoutError) as own:
        mode.call(policy, Script(error))
    with pytest.raises(seawall.TimeLimitExceeded, match="'t' timed out after 1s") as late:
        mode.run(policy(hang))

    assert own.value is error
    assert (late.value.policy, late.value.limit) == ("t", 1)
    assert types_of(heard) == ["SUCCESS", "ERROR", "TIMEOUT"]
    metrics = policy.metrics
    assert (metrics.successful_calls, metrics.failed_calls, metrics.timed_out_calls) == (1, 1, 1)


def test_it_works_in_real_time(mode, gate):
    wait = asyncio.Event().wait if mode.is_async else gate.wait

    with pytest.raises(seawall.TimeLimitExceeded):
        mode.run(seawall.TimeLimiter("t", timeout_duration="10ms")(wait))


def test_a_call_just_within_its_limit_succeeds(limiter, mode, clock):
    def work():
        clock.advance("999ms")
        return seawall.remaining()

    assert mode.call(limiter(), work) == 0.001
    assert (seawall.remaining(), clock.waiting) == (None, 0)


def test_with_no_time_at_all_the_function_does_not_start(limiter, mode):
    script = Script("ran")

    with pytest.raises(seawall.TimeLimitExceeded):
        mode.call(limiter(0), script)

    assert script.calls == 0


def test_a_plain_function_runs_on_a_reused_daemon_with_the_callers_context(limiter):
    user = contextvars.ContextVar("user")
    user.set("ann")
    look = limiter()(lambda: (user.get(), threading.current_thread()))

    ((seen, thread),) = {look() for _ in range(100)}

    assert (seen, thread.daemon) == ("ann", True)
    assert thread is not threading.current_thread()


def test_a_result_that_comes_after_the_limit_is_a_timeout(limiter, clock):
    for _ in range(50):
        with pytest.raises(seawall.TimeLimitExceeded):
            limiter().call(clock.advance, 2)


def test_abandoned_calls_delay_no_healthy_one_until_they_reach_the_cap(limiter, clock, gate):
    policy = limiter(max_abandoned_calls=20)

    for _ in range(20):
        assert policy.call(int) == 0
        with pytest.raises(seawall.TimeLimitExceeded):
            policy.call(lambda: (clock.advance(1), gate.wait()))

    with pytest.raises(seawall.BulkheadFull, match="20 calls that timed out"):
        policy.call(int)
    assert holds_after_fork(lambda: policy.metrics.abandoned_calls == 0)
    gate.set()
    eventually(lambda: policy.metrics.abandoned_calls == 0)
    assert policy.call(int) == 0


@pytest.mark.parametrize("order", [1, -1], ids=["bulkhead inside", "bulkhead outside"])
def test_an_abandoned_call_keeps_its_permit_until_it_ends(limiter, clock, gate, order):
    bulkhead = seawall.Bulkhead("h", max_concurrent_calls=1)
    guard = seawall.Pipeline(*[limiter(), bulkhead][::order])

    with pytest.raises(seawall.TimeLimitExceeded):
        guard.call(lambda: (clock.advance(1), gate.wait()))

    with pytest.raises(seawall.BulkheadFull):
        guard.call(int)
    gate.set()
    eventually(lambda: bulkhead.metrics.available_concurrent_calls == 1)


def test_an_abandoned_call_sees_no_time_left_and_is_not_retried(limiter, clock, gate):
    policy, seen = limiter(), []

    def work():
        clock.advance(1)
        gate.wait()
        seen.append(seawall.remaining())
        raise OSError

    with pytest.raises(seawall.TimeLimitExceeded):
        seawall.Pipeline(policy, seawall.Retry("r", wait_duration=0)).call(work)
    gate.set()

    eventually(lambda: policy.metrics.abandoned_calls == 0)
    assert seen == [0]


def test_inline_only_sets_the_deadline(limiter, clock):
    policy = limiter(inline=True)

    def work():
        clock.advance(5)
        return threading.current_thread(), seawall.remaining()

    assert policy.call(work) == (threading.current_thread(), 0)
    with policy.guard():
        assert seawall.remaining() == 1


def test_a_plain_block_cannot_be_interrupted_and_says_so(limiter):
    with pytest.raises(TypeError, match="async with"), limiter().guard():
        pass


@pytest.mark.parametrize(("outer", "inner", "owner"), [(1, 5, "outer"), (5, 1, "inner")])
def test_nested_limits_take_the_earliest_deadline(limiter, mode, hang, outer, inner, owner):
    guard = seawall.Pipeline(limiter(outer, "outer"), limiter(inner, "inner"))

    assert mode.call(guard, seawall.remaining) == 1
    with pytest.raises(seawall.TimeLimitExceeded) as raised:
        mode.run(guard(hang))

    assert raised.value.policy == owner


def test_a_coroutine_is_cancelled_and_its_task_is_left_clean(limiter, clock):
    cleaned = []

    async def main():
        with pytest.raises(seawall.TimeLimitExceeded):
            async with limiter().guard():
                try:
                    clock.advance(1)
                    await asyncio.Event().wait()
                finally:
                    cleaned.append(seawall.remaining())
        return asyncio.current_task().cancelling()

    assert (asyncio.run(main()), cleaned) == (0, [0])


@pytest.mark.parametrize("seconds", [0, 1], ids=["in time", "as the limit passes"])
def test_cancellation_from_outside_stays_a_cancellation(limiter, clock, seconds):
    policy = limiter()

    async def main():
        task = asyncio.create_task(policy.call_async(asyncio.Event().wait))
        await settle()
        clock.advance(seconds)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(main())
    assert (policy.metrics.timed_out_calls, policy.metrics.failed_calls) == (0, 0)


def test_a_breaker_inside_records_the_deadlines_cancellation_as_a_failure(limiter, clock):
    breaker = seawall.CircuitBreaker("b", clock=clock)

    @seawall.Pipeline(limiter(), breaker)
    async def work():
        clock.advance(1)
        await asyncio.Event().wait()

    with pytest.raises(seawall.TimeLimitExceeded):
        asyncio.run(work())

    assert breaker.metrics.failed_calls == 1


def test_a_deadline_expires_for_a_task_that_outlives_its_block(limiter, clock):
    async def background():
        async with limiter(10, "own").guard():
            await proceed.wait()
            return seawall.remaining()

    async def main():
        async with limiter().guard():
            task = asyncio.create_task(background())
            await settle()
        clock.advance(2)
        await settle()
        proceed.set()
        return await task

    proceed = asyncio.Event()
    assert asyncio.run(main()) == 8


def test_a_coroutine_can_be_abandoned_without_cancellation(limiter, clock):
    policy, finished = limiter(cancel_running_future=False), []

    @policy
    async def work(proceed):
        clock.advance(1)
        await proceed.wait()
        finished.append(True)

    async def main():
        proceed = asyncio.Event()
        with suppress(seawall.TimeLimitExceeded):
            await work(proceed)
        assert (policy.metrics.abandoned_calls, finished) == (1, [])
        proceed.set()
        await settle()

    asyncio.run(main())

    assert (policy.metrics.abandoned_calls, finished) == (0, [True])


@pytest.mark.parametrize("deeper", ["pool", "limiter"])
def test_work_abandoned_two_threads_away_still_sees_no_time_left(limiter, clock, gate, deeper):
    policy, seen = limiter(), []
    inner = seawall.ThreadPoolBulkhead("p") if deeper == "pool" else limiter(9, "inner")

    def work():
        clock.advance(1)
        gate.wait()
        seen.append(seawall.remaining())

    with pytest.raises(seawall.TimeLimitExceeded):
        seawall.Pipeline(policy, seawall.CircuitBreaker("b"), inner).call(work)
    eventually(lambda: policy.metrics.abandoned_calls == 0)
    gate.set()

    assert eventually(lambda: seen) == [0]


def test_a_deadline_expires_once_its_abandoned_call_has_ended(limiter, clock, gate):
    contexts = []

    def work():
        contexts.append(contextvars.copy_context())
        clock.advance(1)
        gate.wait()

    with pytest.raises(seawall.TimeLimitExceeded):
        limiter().call(work)
    assert contexts[0].run(seawall.remaining) == 0
    gate.set()

    eventually(lambda: contexts[0].run(seawall.remaining) is None)


def test_the_timeout_of_an_inner_limiter_is_a_failure_of_the_outer(limiter, mode):
    outer = limiter(name="outer")

    with pytest.raises(seawall.TimeLimitExceeded):
        mode.call(seawall.Pipeline(outer, limiter(0)), int)

    assert (outer.metrics.failed_calls, outer.metrics.timed_out_calls) == (1, 0)


def test_no_call_starts_after_an_outer_deadline(limiter, clock, mode):
    script = Script("ran")

    with limiter(inline=True).guard(), pytest.raises(seawall.TimeLimitExceeded):
        clock.advance(1)
        mode.call(limiter(9, "inner"), script)

    assert script.calls == 0


def test_opening_a_stream_in_time_is_a_success(limiter):
    class Stream:
        def __iter__(self):
            return self

        def __next__(self):
            raise StopIteration

        def close(self):
            pass

    policy = limiter()

    assert list(seawall.Pipeline(policy, seawall.Bulkhead("h")).call(lambda: Stream())) == []
    assert (policy.metrics.successful_calls, policy.metrics.failed_calls) == (1, 0)


@pytest.mark.parametrize("outcome", ["ok", ConnectionResetError()])
def test_a_step_learns_how_a_block_ended(limiter, mode, outcome):
    with pytest.raises(ConnectionRefusedError) as raised, EffectWatch() as watch:
        with suppress(ConnectionResetError):
            mode.block(limiter(inline=True).guard(), Script(outcome))
        raise ConnectionRefusedError

    is_lost = outcome != "ok"
    assert (watch.succeeded, may_have_taken_effect(raised.value)) == (not is_lost, is_lost)


@pytest.mark.parametrize(
    ("has_manual_clock", "inner", "is_inline"),
    [(False, [], True), (True, [], False), (False, [seawall.Bulkhead("h")], False)],
)
def test_a_call_that_ends_at_the_deadline_by_itself_needs_no_thread(
    clock, has_manual_clock, inner, is_inline
):
    class Request(Repeatable):
        ends_at_deadline = True

        def __call__(self):
            return threading.get_ident()

    policy = seawall.TimeLimiter(
        "t", timeout_duration=60, clock=clock if has_manual_clock else None
    )

    assert (seawall.Pipeline(policy, *inner).call(Request()) == threading.get_ident()) == is_inline


def test_a_call_on_a_pool_needs_no_second_thread(limiter, monkeypatch):
    monkeypatch.setattr(THREAD_CACHE, "start", Script(RuntimeError("can't start new thread")))

    with seawall.ThreadPoolBulkhead("p") as pool:
        assert seawall.Pipeline(limiter(), pool).call(int) == 0
