"""The poller: one thread that talks to one store for all of a worker's queues and workflows.

It works in rounds. A round has at most two round trips: one that reads what runners ask for, which
is rare, and one transaction that records outcomes, claims their successors and looks for more.
Times are on the system's clock, because they pace a real connection.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from threading import Thread

from seawall.core import classify
from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.errors import SeawallError, StoreUnavailable
from seawall.core.log import log, log_failure
from seawall.stores.sql import SqlStore
from seawall.work.poller.backlog import Backlog, claimable_ahead
from seawall.work.poller.maintenance import Maintenance
from seawall.work.poller.renewer import ClaimRenewer
from seawall.work.poller.slots import SlotAllocator
from seawall.work.poller.sources import PolledSource, PolledSources, PollerOwner
from seawall.work.source import Runner, Source
from seawall.work.storage import claims, sweeps
from seawall.work.storage.claims import QueueRange
from seawall.work.storage.operations import Batch, BatchLimits
from seawall.work.storage.schema import JOBS

_RETRY_INTERVAL = 250 * MILLISECOND
# The longest that a round waits for the attempts that the last one started.
_MAX_LINGER = 5 * MILLISECOND


class Poller:
    """The worker's thread calls the public methods, and none of them waits for the store."""

    def __init__(
        self, store: SqlStore, sources: Iterable[Source], worker: PollerOwner, places: SlotAllocator
    ) -> None:
        self._store, self._worker, self._places = store, worker, places
        self._lanes = lanes = PolledSources(store, worker)
        for source in sources:
            lanes.add(source)
        self.runners: list[Runner] = [lane.runner for lane in lanes.all]
        #: What ended one of the poller's threads. The worker stops, and raises it.
        self.error: BaseException | None = None
        #: When a round last ended a claim, and when one began that found the store without work.
        self.active_at = self._idle_at = 0
        self._share = places.add(lanes)
        self._backlog = Backlog(lanes)
        self._housekeeping = Maintenance(lanes, self._backlog)
        self._renewer = ClaimRenewer(lanes, lambda: self._outage is not None)
        self._limits = BatchLimits()
        #: `None` until the tables are ready, and again after a failure.
        self._span: QueueRange | None = None
        self._outage: StoreUnavailable | None = None
        #: When the lanes that know of a next turn need it.
        self._due: dict[PolledSource, int] = {}
        self._retry_at = self._round_trip = 0
        self._is_closing = self._is_given_up = False
        self._threads: list[Thread] = []

    @property
    def is_busy(self) -> bool:
        """Whether it holds claims, or has asked for some."""
        return bool(self._share.reserved or self._lanes.held)

    def is_idle_since(self, time: int) -> bool:
        """Whether the store had no work for this worker at some moment after `time`."""
        return self._idle_at >= max(time, 1) and not self.is_busy

    def start(self) -> None:
        for name, body in (("seawall-poller", self._run), ("seawall-leases", self._renewer.run)):
            thread = Thread(target=self._report_errors, args=(body,), name=name, daemon=True)
            thread.start()
            self._threads.append(thread)

    def wake(self) -> None:
        self._lanes.wakeup.set()

    def close(self) -> None:
        """Has the poller hand back what it holds, and end."""
        self._is_closing = True
        self.wake()

    def join(self, deadline: int) -> None:
        """Waits for the end until `deadline`. After that, the poller acts on no reply."""
        for thread in self._threads:
            thread.join(max(deadline - SYSTEM_CLOCK.now(), 0) / SECOND)
            self._is_given_up = True
            self._renewer.stop()
        if count := len(self._lanes.held):
            log.warning(
                "a worker stopped without an answer from the store %s, so %d of its jobs and runs "
                "go on when their leases have lapsed",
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
        with ExitStack() as ending:
            for service in self._lanes.services.values():
                ending.callback(service.close)
            ending.callback(self._store.listen(self._backlog.hint))
            self._report_errors(self._serve)
            while not self._is_closing:
                self._lanes.wakeup.wait(SECOND)
            self._hand_back()

    def _serve(self) -> None:
        while not self._is_closing:
            if SYSTEM_CLOCK.now() >= self._retry_at:
                try:
                    self._round()
                except StoreUnavailable as error:
                    if not classify.is_transient(error):
                        raise
                    self._failed(error)
            self._places.offer(self._share)
            self._wait()

    def _hand_back(self) -> None:
        lanes = self._lanes
        for lane in lanes.all:
            lane.runner.close()
        try:
            while lanes.held and not self._is_given_up:
                self._exchange(set(lanes.held.values()), None)
        except StoreUnavailable:
            return  # `join` says what that means.

    def _wait(self) -> None:
        lanes, now = self._lanes, SYSTEM_CLOCK.now()
        if now < self._retry_at:
            lanes.wakeup.wait(self._retry_at - now)
            return
        if lanes.expected > 0:
            # Otherwise the first attempt to end would get a round trip to itself.
            lanes.wakeup.wait(min(self._round_trip, _MAX_LINGER))
            lanes.expected = 0
        elif not lanes.woken:
            times = [self._housekeeping.next_at(), *self._due.values()]
            if not self._worker.is_ending():
                may_claim = self._renewer.is_working and self._places.has_turn(self._share)
                times.append(self._backlog.next_at(may_claim))
            lanes.wakeup.wait(min(times) - now)

    def _round(self) -> None:
        share = self._share
        share.asked_at = share.asked_at or SYSTEM_CLOCK.now()
        if self._span is None:
            self._span = self._connect()
        woken, now = self._lanes.woken, SYSTEM_CLOCK.now()
        turns = {woken.pop() for _ in range(len(woken))}
        turns.update(lane for lane, time in self._due.items() if time <= now)
        self._exchange(turns, self._span)
        share.asked_at = None
        if self._outage is not None:
            log.warning("a worker can use the store %s again", self._store.description)
            self._store_changed(None)
        if self._worker.is_ending() and not self.is_busy:
            self._worker.wake()

    def _connect(self) -> QueueRange:
        self._store.ensure(JOBS)
        span = claims.register(list(self._lanes.by_queue)).run(self._store)
        self._backlog.start()
        self._housekeeping.start(after_outage=self._outage is not None)
        return span

    def _exchange(self, turns: set[PolledSource], span: QueueRange | None) -> None:
        """Gives each of `turns` its turn. With a `span`, it also does the poller's own work."""
        try:
            reads = self._limits.new_batch()
            if span is not None:
                self._housekeeping.add_reads(reads, span)
            for lane in turns:
                lane.runner.add_reads(reads)
            self._send(reads)
            writes, self._share.asked_at = self._limits.new_batch(), SYSTEM_CLOCK.now()
            for lane in turns:
                if ended := lane.runner.add_writes(writes):
                    self._backlog.ended(lane, ended)
                    self.active_at = SYSTEM_CLOCK.now()
            if span is not None:
                self._housekeeping.add_writes(writes)
                self._add_claims(writes, span)
                self._places.offer(self._share)
            self._send(writes)
        except BaseException:
            for lane in turns:
                lane.runner.round_failed()
            self._lanes.woken.update(turns)
            raise
        finally:
            self._share.reserved = 0
        for lane in turns.union(self._lanes.held.values()):
            if (delay := lane.runner.due_in()) is None:
                self._due.pop(lane, None)
            else:
                self._due[lane] = SYSTEM_CLOCK.now() + delay

    def _add_claims(self, batch: Batch, span: QueueRange) -> None:
        backlog, share, worker = self._backlog, self._share, self._worker
        share.is_waiting = False
        if worker.is_ending():
            return
        candidates = backlog.candidates(batch)
        # While outcomes wait for room in a batch, new jobs would only add to them.
        may_claim = candidates and self._renewer.is_working and not batch.full
        if may_claim:
            places = self._places.reserve(share)
            ahead = 0 if self._places.has_rival(share) else claimable_ahead(candidates)
            if places or ahead:
                share.reserved = backlog.add_claims(batch, candidates, places, ahead)
        may_be_idle = worker.until_idle and not share.reserved and self._holds_only_ended()
        if backlog.add_look(batch, span, may_be_idle and bool(batch)) and may_be_idle:
            served = [lane.subscription for lane in self._lanes.all if lane.runner.error is None]
            batch.add(sweeps.has_work(served), partial(self._heard_of_work, SYSTEM_CLOCK.now()))

    def _holds_only_ended(self) -> bool:
        return self._share.load(SYSTEM_CLOCK.now()) <= 0

    def _heard_of_work(self, asked_at: int, has_work: bool) -> None:
        if not has_work and not self._lanes.held and self._housekeeping.is_done():
            self._idle_at = asked_at
            self._worker.found_idle()

    def _send(self, batch: Batch) -> None:
        if not batch:
            return
        began = SYSTEM_CLOCK.now()
        deliver = self._limits.send(batch, self._store)
        self._round_trip = SYSTEM_CLOCK.now() - began
        if not self._is_given_up:
            deliver()

    def _failed(self, error: StoreUnavailable) -> None:
        self._span = None
        self._retry_at = SYSTEM_CLOCK.now() + round(_RETRY_INTERVAL * (0.5 + SYSTEM_CLOCK.random()))
        if self._outage is None:
            log.warning("a worker keeps trying, but %s", error)
            self._store_changed(error)

    def _store_changed(self, error: StoreUnavailable | None) -> None:
        self._outage = error
        for runner in self.runners:
            runner.store_changed(error)
        for service in self._lanes.services.values():
            service.store_changed(error)
