"""The e-mail queue: messages wait in the store while the mail service is down."""

import seawall

from . import partners
from .settings import RETENTION, registry, store

emails = seawall.Queue(
    "emails",
    store,
    max_running=4,
    ordered=True,  # Within one order, "confirmed" never overtakes "received".
    retry=registry.retry("background"),
    retention=RETENTION,
)


@emails.task
def send(to: str, subject: str) -> None:
    # A job can run twice, but keeps its id, so the message goes out once.
    partners.mail.place({"to": to, "subject": subject}, key=seawall.current_job().id)
