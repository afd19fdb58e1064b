"""Test helpers that script a function's outcomes, collect events and wait for conditions."""

import asyncio
import os
import time
import warnings


class Script:
    """A fake function that returns or raises each outcome in turn, then repeats the last."""

    def __init__(self, *outcomes):
        self.outcomes = outcomes
        self.calls = 0

    def __call__(self, *args, **kwargs):
        outcome = self.outcomes[min(self.calls, len(self.outcomes) - 1)]
        self.calls += 1
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome


def record(source, *types):
    """A list that collects the events of `source`."""
    events = []
    source.subscribe(events.append, *types)
    return events


def types_of(events):
    return [event.type for event in events]


def eventually(condition, timeout=10):
    """Poll until `condition()` is true, and return it. For other threads and processes."""
    give_up_at = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < give_up_at, f"still false after {timeout} s"
        time.sleep(0.005)
    return result


async def settle():
    """Let every task that can run, run."""
    for _ in range(20):
        await asyncio.sleep(0)


def holds_after_fork(condition):
    """Whether `condition()` is true in a forked child."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            os._exit(0 if condition() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0
