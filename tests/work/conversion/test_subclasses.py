"""Instances of subclasses of `str`, `int` and `float`, where the annotation has the plain type."""

import enum
import functools
import typing
from typing import Annotated, Any, TypeVar

import pytest
from typing_extensions import TypeAliasType

from seawall import InvalidPayload
from seawall.work.conversion import Converter

BIG = enum.StrEnum("Size", ["BIG"]).BIG
HIGH = enum.IntEnum("Level", ["HIGH"]).HIGH
HALF = type("Ratio", (float,), {})(0.5)

# Python 3.12 writes this as `type Tree = dict[str, Tree] | list[Tree] | str`.
Tree = TypeAliasType("Tree", str)
object.__setattr__(Tree, "__value__", dict[str, Tree] | list[Tree] | str)


@pytest.mark.parametrize(
    ("annotation", "value", "text"),
    [
        (list[float], [HALF, HIGH, None], "[0.5,1,null]"),
        (list[int | str], [BIG, 1], '["big",1]'),
        (Annotated[str, "a note"], BIG, '"big"'),
        (TypeVar("Name", bound=str), BIG, '"big"'),
        (Tree, {BIG: [BIG]}, '{"big":["big"]}'),
    ],
    ids=range(5),
)
def test_it_is_stored_as_the_annotated_type(annotation, value, text):
    assert Converter(annotation).encode(value, "it") == text


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (str, HIGH),
        (int, HALF),
        (Annotated[int, str], BIG),
        (dict[str, int], [BIG]),
        (typing.Dict, {"a": BIG}),  # noqa: UP006
        (list[Any], [HIGH]),
    ],
    ids=range(6),
)
def test_it_is_refused_where_the_annotation_does_not_have_its_type(annotation, value):
    with pytest.raises(InvalidPayload):
        Converter(annotation).encode(value, "it")


@pytest.mark.parametrize("wrap", [lambda it: [it], lambda it: {BIG: it}], ids=["list", "dict"])
def test_it_may_be_nested_as_deep_as_any_value(wrap):
    deepest = functools.reduce(lambda inner, _: wrap(inner), range(64), BIG)

    assert '"big"' in Converter(Tree).encode(deepest, "it")


@pytest.mark.parametrize("kind", [list, dict])
def test_a_value_that_holds_itself_in_many_places_is_refused_at_once(kind):
    value = kind()
    value.extend([value] * 2) if kind is list else value.update(left=value, right=value)

    with pytest.raises(InvalidPayload, match="holds itself"):
        Converter(Tree).encode(value, "it")
