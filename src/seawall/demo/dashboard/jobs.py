"""The shop's jobs: emails, and a scheduled report that records its progress."""

import time

from seawall.core.errors import PermanentError
from seawall.policies import Retry
from seawall.stores import Store
from seawall.work import Queue, current_job

_SUBJECTS = {"receipt": "Your receipt", "offer": "Offers of the week", "reminder": "Your trip"}
_REPORT_PAGES = 40


class ShopJobs:
    """The shop's queues, with their tasks and schedules."""

    def __init__(self, store: Store) -> None:
        emails, reports = Queue("emails", store, max_running=4), Queue("reports", store)
        self.queues = (emails, reports)
        self.send = emails.task(retry=Retry("email", max_attempts=1))(send)
        report = reports.task(sales_report)
        report.schedule(every="30s", args=["today"], name="sales-today")
        report.schedule(cron="0 2 * * MON", tz="UTC", args=["week"], name="sales-weekly")
        monthly = report.schedule(cron="0 3 1 * *", tz="UTC", args=["month"], name="sales-monthly")
        monthly.pause(by="deploy script", reason="the new tax rates are not loaded yet")


def send(to: str, template: str) -> str:
    if "." not in to.partition("@")[2]:
        raise PermanentError(f"{to} is not an address")
    subject = _SUBJECTS[template]
    time.sleep(0.45)
    return subject


def sales_report(period: str) -> dict[str, str | int]:
    for page in range(_REPORT_PAGES):
        current_job().progress(page / _REPORT_PAGES)
        time.sleep(0.1)
    return {"period": period, "pages": _REPORT_PAGES}
