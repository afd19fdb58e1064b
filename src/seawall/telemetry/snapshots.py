"""Reads the numbers of a registry's policies, in this process or in all of a server's workers.

Nothing here is on the path of a successful call: the numbers are read when somebody asks.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from seawall.config.events import PolicyAdded
from seawall.config.registry import Registry
from seawall.core import atomics
from seawall.core.log import Throttle, log_failure
from seawall.core.measures import Aggregation, Measure
from seawall.core.policy import Policy
from seawall.policies import CircuitBreaker
from seawall.policies.breaker.state import State
from seawall.policies.kinds import KINDS
from seawall.telemetry import attempts
from seawall.telemetry.multiprocess import Counts, add
from seawall.telemetry.process_group import ProcessGroup
from seawall.work.execution import SourceStatus, WorkerStatus, worker_statuses

T = TypeVar("T")

_THROTTLE = Throttle(per_minute=1)
# Seconds. Less than the timeout of the health check that asks.
_STATUS_TIMEOUT = 1.0
# Of the states that a breaker has in different workers, the first here speaks for all.
_GRAVEST_FIRST = (
    State.FORCED_OPEN,
    State.OPEN,
    State.HALF_OPEN,
    State.DISABLED,
    State.METRICS_ONLY,
    State.CLOSED,
)


class PolicySnapshot(NamedTuple):
    """One policy's measures, by key. `states` counts the workers in each state of a breaker."""

    kind: str
    name: str
    tags: dict[str, str]
    shared: bool
    values: dict[str, float]
    states: dict[str, int]

    @property
    def state(self) -> State | None:
        return worst_state(self.states)


class MetricsSnapshot(NamedTuple):
    """Every policy, over the `workers` that answered. `silent` ones live but did not.

    Those workers are a server's processes. `statuses` has one item for each `Worker` in them.
    """

    readings: list[PolicySnapshot]
    attempts: Counts
    workers: int
    silent: int
    statuses: list[WorkerStatus]


def worst_state(states: Iterable[str]) -> State | None:
    present = set(states)
    return next((state for state in _GRAVEST_FIRST if state in present), None)


