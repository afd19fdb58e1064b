"""The dashboard in headless Chromium, against a real actuator, store and worker."""

import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

import seawall
from seawall.core.measures import Usage
from seawall.work.jobs.records import find_job
from tests.support.actuator import TOKEN, fail
from tests.support.calls import Script
from tests.support.tools import tool

MARKUP = "<img src=x onerror=alert(1)>"
# The page polls once a second, and most steps of a test wait for the next poll.
QUICK_POLLS = "const wait = setTimeout; setTimeout = (it, ms) => wait(it, ms === 1000 ? 150 : ms)"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def in_browser():
    """Runs `script(page)`. Playwright keeps an event loop on its thread, so it gets its own."""
    program = tool("chromium")
    with ThreadPoolExecutor(1) as thread:
        driver = thread.submit(lambda: sync_playwright().start()).result()
        browser = thread.submit(lambda: driver.chromium.launch(executable_path=program)).result()

        def visit(script, options):
            with browser.new_context(**options) as context:
                page, faults = context.new_page(), []
                page.add_init_script(f"{{ {QUICK_POLLS} }}")
                page.on("pageerror", lambda error: faults.append(error))
                page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
                page.on("console", lambda line: "Policy" in line.text and faults.append(line))
                script(page)
                assert faults == []

        yield lambda script, **options: thread.submit(visit, script, options).result()
        thread.submit(lambda: (browser.close(), driver.stop())).result()


@pytest.fixture
def shop(tmp_path):
    with ExitStack() as stack:
        url = str(tmp_path / "shop.db")
        store = stack.enter_context(seawall.connect(url))
        registry, health = stack.enter_context(seawall.Registry(store=store)), seawall.Health()
        actuator = seawall.web.Actuator(registry, health=health, token=TOKEN, read_token="look")
        server = stack.enter_context(actuator.serve(0))
        breaker = registry.add(seawall.CircuitBreaker("pay", sliding_window_size=4))
        page = f"{server.url}/actuator/dashboard"
        yield SimpleNamespace(**locals(), signed_in=f"{page}#token={TOKEN}")


def add_work(shop, text):
    """A dead job and a run that waits for approval, with `text` wherever users' text can go."""
    queue, trip = seawall.Queue(text, shop.store), seawall.Workflow("trip", shop.store)

    @queue.task
    def send(to):
        raise seawall.PermanentError(text)

    @trip.step(approval=text)
    def hotel(ctx):
        pass

    job, run = send.enqueue(text), trip.start({"note": text}, id=text)
    seawall.Worker(queue, trip).run_until_idle()
    return job, run


def confirm(page, button, reason="testing"):
    page.get_by_role("button", name=button).click()
    page.get_by_label("Reason").fill(reason)
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_signing_in(shop, in_browser):
    def script(page):
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(shop.page)
        for token, shown in (("wrong", "That token was not accepted."), ("look", "read-only")):
            page.get_by_label("The actuator's token").fill(token)
            page.keyboard.press("Enter")
            expect(page.get_by_text(shown)).to_be_visible()
        expect(page.get_by_text("All is well")).to_be_visible()
        expect(page.get_by_role("button", name="Force open")).to_have_count(0)
        assert all(url.startswith((shop.server.url, "data:")) for url in asked)

    in_browser(script)


def test_a_users_kinds_are_shown_whatever_they_declare(shop, in_browser, add_gate):
    add_gate(shop.registry, "bare")
    add_gate(shop.registry, "metered", usage=lambda values: Usage(3, 10, "tickets"))

    def script(page):
        page.goto(shop.signed_in)
        expect(page.locator(".tile")).to_have_count(2)
        expect(page.locator(".tile").first).to_contain_text("3 of 10")
        expect(page.locator(".tile").last).to_contain_text("bare")

    in_browser(script)


def test_it_follows_calls_and_states_and_notices_an_outage(shop, in_browser):
    def script(page):
        page.goto(shop.signed_in)
        expect(page.locator("#breakers .badge")).to_have_text("Closed")
        assert page.url == shop.page

        fail(shop.breaker, OSError("card network is away"), times=200)

        expect(page.get_by_text("pay is failing, and its breaker is open")).to_be_visible()
        expect(page.get_by_text("Last failure: OSError: card network is away")).to_be_visible()
        expect(page.locator("#traffic .area.refused")).to_be_attached()
        states = page.get_by_role("img", name=re.compile("States of pay: Closed for .*, Open for"))
        expect(states).to_be_visible()
        shop.server.close()
        expect(page.get_by_text("The actuator does not answer")).to_be_visible()

    in_browser(script)


def test_a_breaker_is_forced_and_released_by_keyboard(shop, in_browser):
    def script(page):
        page.goto(shop.signed_in)
        button = page.get_by_role("button", name="Force open pay")
        button.wait_for()
        for _ in range(3):
            page.keyboard.press("Tab")
        fail(shop.breaker)
        expect(page.locator("#traffic .area.bad")).to_be_attached()
        expect(button).to_be_focused()

        page.keyboard.press("Enter")
        page.keyboard.type("bad deploy\n")
        expect(page.get_by_text(re.compile("Held by token for another 30 min"))).to_be_visible()
        assert shop.breaker.state == "FORCED_OPEN"

        expect(page.get_by_role("button", name="Release pay")).to_be_focused()
        page.keyboard.press("Enter")
        page.keyboard.type("mended\n")
        expect(page.locator("#breakers .badge")).to_have_text("Closed")

    in_browser(script)


