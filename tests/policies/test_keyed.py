"""Breakers and bulkheads with a state for each key, in one process."""

import asyncio
import logging
import os
import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

import seawall
from seawall import Bulkhead, BulkheadFull, CallNotPermitted, CircuitBreaker, Pipeline, events
from seawall.policies.bulkhead import keys as bulkhead_keys
from tests.support.calls import Script, eventually, holds_after_fork, record, settle, types_of


def tenant_of(tenant, *_):
    return tenant


def fail(guard, times=1):
    for _ in range(times):
        with suppress(OSError, CallNotPermitted):
            guard.call(Script(OSError()))


class TestBreaker:
    @pytest.fixture
    def breaker(self, clock):
        probes = {"permitted_number_of_calls_in_half_open_state": 1}
        return CircuitBreaker("api", sliding_window_size=4, clock=clock, **probes)

    def test_one_key_opens_and_recovers_alone(self, breaker, mode, clock):
        by_tenant = breaker.keyed_by(tenant_of)
        for _ in range(4):
            with pytest.raises(OSError):
                mode.call(by_tenant, Script(OSError()), "a")

        with pytest.raises(CallNotPermitted, match="this key of circuit breaker 'api'") as caught:
            mode.call(by_tenant, str, "a")
        assert caught.value.retry_after == 60
        assert mode.call(by_tenant, str, "b") == "b"
        assert (breaker.state, breaker.open_keys()) == ("CLOSED", {"a": "OPEN"})

        clock.advance(61)
        assert mode.call(by_tenant, str, "a") == "a"
        assert (breaker.for_key("a").state, breaker.open_keys()) == ("CLOSED", {})
        assert (breaker.metrics.open_keys, breaker.for_key("a").metrics.total_not_permitted) == (
            0,
            1,
        )

    @pytest.mark.parametrize("window", ["COUNT_BASED", "TIME_BASED"])
    @pytest.mark.parametrize("seed", range(5))
    def test_each_key_behaves_like_a_breaker_of_its_own(self, clock, seed, window):
        rng = random.Random(seed)
        settings = {
            "sliding_window_type": window,
            "sliding_window_size": 5,
            "minimum_number_of_calls": 3,
            "slow_call_duration_threshold": 2,
            "wait_duration_in_open_state": 9,
            "permitted_number_of_calls_in_half_open_state": 2,
        }
        keyed = CircuitBreaker("api", clock=clock, **settings)
        models = [CircuitBreaker("api", clock=clock, **settings) for _ in range(3)]

        def enter(stack, guard):
            with suppress(CallNotPermitted):
                stack.enter_context(guard.guard())
                return True

        for _ in range(400):
            key, fails = rng.randrange(3), rng.random() < 0.3
            with suppress(OSError), ExitStack() as stack:
                assert enter(stack, keyed.for_key(key)) == enter(stack, models[key])
                clock.advance(rng.choice([0, 0, 0.5, 3]))
                if fails:
                    raise OSError
            assert keyed.for_key(key).state == models[key].state
            if rng.random() < 0.03:
                size = rng.randint(3, 8)
                for each in (keyed, *models):
                    each.update(failure_rate_threshold=size * 10)
        for total in ("total_successful", "total_failed"):
            assert getattr(keyed.metrics, total).count == sum(
                getattr(each.metrics, total).count for each in models
            )

    def test_an_open_or_failing_key_is_never_dropped(self, breaker):
        breaker.update(max_keys=10)
        fail(breaker.for_key("open"), 4)
        fail(breaker.for_key("failing"), 3)

        for number in range(1000):
            breaker.for_key(number).call(int)
        fail(breaker.for_key("failing"))

        assert breaker.open_keys() == {"open": "OPEN", "failing": "OPEN"}
        assert (breaker.metrics.keys, breaker.metrics.open_keys) == (10, 2)

    def test_idle_healthy_keys_go_as_new_ones_come(self, breaker, clock):
        for number in range(50):
            breaker.for_key(number).call(int)
        clock.advance("1h")

        for number in range(50, 80):
            breaker.for_key(number).call(int)
            assert breaker.metrics.keys == max(99 - number, number - 49)

    @pytest.mark.parametrize("is_slow", [False, True])
    def test_a_bad_call_counts_even_if_its_key_was_dropped_meanwhile(self, breaker, clock, is_slow):
        breaker.update(max_keys=2)

        with suppress(OSError), breaker.for_key("bad").guard():
            for number in range(10):
                breaker.for_key(number).call(int)
            clock.advance(61) if is_slow else Script(OSError())()

        assert breaker.for_key("bad").metrics.buffered_calls == 1

    @pytest.mark.parametrize("is_dropped", [False, True])
    def test_a_late_failure_counts_only_in_the_state_that_admitted_it(self, breaker, is_dropped):
        key, states = breaker.for_key("a"), ["OPEN", "HALF_OPEN" if is_dropped else "CLOSED"]

        with suppress(OSError), key.guard():
            if is_dropped:
                breaker.reset()
            for state in states:
                key.transition_to(state)
            raise OSError

        assert (key.state, key.metrics.buffered_calls) == (states[-1], 0)

    def test_a_key_is_not_idle_when_its_long_call_has_just_failed(self, breaker, clock):
        breaker.update(max_keys=1)
        with suppress(OSError), breaker.for_key("a").guard():
            clock.advance("1h")
            raise OSError

        breaker.for_key("b").call(int)

        assert breaker.for_key("a").metrics.failed_calls == 1

    def test_a_table_full_of_open_keys_admits_new_ones_and_warns_once(self, clock, caplog):
        # Each name is logged once a minute.
        breaker = CircuitBreaker(str(uuid.uuid4()), consecutive_failures=1, max_keys=1, clock=clock)
        fail(breaker.for_key("a"))
        assert "max_keys" not in caplog.text

        fail(breaker.for_key("b"), 2)

        assert breaker.for_key("b").call(int) == 0
        assert (breaker.open_keys(), breaker.metrics.keys) == ({"a": "OPEN"}, 1)
        assert caplog.text.count("max_keys") == 1

    @pytest.mark.parametrize(("open_keys", "kept"), [(31, [1, 1]), (32, [0, 1])])
    def test_a_new_key_looks_at_32_old_ones_for_room(self, breaker, caplog, open_keys, kept):
        breaker.update(max_keys=open_keys + 1)
        for number in range(open_keys):
            breaker.for_key(number).transition_to("OPEN")
        breaker.for_key("healthy").call(int)
        new, counts = breaker.for_key("new"), []

        for _ in range(2):
            new.call(int)
            counts.append(min(new.metrics.buffered_calls, 1))

        assert counts == kept
        assert caplog.text.count("went from CLOSED to OPEN") <= 20

    def test_a_key_whose_probes_ran_out_of_time_is_not_listed_as_open(self, breaker, clock):
        breaker.update(
            max_wait_duration_in_half_open_state=5, transition_to_state_after_wait_duration="CLOSED"
        )
        for state in ("OPEN", "HALF_OPEN"):
            breaker.for_key("a").transition_to(state)
        clock.advance(5)

        assert breaker.open_keys() == {}

    def test_a_state_that_is_forced_on_the_breaker_applies_to_every_key(self, breaker):
        fail(breaker.for_key("a"), 4)
        breaker.for_key("b").call(int)

        breaker.transition_to("FORCED_OPEN")
        with pytest.raises(CallNotPermitted):
            breaker.for_key("b").call(int)
        assert breaker.for_key("b").state == "FORCED_OPEN"
        breaker.transition_to("DISABLED")
        assert breaker.for_key("a").call(int) == 0
        assert breaker.for_key("a").state == "DISABLED"
        breaker.reset()
        assert breaker.open_keys() == {}

    def test_one_key_can_be_moved_by_hand(self, breaker):
        breaker.for_key("a").transition_to("FORCED_OPEN")
        assert breaker.open_keys() == {"a": "FORCED_OPEN"}

        breaker.for_key("a").reset()
        assert breaker.for_key("a").call(int) == 0
        with pytest.raises(seawall.ConfigError, match="for_key"):
            breaker.keyed_by(tenant_of).reset()

    @pytest.mark.parametrize("log_keys", [False, True])
    def test_keys_are_logged_only_on_request(self, breaker, caplog, log_keys):
        breaker.update(log_keys=log_keys)
        heard = record(breaker, events.CircuitBreakerKeyStateTransition)
        others = record(breaker, events.CircuitBreakerStateTransition)

        with caplog.at_level(logging.INFO), pytest.raises(CallNotPermitted) as caught:
            fail(breaker.for_key("sk-secret"), 4)
            breaker.for_key("sk-secret").call(int)

        assert [(each.key, each.to_state) for each in heard] == [("sk-secret", "OPEN")]
        assert "secret" not in f"{heard} {caught.value} {breaker.for_key('sk-secret')}"
        assert ("sk-secret" in caplog.text, others) == (log_keys, [])

    def test_a_listener_that_comes_later_hears_every_success(self, breaker):
        for _ in range(10):
            breaker.for_key("a").call(int)
        heard = record(breaker, events.CircuitBreakerSuccess)

        breaker.for_key("a").call(int)

        assert len(heard) == 1

    def test_a_stream_that_breaks_counts_for_its_key(self, breaker):
        def stream():
            yield 1
            raise OSError

        guarded = Pipeline(breaker.keyed_by(tenant_of), Bulkhead("api").keyed_by(tenant_of))
        with pytest.raises(OSError):
            list(guarded.call(lambda tenant: stream(), "a"))

        assert breaker.for_key("a").metrics.failed_calls == 1

    @pytest.mark.parametrize(("pause", "keys"), [(599, 2), (600, 1)])
    @pytest.mark.parametrize("changes", [{}, {"log_keys": True}])
    def test_a_key_is_idle_ten_minutes_after_its_last_call(
        self, breaker, clock, pause, keys, changes
    ):
        for wait in (300, pause):
            breaker.for_key("old").call(int)
            clock.advance(wait)
            breaker.update(**changes)

        breaker.for_key("new").call(int)

        assert breaker.metrics.keys == keys

    @pytest.mark.parametrize("is_slow", [False, True])
    def test_an_idle_key_with_a_bad_call_goes_only_from_a_full_table(self, breaker, clock, is_slow):
        bad = breaker.for_key("bad")
        if is_slow:
            bad.call(clock.advance, 61)
        else:
            fail(bad)
        clock.advance("1h")
        breaker.for_key("second").call(int)
        assert bad.metrics.buffered_calls == 1

        breaker.update(max_keys=2)
        fail(breaker.for_key("second"))
        breaker.for_key("third").call(int)

        assert (bad.metrics.buffered_calls, breaker.metrics.keys) == (0, 2)

    def test_a_key_that_is_moved_by_hand_fits_in_a_full_table(self, breaker):
        breaker.update(max_keys=1)
        breaker.for_key("a").transition_to("FORCED_OPEN")
        breaker.for_key("b").transition_to("FORCED_OPEN")

        assert breaker.open_keys() == {"a": "FORCED_OPEN", "b": "FORCED_OPEN"}

    def test_reading_a_key_does_not_add_it(self, breaker):
        unknown = breaker.for_key("a")

        assert (unknown.state, unknown.metrics.buffered_calls) == ("CLOSED", 0)
        assert breaker.metrics.keys == 0

    def test_a_reset_reports_the_open_keys_and_forgets_the_calls_of_all(self, breaker):
        fail(breaker.for_key("open"), 4)
        fail(breaker.for_key("failing"), 3)
        heard = record(breaker, events.CircuitBreakerKeyStateTransition)

        breaker.reset()

        assert [(it.key, it.from_state, it.to_state) for it in heard] == [
            ("open", "OPEN", "CLOSED")
        ]
        assert [breaker.for_key(key).metrics.failed_calls for key in ("open", "failing")] == [0, 0]

    def test_the_key_function_gets_keyword_arguments(self, breaker, mode):
        breaker.for_key("a").transition_to("FORCED_OPEN")
        by_tenant = breaker.keyed_by(lambda tenant: tenant)

        assert mode.call(by_tenant, dict, tenant="b") == {"tenant": "b"}
        with pytest.raises(CallNotPermitted):
            mode.call(by_tenant, dict, tenant="a")

    def test_a_forked_child_does_not_wait_for_its_parents_probe(self, breaker, clock):
        key = breaker.for_key("a")
        fail(key, 4)
        clock.advance(61)

        with key.guard():
            with pytest.raises(CallNotPermitted):
                key.call(int)
            assert holds_after_fork(lambda: key.call(int) == 0)


