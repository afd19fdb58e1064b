"""The leader-only job: of all web processes, one reports to the staff each minute."""

from contextlib import suppress
from datetime import UTC, datetime

import seawall
from seawall.work.workflow import count_runs

from .emails import send
from .settings import store
from .trips import trip

reporter = seawall.LeaderElection("reporter", store)


def report(term: seawall.Term, now: datetime) -> None:
    minute = f"{now:%Y-%m-%d %H:%M}"
    stuck = count_runs(store).get(trip.name, {}).get("needs_attention", 0)
    subject = f"Report {minute}: {stuck} orders need attention"
    # The term keeps out a leader that was replaced; the key allows one report a minute.
    send.options(term=term, key=minute).enqueue("staff@example.org", subject)


def keep_reporting(term: seawall.Term) -> None:
    while term.active:
        with suppress(seawall.StoreUnavailable, seawall.LeadershipLost):
            report(term, datetime.now(UTC))
        term.sleep("15s")
