import asyncio
import contextvars
import functools
import gc
import io
import itertools
import math
import random
import sqlite3
import threading
import time
import weakref
from types import SimpleNamespace

import celery.exceptions
import httpx
import pytest
import sqlalchemy.orm

import seawall
from seawall import events
from seawall.core import classify
from seawall.core.atomics import HAS_GIL
from seawall.core.durations import SECOND
from seawall.core.effects import EffectWatch
from seawall.core.threads.cache import THREAD_CACHE
from seawall.policies.hedge.delay import LatencyTracker
from seawall.policies.repeatable import Repeatable
from seawall.simulation import Incident, Scenario, simulate
from tests.support.calls import Script, eventually, holds_after_fork, record, settle, types_of
from tests.support.clocks import StillClock
from tests.support.modes import Sync


class Track:
    """One hedged call, made on another thread, whose attempts end when the test says so."""

    def __init__(self, mode, clock, guard):
        self.clock, self.endings, self.cancelled = clock, [], []
        self.outcome = None
        self.over = threading.Event()
        call = guard(self._attempt_async if mode.is_async else self._attempt)
        run = contextvars.copy_context().run
        self._thread = threading.Thread(target=run, args=(self._run, mode, call), daemon=True)
        self._thread.start()
        eventually(lambda: self.endings)

    def _run(self, mode, call):
        async def call_and_stay():
            try:
                self.outcome = [await call()]
            except Exception as error:
                self.outcome = [error]
            while not self.over.is_set():
                await asyncio.sleep(0.001)

        try:
            asyncio.run(call_and_stay()) if mode.is_async else setattr(self, "outcome", [call()])
        except Exception as error:
            self.outcome = [error]

    def _attempt(self):
        self.endings.append(ending := [])
        while not ending and not self.over.wait(0.001):
            pass
        return Script(*ending or [None])()

    async def _attempt_async(self):
        number = len(self.endings)
        self.endings.append(ending := [])
        try:
            while not ending:
                await asyncio.sleep(0.001)
        except asyncio.CancelledError:
            self.cancelled.append(number)
            raise
        return Script(*ending)()

    def pass_delay(self, attempts=None):
        self.clock.wait_for_waiters()
        self.clock.advance(1)
        if attempts is not None:
            eventually(lambda: len(self.endings) == attempts)

    def end(self, number, outcome):
        self.endings[number].append(outcome)

    def result(self):
        return eventually(lambda: self.outcome)[0]


@pytest.fixture
def track(mode, clock):
    started = []
    yield lambda guard: started.append(Track(mode, clock, guard)) or started[-1]
    for each in started:
        each.over.set()


@pytest.fixture
def hedge(clock):
    return seawall.Hedge("h", clock=clock, delay=1)


def test_a_quick_call_is_not_hedged(mode, hedge):
    script = Script("answer")

    assert mode.call(hedge, script) == "answer"
    assert (script.calls, hedge.metrics.calls, hedge.metrics.started_hedges) == (1, 1, 0)


def test_a_quick_failure_is_raised_and_not_hedged(mode, hedge):
    script = Script(error := OSError())

    with pytest.raises(OSError) as raised:
        mode.call(hedge, script)

    assert raised.value is error
    assert script.calls == 1


def test_the_hedge_answers_for_a_slow_first_attempt(mode, clock, hedge, track):
    clock.advance(100)
    heard, call = record(hedge), track(hedge)
    call.pass_delay(attempts=2)
    call.end(1, "second")

    assert call.result() == "second"
    assert [(each.type, each.number, each.elapsed) for each in heard] == [
        ("STARTED", 1, 1.0),
        ("WON", 1, 1.0),
    ]
    if mode.is_async:
        eventually(lambda: call.cancelled == [0])
    else:
        assert hedge.metrics.abandoned_calls == 1
        call.end(0, "first")
    eventually(lambda: hedge.metrics.abandoned_calls == 0)