class TestConsecutiveFailures:
    def test_a_success_restarts_the_count_and_one_probe_decides(self, clock):
        breaker = CircuitBreaker("api", consecutive_failures=3, clock=clock)
        for _ in range(5):
            fail(breaker, 2)
            breaker.call(int)

        fail(breaker, 3)
        assert breaker.state == "OPEN"

        clock.advance(61)
        breaker.call(int)
        assert breaker.state == "CLOSED"

    def test_it_can_be_changed_and_removed(self):
        breaker = CircuitBreaker("api", consecutive_failures=2)
        breaker.update(consecutive_failures=None)
        fail(breaker, 50)
        assert breaker.state == "CLOSED"

        breaker.update(consecutive_failures=5)
        fail(breaker)
        assert breaker.state == "OPEN"

    def test_a_setting_that_it_replaces_is_an_error(self):
        with pytest.raises(seawall.ConfigError, match="sliding_window_size has no effect"):
            CircuitBreaker("api", consecutive_failures=3, sliding_window_size=10)


class TestBulkhead:
    def test_a_full_key_holds_up_no_other_and_the_total_still_binds(self, mode):
        each, total = (
            Bulkhead("each", max_concurrent_calls=1),
            Bulkhead("all", max_concurrent_calls=2),
        )
        guard = Pipeline(each.keyed_by(tenant_of), total)

        with each.for_key("a").guard(), total.guard():
            with pytest.raises(BulkheadFull, match="this key of bulkhead 'each'"):
                mode.call(guard, str, "a")
            assert mode.call(guard, str, "b") == "b"
            with total.guard(), pytest.raises(BulkheadFull, match="'all'"):
                mode.call(guard, str, "b")
            assert each.for_key("a").metrics.available_concurrent_calls == 0

        assert each.for_key("unused").metrics.available_concurrent_calls == 1
        assert each.metrics.keys == 0

    @pytest.mark.parametrize("seed", range(5))
    def test_waits_cancellations_and_new_limits_lose_no_permit(self, seed):
        rng, bulkhead = random.Random(seed), Bulkhead("api", max_wait_duration="1h")
        bulkhead.update(max_concurrent_calls=2)
        running, started = {0: [], 1: []}, {0: [], 1: []}

        @bulkhead.keyed_by(tenant_of)
        async def work(key, number, end):
            started[key].append(number)
            running[key].append(end)
            try:
                assert len(running[key]) <= bulkhead.settings.max_concurrent_calls
                await end.wait()
            finally:
                running[key].remove(end)

        async def main():
            tasks = []
            for number in range(120):
                key, move = rng.randrange(2), rng.random()
                if move < 0.5:
                    tasks.append(asyncio.create_task(work(key, number, asyncio.Event())))
                elif move < 0.75 and running[key]:
                    rng.choice(running[key]).set()
                elif move < 0.95 and tasks:
                    rng.choice(tasks).cancel()
                else:
                    bulkhead.update(max_concurrent_calls=rng.randint(1, 3))
                await settle()
                now = bulkhead.for_key(key).metrics
                assert not (now.available_concurrent_calls and now.waiting_calls)
            for task in tasks:
                task.cancel()
            ends = await asyncio.gather(*tasks, return_exceptions=True)
            assert not any(isinstance(end, Exception) for end in ends)

        asyncio.run(main())
        assert [sorted(each) for each in started.values()] == list(started.values())
        assert bulkhead.metrics.keys == 0

    def test_only_idle_keys_are_dropped_even_under_threads(self, monkeypatch):
        monkeypatch.setattr(bulkhead_keys, "MAX_IDLE_KEYS", 2)
        bulkhead = Bulkhead("api", max_concurrent_calls=1, max_wait_duration="30s")
        locks, overlaps = [threading.Lock() for _ in range(6)], []

        @bulkhead.keyed_by(tenant_of)
        def work(key):
            if not locks[key].acquire(blocking=False):
                return overlaps.append(key)
            os.sched_yield()
            locks[key].release()

        with bulkhead.for_key("held").guard(), ThreadPoolExecutor(6) as pool:
            list(pool.map(work, random.Random(0).choices(range(6), k=3000)))
            assert bulkhead.for_key("held").metrics.available_concurrent_calls == 0
        for number in range(100):
            bulkhead.for_key(str(number)).call(int)

        assert (overlaps, len(bulkhead._keys.local)) == ([], 2)

    def test_abandoned_work_keeps_its_keys_permit(self):
        bulkhead, end = Bulkhead("api", max_concurrent_calls=1), threading.Event()
        limiter = seawall.TimeLimiter("api", timeout_duration="10ms")
        began = threading.Event()

        while not began.is_set():
            with pytest.raises((seawall.TimeLimitExceeded, BulkheadFull)):
                Pipeline(bulkhead.for_key("a"), limiter).call(lambda: began.set() or end.wait())

        with pytest.raises(BulkheadFull):
            bulkhead.for_key("a").call(int)
        end.set()
        eventually(lambda: bulkhead.metrics.keys == 0)

    def test_keys_in_use_do_not_keep_the_idle_ones_behind_them(self):
        bulkhead = Bulkhead("api")
        with ExitStack() as calls:
            for number in range(3):
                calls.enter_context(bulkhead.for_key(f"held {number}").guard())
            for number in range(1030):
                bulkhead.for_key(number).call(int)

            assert (bulkhead.metrics.keys, len(bulkhead._keys.local)) == (3, 1024)

    def test_a_key_that_only_has_a_waiter_is_kept(self, monkeypatch, clock):
        monkeypatch.setattr(bulkhead_keys, "MAX_IDLE_KEYS", 1)
        bulkhead = Bulkhead("api", max_concurrent_calls=0, max_wait_duration=5, clock=clock)

        async def main():
            waiters = [bulkhead.for_key(key).call_async(asyncio.sleep, 0) for key in "ab"]
            calls = asyncio.gather(*waiters)
            await settle()
            assert bulkhead.metrics.keys == 2
            bulkhead.update(max_concurrent_calls=1)
            await settle()
            assert calls.done()

        asyncio.run(main())

    def test_a_listener_that_comes_later_hears_every_call(self):
        bulkhead = Bulkhead("api")
        bulkhead.for_key("a").call(int)
        heard = record(bulkhead)

        bulkhead.for_key("a").call(int)

        assert types_of(heard) == ["CALL_PERMITTED", "CALL_FINISHED"]

    def test_a_forked_child_starts_with_all_permits(self):
        key = Bulkhead("api", max_concurrent_calls=1).for_key("a")

        with key.guard():
            assert holds_after_fork(lambda: key.metrics.available_concurrent_calls == 1)


class TestHabitsFromOtherLibraries:
    def test_a_retry_can_be_bounded_by_time_alone(self, mode, clock):
        retry = seawall.Retry("api", max_attempts=None, max_total_duration=60, clock=clock)
        script = Script(OSError())

        with pytest.raises(OSError):
            mode.call(retry, script)

        assert 120 <= script.calls <= 121
        with pytest.raises(seawall.ConfigError, match="needs max_total_duration"):
            seawall.Retry("api", max_attempts=None)
        with pytest.raises(seawall.ConfigError, match="needs max_total_duration"):
            seawall.Retry("api").update(max_attempts=None)
        retry.update(max_attempts=None)

    def test_settings_for_a_named_decorator_point_to_the_class(self):
        with pytest.raises(TypeError, match=r'@seawall.Retry\("name", max_attempts=...\)'):
            seawall.retry(max_attempts=3)
        with pytest.raises(TypeError, match=r'@seawall.CircuitBreaker\("name"\)'):
            seawall.circuit_breaker(print)
