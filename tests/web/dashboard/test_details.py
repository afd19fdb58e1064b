"""Users' names and values are shown exactly, in full and as text, on a phone too."""

import re
import threading

import pytest
from playwright.sync_api import expect

import seawall
from tests.support.actuator import fail
from tests.support.calls import Script
from tests.web.dashboard.browser import PHONE, act, button, clipped, link, rows, show
from tests.web.dashboard.service import WORKERS, drain, every_view

MARKUP = "<img src=x onerror=alert(1)>"
BIG = 1234567890123456789


def add_work(service, text, value):
    """Add a dead job, a waiting run and an open breaker, with `text` for every name."""
    queue, flow = seawall.Queue(text, service.store), seawall.Workflow(text, service.store)

    @queue.task(name=text)
    def send(to):
        raise seawall.PermanentError(value)

    flow.step(name="hotel", approval=text)(lambda ctx: None)
    job = send.options(key=text, partition=text).enqueue(value)
    flow.start([value], id=text, tags={"note": text})
    drain(queue, flow)
    fail(service.breaker(text, sliding_window_size=1), OSError(value))
    return job


def views_of(service, text, job):
    """Return the views that show what `add_work` added. The run's is the last."""
    return [
        service.address("jobs", queue=text),
        service.address("errors", queue=text),
        service.address("queues", queue=text),
        service.address("job", id=job.id),
        service.address("runs", workflow=text),
        service.address(),
        service.address("run", workflow=text, id=text),
    ]


def test_markup_stays_text(service, browser):
    job = add_work(service, MARKUP, MARKUP)
    service.health.add(MARKUP, Script(OSError(MARKUP)), critical=False)
    page = service.visit(browser)
    for address in views_of(service, MARKUP, job):
        show(page, address, MARKUP)
        assert page.locator("img").count() == 0
    act(page, f"Approve {MARKUP}", reason=f"{MARKUP}\u202eexe.txt", by=MARKUP)
    expect(page.get_by_role("img", name="hotel (approval): granted")).to_be_visible()
    show(page, service.address("audit", name=MARKUP), MARKUP)
    expect(page.locator("tbody")).to_contain_text(r"\u202eexe.txt")
    assert page.locator("img").count() == 0


def test_long_texts_are_whole_on_a_phone_in_either_theme(service, browser):
    name, value = "long" * 25, "x" * 1500 + "END"
    job = add_work(service, name, value)
    page = service.visit(browser, options={**PHONE, "color_scheme": "dark"})
    for address in views_of(service, name, job):
        show(page, address, name)
        assert clipped(page) == [], address
    expect(page.locator("#values")).to_contain_text(value)
    button(page, f"Approve {name}").click()
    assert clipped(page) == []

    show(page, service.address("job", id=job.id), name)
    expect(page.locator("#values")).to_contain_text(value)
    expect(page.locator("#failure pre")).to_contain_text([value, "Traceback (most recent call"])
    traceback = page.locator("#failure pre").last
    assert "in send" in traceback.inner_text() and "seawall/work" not in traceback.inner_text()
    traceback.locator("summary").first.click()
    assert "seawall/work" in traceback.inner_text()
    expect(page.locator("#details")).to_contain_text(re.compile(rf"{job.id}.*\d{{4}}-\d\d-\d\d"))
    expect(page.locator("body")).to_have_css("background-color", "rgb(12, 18, 22)")
    button(page, "Light").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(243, 245, 246)")


def test_every_view_fits_a_phone_and_has_no_gap(service, browser):
    page = service.visit(browser, options=PHONE)
    for address in every_view(service):
        show(page, address)
        assert clipped(page) == [], address
        assert not re.search(r"undefined|NaN|\[object", page.locator("#app").text_content()), (
            address
        )
        expect(page.get_by_role("alert")).to_have_count(0)


