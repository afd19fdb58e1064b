import asyncio
import dataclasses
import threading
from collections import namedtuple

import httpx
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from werkzeug.local import LocalProxy

import seawall
from seawall.testing import ManualClock
from tests.support.calls import Script, record


@pytest.fixture
def last_good(clock):
    return seawall.LastGood("prices", clock=clock, max_age=60)


@pytest.fixture
def guard(mode, last_good):
    def guard(*outcomes):
        guarded = last_good(mode.function(Script(*outcomes)))
        return lambda *args, **kwargs: mode.run(guarded, *args, **kwargs)

    return guard


def test_every_call_is_made_and_a_failure_gets_the_latest_result(clock, last_good, guard):
    price, heard = guard(1, 2, error := OSError()), record(last_good)

    assert [price("tea"), price("tea")] == [1, 2]
    clock.advance(5)
    assert price("tea") == 2
    assert [(each.type, each.age, each.error) for each in heard] == [("SERVED", 5, error)]


def test_serving_a_result_does_not_make_it_younger(clock, last_good, guard):
    price = guard(1, error := OSError())
    price("tea")
    clock.advance(60)
    assert price("tea") == 1

    clock.advance("1ns")

    with pytest.raises(OSError) as raised:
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


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("ada", "bob"),
        (1, True),
        ((1,), (1.0,)),
        ([1, 2], [2, 1]),
        ({"user": 1}, {"user": 2}),
        ({1}, {True}),
        (Query(["a"]), Query(["b"])),
        (Filter(1), Filter(True)),
        (Filter(["a"]), Filter(["b"])),
        (Page(1), Page(True)),
        (Search(words=["a"]), Search(words=["b"])),
    ],
)
def test_a_result_answers_only_its_own_arguments(guard, one, other):
    price = guard("by position", "by name", OSError())
    price(one)
    price(a=one, b=0)

    assert (price(one), price(b=0, a=one)) == ("by position", "by name")
    with pytest.raises(OSError):
        price(other)
    with pytest.raises(OSError):
        price(a=other, b=0)


class Plain:
    pass


class Slotted:
    __slots__ = ("_uses", "account", "log")


@pytest.mark.parametrize("kind", [Plain, Slotted])
@pytest.mark.parametrize(("ada", "bob"), [("ada", "bob"), ([1], [2]), (Plain(), Plain())])
def test_an_object_that_is_filled_in_anew_is_another_argument(guard, kind, ada, bob):
    statement, request = guard("ada's", OSError()), kind()
    request.account, request.log, request._uses = ada, bytearray(), 0
    statement(request)
    request._uses += 1
    assert statement(request) == "ada's"

    request.account = bob

    with pytest.raises(OSError):
        statement(request)


def test_a_proxy_for_the_current_user_counts_as_that_user(guard):
    class User(int):
        # As when a hash comes from an address, and a new user is made where an old one was freed.
        def __hash__(self):
            return 1

    statement, signed_in = guard("ada's", OSError()), User(1)
    current_user = LocalProxy(lambda: signed_in)
    statement(current_user)
    assert statement(current_user) == "ada's"

    signed_in = User(2)

    with pytest.raises(OSError):
        statement(current_user)


def test_a_method_is_answered_though_its_object_has_changed(last_good):
    class Client:
        is_up = True

        @last_good
        def rate(self):
            return Script(1 if self.is_up else OSError())()

    client = Client()
    client.rate()
    client.is_up = False

    assert client.rate() == 1


def test_functions_that_share_the_policy_do_not_share_results(guard):
    guard("balance")(1)

    with pytest.raises(OSError):
        guard(OSError())(1)


def test_methods_are_keyed_by_their_object(last_good):
    class Account:
        def __init__(self, script):
            self.script = script

        def balance(self):
            return self.script()

    ada, bob = Account(Script(10, OSError())), Account(Script(OSError()))

    assert [last_good.call(ada.balance), last_good.call(ada.balance)] == [10, 10]
    with pytest.raises(OSError):
        last_good.call(bob.balance)


def test_a_function_that_returns_an_awaitable_is_remembered_too(last_good):
    script = Script(1, OSError())

    async def fetch():
        return script()

    def start():
        return fetch()

    assert [asyncio.run(last_good.call_async(start)) for _ in range(2)] == [1, 1]


