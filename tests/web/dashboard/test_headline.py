"""The headline and the overview: they name what is wrong, and never pass old data as new."""

import re
import time

import pytest
from playwright.sync_api import expect

import seawall
from seawall.core.measures import Usage
from tests.support.actuator import fail
from tests.support.relay import Relay
from tests.support.stores import on
from tests.web.dashboard.browser import act, link
from tests.web.dashboard.service import QUEUES, Service, drain


def headline(page):
    return page.locator(".headline")


def test_work_that_nobody_does_is_named(service, browser):
    page = service.visit(browser)
    backlog = headline(page).locator("a", has_text="1,049")
    expect(backlog).to_contain_text("exports")
    expect(page.locator("#queues")).to_contain_text(re.compile(r"6 of \d+ queues"))
    backlog.dispatch_event("click")
    expect(page.get_by_label("Queue", exact=True)).to_have_value("exports")


def test_all_is_well_only_until_something_is_not(empty_service, browser):
    store = empty_service.store
    page = empty_service.visit(browser)
    expect(headline(page)).to_have_text("All is well")

    unguarded = empty_service.breaker("unguarded")
    empty_service.registry.overrides.force("unguarded", "DISABLED")
    fail(unguarded, times=50)
    queue = seawall.Queue("held", store)
    queue.task(name="task")(lambda: None).enqueue()
    old = seawall.Workflow("orphan", store)
    old.step(name="first")(lambda ctx: None)
    old.start()
    act(page, "Pause held")
    for problem in ("unguarded", "held.*paused|paused.*held", "orphan"):
        expect(headline(page)).to_contain_text(re.compile(problem))

    empty_service.server.close()
    expect(headline(page).get_by_role("status")).to_have_text("The actuator does not answer")
    expect(page.locator(".stale #queues")).to_contain_text("held")


def test_the_dead_jobs_of_every_queue_are_counted(empty_service, browser):
    def reject():
        raise seawall.PermanentError("closed")

    queues = [seawall.Queue(f"q-{number}", empty_service.store) for number in range(QUEUES)]
    for queue in queues:
        queue.task(name="sync")(reject).enqueue()
    drain(*queues)
    expect(headline(empty_service.visit(browser))).to_contain_text(f"{QUEUES} dead jobs")


def test_a_breaker_shows_the_real_cause_with_its_time_and_host(empty_service, browser):
    window = {"sliding_window_size": 4, "minimum_number_of_calls": 4}
    slow = empty_service.breaker("slow", slow_call_duration_threshold="1ms", **window)
    fail(slow, OSError("an old error"))
    for _ in range(4):
        slow.call(time.sleep, 0.003)
    empty_service.breaker("remote", **window).call(int)
    keyed = empty_service.breaker("hooks", consecutive_failures=1)
    fail(keyed.for_key("tenant-9"))
    with seawall.Registry(store=empty_service.store) as other_host:
        fail(other_host.add(seawall.CircuitBreaker("remote", **window)), times=4)
        page = empty_service.visit(browser)
        breakers = page.locator("#breakers .wide-row")
        hooks, remote, slow = (breakers.nth(index) for index in range(3))
        expect(slow).to_contain_text(re.compile("Open.*were slow.* on .* ago"))
        expect(slow).not_to_contain_text("an old error")
        expect(remote).to_contain_text(re.compile("Open.*failed.* on .* ago"))
        expect(remote).not_to_contain_text(re.compile(r"\b0% failed"))
        expect(hooks).to_contain_text("Open for 1 keytenant-9")


@pytest.mark.chaos
def test_the_charts_follow_calls_and_states(empty_service, browser, add_gate):
    add_gate(empty_service.registry, "bare")
    add_gate(empty_service.registry, "metered", usage=lambda values: Usage(3, 10, "tickets"))
    breaker = empty_service.breaker("pay", sliding_window_size=4)
    page = empty_service.visit(browser)
    expect(page.locator(".tile")).to_contain_text(["3 of 10", "bare"])
    fail(breaker, OSError("card network is away"), times=200)
    expect(page.get_by_text("Last failure: OSError: card network is away")).to_be_visible()
    expect(page.locator("#traffic .area.refused")).to_be_attached()
    expect(page.locator("#traffic")).to_contain_text("per second over the last 5 s")
    states = page.get_by_role("img", name=re.compile("States of pay: Closed for .*, Open for"))
    expect(states).to_be_visible()


@on("postgres")
def test_what_the_store_last_said_is_kept_and_marked(site, browser):
    with Relay(site.server.port) as relay, Service(relay.url(site.url)) as service:
        service.breaker("pay")
        service.registry.overrides.force("pay", "FORCED_OPEN", by="ann", reason="bad deploy")
        seawall.Queue("mail", service.store).task(name="send")(lambda: None).enqueue()
        page = service.visit(browser)
        expect(page.locator("#queues")).to_contain_text("1 waiting")
        relay.process.kill()
        expect(headline(page).get_by_role("status")).to_contain_text("store")
        expect(page.locator("#queues")).to_contain_text(re.compile("Stale.*mail.*1 waiting"))
        expect(page.locator("#breakers")).to_contain_text(re.compile("ann: bad deploy.*stale"))
        link(page, "Queues").click()
        expect(page.locator(".card.stale")).to_contain_text("mail")