@pytest.mark.chaos
def test_a_job_that_is_deleted_loses_its_page(service, browser):
    (job,) = service.dead_jobs("deleted", [1])
    ann, bob = (service.visit(browser, "job", id=job.id) for _ in range(2))
    expect(bob.locator("#failure")).to_be_visible()
    act(ann, f"Delete job {job.id} (send)")
    expect(ann.get_by_text("No jobs found.")).to_be_visible()
    expect(bob.get_by_role("alert")).to_contain_text("There is no such job")
    expect(bob.locator(".view button")).to_have_count(0)


def test_large_integers_are_exact(service, browser):
    service.dead_jobs("numbers", [{"account": BIG, "amount": -(10**30) - 1}], lambda _: KeyError())
    page = service.visit(browser, "jobs", queue="numbers")
    expect(rows(page)).to_contain_text([str(BIG)])
    link(page, "send").click()
    expect(page.locator("#values")).to_contain_text(f'"account": {BIG}, "amount": {-(10**30) - 1}')


def test_names_with_any_characters_reach_the_right_thing(service, browser):
    plain, slashed = service.breaker("/orders"), service.breaker("/orders/")
    page = service.visit(browser)
    act(page, "Force open /orders/")
    assert (plain.state, slashed.state) == ("CLOSED", "FORCED_OPEN")
    act(page, "Release /orders/")

    flow = seawall.Workflow("odd/names", service.store)
    flow.step(name="wait", signal="go")(lambda ctx: None)
    ids = ["a", "a/", "..", "100%", "%2F", "#1?x=y&z", "é+ü ö"]
    for number, id in enumerate(ids):
        flow.start(f"input {number}", id=id)
    page.goto(service.address("runs", workflow=flow.name))
    for number, id in enumerate(ids):
        link(page, id).dispatch_event("click")
        expect(page.locator("#values")).to_contain_text(f"input {number}")
        page.go_back()
    link(page, "a/").click()
    act(page, "Cancel run")
    drain(flow)
    assert [run.id for run in flow.runs(status="compensated")] == ["a/"]


def test_a_runs_items_children_and_waits(service, browser):
    payout, letter = (seawall.Workflow(name, service.store) for name in ("payout", "letter"))
    letter.step(name="write")(lambda ctx: None)
    payout.step(name="pay", each=lambda ctx: [1, 2, 3])(lambda ctx: None)
    payout.child(letter)
    payout.step(name="confirm", signal="settled", group="end")(lambda ctx: None)
    payout.step(name="remind", delay="3d", group="end")(lambda ctx: None)
    payout.start(id="monday")
    drain(payout, letter)
    page = service.visit(browser, "run", workflow="payout", id="monday")
    for wait in ("confirm waits for the signal settled", "remind sleeps", "ends in 3 d"):
        expect(page.locator(".notices")).to_contain_text(wait)
    expect(page.locator("#children li.stack")).to_contain_text(["3 completed", "1 completed"])
    link(page, "3 completed").click()
    expect(page.get_by_role("table", name="Runs").locator("tbody tr")).to_have_count(3)
    rows(page).first.get_by_role("link").click()
    expect(page.locator("#details")).to_contain_text("monday (step pay)")


def test_workers_show_their_release_and_lead_to_a_jobs_progress(service, browser):
    queue, finish = seawall.Queue("videos", service.store), threading.Event()

    @queue.task
    def encode():
        seawall.current_job().progress(0.4)
        finish.wait(60)

    job = encode.enqueue()
    with seawall.Worker(queue, release="2.0"):
        try:
            page = service.visit(browser, "workers")
            expect(rows(page).filter(has_text=re.compile("release 1.*reports"))).to_have_count(
                WORKERS
            )
            expect(rows(page).filter(has_text="release 1.0")).to_contain_text(
                f"pid {service.workers[0].pid}"
            )
            link(page, f"encode {job.id}").click()
            expect(page.locator("#progress")).to_contain_text("40%")
        finally:
            finish.set()
