"""Which annotations convert a value, and how a value that does not fit is described."""

import dataclasses
import functools
import typing
from collections import abc
from datetime import date
from typing import Annotated, Literal, NewType, TypeVar

import pydantic
import pytest
from pydantic_core import PydanticCustomError
from typing_extensions import TypeAliasType

from seawall import InvalidPayload
from seawall.work import payloads
from seawall.work.conversion import ArgumentConverter, Converter
from seawall.work.conversion.annotations import is_plain, item_of

Tree = TypeAliasType("Tree", "dict[str, Tree]")


class Sized(typing.Protocol):
    pass


class Rounded:
    def __get_pydantic_core_schema__(self, source, handler): ...


T = TypeVar("T")
Many = TypeAliasType("Many", list[T], type_params=(T,))


@pytest.mark.parametrize(
    ("plain", "typed"),
    [
        (Literal["a", 1], Literal["a", b"b"]),
        (Annotated[int, "a note"], Annotated[int, "a note", pydantic.Field(gt=0)]),
        (Annotated[str, 1], Annotated[date, 1]),
        (NewType("Name", str), NewType("Day", date)),
        (TypeVar("Anything"), TypeVar("Day", bound=date)),
        (TypeAliasType("Names", list[str]), TypeAliasType("Days", list[date])),
        (dict[str, int], dict[int, str]),
        (dict, dict[str, date]),
        (list[int] | None, list[int | date]),
        (abc.Hashable, abc.Set),
        (Sized, tuple),
        (typing.Never, bytes),
        (Tree, set),
        (Many[int], Many[date]),
        (Annotated[float, Sized], Annotated[float, Rounded()]),
        (typing.ForwardRef("Day"), date),
    ],
)
def test_only_what_json_lacks_needs_a_conversion(plain, typed):
    assert (is_plain(plain), is_plain(typed)) == (True, False)


@pytest.mark.parametrize(
    ("collection", "item"),
    [(list[date], date), (tuple[date, ...], date), (abc.Iterator[date], date)]
    + [(each, typing.Any) for each in (tuple[date, int], list, date | None, type[date])]
    + [(typing.List, typing.Any)],  # noqa: UP006
)
def test_the_items_of_a_fan_out_have_the_type_of_the_collections(collection, item):
    assert item_of(collection) is item


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


def reject(value):
    raise ValueError(value)


def reject_with_a_code(value):
    raise PydanticCustomError("too_odd", "{value} is odd", {"value": value})


@dataclasses.dataclass
class Order:
    note: object


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (date, [], "x does not fit its annotation: input should be a valid date"),
        (list[date], [date.min, []], ": at [1], input should be a valid date"),
        (list[date], [[]] * 3, "; at [2], input should be a valid date"),
        (list[date], [[]] * 5, "; at [2], input should be a valid date; and 2 more"),
        (
            list[dict[int, int]],
            [{(): 1}],
            ": at [0], a key is wrong, input should be a valid integer",
        ),
        (
            Annotated[int, pydantic.AfterValidator(reject)],
            1,
            ": a validator rejected it (value_error)",
        ),
        (
            Annotated[int, pydantic.AfterValidator(reject_with_a_code)],
            1,
            ": a validator rejected it (too_odd)",
        ),
        (
            functools.reduce(lambda inner, _: list[inner], range(9), date),
            functools.reduce(lambda inner, _: [inner], range(9), {}),
            f": at {'[0]' * 8}, input should be a valid date",
        ),
        (
            Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
            {"kind": "secret"},
            ": 'kind' should be one of 'cat', 'dog'",
        ),
        (
            Order,
            Order(print),
            "x cannot be written as JSON: converting it raised PydanticSerializationError",
        ),
        (
            list[Order],
            [Order(1), Order({"day": date.min})],
            "x[1]['note']['day'] is of type date, but would come back from JSON as str. "
            "Pass a value of type str, "
            "or annotate it with its own type",
        ),
        (Order, Order({1: 2}), "x['note'] would come back from JSON with another value"),
        (object, {"a": [0, float("nan")]}, "x['a'][1] is nan, which JSON does not have"),
        (object, [{1: 2}], "x[0] has a key of type int; JSON keys are str"),
        (object, [["x" * 2**20]], "x is over the limit of 1 MiB of JSON"),
        ("Missing", date.min, "is not used: NameError: name 'Missing' is not defined"),
    ],
    ids=range(16),
)
def test_a_value_that_does_not_fit_is_described_by_its_place(annotation, value, message):
    with pytest.raises(InvalidPayload) as raised:
        Converter(annotation).encode(value, "x")

    assert str(raised.value).endswith(message)


def test_a_payload_may_reach_its_limits():
    nested = functools.reduce(lambda inner, _: [inner], range(64), 0)

    assert len(payloads.encode("x" * (2**20 - 2), "x")) == 2**20
    assert payloads.decode(payloads.encode(nested, "x")) == nested
    for value in ("x" * (2**20 - 1), "é" * 2**19, [nested]):
        with pytest.raises(InvalidPayload):
            payloads.encode(value, "x")


def test_equal_sets_are_stored_as_equal_text():
    converter = Converter(dict[str, list[frozenset[frozenset[int]]]])
    sets = frozenset({frozenset({8, 1}), frozenset({16, 0})})

    assert converter.encode({"a": [sets]}, "x") == '{"a":[[[0,16],[1,8]]]}'


def test_annotations_are_found_through_partials_and_wrappers():
    def due(prefix, day: "date", *others: "date", **named: "date") -> "date":
        pass

    function = functools.partial(functools.wraps(due)(lambda *args, **kwargs: None), "prefix")
    arguments = ArgumentConverter(function, "task")

    assert Converter.of_result(function).load("0001-01-01", "x") == date.min
    with pytest.raises(InvalidPayload, match=r"task: the argument others\[1\] "):
        arguments.encode((date.min, date.min, []), {})
    with pytest.raises(InvalidPayload, match=r"task: the argument named\['end'\] "):
        arguments.encode((), {"day": date.min, "end": []})
