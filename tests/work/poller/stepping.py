"""A real poller on a real store, whose thread goes from one sleep to the next when a test says."""

import threading
from queue import SimpleQueue
from types import SimpleNamespace

import seawall
from seawall.core.durations import MILLISECOND, SECOND
from seawall.work import source
from seawall.work.execution import Executor
from seawall.work.jobs.claims import JobResult
from seawall.work.poller import Poller, SlotAllocator
from seawall.work.storage import claims


class Wakeup:
    """Reports how long the poller wants to sleep, and holds it until `resume` is released."""

    def __init__(self):
        self.is_set, self.sleeps, self.resume = False, SimpleQueue(), threading.Semaphore(0)

    def set(self):
        self.is_set = True

    def wait(self, timeout):
        self.sleeps.put(0 if self.is_set else max(timeout, 0) / MILLISECOND)
        assert self.resume.acquire(timeout=60)
        self.is_set = False


class Renewer:
    def __init__(self, sources, is_outage):
        self.is_working, self.is_outage, stopped = True, is_outage, threading.Event()
        self.run, self.stop = stopped.wait, stopped.set
        sources.worker.renewer = self


class Service:
    def __init__(self, store, worker):
        self.calls = []
        self.maintain = lambda: self.calls.append("maintain")
        self.store_changed = self.calls.append
        self.close = lambda: self.calls.append("close")


class Runner(source.Runner):
    """Its jobs run until the test calls `finish`."""

    def __init__(self, host):
        self.host, self.service = host, host.service(Service)
        self.subscription = claims.Subscription("q", ["work"], host.id, 3600 * SECOND)
        self.running, self.finished, self.calls, self.delay = [], [], [], None
        self.take, self.store_changed = self.running.extend, self.calls.append
        self.round_failed = lambda: self.calls.append("failed")
        self.apply_settings = lambda: self.calls.append("settings")

    take = round_failed = lost = abandon = None

    def finish(self, state="succeeded"):
        claim = self.running.pop(0)
        self.finished.append((claim, JobResult(claim.id, claim.fence, state)))
        self.host.wake()

    def add_reads(self, batch):
        self.calls.append("turn")

    def add_writes(self, batch):
        def stored(_):
            self.host.release(claim for claim, _ in sent)
            del self.finished[: len(sent)]

        if sent := [each for each in self.finished if batch.admit(self.result_size)]:
            batch.add(claims.complete([result for _, result in sent]), stored)
        return len(sent)

    result_size = 0

    def due_in(self):
        return self.delay

    def spare(self):
        return len(self.finished)

    def close(self):
        while self.running:
            self.finish("ready")


class SteppedWorker:
    """The owner of one poller, with two slots. `trips` has the SQL of each round trip."""

    id, app_release, until_idle, ending = "host:1:a", None, False, False

    def __init__(self, store, clock, slots=None):
        self.store, self.clock, self.calls, self.trips = store, clock, [], []
        self.work = seawall.Queue("q", store).task(name="work")(lambda number=0: None)
        self.work.enqueue().delete()
        self.executor = Executor(2, clock, SECOND, list)
        self.slots = slots or SlotAllocator(self.executor)
        self.before_reply, self.listeners = list, []
        store.poll_interval, store.listen = 64 * MILLISECOND, self._listen
        store.batch, store.read_batch = map(self._counted, (store.batch, store.read_batch))
        self.poller = Poller(store, [SimpleNamespace(create_runner=Runner)], self, self.slots)
        [self.runner] = self.poller.runners
        self.wakeup = self.runner.host._sources.wakeup = Wakeup()
        self._is_started = False

    def is_ending(self):
        return self.ending

    def wake(self):
        self.calls.append("wake")

    def found_idle(self):
        self.calls.append("idle")

    def step(self, millis=0):
        """Lets `millis` pass and the poller go on. Returns the milliseconds of its next sleep."""
        self.clock.advance(millis / 1000)
        self.trips.clear()
        self.wakeup.resume.release() if self._is_started else self.poller.start()
        self._is_started = True
        return self.wakeup.sleeps.get(timeout=30)

    def settle(self):
        """Goes on until the poller has nothing to do for the moment."""
        return next(sleep for _ in range(5) if (sleep := self.step()))

    def go_idle(self):
        sleep = self.settle()
        for _ in range(5):
            sleep = self.step(sleep)
        assert sleep == 64

    def stop(self, seconds=30):
        self.poller.close()
        self.wakeup.resume.release(2)
        self.poller.join(self.clock.now() + int(seconds * SECOND))

    def _listen(self, listener):
        self.listeners.append(listener)
        return self.listeners.clear

    def _counted(self, send):
        def counted(statements, **options):
            results = send(statements, **options)
            if threading.current_thread().name == "seawall-poller":
                self.trips.append(" ".join(sql for sql, _ in statements))
                self.before_reply()
            return results

        return counted
