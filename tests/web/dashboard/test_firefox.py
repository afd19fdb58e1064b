"""One pass in Firefox: signing in, every view, a search, exact values and an action."""

import re

import pytest

from tests.support.actuator import TOKEN
from tests.web.dashboard.firefox import ENTER, firefox
from tests.web.dashboard.service import every_view
from tests.web.dashboard.test_details import BIG, MARKUP

HEADINGS = (
    *("Overview", "Queues", "Largest partitions", "Jobs", "Dead jobs by error", "Runs"),
    *("Schedules", "Workers", "Audit trail", "Latest failure", "Items and child runs", "Journal"),
)


@pytest.mark.chaos
@pytest.mark.timeout(300)
def test_in_firefox(service, tmp_path):
    (job,) = service.dead_jobs("firefox", [[BIG, MARKUP]])
    (tmp_path / "profile").mkdir()
    with firefox(tmp_path / "profile") as window:
        window.call("Navigate", url=service.page)
        window.type("[name=token]", TOKEN + ENTER)
        for address, heading in zip(every_view(service), HEADINGS, strict=True):
            window.call("Navigate", url=address)
            assert not re.search(r"undefined|NaN|\[object", window.wait_for(heading)), address
            assert window.evaluate("document.querySelectorAll('.view [role=alert]').length") == 0

        window.click("nav a[href='#/jobs']")
        window.type("[role=search] [name=id]", f"{job.id}{ENTER}")
        window.click(f"tbody:not(:has(tr + tr)) a[href*='{job.id}']")
        shown = window.wait_for("Traceback")
        assert str(BIG) in shown and MARKUP in shown
        window.click("button[aria-label^='Retry job']")
        window.type("dialog [name=reason]", f"from Firefox{ENTER}")
        window.wait_for("from Firefox")
        assert job.state == "ready"
        window.call("Back")
        window.wait_for("1 job")
