"""Which values a `Converter` stores, how, and which it refuses."""

import enum
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    Protocol,
    Required,
    TypedDict,
    TypeVar,
)
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import (
    BaseModel,
    Field,
    Json,
    PlainSerializer,
    PlainValidator,
    RootModel,
    SecretStr,
    computed_field,
    field_validator,
)
from typing_extensions import TypeAliasType

from seawall import InvalidPayload, StoredValueMismatch
from seawall.work.conversion import Converter

T = TypeVar("T")
ID = UUID(int=7)
SECRET = "hunter2zz"


class Colour(enum.Enum):
    RED = "red"


class Size(enum.StrEnum):
    BIG = "big"


class Line(TypedDict):
    price: Decimal
    note: NotRequired[str]


class Tree(TypedDict, Generic[T]):
    value: T
    children: "list[Tree[T]]"


class Patch(TypedDict, total=False):
    price: Decimal
    id: "Required[UUID]"


@dataclass
class Box(Generic[T]):
    line: Line
    label: T
    instance: UUID = field(init=False, compare=False, default_factory=uuid4)


class Query(BaseModel, extra="allow"):
    filter: Json[list[int]]


def stored_as(annotation, write, read):
    """An annotation with a serializer of its own."""
    check = PlainValidator(lambda it: it if isinstance(it, annotation) else read(it))
    return Annotated[annotation, check, PlainSerializer(write)]


class Point(NamedTuple):
    x: int
    day: date


@dataclass
class Order:
    id: UUID
    lines: list[Line] = field(default_factory=list)
    scan: bytes = b""
    count: int = field(init=False)

    def __post_init__(self):
        self.count = len(self.lines)


@dataclass
class RushOrder(Order):
    hours: int = 1


class Refund(Order):
    pass


class Customer(BaseModel):
    full_name: str = Field(alias="fullName")
    id: UUID = Field(default_factory=uuid4)
    tags: set[str] = set()
    phone: str | None = None
    email: str | None = None

    @computed_field
    def initial(self) -> str:
        return self.full_name[0]


class Login(BaseModel):
    password: SecretStr


class Card(BaseModel):
    kind: Literal["card"]
    number: str

    @field_validator("number")
    @classmethod
    def check(cls, number):
        raise (ValueError if number == SECRET else TypeError)(f"bad number {number}")


class Cash(BaseModel):
    kind: Literal["cash"]


class Loose(BaseModel):
    anything: Any = None
    hidden: int = Field(0, exclude=True)
    raw: bytes = b""


class Readable(Protocol):
    def read(self): ...


class Opaque:
    pass


def round_trip(annotation, value):
    converter = Converter(annotation)
    return converter.load(converter.dump(value, "it"), "it")


