import asyncio
import contextvars
import gc
import uuid
import weakref
from contextlib import contextmanager, nullcontext

import celery.exceptions
import pytest

import seawall
from tests.support.calls import Script


def test_it_gets_the_error_then_the_arguments_in_the_callers_context(mode):
    error, user = OSError(), contextvars.ContextVar("user")
    user.set("ann")
    guard = seawall.Pipeline(fallback=lambda *args, **kwargs: (args, kwargs, user.get()))

    assert mode.call(guard, Script(error), 1, b=2) == ((error, 1), {"b": 2}, "ann")


def test_it_runs_once_after_the_attempts_end(mode, clock):
    script, fallback = Script(OSError()), Script("stale")
    guard = seawall.Pipeline(
        seawall.Retry("r", clock=clock), seawall.CircuitBreaker("b"), fallback=fallback
    )

    assert mode.call(guard, script) == "stale"
    assert (script.calls, fallback.calls) == (3, 1)


def test_a_mapping_picks_the_nearest_class_and_lets_the_rest_through(mode):
    guard = seawall.Fallback(
        {seawall.Rejected: Script("refused"), seawall.CallNotPermitted: Script("open")}
    )

    assert mode.call(guard, Script(seawall.CallNotPermitted())) == "open"
    assert mode.call(guard, Script(seawall.BulkheadFull())) == "refused"
    with pytest.raises(OSError):
        mode.call(guard, Script(OSError()))


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, asyncio.CancelledError])
def test_interruptions_get_no_fallback(mode, error):
    with pytest.raises(error):
        mode.call(seawall.Fallback(Script("stale")), Script(error()))


def test_its_own_error_reaches_the_caller_with_the_first_as_context(mode):
    first = OSError()

    with pytest.raises(KeyError) as raised:
        mode.call(seawall.Fallback(Script(KeyError())), Script(first))

    assert raised.value.__context__ is first


def test_a_coroutine_may_have_an_async_fallback_but_a_plain_function_may_not():
    async def stale(error):
        return "stale"

    async def fresh():
        raise OSError

    assert asyncio.run(seawall.Fallback(stale)(fresh)()) == "stale"
    with pytest.raises(TypeError, match="is async"):
        seawall.Fallback(stale)(lambda: None)


def rating(product, *, currency="EUR"):
    raise OSError


def annotated_last(product, cause: OSError, currency=None): ...


@pytest.mark.parametrize(
    ("fallback", "complaint"),
    [
        (lambda error: 0, r"\(error, product, currency\)"),
        (lambda error, product: 0, r"\(error, product, currency\)"),
        (lambda error, product, extra, *, currency: 0, "must take the error and then"),
        (lambda product, e, *, currency=None: 0, "error last"),
        (annotated_last, "error last"),
    ],
)
def test_a_signature_that_would_fail_in_an_outage_is_rejected_when_decorating(fallback, complaint):
    with pytest.raises(TypeError, match=complaint):
        seawall.Pipeline(fallback=fallback)(rating)


def annotated_as_text(cause, product: "Product"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("fn", "fallback", "fits"),
    [
        (lambda: 0, lambda error, extra: 0, False),
        (lambda *args, fresh: 0, lambda error, fresh: 0, False),
        (lambda *args, **kwargs: 0, lambda error, product: 0, True),
        (lambda product, *args, **kwargs: 0, lambda *args, **kwargs: 0, True),
        (lambda product: 0, lambda cause, product, *, error=None: 0, True),
        (lambda product: 0, annotated_as_text, True),
    ],
)
def test_which_signatures_fit(fn, fallback, fits):
    with nullcontext() if fits else pytest.raises(TypeError, match="must take the error"):
        seawall.Fallback(fallback)(fn)


def test_the_error_is_freed_without_the_garbage_collector(mode):
    class Outage(ConnectionError):
        pass

    def fail():
        raise Outage

    gc.disable()
    try:
        assert mode.call(seawall.Fallback(lambda error: weakref.ref(error)), fail)() is None
    finally:
        gc.enable()


def test_a_method_passes_its_instance_after_the_error():
    class Shop:
        @seawall.Fallback(lambda error, self, sku: (type(self), sku))
        def stock(self, sku):
            raise OSError

    assert Shop().stock("a") == (Shop, "a")


@pytest.mark.parametrize("fallback", ["stale", {OSError: 0}, {"OSError": int}, {SystemExit: int}])
def test_what_is_not_a_fallback_is_rejected(fallback):
    with pytest.raises(TypeError, match="fallback"):
        seawall.Pipeline(fallback=fallback)