def test_the_key_is_taken_before_the_call_changes_its_arguments(last_good):
    script = Script("for [1]", OSError())
    guarded = last_good(lambda items: (items.clear(), script())[1])
    guarded([1])

    assert guarded([1]) == "for [1]"
    with pytest.raises(OSError):
        guarded([])


def test_a_key_function_leaves_arguments_out(last_good, guard):
    last_good.update(key=lambda args, kwargs: args[0])
    price = guard(1, OSError())
    price("tea", trace="a")

    assert price("tea", trace="b") == 1


def test_no_caller_sees_what_another_did_to_a_result(guard):
    basket = guard(["tea"], OSError())
    basket().append("first caller's")
    basket().append("second caller's")

    assert basket() == ["tea"]


def test_without_copies_the_object_itself_is_served(last_good, guard):
    last_good.update(copy_results=False)
    fetch = guard(threading.Lock(), OSError())

    assert fetch() is fetch()


def test_what_cannot_be_kept_is_returned_counted_and_logged_once(last_good, guard, caplog):
    fetch = guard("old", lock := threading.Lock(), "new", OSError())

    assert [fetch(), fetch(), fetch(bytearray())] == ["old", lock, "new"]
    with pytest.raises(OSError):
        fetch()
    with pytest.raises(OSError):
        fetch(bytearray())
    assert last_good.metrics.unkept_results == 2
    assert caplog.messages == ["last good 'prices' cannot keep a result: a lock cannot be copied"]


@pytest.mark.parametrize("answer", [PermissionError(), seawall.PermanentError()])
def test_an_error_that_is_the_real_answer_ends_the_result(last_good, guard, answer):
    last_good.update(ignore_exceptions=PermissionError)
    document = guard("secret", answer, TimeoutError())
    document()

    with pytest.raises(type(answer)):
        document()
    with pytest.raises(TimeoutError):
        document()


def status_error(status):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(status))


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_user_who_is_turned_away_gets_no_kept_result(guard, status):
    busy = map(status_error, (408, 429, 503))
    document = guard("secret", *busy, status_error(status), TimeoutError())

    assert [document() for _ in range(4)] == ["secret"] * 4
    with pytest.raises(httpx.HTTPStatusError):
        document()
    with pytest.raises(TimeoutError):
        document()


def test_a_listed_error_is_answered_whatever_its_status(last_good, guard):
    last_good.update(serve_on_exceptions=httpx.HTTPStatusError)
    price = guard(1, status_error(401))

    assert [price(), price()] == [1, 1]


def test_a_list_of_errors_to_serve_on_still_covers_refusals(last_good, guard):
    last_good.update(serve_on_exceptions=ConnectionError)
    price = guard(1, KeyError(), ConnectionError(), seawall.CallNotPermitted())
    price()

    with pytest.raises(KeyError):
        price()
    assert [price(), price()] == [1, 1]


def test_interrupts_are_not_answered(last_good):
    price = last_good(Script(1, KeyboardInterrupt()))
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

    steps = iter([slow, lambda: "new", Script(OSError())])
    price = last_good(lambda: next(steps)())

    assert [price(), price()] == ["old", "new"]


def test_clearing_forgets_everything(last_good, guard):
    price = guard(1, OSError())
    price()
    last_good.clear()

    with pytest.raises(OSError):
        price()


def test_generators_are_refused(last_good):
    async def numbers():
        yield 1

    with pytest.raises(TypeError, match="cannot keep the items"):
        last_good(numbers)


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans(), st.integers(0, 4))))
def test_it_serves_exactly_the_newest_results_within_both_bounds(calls):
    clock, expected = ManualClock(), {}
    last_good = seawall.LastGood("l", clock=clock, max_age=10, max_entries=3)
    guarded = last_good(lambda key: script())
    for number, (key, works, pause) in enumerate(calls):
        clock.advance(pause)
        script = Script(number if works else OSError())
        if works:
            expected.pop(key, None)
            expected = dict([*expected.items(), (key, (number, clock.elapsed))][-3:])
        if key in expected and clock.elapsed - expected[key][1] <= 10:
            assert guarded(key) == expected[key][0]
        else:
            with pytest.raises(OSError):
                guarded(key)
        assert last_good.metrics.entries <= 3


def test_what_was_kept_under_another_key_function_is_forgotten(last_good, guard):
    last_good.update(key=lambda args, kwargs: args[0])
    transfer = guard("from ada", OSError())
    transfer("ada", "bob")

    last_good.update(key=lambda args, kwargs: args[1])

    with pytest.raises(OSError):
        transfer("bob", "ada")
