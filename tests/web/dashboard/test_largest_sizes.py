"""Sizes beyond every limit of the page: what is cut says so, and everything can be reached."""

import re

import pytest
from playwright.sync_api import expect

import seawall
from tests.support.actuator import fail
from tests.support.stores import on
from tests.web.dashboard.browser import act, button, link, rows, search, submit
from tests.web.dashboard.service import Service

pytestmark = pytest.mark.chaos

JOBS, RUNS, QUEUES, BREAKERS = 100_000, 3_000, 230, 130


@on("sqlite", "postgres")
def test_a_large_backlog_is_searched_and_cancelled_in_batches(site, browser):
    with Service(site.url, site.namespace) as service:
        export = seawall.Queue("exports", service.store).task(name="export")(lambda number: None)
        oldest = export.options(key="oldest").enqueue(0)
        export.options(partition="mistake").enqueue_many(range(7_000))
        for _ in range(JOBS // 10_000):
            export.enqueue_many(range(10_000))
        order = seawall.Workflow("order", service.store)
        order.step(name="ship")(lambda ctx: None)
        for number in range(RUNS):
            order.start(id=f"order-{number}", tags={"customer": f"c-{number}"})

        page = service.visit(browser)
        expect(page.locator(".headline")).to_contain_text("1,500+ jobs waiting in exports")
        link(page, "Runs").click()
        search(page, tag="customer=c-1")
        expect(rows(page)).to_have_text([re.compile("order-1 ")])
        link(page, "Jobs").click()
        search(page, key="oldest")
        expect(rows(page)).to_have_text([re.compile(str(oldest.id))])

        page.goto(service.address("jobs", queue="exports", partition="mistake", state="ready"))
        button(page, "Cancel all matching jobs").click()
        for batch in ("5,000", "2,000"):
            expect(button(page, f"Cancel {batch} jobs")).to_be_visible()
            submit(page)
        expect(page.locator("#toasts")).to_contain_text("Cancelled 2,000 jobs")
        assert oldest.state == "ready"


def test_more_queues_and_breakers_than_the_page_shows(empty_service, browser):
    for number in range(QUEUES):
        queue = seawall.Queue(f"q-{number:03}", empty_service.store)
        queue.task(name="sync")(lambda: None).enqueue()
    breakers = [
        empty_service.breaker(f"b-{number:03}", sliding_window_size=1) for number in range(BREAKERS)
    ]
    fail(breakers[-1])

    page = empty_service.visit(browser)
    expect(page.locator("#breakers")).to_contain_text(re.compile("b-129Open.*b-000.*118 more"))
    search(page, breaker=" B-128 ")
    act(page, "Force open b-128")
    assert breakers[128].state == "FORCED_OPEN"
    link(page, "Queues").click()
    expect(page.locator(".pager")).to_contain_text(re.compile("230 queues.*30 more queues"))
    shown = set(page.locator("tbody .name").all_text_contents())
    hidden = min({f"q-{number:03}" for number in range(QUEUES)} - shown)
    search(page, queue=hidden)
    expect(button(page, f"Pause {hidden}")).to_be_visible()
