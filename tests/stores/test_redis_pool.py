"""Which commands the Redis pool sends again, with connections whose replies the test writes."""

import pytest
from redis import exceptions

from seawall.stores.redis.discovery import moved_to
from seawall.stores.redis.pool import RedisPool
from seawall.stores.redis.url import Address, read_url

MOVED, LOST = exceptions.MovedError("1 b:2"), exceptions.ConnectionError()
TIMEOUT = 60 * 10**9


class ScriptedPool(RedisPool):
    """`connects` are the errors of the next connections, and `replies` those of the requests."""

    def __init__(self, *replies, connects=()):
        super().__init__(read_url("redis://127.0.0.1:1"), None, None)
        self.replies, self.connects, self.sent = list(replies), list(connects), []

    def _acquire(self, deadline):
        if self.connects:
            raise self.connects.pop(0)

    def _round_trip(self, connection, request, count, timeout):
        self.sent.append(request)
        if isinstance(answers := self.replies.pop(0), Exception):
            raise answers
        return answers, [each for each in answers if isinstance(each, Exception)]


@pytest.mark.parametrize(
    "refusal",
    [
        MOVED,
        exceptions.AskError("1 b:2"),
        exceptions.TryAgainError("later"),
        exceptions.NoScriptError("gone"),
        exceptions.ReadOnlyError("replica"),
        exceptions.ResponseError("script failed: READONLY You can't write"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_only_the_command_that_has_not_run_is_sent_again(refusal):
    pool = ScriptedPool([1, refusal, 3], [2])

    assert pool.exchange([b"a", b"b", b"c"], TIMEOUT, False) == [1, 2, 3]
    assert pool.sent == [b"abc", b"b"]


@pytest.mark.parametrize(
    ("replies", "repeatable", "error"),
    [
        ([[MOVED]] * 4, False, exceptions.MovedError),
        ([[exceptions.ResponseError("OOM")]], True, exceptions.ResponseError),
        ([LOST], False, exceptions.ConnectionError),
        ([LOST, LOST], True, exceptions.ConnectionError),
    ],
    ids=["redirected", "refused", "lost", "lost twice"],
)
def test_when_the_pool_gives_up(replies, repeatable, error):
    pool = ScriptedPool(*replies)
    with pytest.raises(error):
        pool.exchange([b"a"], TIMEOUT, repeatable)

    assert pool.replies == []


def test_a_slot_on_its_way_is_waited_for_beyond_the_limit_on_redirects():
    moving = exceptions.TryAgainError("later")
    pool = ScriptedPool(*[[moving]] * 4, [1], connects=[moving, LOST])

    assert pool.exchange([b"a"], TIMEOUT, False) == [1]


@pytest.mark.parametrize(
    ("connects", "timeout"),
    [
        ([LOST, LOST], TIMEOUT),
        ([LOST], 0),
        ([exceptions.AuthenticationError()], TIMEOUT),
        ([exceptions.ResponseError("NOPERM")], TIMEOUT),
    ],
    ids=["twice", "late", "password", "permission"],
)
def test_when_a_connection_is_not_tried_again(connects, timeout):
    with pytest.raises(type(connects[0])):
        ScriptedPool([1], connects=connects).exchange([b"a"], timeout, True)


def test_a_redirect_without_a_host_means_the_same_host():
    asked = Address("a", 1)

    assert moved_to(MOVED, asked) == ("b", 2)
    assert moved_to(exceptions.MovedError("1 :2"), asked) == ("a", 2)