@pytest.mark.parametrize(
    ("annotation", "value", "stored"),
    [
        (UUID, ID, str(ID)),
        (Decimal, Decimal("1.10"), "1.10"),
        (date, date(2030, 1, 2), "2030-01-02"),
        (time, time(3, 4), "03:04:00"),
        (datetime, datetime(2030, 1, 2), "2030-01-02T00:00:00"),
        (timedelta, timedelta(days=-1, microseconds=1), "-PT23H59M59.999999S"),
        (Colour, Colour.RED, "red"),
        (Literal[Size.BIG], Size.BIG, "big"),
        (list[bytes | str | None], ["abcd", None], ["abcd", None]),
        (Line | str, {"price": Decimal(1)}, {"price": "1"}),
        (Decimal | int, 1, 1),
        (date | datetime, datetime(2030, 1, 2, 3), "2030-01-02T03:00:00"),
        (bytes, b"\xff\x00", "_wA="),
        (Path, Path("a/b"), "a/b"),
        (tuple[int, UUID], (1, ID), [1, str(ID)]),
        (tuple, (1, "a"), [1, "a"]),
        (set[str], set("dcbae"), list("abcde")),
        (frozenset[int], frozenset({2, 1}), [1, 2]),
        (dict[int, Decimal], {1: Decimal(2)}, {"1": "2"}),
        (dict[UUID, int], {ID: 1}, {str(ID): 1}),
        (UUID | None, None, None),
        (Path | str, "a", "a"),
        (UUID | str, str(ID), str(ID)),
        (NewType("OrderId", UUID), ID, str(ID)),
        (Iterable[UUID], [ID], [str(ID)]),
        (Point, Point(1, date(2030, 1, 2)), [1, "2030-01-02"]),
        (Line, {"price": Decimal(1), "extra": 2}, {"price": "1", "extra": 2}),
        (
            Tree[UUID],
            {"value": ID, "children": [{"value": ID, "children": []}]},
            {"value": str(ID), "children": [{"value": str(ID), "children": []}]},
        ),
        (
            Order,
            Order(ID, [{"price": Decimal(1)}], b"\xff"),
            {"id": str(ID), "lines": [{"price": "1"}], "scan": "_w=="},
        ),
        (
            Customer,
            Customer(fullName="Ada", id=ID, tags=set("cab")),
            {"full_name": "Ada", "id": str(ID), "tags": ["a", "b", "c"]},
        ),
        (RootModel[set[int]], RootModel[set[int]]({8, 1}), [1, 8]),
        (Patch, {"id": ID}, {"id": str(ID)}),
        (TypeAliasType("Lines", list[Line]), [{"price": Decimal(1)}], [{"price": "1"}]),
        (Box[int], Box({"price": Decimal(1)}, 2), {"line": {"price": "1"}, "label": 2}),
        (Query, Query(filter="[1]", page=2), {"filter": "[1]", "page": 2}),
        (stored_as(tuple, lambda it: [0, *it], lambda it: tuple(it[1:])), (1,), [0, 1]),
        (stored_as(set, lambda it: [0, *it], lambda it: set(it) - {0}), {1}, [0, 1]),
        (stored_as(set, lambda it: dict.fromkeys(it, 1), set), {"a"}, {"a": 1}),
        (Sequence[Iterable[UUID]], [[ID]], [[str(ID)]]),
        (Annotated[list[UUID], "a note"], [ID], [str(ID)]),
    ],
)
def test_a_value_is_plain_json_in_the_store_and_comes_back(annotation, value, stored):
    converter = Converter(annotation)

    assert converter.dump(value, "it") == stored
    loaded = converter.load(stored, "it")
    assert (loaded, type(loaded)) == (value, type(value))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.tuples(
        st.decimals(allow_nan=False, allow_infinity=False),
        st.datetimes(timezones=st.sampled_from([None, UTC])),
        st.binary(),
        st.floats(allow_nan=False, allow_infinity=False),
        st.integers(),
        st.text(),
    )
)
def test_any_scalar_comes_back_exactly(values):
    assert round_trip(tuple[Decimal, datetime, bytes, float, int, str], values) == values


@pytest.mark.parametrize("fold", [0, 1])
def test_a_local_time_that_occurs_twice_keeps_its_instant(fold):
    value = datetime(2030, 10, 27, 2, 30, fold=fold, tzinfo=ZoneInfo("Europe/Berlin"))

    assert round_trip(datetime, value).timestamp() == value.timestamp()


def test_what_pydantic_can_convert_is_accepted():
    assert round_trip(UUID, str(ID)) == ID
    assert round_trip(bytes, "abcd") == b"abcd"
    assert round_trip(Sequence[UUID], (ID,)) == [ID]
    assert round_trip(Customer, {"fullName": "Ada"}).full_name == "Ada"


@dataclass
class Payment:
    order: UUID
    total: Decimal = Decimal(0)
    note: str = ""
    rate: float = 0.0
    shares: dict[UUID, Decimal] = field(default_factory=dict)
    parts: list[Order] = field(default_factory=list)


@dataclass
class Payer:
    id: UUID


@dataclass
class Pair:
    id: UUID
    first: list[int] | Payer
    second: Any = None


