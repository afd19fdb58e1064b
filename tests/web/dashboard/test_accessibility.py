"""axe-core finds no fault in any view."""

import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.actuator import TOKEN, fail
from tests.support.tools import tool
from tests.web.dashboard.browser import PHONE, button, show
from tests.web.dashboard.service import READ_TOKEN, every_view

AXE = "axe-core@4.14.1"
FIND_FAULTS = """async () => {
    const { violations, passes } = await axe.run({ resultTypes: ["violations"] });
    if (!passes.length) throw new Error("axe-core checked nothing");
    return violations.flatMap(({ id, nodes }) =>
        nodes.slice(0, 3).map((node) => `${id}: ${node.html} ${node.failureSummary}`));
}"""


@pytest.fixture(scope="module")
def axe(pytestconfig):
    """The source of axe-core. npm installs it into pytest's cache, the first time only."""
    folder = pytestconfig.cache.mkdir(AXE)
    script = folder / "node_modules/axe-core/axe.min.js"
    if not script.exists():
        options = ["--prefix", folder, "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run([tool("npm"), "install", *options, AXE], check=True)
    return script.read_text("utf-8")


def faults_in_views(page, axe, addresses):
    page.evaluate(axe)
    faults = {}
    for address in addresses:
        show(page, address)
        faults[address] = page.evaluate(FIND_FAULTS)
    return {address: found for address, found in faults.items() if found}


def test_every_view_a_dialog_and_the_sign_in(service, browser, axe):
    fail(service.breaker("accessible", sliding_window_size=1))
    page = browser.open(f"{service.page}#token={TOKEN}", quick_polls=False)
    assert faults_in_views(page, axe, every_view(service, rows=3)) == {}
    button(page, "Approve manager").click()
    assert page.evaluate(FIND_FAULTS) == []
    page.keyboard.press("Escape")
    button(page, "Sign out").click()
    expect(button(page, "Sign in")).to_be_visible()
    assert page.evaluate(FIND_FAULTS) == []


@pytest.mark.chaos
@pytest.mark.parametrize(
    "visitor",
    [
        {"color_scheme": "dark"},
        {"color_scheme": "dark", **PHONE},
        {"color_scheme": "light", **PHONE},
        {"token": READ_TOKEN, "viewport": {"width": 1920, "height": 1080}},
    ],
    ids=["dark", "dark phone", "light phone", "wall display"],
)
def test_every_view_on_other_screens(service, browser, axe, visitor):
    fail(service.breaker(f"accessible-{id(visitor)}", sliding_window_size=1))
    page = browser.open(service.page, quick_polls=False, **{"token": TOKEN, **visitor})
    assert faults_in_views(page, axe, every_view(service)) == {}
