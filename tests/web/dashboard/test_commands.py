"""The commands that serve the dashboard: `seawall dashboard` and `seawall demo --dashboard`."""

import re
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.web.dashboard.browser import act, link, rows


@pytest.fixture
def launch():
    """Starts a command, and gives the address that it prints. Ctrl+C must end it cleanly."""
    processes = []

    def start(*arguments):
        command = [sys.executable, "-m", "seawall", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # A shell's background job ignores Ctrl+C, and its children would inherit that.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        processes.append(subprocess.Popen(command, **pipes))
        signal.signal(signal.SIGINT, before)
        return next(
            found[0] for line in processes[-1].stdout if (found := re.search(r"http://\S+", line))
        )

    yield start
    for process in processes:
        process.send_signal(signal.SIGINT)
        try:
            lines = process.communicate(timeout=60)[1].splitlines()
            # An operator's action and a dead job are logged there.
            unexpected = [line for line in lines if not re.search(r"FORCE_OPEN|is dead", line)]
            assert (unexpected, process.returncode) == ([], 0)
        finally:
            process.kill()


def test_the_dashboard_command_controls_other_processes(empty_service, launch, browser):
    breaker = empty_service.breaker("pay")
    address = launch("dashboard", "--store", empty_service.url)
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/actuator/dashboard#token=\S{32}", address)
    page = browser.open(address)
    act(page, "Force open pay")
    expect(page.locator("#breakers .badge")).to_have_text("Forced open")
    assert breaker.state == "FORCED_OPEN"


def test_the_demo(launch, browser):
    page = browser.open(launch("demo", "--dashboard"))
    expect(page.locator("#traffic .area.good")).to_be_attached()
    for card in ("breakers", "policies", "health", "queues", "runs", "leaders"):
        expect(page.locator(f"#{card}")).to_be_visible()
    for view, shown in (("Schedules", "sales-today"), ("Workers", "2.4.0"), ("Runs", "week-31")):
        link(page, view).click()
        expect(rows(page).filter(has_text=shown).first).to_be_visible()
