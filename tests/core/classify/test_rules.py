"""How causes, contexts, groups and the application's own errors are classified."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

import seawall
from seawall import BulkheadFull, ConfigError, PermanentError, TimeLimitExceeded
from seawall.core import classify
from seawall.core.matchers import TRANSIENT, matches, matches_all
from tests.support.clients import CLIENTS
from tests.support.faulty_server import FaultyServer

QUESTIONS = [getattr(classify, name) for name in classify.__all__ if name.startswith("is_")] + [
    classify.forbids_retry,
    classify.may_have_taken_effect,
    classify.requested_wait,
    classify.status_of,
    classify.was_never_sent,
]


def real(fault):
    with FaultyServer(fault) as server, pytest.raises(Exception) as caught:
        CLIENTS["httpx"](server)
    return caught.value


def chained(error, *, cause=None, context=None):
    error.__cause__, error.__context__ = cause, context or cause
    return error


def test_the_outermost_known_error_decides():
    permanent = chained(PermanentError(), cause=real(503))
    assert classify.is_definite(permanent) and not classify.is_transient(permanent)
    assert seawall.is_transient(chained(TimeoutError(), cause=real(404)))
    assert classify.forbids_retry(chained(KeyError(), cause=PermanentError()))


def test_a_context_gives_an_unknown_error_no_meaning():
    for fault in (404, 503, "refused"):
        error = chained(KeyError(), context=real(fault))
        assert not classify.is_transient(error) and not classify.is_definite(error)
        assert classify.may_have_taken_effect(error)


@pytest.mark.parametrize("make", [PermanentError, BulkheadFull, lambda: real(404)])
def test_a_lost_reply_in_the_context_adds_doubt_and_nothing_else(make):
    for lost in (real("closed in the body"), real(504), TimeoutError(), TimeLimitExceeded()):
        plain, after = make(), chained(make(), context=chained(ValueError(), context=lost))
        assert not classify.may_have_taken_effect(plain)
        assert classify.may_have_taken_effect(after) and not classify.is_permanent(after)
        assert classify.is_definite(after) == classify.is_definite(plain)
        assert not classify.is_transient(after)


def test_only_the_user_can_overrule_a_server_error():
    assert classify.is_permanent(chained(PermanentError(), cause=real(500)))
    assert classify.is_permanent(chained(PermanentError(), cause=real("connect timeout")))
    assert classify.may_have_taken_effect(chained(BulkheadFull(), context=real(500)))


def test_seawalls_own_errors():
    outside = seawall.OutsideTransaction()
    assert classify.forbids_retry(outside) and classify.may_have_taken_effect(outside)
    assert not classify.is_permanent(outside)
    refusal = BulkheadFull(retry_after=2)
    assert classify.is_rejection(refusal) and not classify.is_transient(refusal)
    assert classify.requested_wait(refusal) == 2
    for error in (TimeLimitExceeded(), seawall.StoreUnavailable(), seawall.InjectedFault()):
        assert classify.is_transient(error) and classify.may_have_taken_effect(error)

    class Declined(ConnectionError, PermanentError):
        pass

    assert classify.is_permanent(Declined()) and not classify.is_transient(Declined())


def test_a_refusal_that_an_sdk_has_wrapped_is_still_a_refusal():
    import httpx2
    import openai

    breaker = seawall.CircuitBreaker("llm")
    breaker.transition_to("FORCED_OPEN")
    client = seawall.clients.protect(httpx2.Client(trust_env=False), breaker)
    with FaultyServer(200) as server, pytest.raises(Exception) as caught:
        openai.OpenAI(
            base_url=server.url, api_key="dummy", max_retries=0, http_client=client
        ).models.list()
    assert classify.is_rejection(caught.value) and not classify.may_have_taken_effect(caught.value)


def test_an_unknown_librarys_status_is_read_but_leaves_doubt():
    class ApiError(Exception):
        status_code = 404

    assert classify.is_definite(ApiError()) and classify.may_have_taken_effect(ApiError())
    assert classify.is_definite(chained(ApiError(), cause=ConnectionError()))
    assert not classify.may_have_taken_effect(chained(ApiError(), cause=real(404)))


_LEAVES = st.sampled_from(
    [KeyError, ConnectionRefusedError, TimeoutError, PermanentError, BulkheadFull]
).map(lambda cls: cls())
_GROUPS = st.recursive(
    _LEAVES, lambda inner: st.lists(inner, min_size=1).map(lambda it: ExceptionGroup("", it))
)


@given(_GROUPS)
def test_a_group_is_judged_by_its_leaves(group):
    leaves = list(classify.leaves(group))
    for question in (classify.is_transient, classify.is_definite, classify.is_rejection):
        assert question(group) == all(map(question, leaves))
    for question in (classify.forbids_retry, classify.may_have_taken_effect):
        assert question(group) == any(map(question, leaves))
    for entries in ([OSError], [TRANSIENT], [KeyError, BulkheadFull]):
        each = [matches(leaf, entries) for leaf in leaves]
        assert (matches(group, entries), matches_all(group, entries)) == (any(each), all(each))


def test_a_list_can_name_the_group_itself_and_a_predicate_sees_only_leaves():
    group, seen = ExceptionGroup("", [KeyError()]), []
    assert matches(group, [ExceptionGroup]) and matches_all(group, [ExceptionGroup])
    assert not matches(group, [], seen.append) and seen == list(group.exceptions)


def test_errors_that_are_hard_to_read_get_an_answer():
    import grpc
    import requests

    class Hostile(Exception):
        def __getattr__(self, name):
            raise RuntimeError(name)

        def __str__(self):
            raise RuntimeError("str")

    cycle, deep, long = KeyError(), ConnectionError(), KeyError()
    cycle.__cause__ = ExceptionGroup("", [chained(ValueError(), cause=cycle), cycle])
    for _ in range(5000):
        deep, long = ExceptionGroup("", [deep]), chained(KeyError(), cause=long)
    for error in (Hostile(), cycle, long, grpc.RpcError(), requests.HTTPError(), SystemExit()):
        answers = {question.__name__ for question in QUESTIONS if question(error)}
        assert answers == {"may_have_taken_effect"}
    assert classify.is_transient(deep)


@pytest.mark.parametrize(("wrappers", "is_known"), [(31, True), (32, False)])
def test_a_chain_of_causes_is_followed_for_32_errors(wrappers, is_known):
    error = ConnectionError()
    for _ in range(wrappers):
        error = chained(KeyError(), cause=error)

    assert classify.is_transient(error) is is_known


def test_a_subgroup_that_occurs_twice_and_a_cycle_of_contexts_are_read_once():
    shared = ExceptionGroup("", [refused := ConnectionRefusedError()])
    refused.__context__ = earlier = KeyError()
    earlier.__context__ = chained(ValueError(), context=earlier)

    assert classify.leaves(ExceptionGroup("", [shared, shared])) == [refused]
    assert not classify.may_have_taken_effect(refused)


def test_no_rule_applies_to_a_group_itself():
    group = type("Declined", (ExceptionGroup, PermanentError), {})("", [ConnectionError()])

    assert classify.is_transient(group)


def test_the_longest_wait_counts_from_now_and_is_found_behind_a_wrapper():
    def asking(wait):
        return chained(KeyError(), cause=type("Busy", (Exception,), {"retry_after": wait})())

    soon = asking(datetime.now(UTC) + timedelta(hours=1))

    assert classify.requested_wait(soon) == pytest.approx(3600, abs=600)
    assert classify.requested_wait(asking(datetime.fromtimestamp(107, UTC)), now=100) == 7
    for waits in ([1, 2], [2, 1]):
        assert classify.requested_wait(ExceptionGroup("", list(map(asking, waits)))) == 2


def test_no_library_is_imported():
    program = """
