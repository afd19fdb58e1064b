import asyncio
import dataclasses
import enum
import threading
from collections import namedtuple
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from functools import partial
from uuid import UUID

import flask
import httpx
import pydantic
import pytest
import requests
from django.core.exceptions import PermissionDenied
from django.http import Http404
from hypothesis import given
from hypothesis import strategies as st
from werkzeug.exceptions import Forbidden
from werkzeug.local import LocalProxy

import seawall
from seawall.core.effects import EffectWatch
from seawall.testing import ManualClock
from tests.support.calls import Script, record
from tests.support.clients import CLIENTS
from tests.support.faulty_grpc import GRPC_CLIENTS, FaultyGrpcServer
from tests.support.faulty_server import FaultyServer


@pytest.fixture
def last_good(clock):
    return seawall.LastGood("prices", clock=clock, key="arguments", max_age=60)


@pytest.fixture
def guard(mode, last_good):
    def guard(*outcomes):
        script = Script(*outcomes)
        guarded = last_good(mode.function(lambda *args, **kwargs: script()))
        return lambda *args, **kwargs: mode.run(guarded, *args, **kwargs)

    return guard


def test_every_call_is_made_and_a_failure_gets_the_latest_result(clock, last_good, guard):
    price, heard = guard(1, 2, error := ConnectionError()), record(last_good)
    clock.advance(100)

    assert [price("tea"), price("tea")] == [1, 2]
    clock.advance(5)
    assert price("tea") == 2
    assert [(each.type, each.age, each.error) for each in heard] == [("SERVED", 5, error)]


def test_serving_a_result_does_not_make_it_younger(clock, last_good, guard):
    price = guard(1, error := ConnectionError())
    price("tea")
    clock.advance(60)
    assert (last_good.metrics.entries, price("tea")) == (1, 1)

    clock.advance("1ns")

    with pytest.raises(ConnectionError) as raised:
        price("tea")
    assert raised.value is error
    assert dataclasses.astuple(last_good.metrics) == (0, 1, 1, 0)


@dataclasses.dataclass
class Query:
    words: list


@dataclasses.dataclass(frozen=True)
class Filter:
    value: object


class Search(pydantic.BaseModel):
    words: list


Page = namedtuple("Page", "number")
Plan = enum.Enum("Plan", "FREE PAID")
NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("ada", "bob"),
        (1, True),
        ((1,), (1.0,)),
        ([1, 2], [2, 1]),
        ({"user": 1}, {"user": 2}),
        ({1}, {True}),
        (frozenset({1}), frozenset({True})),
        (Plan.FREE, Plan.PAID),
        (Query(["a"]), Query(["b"])),
        (Filter(1), Filter(True)),
        (Filter(["a"]), Filter(["b"])),
        (Page(1), Page(True)),
        (Search(words=["a"]), Search(words=["b"])),
        (UUID(int=1), UUID(int=2)),
        (Decimal("1.0"), Decimal("1.00")),
        (NOON, NOON.astimezone(timezone(timedelta(hours=2)))),
    ],
)
def test_a_result_answers_only_its_own_arguments(guard, one, other):
    price = guard("by position", "by name", ConnectionError())
    price(one)
    price(a=one, b=0)

    assert (price(one), price(b=0, a=one)) == ("by position", "by name")
    with pytest.raises(ConnectionError):
        price(other)
    with pytest.raises(ConnectionError):
        price(a=other, b=0)


def test_there_is_no_default_key():
    with pytest.raises(seawall.ConfigError, match="key is required, and must be 'arguments', if"):
        seawall.LastGood("prices")
    with pytest.raises(seawall.ConfigError, match="key is 'args'"):
        seawall.LastGood("prices", key="args")


class Plain:
    pass


class Unhashable:
    def __eq__(self, other):
        return True


@dataclasses.dataclass
class Account:
    def __post_init__(self):
        self.session = requests.Session()


@pytest.mark.parametrize(
    "make", [Plain, requests.Session, httpx.Client, Account, Unhashable, lambda: {"in": [Plain()]}]
)
@pytest.mark.parametrize("key", ["arguments", lambda args, kwargs: args])
def test_an_object_that_could_change_owner_is_rejected_before_the_call(mode, make, key):
    script = Script("ada's")
    statement = seawall.LastGood("l", key=key)(mode.function(lambda account: script()))

    with pytest.raises(
        TypeError, match=r"cannot make a key from a (Plain|Session|Client|Unh.*) for"
    ):
        mode.run(statement, make())
    assert not script.calls