def test_markup_is_text_and_the_buttons_work(shop, in_browser):
    job, run = add_work(shop, MARKUP)
    fail(shop.registry.add(seawall.CircuitBreaker(MARKUP, sliding_window_size=1)), OSError(MARKUP))
    shop.registry.add(seawall.Bulkhead(MARKUP))
    shop.health.add(MARKUP, Script(OSError(MARKUP)))

    def script(page):
        page.goto(shop.signed_in)
        for card in ("breakers", "policies", "health", "queues", "runs", "events"):
            expect(page.locator(f"#{card}")).to_contain_text(MARKUP)
        expect(page.get_by_role("img", name=re.compile("approval hotel: waiting"))).to_be_visible()
        for button in (f"Force open {MARKUP}", "Redrive send", "Approve"):
            confirm(page, button, reason=MARKUP)
        expect(page.get_by_role("img", name=re.compile("approval hotel: granted"))).to_be_visible()
        assert page.locator("img").count() == 0
        expect(page.locator("#events")).not_to_contain_text("str:")
        page.get_by_label("Runs to show").select_option("Completed")
        expect(page.locator("#runs .rows > li")).to_have_count(0)

    in_browser(script)

    assert shop.registry.circuit_breaker(MARKUP).state == "FORCED_OPEN"
    assert find_job(shop.store, job.id).state == "ready"
    assert run.history()[-1].kind == "approval_granted"


def test_the_read_token_is_shown_types_and_no_data(shop, in_browser):
    secret = "swordfish"
    mail, trip = seawall.Queue("mail", shop.store), seawall.Workflow("trip", shop.store)

    def refuse(_):
        raise seawall.PermanentError(secret)

    mail.task(name="send")(refuse).enqueue(secret)
    trip.step(name="hotel")(refuse)
    trip.start(secret, id="trip-1")
    seawall.Worker(mail, trip).run_until_idle()
    fail(shop.breaker, OSError(secret), times=200)
    shop.health.add("db", Script(KeyError(secret)), timeout="30s")

    def script(page):
        page.goto(f"{shop.page}#token=look")
        expect(page.locator("#breakers")).to_contain_text("Last failure: OSError")
        expect(page.locator("#health")).to_contain_text("KeyError")
        expect(page.locator("#queues")).to_contain_text("send(…)seawall.PermanentError · 1 attempt")
        page.get_by_role("button", name="trip-1").click()
        expect(page.locator(".run-details p.note")).to_have_text("seawall.PermanentError")
        shown = page.locator("main").text_content()
        assert secret not in page.content() and not re.search("undefined|null", shown)

    in_browser(script)


def test_a_runs_items_and_waits_are_shown(shop, in_browser):
    payout = seawall.Workflow("payout", shop.store)
    payout.step(name="pay", each=lambda ctx: [1, 2, 3])(lambda ctx: None)
    payout.step(name="confirm", signal="settled", group="end")(lambda ctx: None)
    payout.step(name="remind", delay="3d", group="end")(lambda ctx: None)
    payout.start(id="monday")
    seawall.Worker(payout).run_until_idle()

    def script(page):
        page.goto(shop.signed_in)
        details = page.locator(".run-details")
        for text in ("pay: 3 completed", "Waits for the signal settled", "Sleeps until"):
            expect(details).to_contain_text(text)
        expect(details.get_by_role("button")).to_have_text(["Cancel"])

    in_browser(script)


def test_it_fits_a_phone_in_either_theme(shop, in_browser):
    add_work(shop, "long" * 40)
    fail(
        shop.registry.add(seawall.CircuitBreaker("long" * 40, sliding_window_size=1)),
        OSError("x" * 500),
    )

    def script(page):
        page.goto(shop.signed_in)
        expect(page.get_by_role("button", name="Approve")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        expect(page.locator("body")).to_have_css("background-color", "rgb(12, 18, 22)")
        page.get_by_role("button", name="Light").click()
        page.reload()
        expect(page.locator("body")).to_have_css("background-color", "rgb(243, 245, 246)")

    in_browser(script, viewport={"width": 360, "height": 740}, color_scheme="dark")


def test_another_origins_page_can_neither_read_nor_act(shop, in_browser):
    """Even where `authorize` trusts the browser, as one that goes by a cookie would."""
    trusting = seawall.web.Actuator(shop.registry, authorize=lambda request: True)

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

        def script(page):
            page.goto(other.url)
            with page.expect_response(f"{server.url}/refresh") as refresh:
                page.evaluate(
                    "url => { fetch(url, {method: 'POST', mode: 'no-cors'}).catch(() => 0) }",
                    f"{server.url}/refresh",
                )
            assert refresh.value.status == 403
            read = "url => fetch(url).then(reply => reply.text(), () => 'unreadable')"
            assert page.evaluate(read, f"{server.url}/circuitbreakers") == "unreadable"

        in_browser(script)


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


def test_the_dashboard_command_controls_other_processes(shop, launch, in_browser):
    address = launch("dashboard", "--store", shop.url)
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/actuator/dashboard#token=\S{32}", address)

    def script(page):
        page.goto(address)
        confirm(page, "Force open pay")
        expect(page.locator("#breakers .badge")).to_have_text("Forced open")

    in_browser(script)

    assert shop.breaker.state == "FORCED_OPEN"


def test_the_demo(launch, in_browser):
    address = launch("demo", "--dashboard")

    def script(page):
        page.goto(address)
        expect(page.locator("#traffic .area.good")).to_be_attached()
        for card in ("breakers", "policies", "health", "queues", "runs", "leaders"):
            expect(page.locator(f"#{card}")).to_be_visible()

    in_browser(script)