def test_the_first_attempt_can_still_win(hedge, track):
    call = track(hedge)
    call.pass_delay(attempts=2)
    call.end(0, "first")

    assert call.result() == "first"
    assert (hedge.metrics.started_hedges, hedge.metrics.won_hedges) == (1, 0)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_does_not_beat_an_attempt_that_still_runs(hedge, track, failing):
    finished = []
    call = track(seawall.Pipeline(hedge, bulkhead := seawall.Bulkhead("b")))
    bulkhead.subscribe(finished.append, events.BulkheadCallFinished)
    call.pass_delay(attempts=2)
    call.end(failing, OSError())
    eventually(lambda: finished)
    call.end(1 - failing, "answer")

    assert call.result() == "answer"


def test_when_all_fail_the_caller_gets_the_first_attempts_error(hedge, track, caplog):
    call = track(hedge)
    call.pass_delay(attempts=2)
    call.end(1, KeyError())
    call.end(0, error := OSError())

    assert (call.result(), caplog.messages) == (error, [])


def http_error(status):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(status))


@pytest.mark.parametrize(
    "make",
    [
        seawall.PermanentError,
        lambda: http_error(404),
        lambda: ExceptionGroup("", [OSError(), seawall.PermanentError()]),
        celery.exceptions.Retry,
    ],
)
def test_a_definite_answer_ends_the_race_but_leaves_doubt_about_the_other_attempt(
    hedge, track, make
):
    with EffectWatch() as watch:
        call = track(hedge)
        call.pass_delay(attempts=2)
        call.end(1, error := make())

        assert call.result() is error
    assert watch.succeeded
    assert classify.may_have_taken_effect(error) or type(error) is seawall.PermanentError


@pytest.mark.parametrize(
    ("other", "doubt"), [(ConnectionResetError, True), (ConnectionRefusedError, False)]
)
def test_the_error_leaves_doubt_if_any_attempt_may_have_taken_effect(hedge, track, other, doubt):
    call = track(hedge)
    call.pass_delay(attempts=2)
    call.end(1, other())
    call.end(0, error := ConnectionRefusedError())

    assert call.result() is error
    assert classify.may_have_taken_effect(error) is doubt


def test_a_winning_error_response_leaves_doubt_too(hedge, track):
    with EffectWatch() as watch:
        call = track(hedge)
        call.pass_delay(attempts=2)
        call.end(1, httpx.Response(404))

        assert (call.result().status_code, watch.succeeded) == (404, True)


def test_an_error_response_that_was_not_hedged_leaves_no_doubt(mode, hedge):
    with EffectWatch() as watch:
        mode.call(hedge, Script(httpx.Response(404)))

    assert not watch.succeeded


def test_a_predicate_that_raises_does_not_wait_for_the_other_thread(clock, hedge):
    hedge.update(result_predicate=lambda result: result.status)
    call = Track(Sync(), clock, hedge)
    call.pass_delay(attempts=2)
    call.end(1, "second")

    assert isinstance(call.result(), AttributeError)
    call.over.set()


def test_the_caller_gets_no_rejection_if_an_attempt_ran(hedge, track):
    call = track(hedge)
    call.pass_delay(attempts=2)
    call.end(0, seawall.RequestNotPermitted())
    call.end(1, error := OSError())

    assert call.result() is error


def test_a_response_with_a_transient_status_does_not_win(hedge, track):
    finished = record(bulkhead := seawall.Bulkhead("b"), events.BulkheadCallFinished)
    call = track(seawall.Pipeline(hedge, bulkhead))
    call.pass_delay(attempts=2)
    call.end(1, httpx.Response(503))
    eventually(lambda: finished)
    time.sleep(0.02)  # Time enough to take the wrong answer.
    call.end(0, httpx.Response(200))

    assert call.result().status_code == 200


@pytest.mark.parametrize("kind", [seawall.Bulkhead, seawall.AdaptiveBulkhead])
def test_a_thread_that_lost_keeps_the_permit_of_a_bulkhead_outside(clock, hedge, kind):
    bulkhead = kind("b")
    free = bulkhead.metrics.available_concurrent_calls
    call = Track(Sync(), clock, seawall.Pipeline(bulkhead, hedge))
    call.pass_delay(attempts=2)
    call.end(1, "second")

    assert (call.result(), bulkhead.metrics.available_concurrent_calls) == ("second", free - 1)
    call.end(0, "first")
    eventually(lambda: bulkhead.metrics.available_concurrent_calls == free)