def test_self_is_rejected_in_every_form(last_good):
    @dataclasses.dataclass
    class Client:
        def rate(self):
            return 1

        __call__ = rate

    for attempt in (
        lambda: last_good(Client.rate),
        lambda: last_good(seawall.Retry("r")(Client.rate)),
        lambda: last_good(partial(Client().rate)),
        lambda: last_good.call(Client().rate),
        lambda: last_good.call(Client()),
        lambda: last_good.call(partial(Client().rate)),
        lambda: last_good.call({"user": "ada"}.get, "user"),
    ):
        with pytest.raises(TypeError, match="cannot make a key from self"):
            attempt()


def test_a_partial_counts_as_its_function_and_arguments(last_good):
    script = Script(1, ConnectionError())

    def rate(currency):
        return script()

    assert [last_good(partial(rate, "USD"))() for _ in range(2)] == [1, 1]
    with pytest.raises(ConnectionError):
        last_good.call(partial(rate, "EUR"))


def test_a_key_function_can_read_the_user_from_the_request():
    app, script = flask.Flask("site"), Script("ada's", ConnectionError())
    by_user = seawall.LastGood("l", key=lambda args, kwargs: flask.request.headers["User"])
    app.get("/me")(by_user(lambda: script()))

    answers = [app.test_client().get("/me", headers={"User": it}) for it in ("ada", "bob", "ada")]

    assert [each.status_code for each in answers] == [200, 500, 200]


def test_a_proxy_for_the_current_user_counts_as_that_user(guard):
    class User(int):
        # As when a hash comes from an address, and a new user is made where an old one was freed.
        def __hash__(self):
            return 1

    statement, signed_in = guard("ada's", ConnectionError()), User(1)
    current_user = LocalProxy(lambda: signed_in)
    statement(current_user)
    assert statement(current_user) == "ada's"

    signed_in = User(2)

    with pytest.raises(ConnectionError):
        statement(current_user)


def test_a_method_is_answered_though_its_object_has_changed():
    class Client:
        is_up, user = True, "ada"

        @seawall.LastGood("l", key=lambda args, kwargs: args[0].user)
        def rate(self):
            return Script(1 if self.is_up else ConnectionError())()

    client = Client()
    client.rate()
    client.is_up = False
    assert client.rate() == 1

    client.user = "bob"

    with pytest.raises(ConnectionError):
        client.rate()


def test_functions_that_share_the_policy_do_not_share_results(guard):
    guard("balance")(1)

    with pytest.raises(ConnectionError):
        guard(ConnectionError())(1)


def test_bound_methods_of_two_objects_do_not_share_results(last_good):
    last_good.update(key=lambda args, kwargs: None)

    class Account:
        def __init__(self, script):
            self.script = script

        def balance(self):
            return self.script()

    ada, bob = Account(Script(10, ConnectionError())), Account(Script(ConnectionError()))

    assert [last_good.call(ada.balance), last_good.call(ada.balance)] == [10, 10]
    with pytest.raises(ConnectionError):
        last_good.call(bob.balance)


def test_a_function_that_returns_an_awaitable_is_remembered_too(last_good):
    script = Script(1, ConnectionError())

    async def fetch():
        return script()

    def start():
        return fetch()

    assert [asyncio.run(last_good.call_async(start)) for _ in range(2)] == [1, 1]


def test_the_key_is_taken_before_the_call_changes_its_arguments(last_good):
    script = Script("for [1]", ConnectionError())
    guarded = last_good(lambda items: (items.clear(), script())[1])
    guarded([1])

    assert guarded([1]) == "for [1]"
    with pytest.raises(ConnectionError):
        guarded([])


def test_a_key_function_leaves_arguments_out(last_good, guard):
    last_good.update(key=lambda args, kwargs: args[0])
    price = guard(1, ConnectionError())
    price("tea", trace="a")

    assert price("tea", trace="b") == 1


def test_no_caller_sees_what_another_did_to_a_result(guard):
    basket = guard(["tea"], ConnectionError())
    basket().append("first caller's")
    basket().append("second caller's")

    assert basket() == ["tea"]


