"""A worker with no threads, whose rounds and attempts a test drives one by one."""

import threading
import time

from seawall.core.durations import SECOND
from seawall.testing import ManualClock
from seawall.work.execution import Executor
from seawall.work.storage import claims, partitions, runs
from seawall.work.storage.operations import MAX_BYTES, Batch
from seawall.work.storage.schema import SCHEMAS


class SteppedClock(ManualClock):
    """Moves only when the test moves it, but passes for a real clock. Its wall time is ahead."""

    is_manual = False

    def __init__(self):
        super().__init__()
        self.advance(1000)
        self.wall = lambda: self.now() + 5000 * SECOND
        self._older_threads = set(threading.enumerate()) - {threading.current_thread()}

    def sleep(self, duration):
        # An earlier test's thread may still try to store a late result, and must not move this.
        if threading.current_thread() in self._older_threads:
            time.sleep(duration / SECOND)
        else:
            super().sleep(duration)


class HoldingExecutor(Executor):
    """Keeps each attempt until the test ends it."""

    def __init__(self, concurrency, clock):
        super().__init__(concurrency, clock, 0, lambda: None)
        self.groups = {}

    def submit(self, group, attempts):
        self.groups |= dict.fromkeys(attempts, group)

    def abandon(self, attempt):
        attempt.abandoned_at = self.clock.now()
        self.groups[attempt].abandoned.add(attempt)

    def running(self):
        return list(self.groups)


class Rounds:
    """The host of one workflow's `scheduler`. It does what the poller would."""

    def __init__(self, workflow, clock, concurrency=8, id="me"):
        self.id, self.store, self.clock = id, workflow.store, clock
        self.executor = HoldingExecutor(concurrency, clock)
        self.held, self.wakes, self.expected, self.ending = [], 0, 0, False
        #: Of the last round: its batch of writes, its queries, and each journal that it read, with
        #: the page at which it began.
        self.writes, self.reads, self.journals = Batch(), 0, []
        self.scheduler = workflow.create_runner(self)
        for schema in SCHEMAS:
            self.store.ensure(schema)
        claims.register([self.scheduler.subscription.queue]).run(self.store)

    def release(self, claims):
        self.held = [each for each in self.held if each not in claims]

    def is_ending(self):
        return self.ending

    def wake(self):
        self.wakes += 1

    def expect(self, attempts):
        self.expected += attempts

    def free(self):
        return self.executor.concurrency - len(self.held) + self.scheduler.spare()

    def service(self, kind):
        return kind(self.store, self.id)

    def claim(self, count=1000, ahead=False):
        due = "UPDATE {jobs} SET state = 'ready' WHERE state = 'delayed' AND run_at <= {now}"
        self.store.execute(due)
        wanted = self.scheduler.subscription, count, MAX_BYTES
        taken = claims.claim(*wanted).run(self.store)
        taken = taken or partitions.claim("sqlite", *wanted).run(self.store).claims
        self.held += taken
        (self.scheduler.prefetch if ahead else self.scheduler.take)(taken)
        return taken

    def add(self, max_bytes=MAX_BYTES, meanwhile=lambda: None):
        """The first half of a round: reads, and prepares `writes`. Returns the claims it ends."""
        self.writes, self.reads, self.journals = Batch(max_bytes), 0, []
        self.scheduler.add_reads(reads := Batch(max_bytes))
        self.may_be_large = reads.may_be_large
        if reads:
            reads.send(self)()
        meanwhile()
        return self.scheduler.add_writes(self.writes)

    def batch(self, statements, **options):
        """Stands in for the store, to count the reads."""
        [(read_journals, _)] = runs.read([], 0).statements
        for sql, values in statements:
            if sql == read_journals:
                self.journals += [(job.split(":")[2], base) for job, base in values["wanted"]]
        self.reads = len(statements)
        return self.store.batch(statements, **options)

    read_batch = batch

    def commit(self):
        if self.writes:
            self.writes.send(self.store)()

    def round(self, after=0, max_bytes=MAX_BYTES):
        self.clock.advance(after)
        self.add(max_bytes)
        self.commit()

    def start(self, count=1000):
        """Claims runs, and makes their first round."""
        taken = self.claim(count)
        self.round()
        return taken

    @property
    def attempts(self):
        return self.executor.running()

    @property
    def running(self):
        """The run and the step of each attempt that the scheduler still waits for."""
        attempts = [each for each in self.attempts if each.abandoned_at is None]
        return [f"{each.context.run_id} {each.name}" for each in attempts]

    def finish(self, attempt=None, error=None):
        """Calls the function of the oldest attempt, or has it raise `error`."""
        attempt = attempt or self.attempts[0]
        result = None if error else attempt.call()
        attempt.end(self.clock)
        self.executor.groups.pop(attempt).abandoned.discard(attempt)
        attempt.finished(result, error)

    def step(self):
        """Ends every attempt, and makes a round."""
        for attempt in self.attempts:
            self.finish(attempt)
        self.round()

    def join(self):
        """Waits until late results are stored and events are delivered."""
        self.scheduler.join(time.monotonic() + 60)


def started(shop, *ids, **options):
    """Returns a worker that has made its first round, and these runs."""
    runs = [shop.trip.start(id=id) for id in ids]
    worker = shop.rounds(**options)
    worker.start()
    return worker, *runs
