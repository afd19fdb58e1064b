"""A worker's dealings with one queue in a store: when to ask, and what to do if nobody answers."""

from collections.abc import Iterable
from threading import Event, Thread

from seawall.core.clock import SYSTEM_CLOCK
from seawall.core.durations import MILLISECOND, SECOND
from seawall.core.errors import StoreUnavailable
from seawall.core.log import log
from seawall.stores.base import IncompatibleStore
from seawall.stores.sql import SqlStore
from seawall.work.jobs.claims import TIMEOUT, Claim, Claimer, renew
from seawall.work.source import Runner

_FIRST_PAUSE = 2 * MILLISECOND
_UPKEEP_EVERY = 500 * MILLISECOND
_RETRY_EVERY = 250 * MILLISECOND
# Every lease may run out during an outage. Their holders get this long to renew them after it.
_RENEWAL_HEAD_START = SECOND


class Lane:
    """Times are on the monotonic clock."""

    def __init__(self, runner: Runner, store: SqlStore, worker: str) -> None:
        self.runner = runner
        self.store = store
        self._claimer = Claimer(
            store, runner.queue, runner.tasks, worker, runner.lease, runner.max_running
        )
        self._registered = False
        self._outage: StoreUnavailable | None = None
        self._retry_at = self._upkeep_at = self._look_at = 0
        self._pause = _FIRST_PAUSE
        # Whether the last claim got all that it asked for, so that the next is likely to.
        self._expected = False
        self._nudged = False

    @property
    def next_look(self) -> int:
        return max(0 if self._nudged else self._look_at, self._retry_at)

    def nudge(self) -> None:
        """There may be something new. Any thread may call this."""
        self._nudged = True

    def turn(self, free: int) -> list[Claim]:
        """Do what is due, and claim up to `free` jobs."""
        now, runner = SYSTEM_CLOCK.now(), self.runner
        if now < self._retry_at:
            return []
        if free and self._nudged:
            self._nudged, self._look_at, self._pause = False, 0, _FIRST_PAUSE
        wanted = min(free, runner.most_claims) if now >= self._look_at or runner.spare() > 0 else 0
        try:
            if not self._registered:
                self._claimer.register()
                self._registered = True
            if now >= self._upkeep_at and self._outage is None:
                more = runner.upkeep(self._claimer)
                self._upkeep_at = SYSTEM_CLOCK.now() + (10 * MILLISECOND if more else _UPKEEP_EVERY)
            claims = runner.exchange(self._claimer, wanted, self._expected)
        except StoreUnavailable as error:
            self._failed(error)
            return []
        if self._outage is not None:
            self._recovered()
        if wanted:
            self._pace(len(claims), wanted)
        return claims

    def is_idle(self) -> bool:
        if self._outage is not None:
            return False
        try:
            return self._claimer.is_idle()
        except StoreUnavailable as error:
            self._failed(error)
            return False

    def _pace(self, claimed: int, wanted: int) -> None:
        now = SYSTEM_CLOCK.now()
        self._expected = claimed == wanted
        self._pause = _FIRST_PAUSE if claimed else min(self._pause * 2, self.store.poll_interval)
        if self.runner.resume_at > now:
            self._look_at = self.runner.resume_at
        else:
            self._look_at = 0 if self._expected else now + self._pause

    def _failed(self, error: StoreUnavailable) -> None:
        if isinstance(error, IncompatibleStore):
            raise error
        self._registered = False
        self._retry_at = SYSTEM_CLOCK.now() + round(_RETRY_EVERY * (0.5 + SYSTEM_CLOCK.random()))
        first, self._outage = self._outage is None, error
        if first:
            log.warning("the worker of %r keeps trying, but %s", self.runner.queue, error)
            self.runner.store_changed(error)

    def _recovered(self) -> None:
        self._outage = None
        self._upkeep_at = SYSTEM_CLOCK.now() + _RENEWAL_HEAD_START
        log.warning("the worker of %r can use its store again", self.runner.queue)
        self.runner.store_changed(None)


class Renewer:
    """Renews the leases held in one store, on a thread and a connection that nothing else uses."""

    def __init__(self, lanes: Iterable[Lane], held: dict[Claim, Lane]) -> None:
        self._lanes = list(lanes)
        self._held = held
        self._store = self._lanes[0].store.dedicated()
        # At most two seconds, because this is also how a running job hears that it is cancelled.
        self._every = min(2 * SECOND, *(lane.runner.lease // 4 for lane in self._lanes))
        self._stopped = Event()
        self._thread = Thread(target=self._run, name="seawall-leases", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        pause = self._every
        with self._store:
            while not self._stopped.wait(pause / SECOND):
                try:
                    for lane in self._lanes:
                        self._renew(lane)
                    self._store.unblock()
                    pause = self._every
                except StoreUnavailable:
                    pause = min(self._every, _RETRY_EVERY)
                except Exception:
                    log.exception("a worker failed while renewing its leases")

    def _renew(self, lane: Lane) -> None:
        runner = lane.runner
        # A job that has only just been claimed will most likely be over before it needs this.
        fresh = SYSTEM_CLOCK.now() + runner.lease - self._every // 2
        due = [
            claim
            for claim, owner in self._held.copy().items()
            if owner is lane and 0 < claim.trusted_until <= fresh
        ]
        if not due:
            return
        timeout = min(max(runner.lease // 3, SECOND), TIMEOUT)
        lost, cancelled = renew(self._store, due, runner.lease, timeout)
        for claim in lost:
            claim.trusted_until = 0
            if claim in self._held:
                runner.lost(claim)
        for claim in cancelled:
            runner.cancel(claim)
