"""Finding things at real sizes: paging, search, addresses, and actions on many at once."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

import seawall
from tests.web.dashboard.browser import act, button, link, rows, search, submit
from tests.web.dashboard.service import DEAD_JOBS, QUEUES, RUNS, drain


def read_all_pages(page, cell):
    """Follow "Next" to the last page, and return the text of `cell` in every row."""
    found, cells = [], page.locator(f"tbody {cell}")
    while True:
        expect(page.locator(".pager")).to_be_visible()
        found += cells.all_text_contents()
        if not link(page, "Next").count():
            return found
        expect(page.locator(".pager")).to_contain_text("There are more")
        first = cells.first.text_content()
        link(page, "Next").dispatch_event("click")
        expect(cells.first).not_to_have_text(first)


def test_every_dead_job_and_every_run_can_be_reached(service, browser):
    page = service.visit(browser, "jobs", queue="mail", state="dead", limit=100)
    expect(link(page, f"Dead {DEAD_JOBS}")).to_have_attribute("aria-current", "true")
    assert sorted(read_all_pages(page, "code.soft")) == sorted(it.id for it in service.dead_mail)
    expect(page.locator(".pager")).to_contain_text("the last")

    page.goto(service.address("runs", workflow="order", limit=170))
    expect(page.get_by_role("table", name="Runs")).to_be_visible()
    assert read_all_pages(page, "b") == [f"order-{it}" for it in reversed(range(RUNS))]
    link(page, "Previous").click()
    expect(rows(page).first).to_contain_text("order-329")
    page.go_back()
    expect(rows(page).last).to_contain_text("order-0")


def test_jobs_are_found_by_each_field_and_back_restores_the_search(service, browser):
    wanted = service.dead_mail[7]
    page = service.visit(browser, "jobs", options={"timezone_id": "Asia/Tokyo"})
    search(page, id=wanted.id)
    expect(rows(page)).to_contain_text(["bad address 7."])
    search(page, id="", key="first-export")
    expect(rows(page)).to_contain_text(["tiny"])
    search(page, key="", task="export", partition="small")
    expect(rows(page)).to_have_count(48)
    search(page, task="", partition="", error="ADDRESS 299.")
    expect(rows(page)).to_contain_text([service.dead_mail[299].id])
    # The field is in the browser's time zone, which is nine hours ahead.
    soon = datetime.now(UTC).replace(second=0, microsecond=0) + timedelta(hours=1)
    search(page, since=f"{soon + timedelta(hours=9):%Y-%m-%dT%H:%M}")
    expect(page.get_by_text("No jobs found.")).to_be_visible()
    assert f"since={soon:%Y-%m-%dT%H%%3A%M}" in page.url

    page.go_back()
    page.go_back()
    expect(rows(page)).to_have_count(48)
    expect(page.get_by_label("Partition")).to_have_value("small")
    expect(page.get_by_label("Error text")).to_have_value("")


def test_runs_are_found_by_tag_status_and_id(service, browser):
    page = service.visit(browser, "runs")
    search(page, tag="customer=c-7")
    expect(rows(page)).to_have_count(5)
    link(page, "Waiting").click()
    expect(rows(page)).to_have_text([re.compile("order-7 .*Waits for manager")])
    page.reload()
    expect(page.get_by_label("Tag")).to_have_value("customer=c-7")
    link(page, "All").click()
    expect(rows(page)).to_have_count(5)
    search(page, tag="", id="order-250")
    link(page, "order-250").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("order-250")
    expect(page.locator("#details")).to_contain_text("customer=c-50")


def test_dead_jobs_are_grouped_and_no_queue_vanishes(service, browser):
    page = service.visit(browser, "queues")
    expect(rows(page).filter(has_text="region-")).to_have_count(QUEUES)
    expect(rows(page).filter(has_text="exports")).to_contain_text("1,049")
    link(page, str(DEAD_JOBS)).click()
    expect(rows(page)).to_have_text([re.compile("ValueError.*200"), re.compile("KeyError.*100")])
    link(page, "KeyError").click()
    expect(rows(page).filter(has_text="no template")).to_have_count(50)


@pytest.mark.chaos
def test_the_largest_partitions_lead_to_their_jobs(service, browser):
    page = service.visit(browser, "partitions", queue="exports")
    expect(rows(page)).to_have_text(
        [re.compile(it) for it in ("large.*1,000", "small.*48", "tiny")]
    )
    link(page, "tiny").click()
    expect(page.get_by_role("table", name="Jobs").locator("tbody tr")).to_have_count(1)


def test_an_action_on_a_filter_touches_only_what_it_counted(service, browser):
    jobs = service.dead_jobs("refunds", range(60))
    page = service.visit(browser, "errors", queue="refunds")
    expect(rows(page)).to_contain_text(["60 × ValueError: cannot send …"])  # noqa: RUF001
    button(page, "Retry all send jobs in refunds that died of ValueError").click()
    expect(page.get_by_role("dialog").get_by_role("heading")).to_have_text("Retry 60 jobs?")
    jobs[0].delete()
    (unseen,) = service.dead_jobs("refunds", ["after the count"])
    submit(page)
    expect(page.get_by_role("alert")).to_contain_text("Retried 59 jobs. Skipped 1 that had changed")
    assert {job.state for job in jobs[1:]} == {"ready"} and unseen.state == "dead"


def test_actions_on_selected_runs_and_on_all_that_match(service, browser):
    flow = seawall.Workflow("selected", service.store)
    flow.step(name="wait", signal="go")(lambda ctx: None)
    runs = [flow.start(id=f"s-{number}") for number in range(4)]
    drain(flow)
    page = service.visit(browser, "runs", workflow="selected")
    page.get_by_label("Select this page").check()
    page.get_by_label("Select run s-2").uncheck()
    act(page, "Cancel 3 selected")
    expect(page.locator("#toasts")).to_contain_text("3 runs")
    expect(page.locator("input:checked")).to_have_count(0)
    drain(flow)
    assert [run.status for run in runs] == ["compensated", "compensated", "waiting", "compensated"]
    expect(rows(page).filter(has_text="Compensated")).to_have_count(3)
    button(page, "Delete all matching runs").click()
    expect(page.get_by_role("dialog").get_by_role("heading")).to_have_text("Delete 3 runs?")
    submit(page)
    expect(rows(page)).to_have_text([re.compile("s-2")])


@pytest.mark.chaos
def test_a_bounded_search_says_so_and_goes_on_to_the_end(empty_service, browser):
    hay = seawall.Queue("hay", empty_service.store).task(name="hay")(lambda number: None)
    hay.enqueue_many(range(10_500))
    page = empty_service.visit(browser, "jobs", error="needle")
    expect(page.locator(".pager")).to_contain_text("The search stopped after 10,000 rows")
    expect(page.get_by_text("No jobs found.")).to_have_count(0)
    link(page, "Search further").click()
    expect(page.get_by_text("No jobs found.")).to_be_visible()
