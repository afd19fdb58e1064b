"""What must hold after a soak. Each check yields a line for each thing that is wrong."""

from collections import Counter
from dataclasses import dataclass
from statistics import median

# What a figure may gain from the third quarter of the run to the last: a share, plus an amount.
ALLOWED = {
    "store MB": (0.15, 0.5),
    "MB": (0.02, 0.5),
    "threads": (0.1, 4),
    "files and sockets": (0.1, 4),
    "connections": (0.1, 4),
}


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


def broken_reports(placed, minutes):
    subjects = [mail["subject"] for mail in placed["mail"].values()]
    reports = Counter(it.rpartition(":")[0] for it in subjects if it.startswith("Report"))
    yield from (f"{name} was sent {count} times" for name, count in reports.items() if count > 1)
    if len(reports) < minutes / 2:
        yield f"only {len(reports)} reports were sent in {minutes:g} minutes"


def busiest(calls, seconds):
    """Return the highest number of calls in any window of that many seconds."""
    return max(sum(calls[start + n] for n in range(seconds)) for start in calls)


def quarters(samples):
    """Each figure's level in each quarter. A sample is (share of the run, figures).

    Sizes give their median. Counts jump with each backlog, so they give their lowest, which only a
    leak keeps raising.
    """
    return {
        name: [
            (median if name.endswith("MB") else min)(
                figures[name] for at, figures in samples if quarter <= at * 4 < quarter + 1
            )
            for quarter in range(4)
        ]
        for name in samples[0][1]
    }


def growth(figures):
    for name, (*_, before, after) in figures.items():
        share, amount = next(ALLOWED[unit] for unit in ALLOWED if name.endswith(unit))
        if after > before * (1 + share) + amount:
            yield f"{name} is still growing: {before:.1f}, then {after:.1f}"
