import gc
import inspect
import subprocess
import sys

import pytest

import seawall
from seawall import testing
from tests.support.calls import Script, record
from tests.support.configs import config, listed, refusal


def attempts(number, name="pay"):
    return config(retry=listed(**{name: {"maxAttempts": number, "waitDuration": 0}}))


def counted(decorator, mode):
    """A function that tells how often a call through `decorator` is attempted."""
    down = Script(OSError())
    guarded = decorator(mode.function(lambda: down()))

    def count():
        before = down.calls
        with pytest.raises(OSError):
            mode.run(guarded)
        return down.calls - before

    return count


def test_a_decorator_may_run_before_configure_and_follows_each_one(mode):
    count = counted(seawall.retry("pay"), mode)
    assert "before seawall.configure()" in refusal(count)

    seawall.configure(attempts(2))
    assert count() == 2
    gc.collect()
    seawall.configure(attempts(5))
    assert count() == 5


def test_stacked_decorators_both_follow(mode):
    count = counted(lambda fn: seawall.retry("pay")(seawall.protect("pay")(fn)), mode)
    seawall.configure(attempts(2))
    assert count() == 4

    gc.collect()
    seawall.configure(attempts(3))

    assert count() == 9


def test_configure_refuses_names_that_it_lacks_and_changes_nothing(mode):
    seawall.configure(attempts(2, "payments"))
    count = counted(seawall.retry("payments"), mode)

    message = refusal(seawall.configure, attempts(5, "payment"))

    assert "'payments'" in message and "Did you mean 'payment'?" in message
    assert count() == 2


def test_after_configure_an_unknown_name_is_refused_when_decorating():
    seawall.configure(attempts(2))

    assert "The name has a retry" in refusal(seawall.bulkhead, "pay")


def test_one_kind_falls_back_on_the_default_config_but_protect_does_not():
    seawall.configure(config(retry={"configs": {"default": {"maxAttempts": 7}}}))

    assert seawall.retry("anything").policies[0].settings.max_attempts == 7
    assert "under instances" in refusal(seawall.protect, "anything")


def test_a_function_that_is_gone_has_no_say():
    gc.disable()
    try:
        seawall.retry("forgotten")(lambda: None)
        seawall.configure(attempts(2))
    finally:
        gc.enable()

    assert seawall.default_registry().find("retry", "pay")


def test_configure_refuses_a_policy_that_cannot_guard_the_function():
    @seawall.protect("pay")
    async def pay(): ...

    message = refusal(seawall.configure, config(threadPoolBulkhead=listed(pay={})))

    assert "cannot guard the coroutine function" in message


def test_a_fallback_is_checked_before_configure():
    with pytest.raises(TypeError, match="must take the error"):
        seawall.retry("pay", fallback=lambda: None)(lambda amount: None)


def test_a_decorator_without_a_name_says_so():
    with pytest.raises(TypeError, match="takes the name of a policy"):
        seawall.retry(lambda: None)


def test_methods_and_generators_keep_their_shape():
    class Client:
        @seawall.retry("pay")
        def get(self, key: str) -> str:
            return key

        @seawall.retry("pay")
        @staticmethod
        def pages():
            yield from (1, 2)

    seawall.configure(attempts(2))

    assert (Client().get("k"), list(Client.pages())) == ("k", [1, 2])
    assert str(inspect.signature(Client.get)) == "(self, key: str) -> str"


def test_the_first_configure_fills_the_registry_that_was_already_handed_out():
    early = seawall.default_registry()
    heard = record(early, seawall.events.PolicyAdded)
    breaker = early.add(seawall.CircuitBreaker("stock"))

    assert seawall.configure(attempts(2)) is early
    assert [event.entry for event in heard] == [breaker, early.retry("pay")]


def test_an_isolated_registry_stands_in_and_leaves_no_trace(mode):
    outer = seawall.configure(attempts(2), attempts(2, "other"))
    count, other = counted(seawall.retry("pay"), mode), counted(seawall.retry("other"), mode)

    with testing.isolated_registry(attempts(4), attempts(4, "inner")) as inner:
        local = counted(seawall.retry("inner"), mode)
        assert seawall.default_registry() is inner
        assert (count(), local()) == (4, 4)
        assert "no retry is named 'other'" in refusal(other)

    assert seawall.default_registry() is outer
    assert (count(), other()) == (2, 2)
    seawall.configure(attempts(3), attempts(3, "other"))
    assert count() == 3


def test_reading_a_mapping_loads_only_the_standard_library():
    program = (
        "import sys, seawall; seawall.configure({'seawall.retry.instances.a.max_attempts': 2});"
        "print({'ruamel', 'javaproperties', 'asyncio', 'http.client', 'click'} & set(sys.modules))"
    )

    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert run.stdout == "set()\n", run.stderr


def test_a_name_inside_a_pipeline_binds_late_and_follows_reloads(mode):
    inner = seawall.Pipeline(seawall.protect("pay"))
    count = counted(seawall.Pipeline(seawall.Bulkhead("own"), inner), mode)
    assert repr(inner) == "Pipeline(<policies named 'pay'>)"
    del inner
    gc.collect()
    assert "'pay'" in refusal(seawall.configure, attempts(2, name="other"))

    source = config(bulkhead=listed(pay={}))
    registry = seawall.configure(source)
    assert count() == 1

    source.update(attempts(4))
    registry.reload()
    assert count() == 4

    seawall.configure(attempts(2))
    assert count() == 2


def test_a_name_inside_a_pipeline_is_checked_against_what_the_pipeline_decorates():
    @seawall.Pipeline(seawall.protect("pay"))
    async def pay(): ...

    pool = {"resilience4j.thread-pool-bulkhead.instances.pay": {}}
    assert "coroutine" in refusal(seawall.configure, pool)
