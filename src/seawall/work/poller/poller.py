"""`Poller`: the thread that claims jobs from one store, for all of a worker's queues and workflows.

A worker starts one for each store. It works in *rounds*. A round has at most two round trips. The
first reads what each queue's or workflow's `Runner` asks for, which is rarely needed. The second is
one transaction that records results, claims the next jobs and polls for more. Times are on the
system clock, because they pace a real connection.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from threading import Thread

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.errors import SeawallError, StoreUnavailable
from seawall.core.log import log, log_failure
from seawall.core.outage import OutageTracker
from seawall.core.threads.start import start_thread
from seawall.stores.sql import SqlStore
from seawall.work import live_settings
from seawall.work.poller.backlog import Backlog, prefetch_count
from seawall.work.poller.heartbeat import Heartbeat
from seawall.work.poller.maintenance import Maintenance
from seawall.work.poller.renewer import ClaimRenewer
from seawall.work.poller.slots import SlotAllocator
from seawall.work.poller.sources import PolledSource, PolledSources, PollerOwner
from seawall.work.source import Runner, Source
from seawall.work.storage import claims, messages, sweeps
from seawall.work.storage.claims import QueueRange
from seawall.work.storage.operations import Batch, BatchLimits
from seawall.work.storage.schema import JOBS

# The longest that a round waits for the attempts that the last one started.
_MAX_BATCH_WAIT = 5 * MILLISECOND


class Poller:
    """Claims jobs from one store, and sends the reads and writes of that store's runners.

    The worker's thread calls the public methods, and none of them waits for the store. During an
    outage the poller logs once, and keeps trying.
    """

    def __init__(
        self, store: SqlStore, served: Iterable[Source], worker: PollerOwner, slots: SlotAllocator
    ) -> None:
        self._store, self._worker, self._slots = store, worker, slots
        self._settings_version = live_settings.version
        self._sources = sources = PolledSources(store, worker)
        for source in served:
            sources.add(source)
        self.runners: list[Runner] = [source.runner for source in sources.all]
        #: What ended one of the poller's threads. The worker stops, and raises it.
        self.error: BaseException | None = None
        #: When a round last ended a claim, and when one began that found the store without work.
        self.active_at = self._idle_at = 0
        self._slot_share = slots.add(sources)
        self._backlog = Backlog(sources)
        self._maintenance = Maintenance(sources, self._backlog)
        self._heartbeat = Heartbeat(sources)
        self._renewer = ClaimRenewer(sources, lambda: self._outage.error is not None)
        self._limits = BatchLimits()
        #: `None` until the tables are ready, and again after a failure.
        self._queue_range: QueueRange | None = None
        self._outage = OutageTracker(
            "a worker keeps trying",
            f"a worker can use the store {store.description} again",
            self._store_changed,
        )
        #: When the sources that know of a next turn need it.
        self._due: dict[PolledSource, int] = {}
        self._retry_at = self._round_trip = 0
        self._is_closing = self._is_abandoned = False
        self._threads: list[Thread] = []

    @property
    def is_busy(self) -> bool:
        """Whether it holds claims, or has asked for some."""
        return bool(self._slot_share.reserved or self._sources.held)

    @property
    def claim_count(self) -> int:
        """How many claims it holds, or has asked for."""
        return self._slot_share.reserved + len(self._sources.held)

    def is_idle_since(self, time: int) -> bool:
        """Whether the store had no work for this worker at some moment after `time`."""
        return self._idle_at >= max(time, 1) and not self.is_busy

    def start(self) -> None:
        """Start the poller's thread, and the thread that renews leases."""
        for name, body in (("seawall-poller", self._run), ("seawall-leases", self._renewer.run)):
            self._threads.append(start_thread(name, self._report_errors, body))

    def wake(self) -> None:
        """Make the poller check whether it has work for a round."""
        self._sources.wakeup.set()

    def hint(self, queue: str) -> None:
        """Tell the poller that `queue` may have new jobs."""
        self._backlog.hint(queue)

    def poll_now(self) -> None:
        """Make the poller look for jobs in all its queues."""
        for queue in self._sources.by_queue:
            self._backlog.hint(queue)

    def close(self) -> None:
        """Make the poller hand back its claims, and end."""
        self._is_closing = True
        self.wake()

    def join(self, deadline: int) -> None:
        """Wait for the threads until `deadline`. After that, the poller ignores every reply."""
        for thread in self._threads:
            thread.join(max(deadline - SYSTEM_CLOCK.now(), 0) / SECOND)
            self._is_abandoned = True
            self._renewer.stop()
        if count := len(self._sources.held):
            log.warning(
                "a worker stopped without an answer from the store %s, so %d of its jobs and runs "
                "continue when their leases have expired",
                self._store.description,
                count,
            )

    def _report_errors(self, body: Callable[[], None]) -> None:
        try:
            body()
        except BaseException as error:
            if not isinstance(error, SeawallError):
                log_failure(error, "a worker's poller failed, so the worker stops")
            self.error = self.error or error
            self._worker.wake()

    def _run(self) -> None:
        """The poller's thread: make rounds until the worker stops, then hand back all claims."""
        with ExitStack() as ending:
            for service in self._sources.services.values():
                ending.callback(service.close)
            ending.callback(self._store.listen(self._notified))
            self._report_errors(self._serve)
            while not self._is_closing:
                self._sources.wakeup.wait(SECOND)
            self._hand_back()

    def _notified(self, topic: str) -> None:
        if topic == messages.UNANNOUNCED:
            self._maintenance.check_soon()
        else:
            self._backlog.hint(topic)

    def _serve(self) -> None:
        while not self._is_closing:
            if SYSTEM_CLOCK.now() >= self._retry_at:
                try:
                    self._round()
                except StoreUnavailable as error:
                    self._queue_range = None
                    self._retry_at = SYSTEM_CLOCK.now() + self._outage.retry_delay(error)
            self._slots.offer(self._slot_share)
            self._wait()

    def _hand_back(self) -> None:
        sources = self._sources
        for source in sources.all:
            source.runner.close()
        try:
            while sources.held and not self._is_abandoned:
                self._run_batches(set(sources.held.values()), None)
                # A job that is locked needs no round until its runner asks about it again.
                if due := [self._due.get(source, 0) for source in sources.held.values()]:
                    sources.wakeup.wait(min(due) - SYSTEM_CLOCK.now())
        except StoreUnavailable:
            return  # `join` logs the claims that are left.
        if self._outage.error is None and not self._is_abandoned:
            self._heartbeat.remove()

    def _wait(self) -> None:
        """Sleep until the next round is due, or until another thread wakes the poller."""
        sources, now = self._sources, SYSTEM_CLOCK.now()
        if now < self._retry_at:
            sources.wakeup.wait(self._retry_at - now)
            return
        if sources.expected > 0:
            # Otherwise the first attempt to end would get a round trip to itself.
            sources.wakeup.wait(min(self._round_trip, _MAX_BATCH_WAIT))
            sources.expected = 0
        elif not sources.woken:
            times = [self._maintenance.next_at(), *self._due.values()]
            if not self._worker.is_ending():
                may_claim = self._renewer.is_working and self._slots.has_turn(self._slot_share)
                times.append(self._backlog.next_at(may_claim))
            sources.wakeup.wait(min(times) - now)

    def _round(self) -> None:
        """Make one round, for the sources that have asked for it or are due."""
        share = self._slot_share
        share.asked_at = share.asked_at or SYSTEM_CLOCK.now()
        if self._settings_version != live_settings.version:
            self._apply_settings()
        if self._queue_range is None:
            self._queue_range = self._connect()
        woken, now = self._sources.woken, SYSTEM_CLOCK.now()
        active = {woken.pop() for _ in range(len(woken))}
        active.update(source for source, time in self._due.items() if time <= now)
        self._run_batches(active, self._queue_range)
        share.asked_at = None
        self._outage.succeeded()
        if self._worker.is_ending() and not self.is_busy:
            self._worker.wake()

    def _apply_settings(self) -> None:
        self._settings_version = live_settings.version
        for source in self._sources.all:
            source.runner.apply_settings()
            source.subscription = source.runner.subscription
        self._backlog.apply_settings()

    def _connect(self) -> QueueRange:
        """Create the tables and the queues' rows if needed. Returns the range of their names."""
        self._store.ensure(JOBS)
        queue_range = claims.register(list(self._sources.by_queue)).run(self._store)
        self._backlog.start()
        self._maintenance.start(after_outage=self._outage.error is not None)
        return queue_range

    def _run_batches(self, active: set[PolledSource], queue_range: QueueRange | None) -> None:
        """Send the reads and writes of `active`.

        With a `queue_range`, also claim, poll and sweep.
        """
        try:
            reads = self._limits.new_batch()
            if queue_range is not None:
                self._maintenance.add_reads(reads, queue_range)
            for source in active:
                source.runner.add_reads(reads)
            self._send(reads)
            writes, self._slot_share.asked_at = self._limits.new_batch(), SYSTEM_CLOCK.now()
            for source in active:
                if ended := source.runner.add_writes(writes):
                    self._backlog.ended(source, ended)
                    self.active_at = SYSTEM_CLOCK.now()
            if queue_range is not None:
                self._maintenance.add_writes(writes)
                self._add_claims(writes, queue_range)
                self._heartbeat.add_to(writes)
                self._slots.offer(self._slot_share)
            self._send(writes)
        except BaseException:
            for source in active:
                source.runner.round_failed()
            self._sources.woken.update(active)
            raise
        finally:
            self._slot_share.reserved = 0
        for source in active.union(self._sources.held.values()):
            if (delay := source.runner.due_in()) is None:
                self._due.pop(source, None)
            else:
                self._due[source] = SYSTEM_CLOCK.now() + delay

    def _add_claims(self, batch: Batch, queue_range: QueueRange) -> None:
        """Add claims for the free slots to `batch`, and a query for waiting jobs if one is due."""
        backlog, share, worker = self._backlog, self._slot_share, self._worker
        share.is_waiting = False
        if worker.is_ending():
            return
        candidates = backlog.candidates(batch)
        # While results wait for space in a batch, new jobs would only add to them.
        if candidates and self._renewer.is_working and not batch.full:
            slots = self._slots.reserve(share)
            prefetch = 0 if self._slots.has_competitor(share) else prefetch_count(candidates)
            if slots or prefetch:
                share.reserved = backlog.add_claims(batch, candidates, slots, prefetch)
        now = SYSTEM_CLOCK.now()
        may_be_idle = worker.until_idle and not share.reserved and share.load(now) <= 0
        if backlog.add_poll(batch, queue_range, may_be_idle and bool(batch)) and may_be_idle:
            served = [runner.subscription for runner in self.runners if runner.error is None]
            batch.add(sweeps.has_work(served), partial(self._after_work_check, SYSTEM_CLOCK.now()))

    def _after_work_check(self, asked_at: int, has_work: bool) -> None:
        has_work = has_work or any(runner.has_runs_to_wake() for runner in self.runners)
        if not has_work and not self._sources.held and self._maintenance.is_done():
            self._idle_at = asked_at
            self._worker.found_idle()

    def _send(self, batch: Batch) -> None:
        if not batch:
            return
        began = SYSTEM_CLOCK.now()
        deliver = self._limits.send(batch, self._store)
        self._round_trip = SYSTEM_CLOCK.now() - began
        if not self._is_abandoned:
            deliver()

    def _store_changed(self, error: StoreUnavailable | None) -> None:
        for runner in self.runners:
            runner.store_changed(error)
        for service in self._sources.services.values():
            service.store_changed(error)