class Observer:
    """The one reader of a registry, shared by all that export it, so that their counts agree."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self._heard: WeakKeyDictionary[Policy[Any], dict[str, atomics.Counter]]
        self._heard = WeakKeyDictionary()
        self._tally = attempts.tally()
        self.workers = ProcessGroup(self._counts)
        self.workers.topics["readings"] = lambda _: self._report()
        self.workers.topics["statuses"] = lambda _: _statuses_json()
        registry.subscribe(lambda event: self._listen_to(event.entry), PolicyAdded)
        for policy in registry.policies():
            self._listen_to(policy)
        self.workers.start()

    @classmethod
    def of(cls, registry: Registry) -> "Observer":
        with _creating:
            # The registry's subscriptions keep its observer alive, and so its id in use.
            if (observer := _observers.get(id(registry))) is None:
                observer = _observers[id(registry)] = cls(registry)
            return observer

    def read(self, policy: Policy[Any]) -> PolicySnapshot:
        """One policy, in this process. A shared one may wait for its store."""
        values = self._measure(policy, KINDS[policy.kind].measures)
        for key, *_ in _counters(policy.kind):
            inherited = self.workers.inherited.get(_counter_id(policy.kind, key, policy.name), 0)
            # Fewer than were inherited: a reload has replaced the policy since.
            values[key] -= inherited if values[key] >= inherited else 0
        states = {str(policy.state): 1} if isinstance(policy, CircuitBreaker) else {}
        shared = getattr(policy, "store", None) is not None
        return PolicySnapshot(
            policy.kind, policy.name, dict(policy.settings.tags), shared, values, states
        )

    def local(self) -> list[PolicySnapshot]:
        """Every policy, in this process."""
        return self._read_each(self.read)

    def attempts(self) -> Counts:
        """The attempts at jobs and steps, in this process."""
        inherited = self.workers.inherited
        return {key: it - inherited.get(key, 0) for key, it in self._tally.counts().items()}

    def worker_statuses(self) -> list[WorkerStatus]:
        """The status of each `Worker`, in all of the server's processes."""
        replies = self.workers.ask("statuses", timeout=_STATUS_TIMEOUT).replies.values()
        return [*worker_statuses(), *(_status_from(each) for reply in replies for each in reply)]

    def snapshot(self) -> MetricsSnapshot:
        """Every policy, over all workers."""
        answers, saved = self.workers.gather("readings")
        replies = answers.replies.values()
        by_policy: dict[tuple[str, str], list[PolicySnapshot]] = {}
        for reading in (PolicySnapshot(*each) for reply, _, _ in replies for each in reply):
            # During a graceful restart, a worker may run another release.
            if reading.kind in KINDS:
                by_policy.setdefault((reading.kind, reading.name), []).append(reading)
        merged = [_merge(by_policy[key]) for key in sorted(by_policy)]
        for reading in merged:
            for key, *_ in _counters(reading.kind):
                reading.values[key] += saved.get(_counter_id(reading.kind, key, reading.name), 0)
        earlier = {key: it for key, it in saved.items() if key.split()[0] in attempts.METRICS}
        made = add([earlier, *(counts for _, counts, _ in replies)])
        statuses = [_status_from(each) for _, _, reply in replies for each in reply]
        return MetricsSnapshot(merged, made, len(replies), answers.silent, statuses)

    def _report(self) -> tuple[list[PolicySnapshot], Counts, list[dict[str, Any]]]:
        report = self.local(), self.attempts(), _statuses_json()
        self.workers.save()
        return report

    def _read_each(self, read: Callable[[Policy[Any]], T]) -> list[T]:
        """Call `read` for each policy. One whose metrics raise is logged and left out."""
        results = []
        for policy in (each for each in self.registry.policies() if each.kind in KINDS):
            try:
                results.append(read(policy))
            except Exception as error:
                log_failure(
                    error, "cannot read the metrics of %s", policy.title, throttle=_THROTTLE
                )
        return results

    def _counts(self) -> Counts:
        """Return every counter of this process, including what it inherited in a fork."""
        return add([self._tally.counts(), *self._read_each(self._counts_of)])

    def _counts_of(self, policy: Policy[Any]) -> Counts:
        counts = self._measure(policy, _counters(policy.kind))
        return {_counter_id(policy.kind, key, policy.name): it for key, it in counts.items() if it}

    def _measure(self, policy: Policy[Any], measures: Iterable[Measure]) -> dict[str, float]:
        # The snapshot is taken only if it is needed, since a shared limiter asks its store for it.
        metrics, values = None, {}
        for measure in measures:
            if measure.event is not None:
                heard = self._heard.get(policy, {}).get(measure.key)
                value = 0 if heard is None else atomics.count_of(heard)
            elif measure.key.startswith("settings."):
                value = attrgetter(measure.key)(policy)
            else:
                metrics = metrics or policy.metrics
                value = attrgetter(measure.key)(metrics)
            values[measure.key] = -1.0 if value is None else float(value)
        return values

    def _listen_to(self, policy: Policy[Any]) -> None:
        for measure in KINDS[policy.kind].measures if policy.kind in KINDS else ():
            if measure.event is not None:
                counter = atomics.counter()
                if self._heard.setdefault(policy, {}).setdefault(measure.key, counter) is counter:
                    policy.subscribe(partial(next, counter), measure.event)


def _statuses_json() -> list[dict[str, Any]]:
    return [asdict(each) for each in worker_statuses()]


def _status_from(fields: dict[str, Any]) -> WorkerStatus:
    sources = tuple(SourceStatus(**each) for each in fields["sources"])
    return WorkerStatus(**{**fields, "sources": sources})


def _counters(kind: str) -> list[Measure]:
    return [each for each in KINDS[kind].measures if each.aggregation is Aggregation.COUNTER]


def _counter_id(kind: str, key: str, name: str) -> str:
    return f"{kind} {key} {name}"


def _merge(readings: list[PolicySnapshot]) -> PolicySnapshot:
    first, values = readings[0], {}
    for measure in KINDS[first.kind].measures:
        found = [each.values[measure.key] for each in readings if measure.key in each.values]
        is_one = measure.aggregation is Aggregation.MAX or (
            measure.aggregation is Aggregation.POOL and first.shared
        )
        values[measure.key] = max(found, default=-1) if is_one else sum(found)
    states = sum((Counter(each.states) for each in readings), Counter[str]())
    return first._replace(values=values, states=dict(states))


_creating = threading.Lock()
_observers: WeakValueDictionary[int, Observer] = WeakValueDictionary()
