"""`Health`: runs a service's checks concurrently, and combines their results into one status.

Users create one, and add their checks to it. They call `run`, or give it to the *actuator*:
seawall's HTTP API for operators, which also answers Kubernetes' probes. `check.py` runs each single
check.

- A *group* is a set of checks. If `liveness` fails, Kubernetes restarts the process. If `readiness`
  fails, it sends no traffic to the process.
- A *critical* check that fails makes the service `DOWN`. Any other problem makes it `DEGRADED`.
- A `Worker` runs queued jobs. A job is *hung* if it still runs well after its time limit.

See `core/waits.py` for `Steps`.
"""

import logging
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import TYPE_CHECKING, TypedDict, Unpack

from seawall.core.clock import Clock
from seawall.core.durations import MILLISECOND, DurationLike, nanos
from seawall.core.errors import ConfigError
from seawall.core.event_loops import require_asyncio
from seawall.core.events import Emitter
from seawall.core.log import log
from seawall.core.settings import Duration
from seawall.core.shapes import Shape, shape_of
from seawall.core.threads.background_loop import BackgroundLoop
from seawall.core.waits import Park, Signal, Steps, block, wait
from seawall.health.builtin.workers import evaluate_workers
from seawall.health.check import LIVENESS, READINESS, Check, CheckFunction, CheckSettings
from seawall.health.events import HealthChanged, HealthCheckChanged
from seawall.health.results import HealthReport, HealthStatus, overall
from seawall.work.execution import WorkerStatus, worker_statuses

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_WORKERS = "workers"
_EVERY = Duration(MILLISECOND)
#: A Kubernetes probe times out after 1 s by default. A check that is not critical cannot fail the
#: probe, so it must not use up that second.
MAX_OPTIONAL_WAIT = 400 * MILLISECOND


class CheckKeywords(TypedDict, total=False):
    """The keywords of `Health.add`, for type checkers. `CheckSettings` describes them."""

    timeout: DurationLike
    slow: DurationLike | None
    critical: bool
    groups: str | Sequence[str]
    cache: DurationLike


