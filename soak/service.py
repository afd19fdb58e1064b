"""The queues, workflows and schedules of the soak. `seawall worker` runs this module.

Each attempt does nothing but write to the ledger, which stands for its effect. Each process that
imports this module also competes in an election.
"""

import logging
import os
import threading
import time
from contextlib import suppress

import seawall
from seawall.events import RunCompensated, RunCompleted
from soak import plan
from soak.ledger import Writer

pace = plan.PACES[os.environ["SOAK_PACE"]]
ledger = Writer(os.environ["SOAK_LEDGER"])
if pace.is_long:
    from shop.settings import store
else:
    store = seawall.connect()

# Attempts fail on purpose. Any traceback that is left in the log is a fault.
logging.basicConfig(level="WARNING", format="%(created).2f %(message)s")
logging.getLogger("seawall").addFilter(lambda record: not hasattr(record, "error_type"))
logging.getLogger("seawall").setLevel("WARNING")

# No number of lost leases makes work give up.
SETTINGS = {
    "lease": pace.lease,
    "retention": pace.retention,
    "retry": seawall.Retry("again", max_attempts=100, wait_duration="100ms"),
}


def attempt(name, key, context, seconds=0, is_flaky=False):
    since = time.time()
    if is_flaky and context.attempt == 1:
        ledger.note("failed", name, key, context.fence, since)
        raise ConnectionError
    if seconds > 0.1:
        ledger.note("began", name, key, context.fence, since)
    if seconds:
        time.sleep(seconds)
    ledger.note("done", name, key, context.fence, since)


def work(name, seconds=0, is_flaky=False):
    job = seawall.current_job()
    attempt(name, job.id, job, seconds, is_flaky)


async def work_async(name):
    work(name)


def tick(schedule):
    work(f"{schedule}/{seawall.current_job().scheduled_for.timestamp():.0f}")


def queue(name, **settings):
    return seawall.Queue(name, store, **SETTINGS, **settings)


def limiter(name):
    permits, period = plan.RATES[name]
    return seawall.RateLimiter(
        name, limit_for_period=permits, limit_refresh_period=period, algorithm="sliding_window"
    )


plain = queue("plain")
ordered = queue("ordered", ordered=True)
capped = queue(
    "capped", max_running=plan.MAX_CAPPED, max_running_per_partition=plan.MAX_CAPPED_PER_PARTITION
)
tenants = queue("tenants", rate_limiter_per_partition=limiter("tenants"))
metered = queue("metered", rate_limiter=limiter("metered"))
tasks = {each.name: each.task(work) for each in (plain, ordered, capped, tenants, metered)}
tasks["async"] = plain.task(work_async)


def workflow(name, **settings):
    declared = seawall.Workflow(name, store, undo_retry=SETTINGS["retry"], **SETTINGS, **settings)
    for event, status in ((RunCompleted, "completed"), (RunCompensated, "compensated")):
        declared.subscribe(
            lambda it, status=status: ledger.note("status", it.run_id, status), event
        )
    return declared


def add_step(declared, name, *, is_last=False, seconds=0, **settings):
    """The input of each run is the name of the run that the producer started."""

    def title(ctx):
        return f"{name} {ctx.item}" if "each" in settings else name

    @declared.step(name=name, **settings)
    def step(ctx):
        variant = ctx.input.split(".")[1] if is_last else None
        if variant == "fails":
            raise seawall.PermanentError
        signal = f"={ctx.signal}" if "signal" in settings else ""
        duration = 1.3 * pace.lease if variant == "slow" else seconds
        attempt(f"{ctx.input}/{title(ctx)}{signal}", ctx.key, ctx, duration, variant == "flaky")

    if not is_last:
        step.undo(lambda ctx: attempt(f"{ctx.input}/undo {title(ctx)}", ctx.step_key, ctx))


order = workflow("order")
add_step(order, "reserve", group="checks")
add_step(order, "screen", group="checks")
add_step(order, "ship", is_last=True)

invoice = workflow("invoice")
add_step(invoice, "deposit", signal="paid")
add_step(invoice, "balance", signal="paid", is_last=True)

payout = workflow("payout")
items = list(range(plan.ITEMS))
add_step(payout, "pay", each=lambda ctx: items, max_running=plan.MAX_ITEMS, seconds=0.01)
add_step(payout, "close", is_last=True)

basket = workflow("basket")
add_step(basket, "open")
basket.child(order)

transfer = workflow("transfer", ordered=True)
add_step(transfer, "debit")
add_step(transfer, "credit", is_last=True)

closing = workflow("closing")


@closing.step
def book(ctx):
    attempt(f"tick of a run/{ctx.scheduled_for.timestamp():.0f}", ctx.key, ctx)


workflows = {each.name: each for each in (order, invoice, payout, basket, transfer)}
every_tick, ticking = {"every": plan.TICK, "missed": "all", "overlap": True}, plain.task(tick)
schedules = [
    ticking.schedule(name="jobs", args=["tick of a job"], **every_tick),
    closing.schedule(**every_tick),
    # With the default settings, it skips ticks.
    ticking.schedule(name="some", args=["some ticks"], cron="* * * * * *"),
]


def lead():
    election = seawall.LeaderElection("leader", store, lease=pace.lease)
    while True:
        with suppress(seawall.StoreUnavailable, seawall.NotElected), election.lead(0) as term:
            since = time.time()
            term.sleep(pace.lease / 5)
            until = time.time()
            if term.active:
                ledger.note("term", until, fence=term.fence, since=since)
        time.sleep(pace.lease / 4)


threading.Thread(target=lead, daemon=True).start()