def test_without_copies_the_object_itself_is_served(last_good, guard):
    last_good.update(copy_results=False)
    fetch = guard(threading.Lock(), ConnectionError())

    assert fetch() is fetch()


def test_what_cannot_be_kept_is_returned_counted_and_logged_once(last_good, guard, caplog):
    fetch = guard("old", lock := threading.Lock(), lock, ConnectionError())

    assert [fetch(), fetch(), fetch()] == ["old", lock, lock]
    with pytest.raises(ConnectionError):
        fetch()
    assert last_good.metrics.unkept_results == 2
    assert caplog.messages == ["last good 'prices' cannot keep a result: a lock cannot be copied"]


@pytest.mark.parametrize(
    "answer",
    [
        BrokenPipeError(),
        PermissionError(),
        KeyError(),
        seawall.PermanentError(),
        Forbidden(),
        PermissionDenied(),
        Http404(),
        ExceptionGroup("", [TimeoutError(), ExceptionGroup("", [Forbidden()])]),
    ],
    ids=repr,
)
def test_an_error_that_is_not_answered_drops_the_result(last_good, guard, answer):
    last_good.update(ignore_exceptions=BrokenPipeError)
    document = guard("secret", answer, TimeoutError())
    document()

    with pytest.raises(type(answer)):
        document()
    with pytest.raises(TimeoutError):
        document()


def status_error(status):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(status))


@pytest.mark.parametrize("client", [*CLIENTS, *GRPC_CLIENTS])
def test_a_user_who_is_rejected_gets_no_kept_result(last_good, client):
    is_grpc, fault = client in GRPC_CLIENTS, None

    @last_good
    def document():
        if fault is None:
            return "secret"
        with (FaultyGrpcServer if is_grpc else FaultyServer)(fault) as server:
            {**CLIENTS, **GRPC_CLIENTS}[client](server)

    for fault in (None, "refused", "UNAVAILABLE" if is_grpc else 503):  # noqa: B007
        assert document() == "secret"
    for fault in ("PERMISSION_DENIED" if is_grpc else 403, "refused"):  # noqa: B007
        with pytest.raises(Exception):  # noqa: B017
            document()


def test_a_group_of_transient_errors_and_rejections_is_answered(guard):
    price = guard(1, ExceptionGroup("", [TimeoutError(), seawall.CallNotPermitted()]))

    assert [price(), price()] == [1, 1]


def test_a_slow_old_call_does_not_bring_back_what_was_rejected_since(clock, last_good):
    def slow():
        clock.advance(1)
        with pytest.raises(Forbidden):
            document()
        return "secret"

    # The memory of dropped keys is full already.
    last_good.update(max_entries=1)
    with pytest.raises(ValueError):
        last_good.call(int, "no number")
    steps = iter([slow, Script(Forbidden()), Script(ConnectionError())])
    document = last_good(lambda: next(steps)())
    document()

    with pytest.raises(ConnectionError):
        document()


def test_rejections_of_other_keys_push_out_no_result(last_good, guard):
    last_good.update(max_entries=2)
    document = guard("mine", *[Http404()] * 5, ConnectionError())
    document("mine")
    for name in "abcde":
        with pytest.raises(Http404):
            document(name)

    assert document("mine") == "mine"


def test_a_listed_error_is_answered_whatever_its_status(last_good, guard):
    last_good.update(serve_on_exceptions=httpx.HTTPStatusError)
    price = guard(1, status_error(401))

    assert [price(), price()] == [1, 1]


def test_a_list_of_errors_to_serve_on_replaces_the_default_but_covers_rejections(last_good, guard):
    last_good.update(serve_on_exceptions=KeyError)
    price = guard(1, KeyError(), seawall.CallNotPermitted(), ConnectionError())

    assert [price(), price(), price()] == [1, 1, 1]
    with pytest.raises(ConnectionError):
        price()


def test_interrupts_are_not_answered(last_good):
    script = Script(1, KeyboardInterrupt())
    price = last_good(lambda: script())
    price()

    with pytest.raises(KeyboardInterrupt):
        price()


def test_a_bad_result_is_replaced_if_possible_and_never_kept(last_good, guard):
    last_good.update(result_predicate=lambda status: status >= 500)
    status = guard(503, 200, 502)

    assert [status(), status(), status()] == [503, 200, 200]