class Health(Emitter):
    """The health checks of a service.

    A check is a plain or async function with no arguments. It passes if it returns. It fails if it
    raises, or returns a negative value: `False`, `0`, an error response or `{"status": "DOWN"}`. If
    it returns a mapping, the report shows that as the check's details.

    A process that runs a `Worker` also gets a check named `workers`, which shows hung jobs. That
    check is not critical, and is in no group.
    """

    kind = "health"

    def __init__(self, name: str = "health", *, clock: Clock | None = None) -> None:
        super().__init__(name, clock)
        self._checks: dict[str, Check] = {}
        self._draining = False
        # The last status emitted for each check, and for all (`None`). A new check counts as up.
        self._last_statuses: dict[str | None, HealthStatus] = {}
        # Keeps the loops alive in a forked child, where they restart.
        self._watch_loops: set[BackgroundLoop] = set()
        # An actuator replaces this, to cover the other processes of its server too.
        self.read_workers: Callable[[], list[WorkerStatus]] = worker_statuses
        self._workers_check: Check | None = None
        self.subscribe(_log_change, HealthCheckChanged)

    def add(self, name: str, check: CheckFunction, **settings: Unpack[CheckKeywords]) -> None:
        """Add a check. By default it is critical, and in the group `readiness`."""
        if not isinstance(name, str) or not name:
            raise ConfigError(f"the name of a health check must be non-empty text, not {name!r}")
        title = f"health check {name!r}"
        if not callable(check) or shape_of(check) not in (Shape.PLAIN, Shape.COROUTINE):
            raise ConfigError(f"{title} must be a plain or async function of no arguments")
        parsed = CheckSettings.build(title, settings)
        if LIVENESS in parsed.groups and getattr(check, "is_external", False):
            raise ConfigError(
                f"{title} depends on something outside this process, so it cannot be part of "
                "liveness: an outage of that dependency would restart every instance"
            )
        with self.lock:
            if self._checks.get(name) not in (None, self._workers_check):
                raise ConfigError(f"there is already a {title}")
            added = Check(name, check, parsed, self.clock, self._emit_changes)
            self._checks = {**self._checks, name: added}

    @property
    def groups(self) -> list[str]:
        """The names of the groups. Liveness and readiness always exist."""
        named = {group for check in self._checks.values() for group in check.settings.groups}
        return sorted({LIVENESS, READINESS, *named})

    @property
    def draining(self) -> bool:
        """Whether `drain` has made readiness fail."""
        return self._draining

    def drain(self) -> None:
        """Fail readiness from now on, so that traffic goes elsewhere. Safe in a signal handler."""
        self._draining = True

    def resume(self) -> None:
        """Stop draining."""
        self._draining = False

    def run(self, group: str | None = None) -> HealthReport:
        """Run the checks of one group, or all checks, and return the report.

        It takes at most the longest of their timeouts. The groups `liveness` and `readiness` wait
        only 0.4 s for a check that is not critical.
        """
        return block(self.collect_report(group, None))

    async def run_async(self, group: str | None = None) -> HealthReport:
        """Like `run`. Async checks run on this event loop, and plain ones never block it."""

        return await wait(self.collect_report(group, require_asyncio("Health.run_async")))

    def watch(self, every: DurationLike = "10s") -> Callable[[], None]:
        """Run the checks periodically in the background. Returns a function that stops this.

        The checks also keep running in forked children.
        """
        period, stopped = nanos(_EVERY.check("every", every)), Signal()
        # A forked child also waits one period first, because the connections that the checks use
        # may not have been reopened yet.
        delays = chain([0], repeat(period))

        def run_checks() -> int:
            # The wait is here because the background loop cannot follow a manual clock.
            if not Park(self.clock, stopped, self.clock.now() + next(delays)).block():
                block(self.collect_report(None, None))
            return 0

        loop = BackgroundLoop("health", run_checks, restart_after_fork=True)
        loop.start(0)
        self._watch_loops.add(loop)

        def stop() -> None:
            self._watch_loops.discard(loop)
            loop.stop()
            stopped.set()

        return stop

    async def watch_async(self, every: DurationLike = "10s") -> None:
        """Run the checks periodically on this event loop, until the task is cancelled."""
        period = nanos(_EVERY.check("every", every))
        while True:
            await self.run_async()
            await Park(self.clock, Signal(), self.clock.now() + period).wait()

    def __repr__(self) -> str:
        return f"<Health {self.name!r} with {len(self._checks)} checks>"

    def collect_report(
        self,
        group: str | None,
        loop: "AbstractEventLoop | None",
        max_wait: int | None = None,
        *,
        is_probe: bool = False,
        only: str | None = None,
    ) -> Steps[HealthReport]:
        """Run checks and return the report. `run`, the actuator and the exporters use this.

        A check that has no result after `max_wait` is reported with its previous result. For a
        probe, that wait is `MAX_OPTIONAL_WAIT` if the check is not critical. Liveness and readiness
        are always probes. `only` names a single check to run.
        """
        if group is not None and group not in self.groups:
            raise ConfigError(f"there is no health group {group!r}, only {', '.join(self.groups)}")
        if _WORKERS not in self._checks and worker_statuses():
            self._add_workers_check()
        runs = [
            (check, check.start_run(loop))
            for check in self._checks.values()
            if group in (None, *check.settings.groups) and only in (None, check.name)
        ]
        results, until = {}, None if max_wait is None else self.clock.now() + max_wait
        is_probe = is_probe or group in (LIVENESS, READINESS)
        for check, run in runs:
            if check.settings.critical or not is_probe:
                results[check.name] = yield from check.result_of(run, until)
            else:
                results[check.name] = yield from check.result_within(run, MAX_OPTIONAL_WAIT)
        self._emit_changes()
        draining = self._draining and group in (None, READINESS)
        status = HealthStatus.DOWN if draining else overall(results.values())
        return HealthReport(status, results, draining)

    def _add_workers_check(self) -> None:
        """Add the built-in check `workers`, unless the user has a check of that name."""
        # A long job looks the same as a hung one, so this check must not fail a probe.
        settings = CheckSettings(critical=False, groups=())
        with self.lock:
            if _WORKERS not in self._checks:
                self._workers_check = Check(
                    _WORKERS,
                    lambda: evaluate_workers(self.read_workers()),
                    settings,
                    self.clock,
                    self._emit_changes,
                )
                self._checks = {**self._checks, _WORKERS: self._workers_check}

    def _emit_changes(self) -> None:
        """Emit an event for each change of status, once and in order, on any thread."""
        with self.lock:
            latest = {name: check.latest for name, check in self._checks.items() if check.latest}
            for name, result in latest.items():
                self._queue_change(name, result.status, result.error)
            self._queue_change(None, overall(latest.values()), None)
        self.deliver_events()

    def _queue_change(self, check: str | None, status: HealthStatus, error: str | None) -> None:
        """Queue an event if the status of `check` has changed. `None` means the whole service."""
        before, self._last_statuses[check] = self._last_statuses.get(check, HealthStatus.UP), status
        if before is not status and check is None:
            self.queue_event(HealthChanged, before, status)
        elif before is not status:
            self.queue_event(HealthCheckChanged, check, before, status, error)


def _log_change(event: HealthCheckChanged) -> None:
    level = logging.INFO if event.to_status is HealthStatus.UP else logging.WARNING
    change = event.check, event.from_status, event.to_status
    log.log(level, "health check %r went from %s to %s", *change)
