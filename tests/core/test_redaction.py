import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seawall.core.redaction import MAX_TEXT_LENGTH, clean, clean_text, error_text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("redis://:hunter2@cache:6379/0 is down", "redis://***@cache:6379/0 is down"),
        ("postgresql://app:hu@nt/er2@db/orders", "postgresql://***@db/orders"),
        ("https://hunter2@git.test/x", "https://***@git.test/x"),
        ("host=db password=hunter2 port=1", "host=db password=*** port=1"),
        ("password='hunter 2' port=1", "password=*** port=1"),
        ("Server=db;PWD=hunter2;", "Server=db;PWD=***;"),
        ("GET /q?api_key=hunter2&page=2", "GET /q?api_key=***&page=2"),
        ("GET /q?key=hunter2", "GET /q?key=***"),
        ('{"access_token": "hunter2", "a": 1}', '{"access_token": ***, "a": 1}'),
        ("SECRET_KEY=hunter2 private-key=hunter2", "SECRET_KEY=*** private-key=***"),
        ("host=db password = hunter2", "host=db password = ***"),
        ("sent X-Api-Key: hunter2", "sent X-Api-Key: ***"),
        ("{'Authorization': 'hunter2'}", "{'Authorization': ***}"),
        ("sent Bearer hunter2.x-y", "sent Bearer ***"),
        ("{'Authorization': 'Basic aHVudGVyMg=='}", "{'Authorization': ***}"),
        ("Authorization: Basic aHVudGVyMg== was sent", "Authorization: Basic *** was sent"),
    ],
)
def test_credentials_are_hidden(text, shown):
    assert clean_text(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "password authentication failed for user app",
        "https://api.test/users/a@b.test",
        "http://db:5432 refused, tell ops@b.test",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert clean_text(text) == text


def test_whatever_is_under_a_secrets_key_is_hidden():
    details = {"secretKey": "a", "credentials": ["ada", "b"], "db": {"password": {"new": "c"}}}

    assert clean({**details, "pass": "d", "auth": "e", "bypass": "on", "tokens": 7}) == {
        "secretKey": "***",
        "credentials": "***",
        "db": {"password": "***"},
        "pass": "***",
        "auth": "***",
        "bypass": "on",
        "tokens": 7,
    }


def test_a_secret_across_the_cut_is_hidden():
    shown = clean_text("x" * (MAX_TEXT_LENGTH - 14) + " db://a:hunter2@db " + "y" * 10**6)

    assert "hun" not in shown and len(shown) == MAX_TEXT_LENGTH + 1


def test_an_error_that_cannot_be_printed():
    class Odd(Exception):
        def __str__(self):
            raise ValueError

    assert error_text(Odd()).endswith(".Odd")


def test_a_value_that_contains_itself():
    loop = []
    loop.append(loop)

    assert json.dumps(clean(loop)).count("[") == 8


LEAVES = st.none() | st.floats() | st.integers() | st.binary() | st.text(st.characters())


@given(
    st.recursive(
        LEAVES, lambda inner: st.lists(inner) | st.dictionaries(LEAVES, inner), max_leaves=8
    )
)
def test_anything_becomes_json(value):
    shown = clean(value)

    assert json.loads(json.dumps(shown, allow_nan=False, ensure_ascii=False).encode()) == shown