import sys, seawall
assert seawall.is_transient(ConnectionError()) and not seawall.is_transient(KeyError())
assert not {"ssl", "http", "sqlite3", "urllib.error", "httpx", "asyncio"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


class TestRegisterError:
    @pytest.fixture
    def base(self):
        class BankError(Exception):
            def __init__(self, code=None):
                self.code = code

        return BankError

    def test_it_covers_subclasses_until_it_is_removed(self, base):
        error = type("Busy", (base,), {})()
        assert not seawall.is_transient(error)
        remove = seawall.register_error(base, transient=True)
        assert seawall.is_transient(error) and classify.may_have_taken_effect(error)
        remove()
        assert not seawall.is_transient(error)

    def test_answers_can_depend_on_the_error(self, base):
        seawall.register_error(
            base,
            transient=lambda error: error.code == "busy",
            definite=lambda error: error.code == "declined",
            no_effect=lambda error: error.code is not None,
            retry_after=lambda error: timedelta(seconds=3) if error.code == "busy" else None,
        )
        questions = [
            classify.is_transient,
            classify.is_definite,
            classify.may_have_taken_effect,
            classify.requested_wait,
        ]
        assert [ask(base("busy")) for ask in questions] == [True, False, False, 3]
        assert [ask(base("declined")) for ask in questions] == [False, True, False, None]
        assert [ask(base()) for ask in questions] == [False, False, True, None]

    def test_a_status_gives_the_other_answers(self, base):
        seawall.register_error(base, status=lambda error: error.code)
        assert seawall.is_transient(base(503)) and classify.is_overload(base(503))
        assert classify.is_definite(base(402)) and not classify.may_have_taken_effect(base(402))
        assert not classify.is_definite(base(None))

    def test_the_most_specific_class_wins(self):
        class Gone(ConnectionError):
            pass

        seawall.register_error(Gone, definite=True)
        remove = seawall.register_error(OSError, control_flow=True)
        try:
            assert classify.is_definite(Gone()) and not classify.is_control_flow(Gone())
            assert seawall.is_transient(ConnectionError())
            assert classify.forbids_retry(FileNotFoundError())
        finally:
            remove()

    def test_a_function_that_raises_leaves_the_error_unknown(self, base, caplog):
        seawall.register_error(base, transient=lambda error: error.missing)
        assert not seawall.is_transient(base())
        assert "register_error for BankError raised AttributeError" in caplog.text

    @pytest.mark.parametrize(
        "options",
        [{"transient": "yes"}, {"status": 503}, {"transient": True, "definite": True}],
    )
    def test_bad_arguments(self, base, options):
        with pytest.raises(ConfigError, match="register_error"):
            seawall.register_error(base, **options)
        with pytest.raises(ConfigError, match="takes an error class"):
            seawall.register_error(base())


def test_doubt_about_an_earlier_attempt_stays_with_the_error():
    for wrap in (lambda error: error, lambda error: ExceptionGroup("", [error])):
        error = wrap(ConnectionRefusedError())
        assert not classify.may_have_taken_effect(error)
        classify.add_doubt(error)
        assert classify.may_have_taken_effect(error)
        assert classify.may_have_taken_effect(wrap(error))
        assert classify.is_transient(error)


def test_a_permanent_error_overrules_doubt_about_earlier_attempts():
    error = seawall.PermanentError("the provider has no record of the charge")
    classify.add_doubt(error)
    assert classify.is_permanent(error)
