"""A fake worker, whose store operations a test runs one at a time."""

from seawall.work.storage import claims, sweeps
from seawall.work.storage.operations import MAX_BYTES, Batch
from seawall.work.storage.schema import JOBS


class Claimer:
    def __init__(self, store, queue, tasks, worker, lease, max_running=None):
        self.store, self.queue, self.worker = store, queue, worker
        self.subscription = claims.Subscription(queue, tasks, worker, lease, max_running)
        store.ensure(JOBS)
        self.span = claims.register([queue]).run(store)

    def exchange(self, wanted, ends=(), inline=MAX_BYTES):
        """Completes and claims in one commit. Returns the claims, and the states that were set."""
        batch, results = Batch(), []
        batch.add(claims.complete(ends), results.append)
        batch.add(claims.claim(self.subscription, wanted, inline), results.append)
        batch.send(self.store)()
        return results[1], results[0]

    def completed_earlier(self, ends):
        return claims.completed_earlier(ends, self.worker).run(self.store)

    def renew(self, held):
        return claims.renew(self.store, dict.fromkeys(held, self.subscription.lease))

    def sweep(self, retention):
        return sweeps.sweep(self.queue, retention).run(self.store)


def intercept(monkeypatch, store, marker, action):
    """Has `action(send)` stand in for each of `store`'s writes whose SQL contains `marker`."""
    batch = store.batch

    def intercepted(statements, **options):
        if not any(marker in sql for sql, _ in statements):
            return batch(statements, **options)
        return action(lambda: batch(statements, **options))

    monkeypatch.setattr(store, "batch", intercepted)
