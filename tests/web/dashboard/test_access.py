"""Signing in, what the read token sees, addresses under a prefix, and what the page asks for."""

import re

import pytest
from playwright.sync_api import expect

import seawall
from tests.support.actuator import TOKEN, fail
from tests.support.calls import Script
from tests.web.dashboard.browser import POLL_MS, button, link, rows
from tests.web.dashboard.service import READ_TOKEN, drain


def sign_in(page, token):
    page.get_by_label("The actuator's token").fill(token)
    page.keyboard.press("Enter")


def test_a_link_leads_to_its_view_under_a_prefix_after_signing_in(service, browser):
    async def mounted(scope, receive, send):
        await service.actuator({**scope, "root_path": "/ops/shop"}, receive, send)

    with seawall.web.ActuatorServer(mounted, "127.0.0.1", 0) as server:
        base, asked = f"{server.url}/ops/shop/", []
        page = browser.open(f"{base}dashboard/#/runs?tag=customer%3Dc-7")
        page.on("request", lambda request: asked.append(request.url))
        sign_in(page, "wrong")
        expect(page.get_by_role("alert")).to_have_text("That token was not accepted.")
        sign_in(page, TOKEN)
        link(page, "order-407").click()
        expect(page.locator("#journal")).to_contain_text("completed")
        page.go_back()
        expect(rows(page)).to_have_count(5)
        assert all(url.startswith((base, "data:")) for url in asked)


def test_a_mangled_token_is_asked_for_again_and_a_display_stays_signed_in(service, browser):
    page = browser.open(f"{service.page}#token=%E0%A4%A\u2026")
    expect(page.get_by_role("alert")).to_have_text("That token was not accepted.")
    assert page.url == service.page
    page.get_by_label("Stay signed in").check()
    sign_in(page, READ_TOKEN)
    expect(page.get_by_text("read-only")).to_be_visible()

    # A new tab has no session storage, as after a restart of the browser.
    page = page.context.new_page()
    page.goto(service.page)
    expect(page.get_by_text("read-only")).to_be_visible()
    # A proxy may answer 401 while the service restarts.
    page.route("**/dashboard/data", lambda route: route.fulfill(status=401, body="<p>Sign in"))
    expect(button(page, "Sign in")).to_be_visible()
    page.unroute("**/dashboard/data")
    button(page, "Sign out").click()
    expect(button(page, "Sign in")).to_be_visible()
    assert READ_TOKEN not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")


@pytest.mark.chaos
def test_it_works_where_the_browser_blocks_site_data(service, browser):
    page = browser.open("about:blank")
    page.add_init_script(
        """for (const name of ["localStorage", "sessionStorage"])
            Object.defineProperty(window, name, { get() { throw new DOMException("denied"); } });"""
    )
    page.goto(service.address("workers"))
    sign_in(page, TOKEN)
    expect(rows(page).first).to_be_visible()


def test_the_read_token_is_shown_types_and_no_data(service, browser):
    secret = "swordfish"
    queue, flow = (
        seawall.Queue("private", service.store),
        seawall.Workflow("private", service.store),
    )

    def refuse(_):
        raise seawall.PermanentError(secret)

    send = queue.task(name="send")(refuse)
    job = send.options(key=secret, partition=secret).enqueue(secret)
    flow.step(name="quote", signal="go")(lambda ctx: secret)
    flow.step(name="hotel")(refuse)
    flow.start(secret, id="trip-1", tags={"guest": secret}, partition=secret)
    flow.signal("trip-1", "go", secret, key=secret)
    drain(queue, flow)
    send.options(partition=secret).enqueue(secret)
    fail(service.breaker("private", sliding_window_size=1), OSError(secret))
    fail(service.breaker("private-keys", consecutive_failures=1).for_key(secret))
    service.health.add("private", Script(KeyError(secret)), timeout="30s", critical=False)

    page, finished = service.visit(browser, token=READ_TOKEN), []
    page.on("requestfinished", lambda request: finished.append(request))
    error = "seawall.PermanentError"
    for address, shown in (
        (service.address(), ["Last failure: OSError", "KeyError", "Open for 1 key"]),
        (service.address("jobs", queue="private"), [error]),
        (service.address("errors", queue="private"), [error]),
        (service.address("job", id=job.id), [error, "need the full token"]),
        (service.address("partitions", queue="private"), ["Needs the full token"]),
        (service.address("runs", workflow="private"), [error]),
        (service.address("run", workflow="private", id="trip-1"), [error, "step failed"]),
        (service.address("queues"), ["private"]),
        (service.address("workers"), ["release 1.0"]),
    ):
        page.goto(address)
        for text in shown:
            expect(page.locator(".view")).to_contain_text(text)
        assert not re.search(f"{secret}|undefined|null|NaN", page.locator("#app").text_content())
        assert set(page.locator(".view button").all_text_contents()) <= {"Search", "Copy"}
        assert page.locator("input[type=checkbox]").count() == 0
    assert finished and not [it.url for it in list(finished) if secret in it.response().text()]


@pytest.mark.chaos
def test_only_the_visible_view_polls(service, browser):
    page, asked = service.visit(browser, "jobs"), []
    expect(rows(page).first).to_be_visible()
    link(page, "Workers").click()
    expect(page.get_by_role("table", name="Workers")).to_be_visible()
    page.on("request", lambda request: asked.append(request.url.rpartition("actuator/")[2]))
    for path in ("dashboard/data", "workers"):
        with page.expect_request(f"**/actuator/{path}"):
            pass
    assert set(asked) == {"dashboard/data", "workers"}

    set_hidden = """(value) => {
        Object.defineProperty(document, "hidden", { value, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
        window.requests = 0;
        const send = fetch;
        fetch = (...all) => (window.requests++, send(...all));
    }"""
    page.evaluate(set_hidden, True)
    assert page.title() == "Workers · seawall"
    # This is longer than the longest interval, at the speed of these tests.
    page.wait_for_timeout(POLL_MS + 200)
    assert page.evaluate("window.requests") == 0
    with page.expect_request("**/actuator/workers"):
        page.evaluate(set_hidden, False)


@pytest.mark.chaos
def test_another_origins_page_can_neither_read_nor_act(service, browser):
    """Even where `authorize` trusts the browser, as one that goes by a cookie would."""
    trusting = seawall.web.Actuator(service.registry, authorize=lambda request: True)

    async def other_site(scope, receive, send):
        await send(
            {
                "type": "http.response.start",
                "status": 200,
                "headers": [(b"content-type", b"text/html")],
            }
        )
        await send({"type": "http.response.body", "body": b"<p>another site"})

    with (
        trusting.serve(0) as server,
        seawall.web.ActuatorServer(other_site, "127.0.0.1", 0) as other,
    ):
        page = browser.open(other.url)
        with page.expect_response(f"{server.url}/refresh") as refresh:
            page.evaluate(
                "url => { fetch(url, {method: 'POST', mode: 'no-cors'}).catch(() => 0) }",
                f"{server.url}/refresh",
            )
        assert refresh.value.status == 403
        read = "url => fetch(url).then(reply => reply.text(), () => 'unreadable')"
        assert page.evaluate(read, f"{server.url}/circuitbreakers") == "unreadable"
