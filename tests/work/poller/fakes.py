"""A poller's sources on a real store, with runners that only record what they are given."""

from types import SimpleNamespace

import seawall
from seawall.core.durations import SECOND
from seawall.work.poller.sources import PolledSources
from seawall.work.storage import claims
from seawall.work.storage.schema import JOBS


class Runner:
    error, must_poll_first, resume_at = None, False, 0

    def __init__(self, queue):
        settings = queue.settings
        self.subscription = claims.Subscription(
            queue.name, ["work"], "me", 60 * SECOND, settings.max_running, settings.partition_limits
        )
        self.retention = int(settings.retention * SECOND)
        self.taken, self.prefetched, self.unknown, self.sweeps = [], [], [], []
        self.take, self.prefetch = self.taken.extend, self.prefetched.extend
        self.found_unknown, self.swept = self.unknown.append, self.sweeps.append

    def allowance(self, wanted, backlog):
        return wanted

    def slots_soon_free(self):
        return 7


class Sources(PolledSources):
    """One queue for each keyword, with those settings and the task `work`."""

    def __init__(self, store, **queues):
        super().__init__(store, SimpleNamespace(id="me", executor=None))
        self.tasks = {}
        for name, settings in queues.items():
            queue = seawall.Queue(name, store, **settings)
            self.tasks[name] = queue.task(name="work")(lambda number=0: None)
            self.add(SimpleNamespace(create_runner=lambda host, queue=queue: Runner(queue)))
        store.ensure(JOBS)
        self.range = claims.register(list(queues)).run(store)
        self.wakes = 0
        self.wakeup = SimpleNamespace(set=lambda: setattr(self, "wakes", self.wakes + 1))

    def __getitem__(self, queue):
        return self.by_queue[queue][0]

    def enqueue(self, queue, count, **options):
        return self.tasks[queue].options(**options).enqueue_many(range(count))
