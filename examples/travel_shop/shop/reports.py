"""A schedule: each morning, one worker tells the staff which orders need attention."""

from .emails import emails, send
from .trips import trip


@emails.task
def report() -> None:
    orders = ", ".join(run.id for run in trip.runs("needs_attention", limit=20))
    send.enqueue("staff@example.org", f"Orders that need attention: {orders or 'none'}")


report.schedule(cron="0 7 * * *", tz="Europe/Lisbon")
