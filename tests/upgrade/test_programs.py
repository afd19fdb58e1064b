"""The programs of the last release run on this one, after the changelog's steps."""

import subprocess
import sys

import pytest

from tests.support.doc_examples import assert_examples_run
from tests.support.doc_tables import ROOT

# For each file that needs a step: the changelog's words, the old code and the new code.
STEPS = {
    "docs/last-good.md": (
        "`LastGood` has no default key",
        "max_entries=500)",
        'max_entries=500, key="arguments")',
    ),
    "docs/middleware.md": (
        '`key="client"` needs `trusted_proxies`',
        'key="client"))',
        'key="client"), trusted_proxies=[])',
    ),
    "examples/travel_shop/shop/application.yml": (
        "`LastGood` has no default key",
        "maxAge: 10m",
        "maxAge: 10m\n        key: arguments",
    ),
}


@pytest.fixture(scope="module")
def upgraded(release):
    for name, (words, old, new) in STEPS.items():
        assert words in (ROOT / "CHANGELOG.md").read_text("utf-8")
        text = (release / name).read_text("utf-8")
        assert old in text
        (release / name).write_text(text.replace(old, new), "utf-8")
    return release


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("pages", "count"), [("README.md", 1), pytest.param("docs/*.md", 31, marks=pytest.mark.chaos)]
)
def test_the_examples_of_its_docs_run(upgraded, tmp_path, pages, count):
    texts = {page.name: page.read_text("utf-8") for page in upgraded.glob(pages)}
    texts = {name: text for name, text in texts.items() if "```python" in text}
    assert len(texts) == count

    for name, text in texts.items():
        (tmp_path / name).mkdir()
        assert_examples_run(text, tmp_path / name)


@pytest.mark.chaos
def test_the_tests_of_its_example_service_pass(upgraded):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]

    run = subprocess.run(
        command, cwd=upgraded / "examples/travel_shop", capture_output=True, text=True
    )

    assert run.returncode == 0, run.stdout + run.stderr