class Invoice(BaseModel):
    total: Decimal = Field(alias="Total")
    payment: Payer | None = None


class Level(enum.IntEnum):
    HIGH = 3


@pytest.mark.parametrize(
    ("annotation", "value", "loaded"),
    [
        (Payment, Payment(ID.hex, "1.0"), Payment(ID, Decimal("1.0"))),
        (Payment, Payment(ID, 19.9, rate=0.1 + 0.2), Payment(ID, Decimal("19.9"), rate=0.1 + 0.2)),
        (Payment, Payment(ID, shares={str(ID): "1"}), Payment(ID, shares={ID: Decimal(1)})),
        (Payment, Payment(ID, parts=[{"id": str(ID)}]), Payment(ID, parts=[Order(ID)])),
        (Payment, Payment(str(ID), note=Size.BIG), Payment(ID, note="big")),
        (list[Order], [Order(str(ID), scan="abcd")], [Order(ID, scan=b"abcd")]),
        (
            Invoice,
            Invoice(Total=1, payment=Payer(str(ID))),
            Invoice(Total=1, payment=Payer(ID)),
        ),
        (
            tuple[Payer, RootModel[list[UUID]]],
            (Payer(ID.hex), RootModel[list[UUID]]([ID])),
            (Payer(ID), RootModel[list[UUID]]([ID])),
        ),
        (Pair, Pair(ID.hex, [1], [2]), Pair(ID, [1], [2])),
        (Pair, Pair(ID, {"id": ID}), Pair(ID, Payer(ID))),
        (
            tuple[float, Decimal, Decimal],
            (1 / 3, str(1 / 3), Decimal(str(1 / 3))),
            (1 / 3, Decimal(str(1 / 3)), Decimal(str(1 / 3))),
        ),
        (str, Size.BIG, "big"),
        (int | None, Level.HIGH, 3),
        (Literal["big"], Size.BIG, "big"),
        (dict[str, list[NewType("N", int)]], {Size.BIG: [Level.HIGH, True]}, {"big": [3, True]}),
    ],
)
def test_a_value_gets_its_annotated_type_wherever_it_stands(annotation, value, loaded):
    assert repr(round_trip(annotation, value)) == repr(loaded)


def test_a_computed_float_is_a_decimal_as_a_result_and_when_it_is_stored_already():
    def total() -> Decimal: ...

    assert Converter.of_result(total).dump(0.1 + 0.2, "it") == "0.30000000000000004"
    assert Converter(Decimal).load(0.1 + 0.2, "it") == Decimal("0.30000000000000004")


@pytest.mark.parametrize(
    ("annotation", "first", "second", "where"),
    [
        (Line, {"price": "20"}, {"price": "20.00"}, None),
        (list[datetime], ["2030-01-02T03:00:00Z"], ["2030-01-02T04:00:00+01:00"], None),
        (Order, {"id": str(ID)}, {"id": str(ID), "lines": []}, None),
        (
            list[Line],
            [{"price": "1"}, {"price": "2"}],
            [{"price": "1.0"}, {"price": "3"}],
            " at [1]['price']",
        ),
        (Invoice, {"total": "1"}, {"total": "1", "payment": None}, " at ['payment']"),
        (Line, {"cost": "1"}, {"price": "1"}, " at ['cost']"),
        (Any, {"price": "20"}, {"price": "20.00"}, " at ['price']"),
        (Any, [1, [2]], [1, [True]], " at [1][0]"),
        (Any, {"a": [1]}, {"a": 1}, " at ['a']"),
        (dict[UUID, Decimal], {str(ID): "1"}, {str(ID): "2"}, " at [0]"),
        (Any, 1, True, ""),
        (Any, [], {}, ""),
    ],
)
def test_stored_values_are_compared_as_they_load(annotation, first, second, where):
    assert Converter(annotation).compare(first, second) == where


