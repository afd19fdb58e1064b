"""A worker of one queue, with the test in place of the poller."""

import threading

import seawall
from seawall.core.durations import SECOND
from seawall.work.execution import Executor
from seawall.work.storage import claims
from seawall.work.storage.operations import MAX_BYTES, Batch
from tests.support.calls import Script, eventually


class Host:
    """A worker of the queue `q`, with two slots.

    The task `t` takes two seconds and then calls `function`. The task `hang` waits for `gate`.
    """

    id = "me"

    def __init__(self, store, clock, **settings):
        retry = seawall.Retry("twice", max_attempts=2, wait_duration="1h")
        self.store, self.clock = store, clock
        self.queue = seawall.Queue("q", store, **{"lease": "1h", "retry": retry, **settings})
        self.function, self.released, self.expected, self.wakes = Script("done"), [], [], []
        self.task = self.queue.task(name="t")(lambda *_: clock.advance(2) or self.function())
        self.gate, self.hanging = threading.Event(), []
        self.hang = self.queue.task(name="hang")(
            lambda: self.hanging.append(seawall.current_job()) or self.gate.wait(60)
        )
        self.release, self.expect = self.released.extend, self.expected.append
        self.wake, self.is_ending = lambda: self.wakes.append(None), lambda: False
        self.executor = Executor(2, clock, SECOND, self.wake)
        self.runner = self.queue.create_runner(self)

    def claim(self, count=1, inline=1000, **fields):
        """Claims jobs, whether they are due or not, and gives their claims these `fields`."""
        self.store.execute("UPDATE {jobs} SET run_at = 0 WHERE state = 'delayed'")
        claims.promote("q").run(self.store)
        taken = claims.claim(self.runner.subscription, count, inline).run(self.store)
        for claim in taken:
            for name, value in fields.items():
                setattr(claim, name, value)
        self.runner.take(taken)
        return taken

    def work(self, **fields):
        """Runs one job, and does not store its result yet."""
        self.claim(**fields)
        eventually(self.runner.spare)

    def start_hanging(self, count=1, **fields):
        """Returns the jobs, and their claims."""
        jobs, wanted = self.hang.enqueue_many([()] * count), len(self.hanging) + count
        taken = self.claim(count, **fields)
        eventually(lambda: len(self.hanging) == wanted)
        return jobs, taken

    def turn(self, max_bytes=MAX_BYTES):
        for add in (self.runner.add_reads, self.runner.add_writes):
            add(batch := Batch(max_bytes))
            if batch:
                batch.send(self.store)()

    def close(self):
        self.gate.set(), self.executor.close()