def test_a_coroutine_that_lost_has_stopped_when_the_call_returns():
    bulkhead, waits = seawall.Bulkhead("b"), iter([60, 0])
    guard = seawall.Pipeline(bulkhead, seawall.Hedge("h", delay=0))

    async def main():
        await guard.call_async(lambda: asyncio.sleep(next(waits)))
        return bulkhead.metrics.available_concurrent_calls, len(asyncio.all_tasks())

    assert asyncio.run(main()) == (25, 1)


def test_a_bad_result_loses_and_is_discarded(hedge, track):
    judged, discarded = [], []
    hedge.update(
        result_predicate=lambda status: judged.append(status) or status == 503,
        discard_result=discarded.append,
    )
    call = track(hedge)
    call.pass_delay(attempts=2)
    call.end(1, 503)
    eventually(lambda: judged)
    call.end(0, 200)

    assert call.result() == 200
    assert discarded == [503]


def test_a_thread_that_loses_has_its_late_result_discarded(clock, hedge):
    hedge.update(discard_result=(discarded := []).append)
    call = Track(Sync(), clock, hedge)
    call.pass_delay(attempts=2)
    call.end(1, "second")
    call.result()
    call.end(0, "first")

    eventually(lambda: discarded == ["first"])


def test_each_further_hedge_waits_its_own_delay(clock, hedge, track):
    hedge.update(max_hedges=2)
    call = track(hedge)
    call.pass_delay(attempts=2)
    call.pass_delay(attempts=3)
    clock.advance(10)
    call.end(2, "third")

    assert call.result() == "third"
    assert hedge.metrics.started_hedges == 2


def test_an_exhausted_budget_only_suppresses_the_new_hedge(clock, hedge, track):
    """failsafe-go#141: there, it cancelled the attempts that were running."""
    budget = seawall.RetryBudget("b", clock=clock, max_burst=1, min_per_second=0)
    hedge.update(budget=budget, max_hedges=2)
    suppressed, call = record(hedge, events.HedgeSuppressed), track(hedge)
    call.pass_delay(attempts=2)
    call.pass_delay()
    eventually(lambda: suppressed)

    assert (call.outcome, call.cancelled, suppressed[0].limit) == (None, [], "budget")
    call.end(0, "first")
    assert call.result() == "first"
    assert (len(call.endings), hedge.metrics.started_hedges, budget.metrics.calls) == (2, 1, 1)


def test_threads_that_lost_and_hang_stop_further_hedges(clock, hedge):
    hedge.update(max_abandoned_calls=1)
    first = Track(Sync(), clock, hedge)
    first.pass_delay(attempts=2)
    first.end(1, "answer")
    first.result()
    heard, second = record(hedge), Track(Sync(), clock, hedge)
    second.pass_delay()

    assert eventually(lambda: heard)[0].limit == "max_abandoned_calls"
    first.over.set()
    second.over.set()


@pytest.mark.parametrize(
    "make",
    [
        lambda: io.BytesIO(b"upload"),
        lambda: {"files": [("report", io.BytesIO(b"upload"))]},
        lambda: (chunk for chunk in (b"up", b"load")),
        lambda: sqlite3.connect(":memory:"),
        lambda: sqlite3.connect(":memory:").cursor(),
        sqlalchemy.orm.Session,
    ],
)
def test_a_call_with_an_argument_that_attempts_cannot_share_is_not_hedged(mode, make):
    hedge = seawall.Hedge("h", delay=0)
    heard = record(hedge)

    def upload(body):
        return eventually(lambda: heard)

    guarded = hedge(functools.partial(asyncio.to_thread, upload) if mode.is_async else upload)

    assert [event.limit for event in mode.run(guarded, body=make())] == ["arguments"]