def test_a_field_is_stored_under_its_name_and_never_under_an_alias():
    class Swapped(BaseModel):
        a: int = Field(alias="b")
        b: int = Field(alias="a")

    loaded = round_trip(Swapped, Swapped(b=1, a=2))

    assert (loaded.a, loaded.b) == (1, 2)
    rebuilt = round_trip(tuple[Payer, Swapped], (Payer(ID.hex), loaded))
    assert rebuilt == (Payer(ID), loaded)


def test_a_value_that_pydantic_would_warn_about_is_not_quoted_in_a_warning(recwarn):
    customer = Customer(fullName="Ada")
    customer.phone = [SECRET]

    with pytest.raises(InvalidPayload):
        round_trip(Customer, customer)
    assert not recwarn


def test_a_model_keeps_generated_defaults_and_what_was_left_out():
    customer = Customer(fullName="Ada", phone=None)
    loaded = round_trip(Customer, customer)

    assert loaded.id == customer.id
    assert {"phone", "email"} & loaded.model_fields_set == {"phone"}


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (UUID, SECRET, "it does not fit its annotation: input should be a valid UUID"),
        (Decimal, SECRET, "valid decimal"),
        (Decimal, Decimal("NaN"), "finite"),
        (datetime, SECRET, "valid datetime"),
        (date, datetime(2030, 1, 2, 3), "zero time"),
        (Colour, SECRET, "should be 'red'"),
        (dict[UUID, int], {SECRET: 1}, "a key is wrong"),
        (list[Line], [{"note": SECRET}], r"at \[0\]\['price'\], field required"),
        (list[UUID], [SECRET] * 9, "and 6 more"),
        (Annotated[int, Field(gt=0)], 0, "greater than 0"),
        (Card, {"kind": "card", "number": SECRET}, r"\['number'\], a validator rejected it"),
        (Card, {"kind": "card", "number": SECRET * 2}, "raised TypeError"),
        (Annotated[Card | Cash, Field(discriminator="kind")], {"kind": SECRET}, "one of 'card'"),
        (Login, Login(password=SECRET), r"it\['password'\] is a secret"),
        (Order, RushOrder(ID), "RushOrder, but would come back from JSON as Order"),
        (Order, Refund(ID), "Refund, but would come back from JSON as Order"),
        (Payment, Payment(str(ID), parts=[Refund(ID)]), r"\['parts'\]\[0\] is of type Refund"),
        (
            Payment,
            Payment(str(ID), rate=Decimal("0.1")),
            r"\['rate'\] .* Pass a value of type float",
        ),
        (Payment, Payment(ID, note=ID), r"\['note'\] .* Pass a value of type str"),
        (Payment, Payment(ID, 0.1 + 0.2), r"it\['total'\] is a float with more than 15 digits"),
        (Invoice, {"Total": 0.1 + 0.2}, r"it\['Total'\] is a float with more"),
        (dict[UUID, Decimal], {ID: 1 / 3}, r"it\[0\] is a float with more"),
        (Payment, Payment(ID, shares={ID: 1, ID.hex: 2}), r"it\['shares'\] would come back"),
        (Decimal, 1 / 3, "it is a float with more"),
        (set[Decimal], {1e-7 / 3}, "is a float with more"),
        (list[Any], [Size.BIG], "Use its .value. Or declare its type"),
        (int, Size.BIG, "Use its .value"),
        (Patch, {}, r"at \['id'\], field required"),
        (Query, Query(filter="[]", id=ID), r"it\['id'\] is of type UUID"),
        (stored_as(tuple, len, str), (1,), "tuple, but would come back from JSON as str"),
        (
            stored_as(datetime, lambda it: f"{it:%F %R}+01", datetime.fromisoformat),
            datetime(2030, 1, 2, tzinfo=UTC),
            "with another value",
        ),
        (Loose, Loose(anything=datetime(2030, 1, 2)), "datetime, but would come back"),
        (Order, Order(SECRET), r"at \['id'\], input should be a valid UUID"),
        (Order, {"id": ID, "typo": SECRET}, r"\['typo'\], unexpected"),
        (Loose, Loose(anything=ID), r"it\['anything'\] is of type UUID"),
        (Loose, Loose(anything=Opaque()), "cannot be written as JSON"),
        (Loose, Loose(hidden=1), r"it\['hidden'\] would come back from JSON with another value"),
        (Loose, Loose(raw=b"\xff"), "ser_json_bytes"),
        (UUID | str, ID, "UUID, but would come back from JSON as str"),
        (tuple[float], (float("inf"),), "which JSON does not have"),
        (bytes, bytes(2**20), "over the limit"),
        (Any, ID, "is of type UUID"),
        (Opaque, Opaque(), "Its annotation is not used: .*Opaque"),
        ("Absent", ID, "Its annotation is not used: NameError: name 'Absent'"),
    ],
    ids=lambda each: each[:30] if isinstance(each, str) else "",
)
def test_a_value_that_would_not_come_back_is_refused_and_not_quoted(annotation, value, message):
    with pytest.raises(InvalidPayload, match=message) as caught:
        Converter(annotation).dump(value, "it")

    assert SECRET not in "".join(traceback.format_exception(caught.value))
    assert "`h`" not in str(caught.value)


