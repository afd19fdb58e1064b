"""What the service, the harness and the checks agree on: durations, limits and names.

A job is named `QUEUE/PARTITION/ROUND/N`, and a run `WORKFLOW.VARIANT.ROUND.N`. A step or an undo
of that run is named `RUN/STEP`.
"""

from typing import NamedTuple

JOBS_PER_ROUND, RUNS_PER_ROUND = 1000, 100
#: The producer sends a round when the round this many before it has ended.
ROUNDS_AHEAD = 12
CONCURRENCY = 128
ITEMS, MAX_ITEMS = 5, 2
MAX_CAPPED, MAX_CAPPED_PER_PARTITION = 12, 2
#: The permits and the period in seconds: of each partition of `tenants`, and of all of `metered`.
RATES = {"tenants": (10, 0.5), "metered": (25, 0.25)}
#: Seconds between two ticks of a schedule.
TICK = 1
#: A process that was kept from running for this many seconds was not healthy.
MAX_PAUSE = 0.5
#: How long the harness waits for any sign of progress, in seconds.
PATIENCE = 240


class Pace(NamedTuple):
    """The durations of a soak, in seconds."""

    lease: float
    grace: float
    #: How long a fault lasts, and the time between two.
    outage: float
    calm: float
    #: The time between two measurements of the processes and the store.
    sampling: float
    #: How long finished work is kept. A producer that repeats a call relies on it.
    retention: float
    workers: int
    #: A long soak also runs the travel shop, and checks that sizes level off.
    is_long: bool


PACES = {
    # The default lease. An outage outlasts it, and two timeouts of a store operation.
    "full": Pace(15, 5, outage=23, calm=8, sampling=1, retention=90, workers=4, is_long=True),
    "short": Pace(
        3, 1, outage=0.8, calm=0.2, sampling=0.25, retention=600, workers=2, is_long=False
    ),
}


def stages(run):
    """Returns the steps that `run` must make, as lists. Each list ends before the next begins.

    The variant `fails` gives up at its last step. A name that ends in `=N` got the signal N.
    """
    workflow, variant, *_ = run.split(".")
    order, items = [["reserve", "screen"], ["ship"]], [f"pay {n}" for n in range(ITEMS)]
    if variant != "fails":
        return {
            "order": order,
            "invoice": [["deposit=1"], ["balance=2"]],
            "payout": [items, ["close"]],
            "basket": [["open"], *order],
            "transfer": [["debit"], ["credit"]],
        }[workflow]
    undone = [["reserve", "screen"], ["undo reserve", "undo screen"]]
    return {
        "order": undone,
        "payout": [items, [f"undo {item}" for item in items]],
        "basket": [["open"], *undone, ["undo open"]],
    }[workflow]