@pytest.mark.parametrize("has_discard", [False, True])
def test_a_stream_that_loses_is_closed_and_frees_its_permit(clock, hedge, has_discard):
    class Stream:
        def __iter__(self):
            return self

        def __next__(self):
            return "token"

        def close(self):
            closed.append(self)

    bulkhead, closed = seawall.Bulkhead("b"), []
    if has_discard:
        hedge.update(discard_result=lambda stream: closed.append([stream]))
    call = Track(Sync(), clock, seawall.Pipeline(hedge, bulkhead))
    call.pass_delay(attempts=2)
    call.end(1, Stream())
    assert next(call.result()) == "token"
    call.end(0, loser := Stream())

    eventually(lambda: closed == [[loser] if has_discard else loser])
    assert bulkhead.metrics.available_concurrent_calls == 24


def test_a_response_that_loses_is_closed(clock, hedge):
    winner, loser = (httpx.Response(200, content=iter([b"body"])) for _ in range(2))
    call = Track(Sync(), clock, hedge)
    call.pass_delay(attempts=2)
    call.end(1, winner)
    assert call.result() is winner
    call.end(0, loser)

    eventually(lambda: loser.is_closed)
    assert not winner.is_closed


@pytest.mark.parametrize(("timeout", "hedges"), [(0.5, 0), (1, 0), (1.000000001, 1)])
def test_no_hedge_starts_after_the_deadline(clock, hedge, timeout, hedges):
    async def main():
        with seawall.TimeLimiter("t", clock=clock, timeout_duration=timeout, inline=True).guard():
            call = await start_and_hedge(hedge, (attempts := Attempts()).fetch)
            attempts[0].set_result("first")
            return await call

    assert (asyncio.run(main()), hedge.metrics.started_hedges) == ("first", hedges)


def test_a_thread_that_lost_does_not_hold_up_a_retry(clock, hedge):
    retry = seawall.Retry("r", wait_duration=0, result_predicate="busy".__eq__)
    call = Track(Sync(), clock, seawall.Pipeline(retry, hedge))
    call.pass_delay(attempts=2)
    call.end(1, "busy")
    eventually(lambda: len(call.endings) == 3 or call.outcome)
    call.end(-1, "answer")

    assert call.result() == "answer"
    call.over.set()


def test_a_time_limit_cancels_every_attempt_and_the_breaker_inside_records_it(clock, hedge):
    breaker, bulkhead = seawall.CircuitBreaker("c", clock=clock), seawall.Bulkhead("b")
    limiter = seawall.TimeLimiter("t", clock=clock, timeout_duration=5)

    async def main():
        guard = seawall.Pipeline(limiter, hedge, breaker, bulkhead)
        call = asyncio.create_task(guard.call_async(asyncio.Event().wait))
        for step in (1, 4):
            for _ in range(10):
                await asyncio.sleep(0)
            clock.advance(step)
        with pytest.raises(seawall.TimeLimitExceeded):
            await call
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())

    assert breaker.metrics.failed_calls == 2
    assert bulkhead.metrics.available_concurrent_calls == 25


def test_attempts_see_the_callers_context(mode, hedge):
    user = contextvars.ContextVar("user")
    user.set("ada")

    assert mode.call(hedge, user.get) == "ada"


def test_an_interrupt_in_an_attempt_reaches_the_caller(hedge):
    with pytest.raises(SystemExit):
        hedge.call(Script(SystemExit()))


def test_a_call_that_must_not_overlap_runs_once_on_the_callers_thread(hedge):
    class Payment(Repeatable):
        def may_overlap(self):
            return False

        def __call__(self):
            return threading.current_thread()

    assert hedge.call(Payment()) is threading.current_thread()


@pytest.mark.skipif(
    not HAS_GIL, reason="without a GIL, the idle thread that made it frees it later"
)
def test_a_result_is_freed_without_the_garbage_collector(mode, hedge):
    class Result:
        pass

    gc.disable()
    try:
        result = weakref.ref(mode.call(hedge, lambda: Result()))
        eventually(lambda: result() is None, timeout=2)
    finally:
        gc.enable()


