"""What the three applications share. The test gives the configuration and the store."""

import os

import seawall

registry = seawall.configure(os.environ["CONFIG"])
store = seawall.connect(os.environ["STORE"]) if os.environ["STORE"] else None
actuator = seawall.web.Actuator(registry, store=store, token=os.environ["TOKEN"])


@seawall.protect("pay")
def pay(fails):
    if fails:
        raise OSError(f"refused in {os.getpid()}")


def answer(fails=False):
    try:
        pay(fails)
    except (OSError, seawall.Rejected) as error:
        outcome = type(error).__name__
    else:
        outcome = "paid"
    attempts = registry.retry("pay").settings.max_attempts
    return {"pid": os.getpid(), "outcome": outcome, "attempts": attempts}


# A call at import: once in the master with --preload, and otherwise once in each worker.
answer()
