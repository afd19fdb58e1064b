"""The payout workflow. As a program, it is a worker: `payout_workflow STORE BANK_PORT`."""

import logging
import sys

from seawall.core.errors import PermanentError
from seawall.core.log import log
from seawall.demo.trip.services import Client, Unavailable
from seawall.stores import Store, connect
from seawall.work import StepContext, Worker, Workflow

MAX_RUNNING = 16


def declare(store: Store, port: int) -> Workflow:
    """Return the workflow, which calls the bank on `port`."""
    bank, payout = Client(port), Workflow("payout", store, lease="1s", complete_by="20s")

    @payout.step(signal="funded", each=lambda ctx: ctx.input, max_running=MAX_RUNNING)
    def pay(ctx: StepContext) -> str:
        try:
            return bank.book(ctx.key, ctx.run_id, ctx.item)
        except Unavailable:
            raise PermanentError(f"{ctx.item} has closed its account") from None

    @pay.undo
    def reverse(ctx: StepContext) -> None:
        bank.cancel(ctx.step_key)

    return payout


if __name__ == "__main__":
    log.addHandler(logging.NullHandler())  # The scene reports the failures itself.
    workflow = declare(connect(sys.argv[1]), int(sys.argv[2]))
    with Worker(workflow, concurrency=MAX_RUNNING, grace=0):
        sys.stdin.read()  # Returns when the demo's process ends, even if it is killed.
