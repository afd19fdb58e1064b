"""What a breaker makes of real errors, groups, streams, and calls that hang."""

import asyncio
from contextlib import ExitStack, suppress

import pytest

import seawall
from tests.support.calls import Script, settle
from tests.support.clients import CLIENTS
from tests.support.faulty_grpc import GRPC_CLIENTS, FaultyGrpcServer
from tests.support.faulty_server import FaultyServer


def outcome_of(fn, **settings):
    breaker = seawall.CircuitBreaker("b", **settings)
    with pytest.raises(Exception):  # noqa: B017
        breaker.call(fn)
    metrics = breaker.metrics
    counts = metrics.successful_calls, metrics.failed_calls, metrics.total_ignored.count
    return {(1, 0, 0): "success", (0, 1, 0): "failure", (0, 0, 1): "ignored"}[counts]


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(
    ("fault", "outcome"), [(404, "success"), (429, "failure"), ("refused", "failure")]
)
def test_a_definite_answer_is_a_success_from_any_client(client, fault, outcome):
    with FaultyServer(fault) as server:
        assert outcome_of(lambda: CLIENTS[client](server)) == outcome


@pytest.mark.parametrize(("fault", "outcome"), [("NOT_FOUND", "success"), ("INTERNAL", "failure")])
def test_the_same_goes_for_grpc(fault, outcome):
    with FaultyGrpcServer(fault) as server:
        assert outcome_of(lambda: GRPC_CLIENTS["grpc"](server)) == outcome


def test_a_record_list_replaces_the_default_and_an_ignore_list_adds_to_it():
    declined = Script(seawall.PermanentError())

    assert outcome_of(declined) == "success"
    assert outcome_of(declined, record_exceptions=Exception) == "failure"
    assert outcome_of(declined, ignore_exceptions=KeyError) == "success"
    assert outcome_of(Script(KeyError())) == "failure"
    assert outcome_of(Script(KeyError()), record_failure_predicate=lambda _: False) == "success"


def test_a_policy_that_is_used_wrongly_inside_says_nothing_about_the_dependency():
    assert outcome_of(lambda: asyncio.run(seawall.Bulkhead("h").call_async(int))) == "ignored"


def in_task_groups(*errors):
    async def fail(error):
        raise error

    async def together(*coroutines):
        async with asyncio.TaskGroup() as group:
            for coroutine in coroutines:
                group.create_task(coroutine)

    return lambda: asyncio.run(together(together(*map(fail, errors))))


@pytest.mark.parametrize(
    ("leaves", "settings", "outcome"),
    [
        ([seawall.PermanentError, seawall.PermanentError], {}, "success"),
        ([seawall.PermanentError, ConnectionError], {}, "failure"),
        ([seawall.BulkheadFull, seawall.RequestNotPermitted], {}, "ignored"),
        ([seawall.BulkheadFull, ConnectionError], {}, "failure"),
        ([seawall.BulkheadFull, seawall.PermanentError], {}, "success"),
        ([KeyError, ConnectionError], {"record_exceptions": ConnectionError}, "failure"),
        ([KeyError], {"record_exceptions": ConnectionError}, "success"),
        ([KeyError], {"record_exceptions": ExceptionGroup}, "failure"),
        (
            [KeyError, OSError],
            {"record_failure_predicate": lambda e: type(e) is OSError},
            "failure",
        ),
        ([KeyError, KeyError], {"ignore_exceptions": KeyError}, "ignored"),
        ([KeyError, ConnectionError], {"ignore_exceptions": KeyError}, "failure"),
    ],
)
def test_a_group_is_classified_by_its_leaves(leaves, settings, outcome):
    assert outcome_of(in_task_groups(*(leaf() for leaf in leaves)), **settings) == outcome


def half_open(clock, probes=2, **settings):
    return seawall.CircuitBreaker(
        "b",
        clock=clock,
        initial_state="HALF_OPEN",
        permitted_number_of_calls_in_half_open_state=probes,
        **settings,
    )


def hang(breaker, stack, tries=9):
    """Starts calls that end with `stack`. Returns how many were admitted."""
    admitted = 0
    with suppress(seawall.CallNotPermitted):
        while admitted < tries:
            stack.enter_context(breaker.guard())
            admitted += 1
    return admitted


def test_streams_that_are_left_early_close_it(clock):
    breaker = half_open(clock)

    @breaker
    def tokens():
        yield from ("Hello", "[DONE]")

    for _ in range(2):
        assert "[DONE]" in tokens()

    assert breaker.state == "CLOSED"


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [
        ({}, 60),
        ({"slow_call_duration_threshold": 300}, 300),
        ({"wait_duration_in_open_state": 90}, 90),
    ],
)
def test_a_probe_that_hangs_is_replaced(clock, settings, seconds):
    breaker = half_open(clock, **settings)
    with breaker.guard():
        breaker.call(int)
        clock.advance(seconds)
        with pytest.raises(seawall.CallNotPermitted):
            breaker.call(int)
        clock.advance(1)
        breaker.call(int)

        assert breaker.state == "CLOSED"


def test_probes_that_all_hang_are_replaced_only_once_for_each_wait(clock):
    breaker, admitted = half_open(clock), 0
    with ExitStack() as hanging:
        for _ in range(180):
            clock.advance(1)
            with suppress(seawall.CallNotPermitted):
                hanging.enter_context(breaker.guard())
                admitted += 1

    assert admitted == 6


def test_only_the_probes_that_hang_are_replaced_and_only_once_all_have_started(clock):
    breaker = half_open(clock, probes=4)
    breaker.call(int)
    with ExitStack() as probes:
        hang(breaker, probes, tries=1)
        clock.advance(61)
        assert hang(breaker, probes) == 2
        clock.advance(61)
        assert hang(breaker, probes) == 3


@pytest.mark.parametrize(("ignored", "replaced", "free"), [(1, 0, 1), (3, 1, 3)])
def test_each_ignored_probe_frees_one_place_up_to_the_number_of_probes(
    clock, ignored, replaced, free
):
    breaker = half_open(clock, probes=3, ignore_exceptions=KeyError)
    with ExitStack() as others:
        with suppress(KeyError), ExitStack() as first:
            hang(breaker, first, tries=ignored), hang(breaker, others)
            clock.advance(61 * replaced)
            hang(breaker, others, tries=replaced)
            raise KeyError

        assert hang(breaker, others) == free


def test_a_generator_that_is_closed_late_is_not_a_slow_call(clock):
    breaker = seawall.CircuitBreaker("b", clock=clock)

    def rows():
        with breaker.guard():
            yield

    next(stream := rows())
    clock.advance(61)
    stream.close()

    assert breaker.metrics.buffered_calls == 0


@pytest.mark.parametrize(("seconds", "state"), [(5, "CLOSED"), (6, "OPEN")])
def test_a_call_that_is_cancelled_after_the_slow_threshold_is_slow(clock, seconds, state):
    breaker = seawall.CircuitBreaker(
        "b", clock=clock, sliding_window_size=1, slow_call_duration_threshold=5
    )

    async def main():
        call = asyncio.create_task(breaker.call_async(asyncio.Event().wait))
        await settle()
        clock.advance(seconds)
        call.cancel()
        await asyncio.wait([call])

    asyncio.run(main())

    assert (breaker.state, breaker.metrics.failed_calls) == (state, 0)
    assert breaker.metrics.buffered_calls == (state == "OPEN")
