"""How annotations are found and resolved, and that this is done only once."""

import functools
import gc
import inspect
import typing
import weakref
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest

from seawall import InvalidPayload
from seawall.work.conversion import ArgumentConverter, Converter

DAY = "0001-01-01"


def result_of(fn, stored=DAY):
    return Converter.of_result(fn).load(stored, "x")


class Due:
    def __call__(self) -> "date": ...


def test_a_callable_object_uses_the_names_of_its_classs_module():
    assert result_of(Due()) == result_of(functools.partial(Due())) == date.min


def test_a_generated_function_uses_its_own_globals():
    names = {"Day": date}
    exec("def due() -> 'Day': ...", names)

    assert result_of(names["due"]) == date.min


def test_a_function_with_no_signature_returns_plain_json():
    assert result_of(dict) == DAY


def test_a_name_is_looked_up_in_the_functions_around_the_declaration_innermost_first():
    Days, Day = list[date], Decimal  # noqa: F841

    def declare():
        Day = date

        def due() -> "tuple[Day, Days]": ...

        return convert(due)

    def convert(fn):
        Day = Days = int  # noqa: F841
        return Converter.of_result(fn)

    assert declare().load([DAY, [DAY]], "x") == (date.min, [date.min])


def test_a_local_class_may_refer_to_another_by_name():
    @dataclass
    class Line:
        day: date

    @dataclass
    class Cart:
        line: "Line"

    def fill() -> Cart: ...

    assert result_of(fill, {"line": {"day": DAY}}) == Cart(Line(date.min))


def test_a_declaration_does_not_keep_the_values_around_it_alive():
    def declare(request):
        return Converter.of_result(lambda: None), weakref.ref(request)

    _converter, request = declare(Due())
    gc.collect(0)

    assert request() is None


def test_the_type_of_an_item_is_given_or_else_taken_from_the_list():
    def days(ctx) -> list[date]: ...

    assert Converter.of_items(days).load(DAY, "x") == date.min
    assert Converter.of_items(days, "Decimal").load("1.10", "x") == Decimal("1.10")


@pytest.mark.parametrize("annotation", [date, int])
def test_an_annotation_is_resolved_once(annotation, monkeypatch):
    converter = Converter(annotation)
    converter.dump(DAY, "x")
    monkeypatch.delattr(typing, "get_type_hints")

    for _ in range(2):
        assert converter.is_plain is (annotation is int)
        assert converter.dump(converter.load(DAY, "x"), "x") == DAY
        assert converter.compare(DAY, DAY) is None
    with pytest.raises(InvalidPayload) as raised:
        converter.dump(object(), "x")
    assert "is not used" not in str(raised.value)


def test_calls_of_one_shape_are_compared_with_the_signature_once(monkeypatch):
    arguments = ArgumentConverter(lambda a, *, b: None, "task")
    arguments.encode((1,), {"b": 2})
    monkeypatch.delattr(inspect.Signature, "bind")

    assert arguments.decode(arguments.encode((3,), {"b": 4})) == ([3], {"b": 4})


def test_only_a_parameter_whose_default_is_none_takes_none():
    def remind(first: date, second: date = None): ...  # noqa: RUF013

    arguments = ArgumentConverter(remind, "task")

    assert arguments.encode((date.min, None), {}) == f'[["{DAY}",null],{{}}]'
    with pytest.raises(InvalidPayload, match="the argument first does not fit"):
        arguments.encode((None,), {})


def test_a_keyword_may_have_the_name_of_a_positional_only_parameter():
    def pay(due: date, /, **amounts: Decimal): ...

    decoded = ArgumentConverter(pay, "task").decode(f'[["{DAY}"],{{"due":"1"}}]')

    assert decoded == ([date.min], {"due": Decimal(1)})