def test_it_need_not_repeat_the_functions_names_and_defaults(mode):
    def stock(sku, region="eu", *, fresh=True):
        raise OSError

    guard = seawall.Fallback(lambda error, item, where, *, fresh: (item, where, fresh))

    assert mode.call(guard, stock, sku="a") == ("a", "eu", True)


def test_its_own_type_error_does_not_make_it_run_twice(mode):
    fallback = Script(TypeError())

    with pytest.raises(TypeError):
        mode.call(seawall.Fallback(fallback), Script(OSError()))

    assert fallback.calls == 1


def test_it_must_take_whatever_the_function_takes():
    with pytest.raises(TypeError, match=r"\(error, sku, \*\*options\)"):
        seawall.Fallback(lambda error, sku: 0)(lambda sku, **options: 0)


@pytest.mark.parametrize(
    "make",
    [
        celery.exceptions.Retry,
        celery.exceptions.SoftTimeLimitExceeded,
        lambda: ExceptionGroup("", [OSError(), celery.exceptions.Ignore()]),
    ],
)
def test_a_frameworks_control_flow_passes_through(mode, make):
    with pytest.raises(Exception) as raised:
        mode.call(seawall.Fallback(Script("stale")), Script(error := make()))

    assert raised.value is error


def test_control_flow_is_handled_if_the_mapping_names_its_class(mode):
    limit = celery.exceptions.SoftTimeLimitExceeded

    assert mode.call(seawall.Fallback({limit: Script("stale")}), Script(limit())) == "stale"


def test_a_group_is_answered_only_if_every_leaf_has_a_handler(mode):
    guard = seawall.Fallback({ConnectionError: lambda error: error, TimeoutError: Script("late")})
    reset = ConnectionResetError()
    group = ExceptionGroup("", [ExceptionGroup("", [reset]), TimeoutError()])

    assert mode.call(guard, Script(group)) is reset
    with pytest.raises(ExceptionGroup):
        mode.call(guard, Script(ExceptionGroup("", [reset, KeyError()])))


@pytest.mark.parametrize("keys", [[Exception], [ExceptionGroup], [ExceptionGroup, OSError]])
def test_a_catch_all_or_a_handler_of_groups_gets_the_whole_group(mode, keys):
    group = ExceptionGroup("", [ConnectionError(), TimeoutError()])
    guard = seawall.Fallback(dict.fromkeys(keys, lambda error: error))

    assert mode.call(guard, Script(group)) is group


def test_a_group_is_logged_if_any_leaf_may_be_a_bug(caplog):
    def fail():
        raise ExceptionGroup("", [TimeoutError(), KeyError()])

    fail.__qualname__ = str(uuid.uuid4())  # Each function is logged once a minute.
    seawall.Fallback(Script(0)).call(fail)

    assert "which failed with an error that is not transient" in caplog.text


def test_a_catch_all_logs_what_may_be_a_bug_once_and_without_its_text(mode, caplog, request):
    def price(key):
        return {}[key]

    price.__qualname__ = request.node.name
    for _ in range(3):
        assert mode.call(seawall.Fallback(Script(0)), price, "hunter2") == 0

    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert f"a fallback answered for {request.node.name}" in record.message
    assert "KeyError" in record.message and "in price" in record.message
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("key", "error"),
    [(Exception, TimeoutError()), (Exception, seawall.CallNotPermitted()), (KeyError, KeyError())],
)
def test_an_outage_or_an_error_that_was_named_is_not_logged(caplog, key, error):
    assert seawall.Fallback({key: Script(0)}).call(Script(error)) == 0
    assert caplog.records == []


def test_transient_comes_after_every_class_but_exception():
    def answer(error, *keys):
        def fail():
            raise error

        return seawall.Fallback({key: lambda _, key=key: key for key in keys}).call(fail)

    keys = (Exception, seawall.TRANSIENT, TimeoutError)
    assert [answer(each, *keys) for each in (KeyError(), ConnectionError(), TimeoutError())] == [
        *keys
    ]
    assert answer(ExceptionGroup("", [ConnectionError()]), seawall.TRANSIENT) is seawall.TRANSIENT
    with pytest.raises(KeyError):
        answer(KeyError(), seawall.TRANSIENT)


def test_a_context_manager_gets_the_fallbacks_value():
    @seawall.Fallback(lambda error: "replica")
    @contextmanager
    def connect():
        raise ConnectionError
        yield

    with connect() as connection:
        assert connection == "replica"
