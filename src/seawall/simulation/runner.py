"""`simulate`: sends random traffic through real policies to a modelled dependency.

Users call it to compare settings, and get a `Report`. Everything runs on a virtual event loop, so
no real time passes.

See `scenario.py` for *scenario*, and `report.py` for *slice*.
"""

import asyncio
import logging
import math
import random
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from seawall.core import unlisted
from seawall.core.clock import Clock
from seawall.core.context import using
from seawall.core.durations import MILLISECOND, SECOND, nanos
from seawall.core.errors import ConfigError, Rejected, TimeLimitExceeded
from seawall.core.guard import Guard
from seawall.core.log import log
from seawall.core.policy import Policy
from seawall.core.settings import Integer
from seawall.policies import AdaptiveBulkhead, CircuitBreaker, LastGood
from seawall.policies.breaker.events import CircuitBreakerStateTransition
from seawall.policies.breaker.state import State
from seawall.policies.last_good.events import LastGoodServed
from seawall.simulation.dependency import Dependency
from seawall.simulation.loop import VirtualClock, VirtualLoop
from seawall.simulation.report import Outcome, Report, Slice
from seawall.simulation.scenario import Scenario

T = TypeVar("T")

PROCESSES = Integer(1, 1000)
_MAX_SLICES = 1200
# A bound far above what normal settings need. Unlimited retries with no wait would never finish.
_STEPS_PER_CALL, _SPARE_STEPS = 200, 200_000

_SIMULATING: ContextVar[bool] = ContextVar("seawall.simulating", default=False)
_STALE: ContextVar[bool] = ContextVar("seawall.simulating.stale", default=False)


def simulate(
    build: Callable[[Clock], Guard], scenario: Scenario, *, processes: int = 1, seed: int = 0
) -> Report:
    """Run `scenario`, and return a report. The same arguments return the same report.

    `build(clock)` is called once for each simulated process, and returns that process's guard.
    Every policy must be given that clock.
    """
    PROCESSES.check("processes", processes)
    if asyncio._get_running_loop() is not None:
        # For example, in a notebook. A thread can run only one loop, and one task, at a time.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(simulate, build, scenario, processes=processes, seed=seed).result()
    with using(_SIMULATING, True), _suppress_logs(), unlisted.hidden():
        return _Simulation(build, scenario, processes, seed).finish()


def arrivals(scenario: Scenario, processes: int, seed: int) -> Iterator[tuple[int, int, int]]:
    """Yield the time, process and key of each call. Arrivals never depend on the policies."""
    rng = random.Random(f"traffic {seed}")
    keys = scenario.frame.keys
    for time, end, conditions in scenario.stages():
        while conditions.rate:
            time += int(min(rng.expovariate(conditions.rate) * SECOND, end))
            if time >= end:
                break
            yield time, int(rng.random() * processes), int(rng.random() * keys)


