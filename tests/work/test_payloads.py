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
        (lambda: 10**5000, "too long"),
        (lambda: ["\ud83c\udf0a"], "surrogate"),
        (lambda: {"card": b"4111"}, r"^it\['card'\] is of type bytes"),
    ],
)
def test_rejections(make, message):
    with pytest.raises(InvalidPayload, match=message):
        encode(make(), "it")


def test_any_error_can_be_described_in_bounded_space():
    class Unprintable(Exception):
        def __str__(self):
            raise ValueError

    assert "Unprintable" in describe_error(Unprintable())[0]
    assert max(map(len, describe_error(OSError("x" * 10**6)))) < 20_000
