"""What must hold in the travel shop. Each check yields a line for each thing that is wrong."""

from collections import Counter
from dataclasses import dataclass


@dataclass
class Order:
    id: str
    bookable: bool
    status: str = "unsent"


def broken_orders(orders, placed):
    """Compare what each customer was told with what the partners hold."""
    held = [
        Counter(request["order"] for request in placed[partner].values())
        for partner in ("airline", "hotel", "bank")
    ]
    mails = Counter(mail["subject"] for mail in placed["mail"].values())
    for order in orders:
        due = "completed" if order.bookable else "compensated"
        bookings = [each[order.id] for each in held]
        told = [mails[f"Order {order.id}: {it}"] for it in ("received", "confirmed", "cancelled")]
        expected = ([1, 1, 1], [1, 1, 0]) if order.bookable else ([0, 0, 0], [1, 0, 1])
        if order.status not in (due, "expired") or (bookings, told) != expected:
            yield (
                f"{order.id} is {order.status} and should be {due}; seat, room, payment: "
                f"{bookings}; e-mails of receipt, confirmation, cancellation: {told}"
            )


def busiest(calls, seconds):
    """Return the highest number of calls in any window of that many seconds."""
    return max(sum(calls[start + n] for n in range(seconds)) for start in calls)


def broken_quota(calls, quota):
    # Ten seconds touch eleven of the limiter's cycles, and one more is for calls in transit.
    if (most := busiest(calls, 10)) > 12 * quota:
        yield f"the airline got {most} calls in 10 s, with a quota of {quota} a second"


def server_errors(replies):
    if replies[500]:
        yield f"{replies[500]} requests got a 500"
