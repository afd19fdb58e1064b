"""The mutation tool, on a small project whose survivors are known."""

import pytest

from mutants.__main__ import judge
from mutants.operators import mutants_of, sample
from mutants.runner import Project

SHOP = b"""
import os
LIMIT = 10
DOUBLE = LIMIT * 2

def is_large(amount):
    return amount > DOUBLE

def refund(amount):
    return -amount

def fee(amount):
    if amount < 0:
        os._exit(1)
    return amount + 1
"""
TESTS = """
import shop

def test_large():
    assert shop.is_large(21) and not shop.is_large(5)

def test_fee():
    shop.fee(5)

def test_always_fails():
    assert shop.fee(5) is None
"""


def changes(path, source):
    return {
        mutant.applied_to(source.encode()).decode() for mutant in mutants_of(path, source.encode())
    }


@pytest.mark.parametrize(
    ("path", "source", "expected"),
    [
        ("a.py", "é = a < b", {"é = (a <= b)"}),
        ("a.py", "x = a and b", {"x = (a or b)", "x = (a)", "x = (b)"}),
        ("a.py", "a.b += c", {"a.b -= c", "pass"}),
        ("a.py", "x: Literal[1] = 'a + b'", set()),
        ("a.py", "x = 'WHERE a = b'", {"x = 'WHERE a <> b'"}),
        ("a.lua", "  a = min(b, c) -- 1 + 1", {"  a = max(b, c) -- 1 + 1"}),
        ("a.lua", "  reset()", {"  "}),
        ("a.sql", "  a := 1;", {"  a := 2;", "  NULL;"}),
    ],
)
def test_operators(path, source, expected):
    assert changes(path, source) == expected


def test_a_seed_gives_one_sample_of_different_lines(tmp_path):
    (tmp_path / "shop.py").write_bytes(SHOP)
    chosen, lines = sample(tmp_path, ["."], seed=1, count=5)
    assert (len({mutant.line for mutant in chosen}), lines) == (5, 7)
    assert chosen == sample(tmp_path, ["."], 1, 5)[0] != sample(tmp_path, ["."], 2, 5)[0]


def test_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "src/shop").mkdir(parents=True)
    (tmp_path / "src/shop/__init__.py").write_bytes(SHOP)
    (tmp_path / "test_shop.py").write_text(TESTS)
    expected = {
        (3, "(11)"): "killed",  # Through another constant.
        (10, "(amount)"): "no test reaches it",
        (13, "(True)"): "killed",  # By a crash.
        (15, "(amount - 1)"): "all its tests pass",  # One fails, but also without the mutant.
    }
    chosen = [each for each in mutants_of("__init__.py", SHOP) if (each.line, each.new) in expected]
    project = Project(tmp_path, "shop")

    assert judge(project, chosen, tmp_path, [], budget=0).count("out of time") == 3
    assert judge(project, chosen, tmp_path, [], budget=60, jobs=3) == list(expected.values())