class _Simulation:
    """One run: the virtual loop, the guards, the dependency and the counts so far."""

    def __init__(
        self, build: Callable[[Clock], Guard], scenario: Scenario, processes: int, seed: int
    ) -> None:
        self._scenario, self._seed = scenario, seed
        self._loop = loop = VirtualLoop()
        self._clock = VirtualClock(loop, f"jitter {seed}")
        self._guards = [build(self._clock) for _ in range(processes)]
        self._dependency = Dependency(loop, scenario.normal, random.Random(f"dependency {seed}"))

        # Not the bound method, which `LastGood(key="arguments")` would reject.
        async def call(key: int) -> int:
            return await self._dependency.call(key)

        self._functions = [guard(call) for guard in self._guards]
        self._duration = nanos(scenario.frame.duration)
        self._caller_timeout = nanos(scenario.frame.patience)
        self._step = _step_for(self._duration)
        starts = range(0, self._duration, self._step)
        self._timeline = [Slice(start / SECOND) for start in starts]
        self._arrivals = arrivals(scenario, processes, seed)
        self._arrived = 0
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._opened_at: list[float] = []

        for policy in self._all(Policy):
            if policy.clock is not self._clock:
                raise ConfigError(f"{policy.title} must be built with the simulation's clock")
        for breaker in self._all(CircuitBreaker):
            breaker.subscribe(self._note_transition, CircuitBreakerStateTransition)
        for last_good in self._all(LastGood):
            last_good.subscribe(lambda _: _STALE.set(True), LastGoodServed)

    def finish(self) -> Report:
        """Run the scenario to its end, one slice at a time, and return the report."""
        loop, dependency = self._loop, self._dependency
        for start, _, conditions in self._scenario.stages():
            loop.schedule(start, dependency.change, conditions)
        self._schedule_next_arrival()
        breakers, bulkheads = self._all(CircuitBreaker), self._all(AdaptiveBulkhead)
        try:
            for number, part in enumerate(self._timeline, 1):
                before = dependency.received
                self._run_until(min(number * self._step, self._duration))
                part.load = dependency.received - before
                if breakers:
                    part.open_share = sum(b.state is State.OPEN for b in breakers) / len(breakers)
                if bulkheads:
                    part.limit = sum(bulkhead.metrics.limit for bulkhead in bulkheads)
            self._run_until(self._duration + self._caller_timeout)
        finally:
            self._stop_calls()
        return Report(
            scenario=self._scenario,
            processes=len(self._guards),
            seed=self._seed,
            policies=[each.kind for each in self._guards[0].layers() if isinstance(each, Policy)],
            step=self._step / SECOND,
            timeline=self._timeline,
            opened_at=self._opened_at,
            load=dependency.received,
        )

    def _all(self, kind: type[T]) -> list[T]:
        """Return the policies of a class. One that several processes share is listed once."""
        layers = (layer for guard in self._guards for layer in guard.layers())
        return list({id(each): each for each in layers if isinstance(each, kind)}.values())

    def _run_until(self, end: int) -> None:
        while True:
            arrived = self._arrived
            if self._loop.run_until(end, arrived * _STEPS_PER_CALL + _SPARE_STEPS):
                return
            if self._arrived == arrived or self._loop.steps > self._arrived * _STEPS_PER_CALL * 2:
                raise ConfigError(
                    "these policies make so many attempts at each call that the run would not "
                    "end. Lower max_attempts, or wait longer between attempts."
                )

    def _stop_calls(self) -> None:
        self._arrivals = iter(())
        for task in self._calls.values():
            task.cancel()
        self._loop.run_until(self._loop.now, self._loop.steps + len(self._calls) * _STEPS_PER_CALL)

    def _schedule_next_arrival(self) -> None:
        if (arrival := next(self._arrivals, None)) is not None:
            self._loop.schedule(arrival[0], self._arrive, *arrival[1:])

    def _arrive(self, process: int, key: int) -> None:
        self._arrived = number = self._arrived + 1
        call = self._call(number, self._functions[process], key)
        self._calls[number] = self._loop.create_task(call)
        self._schedule_next_arrival()

    async def _call(self, number: int, function: Callable[[int], Awaitable[Any]], key: int) -> None:
        """Make one guarded call, and count its outcome in the slice in which it arrived."""
        loop = self._loop
        started, outcome = loop.now, Outcome.LATE
        try:
            await function(key)
            outcome = Outcome.STALE if _STALE.get() else Outcome.ANSWERED
        except Rejected:
            outcome = Outcome.REFUSED
        except TimeLimitExceeded:
            outcome = Outcome.TIMED_OUT
        except Exception:
            outcome = Outcome.FAILED
        finally:
            del self._calls[number]
            part, took = self._timeline[started // self._step], loop.now - started
            if took > self._caller_timeout:
                outcome = Outcome.LATE
            elif outcome is Outcome.ANSWERED:
                part.latencies.append(took / SECOND)
            part.outcomes[outcome] += 1

    def _note_transition(self, event: CircuitBreakerStateTransition) -> None:
        if event.to_state is State.OPEN:
            self._opened_at.append(event.time)


def _step_for(duration: int) -> int:
    """Return a round slice length, in nanoseconds, that is short enough to time a recovery."""
    if duration <= _MAX_SLICES * 100 * MILLISECOND:
        return 100 * MILLISECOND
    half_second = SECOND // 2
    return math.ceil(duration / _MAX_SLICES / half_second) * half_second


@contextmanager
def _suppress_logs() -> Iterator[None]:
    """Drop the log records of simulated failures, but not those of other threads."""

    def is_real(record: logging.LogRecord) -> bool:
        return not _SIMULATING.get()

    log.addFilter(is_real)
    try:
        yield
    finally:
        log.removeFilter(is_real)