def test_generators_are_rejected(hedge):
    def numbers():
        yield 1

    for use in (hedge, hedge.call):
        with pytest.raises(TypeError, match="cannot race the generator"):
            use(numbers)


def test_the_delay_is_learned_from_answers_and_not_from_failures(mode, clock):
    hedge = seawall.Hedge("h", clock=clock, delay_percentile=80, max_hedges=0)
    durations = itertools.count(1)
    for _ in range(25):
        assert hedge.metrics.delay is None
        with pytest.raises(OSError):
            mode.call(hedge, Script(OSError()))
        mode.call(hedge, lambda: clock.advance(next(durations)))

    assert hedge.metrics.delay == 20
    for _ in range(25):
        assert hedge.metrics.delay == 20
        mode.call(hedge, lambda: clock.advance(next(durations)))
    assert hedge.metrics.delay == 40
    hedge.update(delay="3s")
    assert hedge.metrics.delay == 3


@pytest.mark.parametrize("slow_share", [0.02, 0.07])
def test_the_delay_stays_near_the_usual_latency_beside_a_slow_replica(slow_share):
    chance, latencies, delays = random.Random(0), LatencyTracker(), []
    for _ in range(200):
        delays.append(delay := latencies.delay_at(95) or math.inf)
        for _ in range(25):
            first, second = (
                1000 if chance.random() < slow_share else 20 * chance.lognormvariate(0, 0.2)
                for _ in range(2)
            )
            latencies.add(None if delay + second < first else int(first))

    assert 25 <= min(delays[40:]) <= max(delays[40:]) <= 60


def test_the_time_until_a_hedge_wins_is_not_learned():
    hedge, delays = seawall.Hedge("h", clock=(clock := StillClock())), []

    async def call(*durations):
        remaining = iter(durations)
        task = asyncio.create_task(hedge.call_async(lambda: clock.sleep_async(next(remaining))))
        await settle()
        while not task.done():
            clock.advance(1)
            await settle()

    async def main():
        for number in range(1, 301):
            await (call(100 * SECOND, SECOND) if number % 14 == 0 else call(SECOND, SECOND))
            delays.append(hedge.metrics.delay)

    asyncio.run(main())

    assert hedge.metrics.won_hedges >= 19
    assert max(delays[25:]) <= 1.5


def test_by_default_a_long_tail_is_cut_for_few_more_calls():
    scenario = Scenario("tail", duration=30, latency=0.01, latency_spread=50, capacity=1000)
    plain = simulate(lambda clock: seawall.Pipeline(), scenario).total
    hedged = simulate(lambda clock: seawall.Hedge("h", clock=clock), scenario).total

    assert hedged.latency(99) < 0.6 * plain.latency(99)
    assert 1.03 < hedged.load / hedged.offered < 1.08


def test_a_slowdown_does_not_double_the_load():
    slow = Incident(start=0, end=20, latency=1)
    scenario, heard = Scenario("slow", slow, duration=20, capacity=1000), []

    def build(clock):
        hedge = seawall.Hedge("h", clock=clock, delay=0.1)
        hedge.subscribe(heard.append, events.HedgeSuppressed)
        return hedge

    total = simulate(build, scenario).total

    assert 1.09 < total.load / total.offered < 1.11
    assert set(types_of(heard)) == {"SUPPRESSED"}
    assert {each.limit for each in heard} == {"percent_of_calls"}


def test_a_hedge_that_gets_no_thread_does_not_cost_the_first_attempt_its_result(monkeypatch):
    hedge, refused, start = seawall.Hedge("h", delay=0), threading.Event(), THREAD_CACHE.start

    def refuse(job):
        refused.set()
        raise RuntimeError("can't start new thread")

    def start_the_last(job):
        monkeypatch.setattr(THREAD_CACHE, "start", refuse)
        start(job)

    monkeypatch.setattr(THREAD_CACHE, "start", start_the_last)

    assert hedge.call(refused.wait, 60) is True


