"""The page where services put it: behind a proxy, in FastAPI and Django, and on other stores."""

import re

from fastapi import FastAPI
from playwright.sync_api import expect

import seawall
from tests.support.actuator import TOKEN
from tests.support.stores import on
from tests.web.dashboard.browser import act, button, link, rows, show
from tests.web.dashboard.nginx import Nginx
from tests.web.dashboard.service import Service


def test_in_fastapi_behind_nginx_with_tls_a_prefix_and_authorize(tmp_path, browser):
    def authorize(request):
        user = request.headers.get("x-forwarded-user")
        return user if user == "ann" or not request.acting else None

    options = {"token": None, "read_token": None, "authorize": authorize}
    with Service(str(tmp_path / "shop.db"), **options) as service:
        app = FastAPI()
        app.mount("/actuator", service.actuator)
        server = service.stack.enter_context(seawall.web.ActuatorServer(app, "127.0.0.1", 0))
        nginx = service.stack.enter_context(Nginx(server.url, users=["ann", "bob"]))
        service.page = f"{nginx.url}/dashboard"
        (job,) = service.dead_jobs("mail/eu", ["swordfish"])
        address = service.address("job", id=job.id)

        # A browser marks the request for a link in a ticket as one from another site.
        ann, asked = browser.open("about:blank", **nginx.signed_in("ann")), []
        ann.on("request", lambda request: asked.append(request.url))
        ann.set_content(f'<a href="{address}">ticket</a>')
        link(ann, "ticket").click()
        expect(ann.locator("#values")).to_contain_text("swordfish")
        act(ann, f"Retry job {job.id} (send)", "fixed")
        assert job.state == "ready"
        assert all(url.startswith((f"{nginx.url}/", "data:")) for url in asked)

        bob = browser.open(address, **nginx.signed_in("bob"))
        expect(bob.locator("#actions li")).to_have_text([re.compile("^ann retried job")])
        expect(bob.get_by_text("read-only")).to_be_visible()
        assert "swordfish" not in bob.locator("#app").text_content()

        server.close()
        expect(bob.locator(".headline")).to_contain_text("not the actuator's (status 502)")


def test_in_django_under_six_workers_a_change_is_one_lasting_entry(start, browser):
    server = start("-m gunicorn --bind fd://FD --workers 6 --preload with_django:app", store=True)
    page = browser.open(f"{server.http.base_url}/actuator/dashboard#token={TOKEN}")
    expect(page.locator(".view-heading")).to_contain_text("6 server processes")
    act(page, "Force open pay", "bad deploy", by="ann")
    expect(page.locator("#breakers")).to_contain_text("Held by ann (token): bad deploy")
    expect(page.locator("#breakers")).not_to_contain_text("of 6 processes")
    entry = [re.compile(r"ann \(token\) forced open .*pay.*bad deploy")]
    expect(page.locator("#changes li")).to_have_text(entry)

    server.stop()
    with Service(str(server.store)) as other_host:
        page.goto(f"{other_host.page}#token={TOKEN}")
        expect(page.locator("#changes li")).to_have_text(entry)


@on("redis")
def test_on_redis_it_has_breakers_and_the_audit_trail_and_no_durable_work(site, browser):
    with Service(site.url, site.namespace) as service:
        service.breaker("pay")
        elsewhere = service.stack.enter_context(seawall.Registry(store=site.connect()))
        elsewhere.overrides.force("pay", "FORCED_OPEN", by="cy", reason="bad deploy")
        page = service.visit(browser)
        expect(page.locator(".headline")).to_have_text("Breaker pay is forced open")
        expect(page.locator(".top nav a")).to_have_text(["Overview", "Audit trail"])
        act(page, "Release pay", "rolled back", by="ann")
        expect(button(page, "Force open pay")).to_be_visible()
        expect(page.locator(".headline")).to_have_text("All is well")

        show(page, service.address("audit"))
        entries = ["released.*ann.*rolled back", "forced open.*cy.*bad deploy"]
        expect(rows(page)).to_have_text([re.compile(it) for it in entries])
        page.goto(service.address("jobs"))
        expect(page.locator(".view")).to_contain_text("need a store on SQLite or PostgreSQL")
