"""Which arguments a retry counts as used up by an attempt that failed."""

import asyncio
import collections
import dataclasses
import io
import itertools
import os
import sqlite3
import sys
import types
from contextlib import closing, suppress

import pytest

from seawall import Retry, events
from tests.support.calls import record


def attempts(use, *args):
    """How many attempts a call gets that always fails after `use(*args)`."""
    calls = []

    def call(*args):
        calls.append(use(*args))
        raise ConnectionError

    with suppress(ConnectionError):
        Retry("a", wait_duration=0).call(call, *args)
    return len(calls)


class Upload:
    """Like a web framework's uploaded file, whose own methods are async."""

    def __init__(self):
        self.file = io.BytesIO(b"data")

    async def read(self):
        pass

    async def seek(self):
        pass


class Pages:
    def __next__(self):
        raise StopIteration


class AsyncFile(Upload):
    async def tell(self):
        pass


@pytest.mark.parametrize("kind", [Upload, AsyncFile])
def test_a_file_without_a_position_of_its_own_has_that_of_the_file_inside(kind):
    assert attempts(id, kind()) == 3
    assert attempts(lambda upload: upload.file.read(), kind()) == 1


def test_a_stream_with_no_known_position_may_have_been_read():
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as pipe, os.fdopen(writing, "wb"):
        assert attempts(id, pipe) == attempts(id, Pages()) == 1


def test_writing_to_a_log_uses_nothing_up(tmp_path):
    with (tmp_path / "log").open("a") as log, (tmp_path / "report").open("w") as report:
        counts = [attempts(lambda it: it.write("."), it) for it in (sys.stdout, sys.stderr, log)]
        assert (counts, attempts(lambda it: it.write("."), report)) == ([3, 3, 3], 1)


@pytest.mark.parametrize(
    "holder",
    [
        lambda file: [0, file],
        lambda file: collections.deque([0, file]),
        lambda file: {"a": 0, "b": [file]},
        lambda file: types.SimpleNamespace(a=0, b=file),
    ],
)
def test_a_file_is_found_among_other_values(holder):
    file = io.BytesIO(b"data")

    assert attempts(id, holder(file)) == 3
    assert attempts(lambda _: file.read(), holder(file)) == 1


@pytest.mark.parametrize(("items_read", "expected"), [(0, 3), (1, 1), (3, 1)])
def test_an_async_generator_is_unused_until_its_first_item(items_read, expected):
    calls = []

    async def chunks():
        yield 1
        yield 2

    async def send(body):
        calls.append([await anext(body, None) for _ in range(items_read)])
        raise ConnectionError

    with pytest.raises(ConnectionError):
        asyncio.run(Retry("a", wait_duration=0).call_async(send, chunks()))

    assert len(calls) == expected


def test_a_method_of_an_iterator_manages_its_own_position():
    class Paginator(Pages):
        calls = 0

        @Retry("a", wait_duration=0)
        def fetch(self, *files):
            self.calls += 1
            raise ConnectionError([file.read() for file in files])

    alone, with_file = Paginator(), Paginator()
    with pytest.raises(ConnectionError):
        alone.fetch()
    with pytest.raises(ConnectionError):
        with_file.fetch(io.BytesIO(b"data"))

    assert (alone.calls, with_file.calls) == (3, 1)


@dataclasses.dataclass
class Form:
    body: object = dataclasses.field(init=False)


def test_a_file_is_found_in_a_dataclass():
    form = Form()
    form.body = io.BytesIO(b"data")

    assert attempts(id, form) == 3
    assert attempts(lambda form: form.body.read(), form) == 1


def test_an_argument_that_cannot_be_read_hides_no_other():
    assert attempts(lambda *_: None, Form(), io.BytesIO(b"data")) == 3
    assert attempts(lambda _, file: file.read(), Form(), io.BytesIO(b"data")) == 1


def test_a_counter_and_a_cursor_are_not_used_up():
    assert attempts(next, itertools.count()) == attempts(next, itertools.cycle("ab")) == 3
    with closing(sqlite3.connect(":memory:")) as db:
        assert attempts(lambda cursor: next(cursor.execute("SELECT 1")), db.cursor()) == 3


def test_a_file_that_was_partly_read_before_the_call_is_compared_with_that_position():
    file = io.BytesIO(b"data")
    file.read(2)

    assert attempts(id, file) == 3
    assert attempts(lambda file: file.seek(0), file) == 1


async def async_items():
    yield 1


ITERATORS = {
    "list": lambda: iter([1, 2, 3]),
    "dict items": lambda: iter(dict.fromkeys("abc").items()),
    "generator": lambda: (each for each in "abc"),
    "zip": lambda: zip("abc", "abc", strict=True),
}
if sys.version_info < (3, 12):  # From then on, it forgets where it began.
    ITERATORS["range"] = lambda: iter(range(3))


@pytest.mark.parametrize("kind", ITERATORS)
def test_an_iterator_behind_many_values_is_compared_with_its_start(kind):
    assert attempts(id, [*range(40), ITERATORS[kind]()]) == 3
    assert attempts(lambda values: next(values[-1]), [*range(40), ITERATORS[kind]()]) == 1


def test_an_async_generator_behind_many_values_is_unused_until_it_starts():
    assert attempts(id, [*range(40), async_items()]) == 3


def test_only_a_few_values_are_inspected_before_a_call():
    class Rows(list):
        def __iter__(self):
            return (seen.append(row) for row in range(1000))

    seen = []
    Retry("a").call(lambda rows: None, Rows())

    assert 0 < len(seen) < 32


class Numbered:
    """An iterator that counts for itself, and also holds another."""

    __slots__ = ("labels",)

    def __init__(self):
        self.labels = iter("abc")

    def __next__(self):
        return 0


def started(iterator):
    next(iterator)
    return iterator


@pytest.mark.parametrize(
    "make",
    [
        Numbered,
        lambda: itertools.product("abc"),
        lambda: map(str, started(each for each in "abc")),
        lambda: started(iter([1, 2])),
    ],
)
def test_an_iterator_whose_position_cannot_be_told_is_not_used_twice(make):
    assert attempts(next, make()) == 1


def test_an_iterator_is_used_once_any_of_its_sources_is():
    letters = iter("abc")

    assert attempts(lambda _: next(letters), zip(letters, "abc", strict=True)) == 1


def test_an_ordinary_object_is_neither_searched_nor_taken_for_a_file():
    class Player:
        def __init__(self):
            self.file = io.BytesIO(b"data")

        def seek(self):
            pass

    assert attempts(lambda player: player.file.read(), Player()) == 3


def test_a_lambda_may_rewind_its_file_and_may_name_a_pipe():
    def fail(*_):
        raise ConnectionError

    retry, file = Retry("a", wait_duration=0), io.BytesIO(b"data")
    heard = record(retry, events.RetryScheduled)
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as pipe, os.fdopen(writing, "wb"):
        for call in (lambda: fail(file.seek(0), file.read()), lambda: fail(pipe)):
            with suppress(ConnectionError):
                retry.call(call)

    assert len(heard) == 2 + 2
