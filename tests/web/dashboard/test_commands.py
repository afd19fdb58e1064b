"""The commands that serve the dashboard: `seawall dashboard` and `seawall demo --dashboard`."""

import _thread
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.support.calls import eventually
from tests.support.servers import free_port
from tests.web.dashboard.browser import act, link, rows


@pytest.fixture(autouse=True)
def _children_take_ctrl_c():
    """A shell's background job ignores Ctrl+C, and its children would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@contextmanager
def running(*arguments):
    """Run a command, and give the address that it prints. Ctrl+C must end it cleanly."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-X", "faulthandler", "-m", "seawall", *arguments]
    with subprocess.Popen(command, **pipes) as process:
        try:
            yield next(it[0] for line in process.stdout if (it := re.search(r"http://\S+", line)))
            process.send_signal(signal.SIGINT)
            lines = process.communicate(timeout=30)[1].splitlines()
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGABRT)
            pytest.fail(f"Ctrl+C did not end it. Its threads:\n{process.communicate()[1]}")
        finally:
            process.kill()
    # An operator's action and a dead job are logged there.
    unexpected = [line for line in lines if not re.search(r"FORCE_OPEN|is dead", line)]
    assert (unexpected, process.returncode) == ([], 0)


def test_the_dashboard_command_acts_elsewhere_and_a_display_outlives_its_restart(
    empty_service, browser, monkeypatch
):
    breaker, port = empty_service.breaker("pay"), free_port()
    command = ["dashboard", "--store", empty_service.url, f"--port={port}"]
    with running(*command) as address:
        prefix, token = address.split("#token=")
        assert (prefix, len(token)) == (f"http://127.0.0.1:{port}/actuator/dashboard", 32)
        page = browser.open(address)
        act(page, "Force open pay")
    expect(page.locator(".headline")).to_contain_text("The actuator does not answer")
    monkeypatch.setenv("SEAWALL_DASHBOARD_TOKEN", token)
    with running(*command, "--read-only"):
        expect(page.locator(".headline")).to_have_text("Breaker pay is forced open")
        expect(page.get_by_text("read-only")).to_be_visible()
    eventually(lambda: breaker.state == "FORCED_OPEN")


def test_a_ctrl_c_that_does_not_wake_the_main_thread_still_ends_the_wait(empty_service):
    # Like a signal that comes just before the thread blocks, `interrupt_main` only sets a flag.
    ctrl_c = threading.Timer(0.05, _thread.interrupt_main)
    give_up = threading.Timer(20, empty_service.server.close)
    give_up.start()
    with pytest.raises(KeyboardInterrupt):
        ctrl_c.start()
        empty_service.server.wait()
    give_up.cancel()
    socket.create_connection(("127.0.0.1", empty_service.server.port)).close()


def test_the_demo(browser):
    with running("demo", "--dashboard") as address:
        page = browser.open(address)
        expect(page.locator("#traffic .area.good")).to_be_attached()
        for card in ("breakers", "policies", "health", "queues", "runs", "leaders"):
            expect(page.locator(f"#{card}")).to_be_visible()
        views = {"Schedules": "sales-today", "Workers": "2.4.0", "Runs": "week-31"}
        views |= {"Audit trail": "tax rates", "Queues": "emails", "Largest partitions": "sunways"}
        for view, shown in views.items():
            link(page, view).click()
            expect(rows(page).filter(has_text=shown).first).to_be_visible()
