"""Actions: only those that apply, only on what their user saw, and with who did them and why."""

import re

import pytest
from playwright.sync_api import expect

import seawall
from tests.web.dashboard.browser import act, button, link, rows, submit, tab_to
from tests.web.dashboard.service import drain

BIG = 1234567890123456789


def run_buttons(page):
    return page.locator(".view-heading").get_by_role("button")


def test_a_stale_dialog_cannot_approve_the_next_step(service, browser):
    flow, done = seawall.Workflow("claim", service.store), []
    flow.step(name="inspect", approval="manager")(lambda ctx: done.append("inspect"))
    flow.step(name="refund", approval="manager")(lambda ctx: done.append("refund"))
    flow.start(id="c-1")
    drain(flow)
    ann, bob = (service.visit(browser, "run", workflow="claim", id="c-1") for _ in range(2))
    button(bob, "Approve manager").click()
    expect(bob.get_by_role("dialog")).to_contain_text("The step inspect goes ahead")
    act(ann, "Approve manager", "looks right", by="ann")
    drain(flow)
    expect(bob.locator(".notices")).to_contain_text("The step refund waits")

    submit(bob, by="bob")

    expect(bob.get_by_role("alert")).to_contain_text(re.compile("Already answered.*ann"))
    expect(bob.get_by_role("dialog").get_by_role("button")).to_have_text(["Close"])
    drain(flow)
    assert done == ["inspect"]
    expect(bob.locator("#actions li")).to_have_text([re.compile("ann.*looks right")])


def test_the_second_to_release_is_told_so_and_not_credited(service, browser):
    breaker = service.breaker("released-twice")
    service.registry.overrides.force(breaker.name, "FORCED_OPEN", by="cy", reason="deploy")
    ann, bob = service.visit(browser), service.visit(browser)
    button(bob, "Release released-twice").click()
    act(ann, "Release released-twice", "over", by="ann")
    submit(bob, by="bob")
    expect(bob.get_by_role("alert")).to_contain_text("ann")
    bob.goto(service.address("audit", kind="breaker", name=breaker.name))
    expect(rows(bob)).to_have_text([re.compile("released.*ann.*over"), re.compile("cy.*deploy")])


def test_a_pivot_has_exactly_the_actions_that_apply(service, browser):
    flow, once = seawall.Workflow("pivot", service.store), seawall.Retry("once", max_attempts=1)

    @flow.step(pivot=True, retry=once)
    def charge(ctx):
        raise TimeoutError("no reply")

    @flow.step(signal="packed")
    def ship(ctx):
        return [ctx.results["charge"]["id"], ctx.signal]

    run = flow.start(id="p-1")
    drain(flow)
    page = service.visit(browser, "run", workflow="pivot", id="p-1")
    expect(run_buttons(page)).to_have_count(3)
    labels = ["Cancel run", "Resolve charge", "Retry charge"]
    assert sorted(run_buttons(page).all_text_contents()) == labels

    button(page, "Resolve charge").click()
    page.get_by_label("Result").fill("{id: 1}")
    submit(page)
    expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
    page.get_by_label("Result").fill(f'{{"id": {BIG}}}')
    submit(page)
    expect(page.get_by_role("dialog")).to_be_hidden()
    drain(flow)
    # Past the pivot, nothing can be cancelled.
    expect(run_buttons(page)).to_have_text(["Send packed"])
    button(page, "Send packed").click()
    page.get_by_label("Data (JSON").fill(str(BIG + 1))
    submit(page)
    expect(page.locator("#signals")).to_contain_text(str(BIG + 1))
    drain(flow)
    assert run.result(timeout=0) == [BIG, BIG + 1]


def test_run_now_frees_a_partition_that_waits_for_a_retry(empty_service, browser):
    queue, calls = seawall.Queue("run-now", empty_service.store, ordered=True), []

    @queue.task(name="post", retry=seawall.Retry("hourly", max_attempts=2, wait_duration="1h"))
    def post(entry):
        calls.append(entry)
        if len(calls) == 1:
            raise ConnectionError("down")

    first, second = post.options(partition="account").enqueue_many(["debit", "credit"])
    drain(queue)
    run_now = f"Run now {first.id} (post)"
    page = empty_service.visit(browser, "job", id=first.id)

    act(page, run_now, "it is back", by="ann")

    expect(page.locator("#actions li")).to_have_text([re.compile("ann.*it is back")])
    expect(button(page, run_now)).to_have_count(0)
    drain(queue)
    assert (calls, second.state) == (["debit", "debit", "credit"], "succeeded")


def test_a_blank_reason_is_refused_and_a_slow_reply_leaves_the_next_dialog(service, browser):
    slow, other = service.breaker("slow-reply"), service.breaker("next-dialog")
    page, held = service.visit(browser), []
    page.route("**/actions/**", lambda route: held.append(route))
    button(page, "Force open slow-reply").click()
    submit(page, reason="   ")
    expect(page.get_by_role("alert")).to_have_text("Give a reason.")
    submit(page)
    page.keyboard.press("Enter")
    page.keyboard.press("Escape")
    button(page, "Force open next-dialog").click()
    page.get_by_label("Reason").fill("half typed")
    (request,) = held
    request.continue_()

    expect(page.locator("#toasts")).to_contain_text("slow-reply")
    expect(page.get_by_label("Reason")).to_have_value("half typed")
    dialog_buttons = page.get_by_role("dialog").get_by_role("button")
    expect(dialog_buttons).to_have_text(["Not now", "Force open"])
    assert (slow.state, other.state) == ("FORCED_OPEN", "CLOSED")
    service.registry.overrides.release(slow.name)


@pytest.mark.chaos
def test_a_schedule_is_paused_resumed_and_fired(service, browser):
    queue = seawall.Queue("nightly", service.store)
    queue.task(name="close")(lambda: "closed").schedule(cron="0 2 29 2 *", name="leap")
    with seawall.Worker(queue):
        page = service.visit(browser, "schedules", queue="nightly")
        expect(rows(page)).to_have_text([re.compile(r"leap.*0 2 29 2 \*.*Active")])
        act(page, "Pause schedule leap", reason="audit week", by="ada")
        expect(rows(page)).to_contain_text(["Paused by ada (token): audit week"])
        act(page, "Resume schedule leap")
        expect(rows(page)).to_contain_text(["Active"])
        act(page, "Fire schedule leap")
        link(page, "nightly").click()
        link(page, "close").click()
        expect(page.locator("#values")).to_contain_text('"closed"')


def test_the_keyboard_alone_finds_and_retries_a_job(service, browser):
    (job,) = service.dead_jobs("keyboard", ["by-keys"])
    page = service.visit(browser)
    tab_to(page, link(page, "Jobs"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Jobs")).to_be_focused()
    tab_to(page, page.get_by_label("Id", exact=True))
    page.keyboard.type(f"{job.id}\n")
    expect(rows(page)).to_have_count(1)
    expect(page.get_by_label("Id", exact=True)).to_be_focused()
    tab_to(page, link(page, "send"))
    page.keyboard.press("Enter")
    retry = page.get_by_role("button", name="Retry job")
    tab_to(page, retry)
    page.keyboard.press("Enter")
    page.keyboard.press("Escape")
    expect(retry).to_be_focused()
    page.keyboard.press("Enter")
    page.keyboard.type("fixed\n")
    expect(page.locator(".view-heading .badge")).to_have_text("Ready")
    assert job.state == "ready"