def test_a_slow_old_call_does_not_replace_a_newer_result(clock, last_good):
    def slow():
        clock.advance(1)
        price()
        return "old"

    steps = iter([slow, lambda: "new", Script(ConnectionError())])
    price = last_good(lambda: next(steps)())

    assert [price(), price()] == ["old", "new"]


def test_the_result_that_was_refreshed_longest_ago_makes_room(last_good):
    last_good.update(max_entries=2)
    script = Script(*"abac", ConnectionError())
    price = seawall.Pipeline(last_good, fallback=lambda *_: "-")(lambda name: script())

    assert "".join(map(price, "abac" + "abc")) == "abac" + "a-c"


def test_clearing_forgets_everything(last_good, guard):
    price = guard(1, ConnectionError())
    price()
    last_good.clear()

    with pytest.raises(ConnectionError):
        price()


def test_generators_are_rejected(last_good):
    async def numbers():
        yield 1

    with pytest.raises(TypeError, match="cannot keep the items"):
        last_good(numbers)


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans(), st.integers(0, 4))))
def test_it_serves_exactly_the_newest_results_within_both_bounds(calls):
    clock, expected = ManualClock(), {}
    last_good = seawall.LastGood("l", clock=clock, key="arguments", max_age=10, max_entries=3)
    guarded = last_good(lambda key: script())
    for number, (key, works, pause) in enumerate(calls):
        clock.advance(pause)
        script = Script(number if works else ConnectionError())
        if works:
            expected.pop(key, None)
            expected = dict([*expected.items(), (key, (number, clock.elapsed))][-3:])
        if key in expected and clock.elapsed - expected[key][1] <= 10:
            assert guarded(key) == expected[key][0]
        else:
            with pytest.raises(ConnectionError):
                guarded(key)
        assert last_good.metrics.entries <= 3


def test_what_was_kept_under_another_key_function_is_forgotten(last_good, guard):
    last_good.update(key=lambda args, kwargs: args[0])
    transfer = guard("from ada", ConnectionError())
    transfer("ada", "bob")

    last_good.update(key=lambda args, kwargs: args[1])

    with pytest.raises(ConnectionError):
        transfer("bob", "ada")


def test_an_answer_for_a_lost_reply_leaves_doubt():
    @seawall.LastGood("prices", key=lambda args, kwargs: "all")
    def prices(error=None):
        if error:
            raise error
        return 1

    prices()
    for error, in_doubt in [(ConnectionRefusedError(), False), (ConnectionResetError(), True)]:
        with EffectWatch() as watch:
            assert prices(error) == 1
        assert watch.succeeded == in_doubt


def test_a_returned_error_response_is_not_a_good_result(guard):
    call = guard(*map(httpx.Response, [200, 503, 429, 403, 503]), ConnectionError())

    assert [call().status_code for _ in range(5)] == [200, 200, 200, 403, 503]
    with pytest.raises(ConnectionError):
        call()


def test_access_that_is_denied_after_a_timeout_is_denied(guard):
    denied = PermissionError("the check of access did not answer")
    denied.__cause__ = TimeoutError()
    call = guard("secret", denied)

    assert call() == "secret"
    with pytest.raises(PermissionError):
        call()


def test_a_returned_stream_is_passed_on_and_not_kept():
    class Stream:
        def __iter__(self):
            return self

        def __next__(self):
            raise StopIteration

    policy = seawall.LastGood("rates", key="arguments")
    assert list(policy.call(lambda: Stream())) == []
    assert (policy.metrics.entries, policy.metrics.unkept_results) == (0, 0)


def test_on_a_protected_client_it_keeps_nothing_and_says_why(caplog):
    policy = seawall.LastGood("rates", key=lambda args, kwargs: "all")
    client = seawall.clients.protect(httpx.Client(trust_env=False), policy)

    with FaultyServer(404) as server, client:
        assert client.get(server.url).status_code == 404

    assert (policy.metrics.entries, policy.metrics.unkept_results) == (0, 1)
    assert "it is a response; guard the function that returns the parsed reply" in caplog.text


