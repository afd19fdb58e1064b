"""The mutation tool, on a small project whose survivors are known."""

from contextlib import closing

import pytest

from mutants.__main__ import judge
from mutants.fork_server import ForkServer
from mutants.line_map import LineMap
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

def test_fails_only_in_its_second_run():
    shop.fee(5)
    with open("runs", "a") as runs:
        assert runs.write(".") and runs.tell() != 2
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
        ("a.py", "x = 'SELECT a {for_update}'", {"x = 'SELECT a '"}),
        ("a.py", "x = f'SELECT {a} {{skip_locked}}'", {"x = f'SELECT {a} '"}),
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


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    with closing(ForkServer([])) as server:
        yield server


def test_verdicts(tmp_path, server):
    (tmp_path / "src/shop").mkdir(parents=True)
    (tmp_path / "src/shop/__init__.py").write_bytes(SHOP)
    (tmp_path / "test_shop.py").write_text(TESTS)
    expected = {
        (3, "(11)"): "killed",  # Through another constant.
        (10, "(amount)"): "no test reaches it",
        (13, "(True)"): "killed",  # By a crash.
        (15, "(amount - 1)"): "all its tests pass",  # Two fail, but not because of the mutant.
    }
    chosen = [each for each in mutants_of("__init__.py", SHOP) if (each.line, each.new) in expected]
    project, folder = Project(tmp_path, "shop", server), tmp_path / "results"
    folder.mkdir()
    files = ["test_shop.py"]

    assert judge(project, chosen, folder, files, budget=0).count("out of time") == 3
    # The last mutant runs alone, since its flaky test counts its own runs.
    assert (
        judge(project, chosen[:3], folder, files, budget=60, jobs=3) == list(expected.values())[:3]
    )
    (tmp_path / "runs").write_text(".")
    assert judge(project, chosen, folder, files, budget=60) == list(expected.values())


def test_every_file_of_a_run_has_the_fixtures_of_its_folder(tmp_path, server):
    for name in ("src/shop", "tests"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "tests/conftest.py").write_text("import pytest\n@pytest.fixture\ndef till(): ...")
    for name in "ab":
        (tmp_path / f"tests/test_{name}.py").write_text("def test(till): ...")

    tests = ["tests/test_a.py::test", "tests/test_b.py::test"]
    assert Project(tmp_path, "shop", server)._first_failure(tests) is None


def test_an_old_map_gives_the_tests_of_the_code_around_a_new_statement():
    addresses = [["a/b.py", "f", "x = 1"], ["a/b.py", "f", "return"], ["a/b.py", "g", "return"]]
    tests = {"one": [0, 1, [0]], "two": [0, 1, [1]], "three": [0, 1, [2]], "deleted": [0, 1, [0]]}
    line_map = LineMap([{"addresses": addresses, "tests": tests}], {"one", "two", "three"})

    assert line_map.tests_at([["a/b.py", "f", "x = 1"]]) == ["one"]
    assert line_map.tests_at([["a/b.py", "f", "x = 2"]]) == ["one", "two"]
    assert line_map.tests_at([["a/new.py", "h", "return"]]) == ["one", "three", "two"]
