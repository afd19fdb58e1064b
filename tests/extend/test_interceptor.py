import asyncio

import pytest

import seawall
from seawall import extend as ext
from seawall.core.effects import EffectWatch


def interceptor(intercept):
    members = {"kind": "test", "settings_type": ext.PolicySettings, "intercept": intercept}
    return type("Custom", (ext.Policy, ext.Interceptor), members)("a", None, {})


def pass_through(self, call):
    return (yield call)


def hide_errors(self, call):
    try:
        return (yield call)
    except Exception:
        return "hidden"


def raising(error):
    def function():
        raise error

    return function


class Stream:
    def __init__(self):
        self._items = iter("ab")

    def __iter__(self):
        return self

    def __next__(self):
        return next(self._items)


def free_permits(bulkhead):
    return bulkhead.metrics.available_concurrent_calls


def test_it_can_return_without_running_the_call(mode):
    def cached(self, call):
        return call.args[0] if call.args else (yield call)

    assert mode.call(interceptor(cached), raising(OSError()), "cached") == "cached"


@pytest.mark.parametrize("error", [OSError(), RuntimeError(), SystemExit()])
def test_the_caller_gets_the_functions_own_error(error):
    with pytest.raises(type(error)) as raised:
        interceptor(pass_through).call(raising(error))

    assert raised.value is error


def test_a_stop_iteration_is_neither_a_result_nor_a_runtime_error():
    with pytest.raises(StopIteration):
        interceptor(pass_through).call(next, iter(()))


def test_cancellation_is_raised_at_the_yield():
    seen = []

    def observe(self, call):
        try:
            return (yield call)
        except BaseException as error:
            seen.append(type(error))
            raise

    limiter = seawall.TimeLimiter("a", timeout_duration="1ms")
    with pytest.raises(seawall.TimeLimitExceeded):
        asyncio.run(seawall.Pipeline(limiter, interceptor(observe)).call_async(asyncio.sleep, 60))

    assert seen == [asyncio.CancelledError]


def test_a_returned_stream_keeps_the_permits_on_both_sides_until_it_ends(mode):
    outer, inner = (seawall.Bulkhead(name, max_concurrent_calls=1) for name in "ab")
    seen = []

    def observe(self, call):
        seen.append((yield call))
        return seen[0]

    stream = mode.call(seawall.Pipeline(outer, interceptor(observe), inner), lambda: Stream())

    assert type(seen[0]) is Stream
    assert (free_permits(outer), free_permits(inner)) == (0, 0)
    assert list(stream) == ["a", "b"]
    assert (free_permits(outer), free_permits(inner)) == (1, 1)


def test_a_stream_that_it_does_not_return_releases_its_permit(mode):
    bulkhead = seawall.Bulkhead("a", max_concurrent_calls=1)

    def read_twice(self, call):
        return [*(yield call), *(yield call)]

    assert mode.call(seawall.Pipeline(interceptor(read_twice), bulkhead), lambda: Stream()) == [
        *"abab"
    ]
    assert free_permits(bulkhead) == 1


@pytest.mark.parametrize(
    ("error", "has_effect"), [(TimeoutError(), True), (seawall.BulkheadFull(), False)]
)
def test_a_workflow_step_learns_of_a_hidden_error(mode, error, has_effect):
    with EffectWatch() as watch:
        assert mode.call(interceptor(hide_errors), raising(error)) == "hidden"

    assert watch.succeeded is has_effect


def test_a_generator_function_is_rejected_when_it_is_decorated():
    def rows():
        yield 1

    with pytest.raises(TypeError, match=r"Custom cannot guard .*rows"):
        interceptor(pass_through)(rows)


def test_an_intercept_that_is_no_generator_is_named():
    with pytest.raises(TypeError, match=r"Custom\.intercept must be a generator"):
        interceptor(lambda self, call: call).call(len, "")
