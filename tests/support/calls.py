"""Small tools for scripting calls and watching what follows."""

import asyncio
import time


class Script:
    """A function that gives its outcomes in turn, raising the exceptions, and repeats the last."""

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
    """Give `condition()` once it is true. For other threads and processes, which send no signal."""
    give_up_at = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < give_up_at, f"still false after {timeout} s"
        time.sleep(0.005)
    return result


async def settle():
    """Let every task that can run, run."""
    for _ in range(20):
        await asyncio.sleep(0)