class Attempts(list):
    """One future for each attempt of `fetch`. The test decides how each ends."""

    async def fetch(self):
        self.append(asyncio.get_running_loop().create_future())
        return await self[-1]


async def start_and_hedge(hedge, fn):
    """Start a call in a task, and let the first delay pass."""
    call = asyncio.create_task(hedge.call_async(fn))
    await settle()
    hedge.clock.advance(1)
    await settle()
    return call


def test_closing_the_callers_coroutine_cancels_its_attempt(hedge):
    async def main():
        attempts = Attempts()
        call = hedge(attempts.fetch)()
        call.send(None)
        await settle()
        with (unrelated := seawall.Bulkhead("b", max_concurrent_calls=1)).guard():
            call.close()
        assert unrelated.metrics.available_concurrent_calls == 1
        await settle()
        assert [each.cancelled() for each in attempts] == [True]

    asyncio.run(main())


def test_a_cancelled_caller_waits_for_the_clean_up_of_its_attempts(hedge):
    async def main():
        go_on, cleaned = asyncio.Semaphore(0), []

        async def fetch():
            try:
                await asyncio.Event().wait()
            finally:
                cleaned.append(await go_on.acquire())

        call = await start_and_hedge(hedge, fetch)
        call.cancel()
        for _ in range(2):
            await settle()
            assert not call.done()
            go_on.release()
        await settle()
        assert (call.cancelled(), cleaned) == (True, [True, True])

    asyncio.run(main())


def test_every_loser_gets_a_few_turns_of_the_loop_to_stop(clock, hedge):
    hedge.update(max_hedges=2)

    async def main():
        attempts, turns = Attempts(), iter([0, 3, 0])

        async def fetch():
            clean_up = range(next(turns))
            try:
                return await attempts.fetch()
            finally:
                for _ in clean_up:
                    await asyncio.sleep(0)

        call = await start_and_hedge(hedge, fetch)
        clock.advance(1)
        await settle()
        attempts[2].set_result("third")
        assert (await call, len(asyncio.all_tasks())) == ("third", 1)

    asyncio.run(main())


def test_an_interrupt_in_a_hedge_ends_the_race_and_is_no_win(hedge):
    class Interrupt(BaseException):
        pass

    async def main():
        attempts = Attempts()
        call = await start_and_hedge(hedge, attempts.fetch)
        attempts[1].set_exception(Interrupt())
        await settle()
        assert (type(call.exception()), hedge.metrics.won_hedges) == (Interrupt, 0)

    asyncio.run(main())


@pytest.mark.parametrize("first_fails", [False, True])
def test_nothing_is_learned_from_calls_that_a_hedge_answered(hedge, first_fails):
    hedge.update(percent_of_calls=100)

    async def main():
        for _ in range(25):
            attempts = Attempts()
            call = await start_and_hedge(hedge, attempts.fetch)
            if first_fails:
                attempts[0].set_exception(OSError())
            attempts[1].set_result("second")
            await call

    asyncio.run(main())

    hedge.update(delay=None)
    assert (hedge.metrics.won_hedges, hedge.metrics.delay) == (25, None)


def test_a_result_that_loses_and_is_no_response_stays_open(hedge):
    hedge.update(result_predicate=bool)
    report = io.StringIO()

    async def main():
        attempts = Attempts()
        call = await start_and_hedge(hedge, attempts.fetch)
        attempts[0].set_result(SimpleNamespace(close=report.close))
        attempts[1].set_result(None)
        await call

    asyncio.run(main())

    assert not report.closed


def test_a_losers_slow_clean_up_is_neither_awaited_nor_interrupted(hedge):
    async def main():
        attempts, go_on, cleaned = Attempts(), asyncio.Event(), []

        async def fetch():
            try:
                return await attempts.fetch()
            except asyncio.CancelledError:
                cleaned.append(await go_on.wait())
                raise

        call = await start_and_hedge(hedge, fetch)
        attempts[1].set_result("second")
        assert (await call, hedge.metrics.abandoned_calls) == ("second", 1)
        go_on.set()
        await settle()
        assert (cleaned, hedge.metrics.abandoned_calls) == ([True], 0)

    asyncio.run(main())


