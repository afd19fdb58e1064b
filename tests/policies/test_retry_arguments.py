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

from seawall import Retry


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


def test_a_file_without_a_position_of_its_own_has_that_of_the_file_inside():
    assert attempts(id, Upload()) == 3
    assert attempts(lambda upload: upload.file.read(), Upload()) == 1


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
