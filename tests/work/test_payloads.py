import enum
import json
from collections import OrderedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seawall.work.payloads import InvalidPayload, decode, describe_error, encode


class Colour(enum.StrEnum):
    RED = "red"


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters())
anything = st.recursive(
    leaves | st.binary() | st.just(Colour.RED),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner)
        | st.dictionaries(leaves, inner)
        | st.dictionaries(st.text(), inner)
        | st.builds(OrderedDict)
    ),
    max_leaves=5,
)


@given(anything)
def test_a_value_comes_back_the_same_or_is_rejected(value):
    try:
        text = encode(value, "it")
    except InvalidPayload:
        return

    assert repr(decode(text.encode().decode())) == repr(value)
    assert text == json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _itself():
    loop = []
    loop.append(loop)
    return loop


def nested(depth):
    return [nested(depth - 1)] if depth else None


def _doubling():
    value = [0]
    for _ in range(60):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (_itself, "holds itself"),
        (_doubling, "1 MiB"),
        (lambda: "é" * 600_000, "1 MiB"),
        (lambda: nested(65), r"^it(\[0\]){8} is nested more than 64 deep"),
        # The check stops at the limit, and does not reach the bytes.
        (lambda: ["x" * 2**20, b""], "1 MiB"),
        (lambda: {"x" * 2**20: None, "y": b""}, "1 MiB"),
        (lambda: ["x" * (2**20 - 2), 0, 0, b""], "1 MiB"),
        (lambda: ["x" * (2**20 - 2), 0, b""], "of type bytes"),
        (lambda: 10**5000, "too long"),
        (lambda: ["\ud83c\udf0a"], "surrogate"),
        (lambda: {"card": b"4111"}, r"^it\['card'\] is of type bytes"),
    ],
)
def test_rejections(make, message):
    with pytest.raises(InvalidPayload, match=message):
        encode(make(), "it")


def test_the_largest_and_the_deepest_value_are_taken_and_keys_keep_their_order():
    for value in ("x" * (2**20 - 2), nested(64), {"b": 1, "a": 2}):
        assert repr(decode(encode(value, "it"))) == repr(value)
    with pytest.raises(InvalidPayload, match="1 MiB"):
        encode("x" * (2**20 - 1), "it")


def test_any_error_can_be_described_in_bounded_space():
    class Unprintable(Exception):
        def __str__(self):
            raise ValueError

    assert "Unprintable" in describe_error(Unprintable())[0]
    texts = describe_error(OSError("x" * 10**6))
    assert [len(each.replace("\n[...]\n", "")) for each in texts] == [2000, 16_000]