@pytest.mark.parametrize("end", [asyncio.Future.cancel, lambda it: it.set_exception(OSError())])
def test_after_an_attempt_has_failed_the_other_may_win_but_no_more_start(clock, hedge, end):
    hedge.update(max_hedges=2)

    async def main():
        attempts = Attempts()
        call = await start_and_hedge(hedge, attempts.fetch)
        end(attempts[0])
        await settle()
        clock.advance(1)
        await settle()
        attempts[1].set_result("second")
        assert (await call, len(attempts)) == ("second", 2)

    asyncio.run(main())


@pytest.mark.parametrize("max_hedges", [0, 1])
def test_max_hedges_is_exact(clock, hedge, max_hedges):
    hedge.update(max_hedges=max_hedges)

    async def main():
        attempts = Attempts()
        call = await start_and_hedge(hedge, attempts.fetch)
        clock.advance(1)
        await settle()
        attempts[0].set_result("first")
        assert (await call, len(attempts)) == ("first", 1 + max_hedges)

    asyncio.run(main())


def test_a_burst_of_ten_calls_is_hedged_and_the_next_are_counted_as_suppressed(hedge):
    hedge.update(percent_of_calls=0)

    async def main():
        for _ in range(12):
            attempts = Attempts()
            call = await start_and_hedge(hedge, attempts.fetch)
            attempts[-1].set_result("answer")
            await call

    asyncio.run(main())

    metrics = hedge.metrics
    assert (metrics.started_hedges, metrics.won_hedges, metrics.suppressed_hedges) == (10, 10, 2)


def test_a_discard_result_that_raises_is_logged_and_costs_no_result(hedge, caplog):
    hedge.update(result_predicate=lambda status: status == 503, discard_result=lambda _: 1 / 0)

    async def main():
        attempts = Attempts()
        call = await start_and_hedge(hedge, attempts.fetch)
        attempts[0].set_result(503)
        attempts[1].set_result(200)
        return await call

    assert asyncio.run(main()) == 200
    assert "discard_result of hedge 'h' failed" in caplog.text


def test_a_forked_child_does_not_count_its_parents_abandoned_threads(clock, hedge):
    call = Track(Sync(), clock, hedge)
    call.pass_delay(attempts=2)
    call.end(1, "second")
    try:
        assert (call.result(), hedge.metrics.abandoned_calls) == ("second", 1)
        assert holds_after_fork(lambda: hedge.metrics.abandoned_calls == 0)
    finally:
        call.over.set()
    eventually(lambda: hedge.metrics.abandoned_calls == 0)


@pytest.mark.parametrize(
    ("latencies", "delay"),
    [
        ([10] * 24, None),
        ([0] * 25, 0),
        ([None] * 25, None),
        ([10] * 20 + [None] * 5, 15),
        ([500] * 1000 + [10] * 1000, 10),
    ],
    ids=["too few", "instant", "all lost", "many lost", "old ones are forgotten"],
)
def test_the_learned_delay_at_its_edges(latencies, delay):
    tracker = LatencyTracker()
    for each in latencies:
        tracker.add(each)

    assert tracker.delay_at(95) == delay


@pytest.mark.parametrize(
    ("known", "lost", "percentile", "delay"),
    [
        (range(1, 501), 0, 95, 475),
        (range(1, 96), 5, 95, 95),
        # The cap: 1.5 times the percentile one step lower, times its ratio to four steps lower.
        (range(1, 501), 100, 95, 1.5 * 450 * 450 / 375),
        (range(1, 501), 100, 98, 1.5 * 480 * 480 / 450),
        ([0] * 80 + [10] * 20, 20, 95, 1.5 * 10),
    ],
)
def test_the_learned_delay_is_the_percentile_or_its_cap(known, lost, percentile, delay):
    tracker = LatencyTracker()
    for each in [*known, *[None] * lost]:
        tracker.add(each)

    assert delay - 1 <= tracker.delay_at(percentile) <= delay