@pytest.mark.parametrize(
    "annotation",
    [
        int,
        None,
        object,
        list[int] | None,
        dict[str, Any],
        Mapping[str, Sequence[float]],
        Literal["a", 1],
        Annotated[str, "a note"],
        NewType("Sku", str),
        T,
        Readable,
        Callable[[], int],
        Opaque,
        "Absent",
        "not an expression",
    ],
    ids=str,
)
def test_a_plain_or_unusable_annotation_checks_nothing(annotation):
    assert round_trip(annotation, {"any": ["json"]}) == {"any": ["json"]}


def test_a_stored_value_that_does_not_fit_says_why():
    with pytest.raises(StoredValueMismatch, match=r"at \['gone'\], unexpected") as caught:
        Converter(Order).load({"id": SECRET, "gone": SECRET}, "it")

    assert SECRET not in str(caught.value)
    assert caught.value.__context__ is None


def test_the_users_classes_are_left_as_they_were():
    before = dict(vars(Line))
    round_trip(Order, Order(ID))

    assert dict(vars(Line)) == before


@dataclass
class Tally:
    seen: Any = field(default=None, compare=False)
    total: int = field(init=False, default=0)


def changed(value, **fields):
    vars(value).update(fields)
    return value


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (Tally, Tally(seen=ID), r"it\['seen'\] is of type UUID"),
        (Tally, changed(Tally(), total=1), r"it\['total'\] would come back"),
        (dict[UUID, Any], {ID: ID}, r"it\[0\] is of type UUID"),
        (
            stored_as(datetime, lambda it: f"{it:%F}", datetime.fromisoformat),
            datetime(2030, 1, 2, 3),
            "with another value",
        ),
        (stored_as(str, len, datetime.fromordinal), SECRET, "str, but would come back"),
        (stored_as(str, len, lambda it: [it]), SECRET, "str, but would come back"),
    ],
    ids=range(6),
)
def test_a_part_that_equality_or_a_serializer_hides_is_not_lost(annotation, value, message):
    with pytest.raises(InvalidPayload, match=message):
        Converter(annotation).dump(value, "it")


def test_a_field_is_left_out_only_if_it_is_none_by_default_and_was_not_set():
    class Profile(BaseModel):
        phone: str | None = None
        note: str | None = Field(default_factory=lambda: None)
        email: str | None = None

    stored = Converter(Profile).dump(changed(Profile(), phone="1"), "it")

    assert stored == {"phone": "1", "note": None}


def test_a_typed_dict_with_a_pydantic_hook_of_its_own_keeps_it():
    class Total(TypedDict):
        amount: Decimal

    Total.__get_pydantic_core_schema__ = hook = lambda source, handler: handler(dict[str, int])

    assert round_trip(Total, {"amount": "1"}) == {"amount": 1}
    assert Total.__get_pydantic_core_schema__ is hook