def test_events_carry_the_error_or_none_for_a_bad_result(clock, last_good, guard):
    last_good.update(result_predicate=lambda result: result == "bad")
    price, heard = guard(error := ConnectionError(), "bad", "good", "bad"), record(last_good)
    with pytest.raises(ConnectionError):
        price()

    assert [price(), price(), price()] == ["bad", "good", "good"]
    assert [(each.type, each.error) for each in heard] == [
        ("MISSED", error),
        ("MISSED", None),
        ("SERVED", None),
    ]
    assert (last_good.metrics.served_calls, last_good.metrics.missed_calls) == (1, 2)


def test_a_result_is_as_old_as_the_start_of_its_call(clock, last_good):
    steps = iter([lambda: clock.advance(20) or "slow", Script(ConnectionError())])
    price, heard = last_good(lambda: next(steps)()), record(last_good)

    assert [price(), price()] == ["slow", "slow"]
    assert [each.age for each in heard] == [20]


@pytest.mark.parametrize(
    ("status", "predicate", "entries"), [(399, None, 1), (400, None, 0), (404, lambda _: False, 1)]
)
def test_a_declined_request_is_kept_only_if_a_predicate_accepts_it(
    last_good, guard, status, predicate, entries
):
    last_good.update(result_predicate=predicate)
    fetch = guard(httpx.Response(200), httpx.Response(status))

    assert [fetch().status_code for _ in range(2)] == [200, status]
    assert last_good.metrics.entries == entries


def test_a_permanent_error_is_raised_even_if_it_is_listed(last_good, guard):
    last_good.update(serve_on_exceptions=Exception)
    price = guard(1, KeyError(), seawall.PermanentError())

    assert [price(), price()] == [1, 1]
    with pytest.raises(seawall.PermanentError):
        price()


@pytest.mark.parametrize(
    ("change", "served"),
    [({"max_age": 61}, "abc"), ({"max_entries": 2}, "bc"), ({"copy_results": False}, "")],
)
def test_which_results_outlast_a_change_of_settings(last_good, change, served):
    script = Script("a", "b", "c", ConnectionError())
    price = seawall.Pipeline(last_good, fallback=lambda *_: "")(lambda name: script())
    assert "".join(map(price, "abc")) == "abc"

    last_good.update(**change)

    assert "".join(map(price, "abc")) == served


def test_only_the_latest_dropped_keys_are_remembered(last_good, guard):
    last_good.update(max_entries=2)
    document = guard(Http404())
    for name in "abcde":
        with pytest.raises(Http404):
            document(name)

    assert len(last_good._dropped_at) == 2


@pytest.mark.parametrize("base", [list, dict, tuple])
def test_the_attributes_of_a_container_are_part_of_the_key(guard, base):
    cls, statement = type("Owned", (base,), {}), guard("ada's", ConnectionError())
    ada, bob = cls(), cls()
    ada.owner, bob.owner = "ada", "bob"

    assert [statement(ada), statement(ada)] == ["ada's", "ada's"]
    with pytest.raises(ConnectionError):
        statement(bob)


def test_an_objects_own_equality_is_trusted_only_from_a_key_function(last_good, guard):
    class Token(str):
        pass

    token, statement = Token("abc"), guard("ada's", ConnectionError())
    token.owner = "ada"
    with pytest.raises(TypeError, match=r"cannot make a key from a .*Token"):
        statement(token)

    last_good.update(key=lambda args, kwargs: args)

    assert [statement(token), statement(token)] == ["ada's", "ada's"]
    (other := Token("xyz")).owner = "bob"
    with pytest.raises(ConnectionError):
        statement(other)


def test_the_keywords_of_a_partial_are_part_of_the_key(last_good):
    script = Script(1, ConnectionError())

    def rate(currency):
        return script()

    assert last_good.call(partial(rate, currency="USD")) == 1
    assert last_good.call(partial(rate, currency="EUR"), currency="USD") == 1
    with pytest.raises(ConnectionError):
        last_good.call(partial(rate, currency="EUR"))


def test_a_class_and_a_built_in_function_have_no_self(last_good):
    assert (last_good.call(int, "1"), last_good.call(abs, -2)) == (1, 2)
    assert last_good.call(str.maketrans, "", "") == {}
    assert last_good.metrics.entries == 3


def test_a_callable_object_needs_no_hash(last_good):
    class Fetch(Script):
        __hash__ = None

    last_good.update(key=lambda args, kwargs: None)
    fetch = Fetch(1, ConnectionError())

    assert [last_good.call(fetch), last_good.call(fetch)] == [1, 1]
