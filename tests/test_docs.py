"""Every page's examples run, its links lead somewhere, and its settings tables are current.

A page's `python` blocks run in order as one program, in an empty folder. A block whose fence says
`file=NAME` is saved there first instead.
"""

import re

import pytest

from tests.support.doc_examples import FENCE, assert_examples_run
from tests.support.doc_tables import PAGES, ROOT, with_fresh_tables


def pages(having=""):
    found = [page for page in PAGES if having in page.read_text("utf-8")]
    return pytest.mark.parametrize("page", found, ids=lambda page: str(page.relative_to(ROOT)))


@pages(having="```python")
def test_examples_run(page, tmp_path):
    assert_examples_run(page.read_text("utf-8"), tmp_path)


@pages(having="<!-- settings:")
def test_settings_tables_are_current(page):
    text = page.read_text("utf-8")

    assert text == with_fresh_tables(text), "run `make docs`"


@pages(having="](")
def test_links_lead_somewhere(page):
    prose = FENCE.sub("", page.read_text("utf-8"))
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)

    assert [target for target in targets if not (page.parent / target).exists()] == []


@pages(having="#")
def test_links_to_headings_find_them(page):
    def anchors(target):
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text("utf-8"))

    assert [it for it in links if it[1] not in anchors(page.parent / (it[0] or page.name))] == []


@pages(having="seawall")
def test_no_page_installs_seawall_from_a_package_index(page):
    """seawall is on no index, so that command could fetch someone else's package."""
    assert not re.search(r"install\W+seawall", page.read_text("utf-8"))


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    pages = [each.relative_to(ROOT).as_posix() for each in (ROOT / "docs").rglob("*.md")]

    assert [page for page in pages if f"({page})" not in readme] == []
