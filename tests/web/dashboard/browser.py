"""A headless browser, and the steps that most tests take in it."""

from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect, sync_playwright

from tests.support.tools import tool

PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True}
# Many steps of a test wait for the page's next poll, so its timers are cut to this. Shorter ones
# would use much CPU time on a busy machine, where each test lasts longer.
POLL_MS = 800
_QUICK_POLLS = f"""{{
    const wait = setTimeout;
    setTimeout = (then, ms) => wait(then, ms <= 5000 ? Math.min(ms, {POLL_MS}) : ms);
}}"""
_STORE_TOKEN = "origin === 'null' || sessionStorage.setItem('seawall token /actuator/', {!r})"
# Without these, Chromium emulates a graphics card.
_FLAGS = ["--disable-gpu", "--disable-software-rasterizer"]

expect.set_options(timeout=30_000)


class Browser:
    """One Chromium for many tests. It has a thread, since Playwright keeps an event loop there."""

    def __init__(self):
        options = {"executable_path": tool("chromium"), "args": _FLAGS}
        self._thread = ThreadPoolExecutor(1)
        self._driver = self._call(lambda: sync_playwright().start())
        self._browser = self._call(lambda: self._driver.chromium.launch(**options))
        self._faults = []

    def run(self, test):
        """Call `test` on the browser's thread. A script error or a CSP violation fails it."""

        def run_and_close():
            self._faults.clear()
            try:
                test()
            finally:
                for context in self._browser.contexts:
                    context.close()
                assert self._faults == [], self._faults

        self._call(run_and_close)

    def open(self, address, *, token=None, quick_polls=True, **options):
        """Return a page at `address`, as a new person sees it: only `token` is stored yet."""
        context = self._browser.new_context(**options)
        if quick_polls:
            context.add_init_script(_QUICK_POLLS)
        if token:
            context.add_init_script(_STORE_TOKEN.format(token))
        context.on("weberror", lambda error: self._faults.append(error.error.stack))
        context.on("dialog", lambda dialog: (self._faults.append(dialog), dialog.dismiss()))
        context.on("console", lambda line: "Policy" in line.text and self._faults.append(line))
        page = context.new_page()
        page.goto(address)
        return page

    def close(self):
        self._call(lambda: (self._browser.close(), self._driver.stop()))
        self._thread.shutdown()

    def _call(self, work):
        return self._thread.submit(work).result()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def rows(page):
    return page.locator("tbody tr")


def show(page, address, text=""):
    """Go to a view, and wait until it has loaded and has a card with `text`."""
    # The page draws the view before a listener that is added later is called.
    page.evaluate(
        """(address) => address === location.href || new Promise((drawn) => {
            addEventListener("hashchange", () => drawn(), { once: true });
            location.href = address;
        })""",
        address,
    )
    expect(page.locator(".view .card").filter(has_text=text).first).to_be_visible()
    expect(page.get_by_text("Loading…")).to_have_count(0)


def submit(page, reason="testing", by=None):
    """Fill in the open dialog, and confirm it."""
    if by is not None:
        page.get_by_label("Your name").fill(by)
    page.get_by_label("Reason").fill(reason)
    page.keyboard.press("Enter")


def act(page, name, reason="testing", by=None):
    """Press a button, confirm its dialog, and expect the action to be accepted."""
    button(page, name).click()
    submit(page, reason, by)
    expect(page.get_by_role("dialog")).to_be_hidden()


def search(page, **fields):
    """Search with these fields, by their names, and with the others as they are."""
    for name, value in fields.items():
        page.locator(f"form[role=search] [name={name}]").fill(value)
    button(page, "Search").click()


def tab_to(page, target):
    """Press Tab until `target` has the focus."""
    target.wait_for()
    for _ in range(80):
        if target.evaluate("it => it === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab does not reach {target}")


def clipped(page):
    """Return the texts that are cut off or lie outside the window, but for lists' previews."""
    return page.evaluate(
        """() => [...document.querySelectorAll("#app *, dialog[open] *")]
            .filter((it) => !it.closest(".clamp, .unseen, .skip, svg, select"))
            .filter((it) => it.checkVisibility())
            .filter((it) => it.getBoundingClientRect().right > innerWidth + 1
                || (getComputedStyle(it).overflowX !== "visible" && it.textContent
                    && it.scrollWidth > it.clientWidth + 1))
            .map((it) => it.outerHTML.slice(0, 120))"""
    )
