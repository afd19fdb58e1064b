"""`Observer`: reads the metrics of a registry's policies, in one process or in a whole server.

The Prometheus and OpenTelemetry exporters and the dashboard use it. A *snapshot* is the values at
one moment. A policy is *unlisted* if code has built it directly, and not through the registry.

Nothing here runs during a successful call. The metrics are read only when an exporter asks.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from seawall.config.events import PolicyAdded
from seawall.config.registry import Registry
from seawall.core import atomics
from seawall.core.events import Subscription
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
# If a breaker's state differs between processes, the first one in this list is reported.
_MOST_SEVERE_FIRST = (
    State.FORCED_OPEN,
    State.OPEN,
    State.HALF_OPEN,
    State.DISABLED,
    State.METRICS_ONLY,
    State.CLOSED,
)


class PolicySnapshot(NamedTuple):
    """One policy's measures, by key. For a breaker, `states` counts the processes in each state."""

    kind: str
    name: str
    tags: dict[str, str]
    shared: bool
    values: dict[str, float]
    states: dict[str, int]

    @property
    def state(self) -> State | None:
        """A breaker's most severe state in any process. `None` for other policies."""
        return worst_state(self.states)


class MetricsSnapshot(NamedTuple):
    """The metrics of all processes of a server, merged.

    `processes` is how many replied, and `unresponsive` is how many are alive but did not.
    `statuses` has one item for each `Worker` in those processes.
    """

    policies: list[PolicySnapshot]
    attempts: Counts
    processes: int
    unresponsive: int
    statuses: list[WorkerStatus]


def worst_state(states: Iterable[str]) -> State | None:
    """Return the most severe of these breaker states, or `None` if there are none."""
    present = set(states)
    return next((state for state in _MOST_SEVERE_FIRST if state in present), None)


class Observer:
    """Reads the metrics of one registry. All its exporters share one, so their counts agree.

    Counters that a forked server process inherits from its parent are subtracted, so that the
    merged totals count them once.
    """

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self._event_counts: WeakKeyDictionary[Policy[Any], dict[str, atomics.Counter]]
        self._event_counts = WeakKeyDictionary()
        self._attempt_counter = attempts.attempt_counter()
        self.process_group = ProcessGroup(self._counts)
        self.process_group.handlers["readings"] = lambda _: self._report()
        self.process_group.handlers["statuses"] = lambda _: _statuses_json()
        registry.subscribe(lambda event: self._listen_to(event.entry), PolicyAdded)
        registry.unlisted.subscriptions_for = self._new_counters
        for policy in (*registry.policies(), *registry.unlisted.all()):
            self._listen_to(policy)
        self.process_group.start()

    @classmethod
    def of(cls, registry: Registry) -> "Observer":
        """Return the registry's observer, and create it on first use."""
        with _observers_lock:
            # The registry's subscriptions keep its observer alive, and so its id in use.
            if (observer := _observers.get(id(registry))) is None:
                observer = _observers[id(registry)] = cls(registry)
            return observer

    def read(self, policy: Policy[Any]) -> PolicySnapshot:
        """Return one policy's snapshot in this process. A shared policy may wait for its store."""
        values = self._measure(policy, KINDS[policy.kind].measures)
        for key, *_ in _counters(policy.kind):
            inherited = self.process_group.inherited.get(
                _counter_id(policy.kind, key, policy.name), 0
            )
            # A smaller count means that a reload has replaced the policy since the fork.
            values[key] -= inherited if values[key] >= inherited else 0
        states = {str(policy.state): 1} if isinstance(policy, CircuitBreaker) else {}
        shared = getattr(policy, "store", None) is not None
        return PolicySnapshot(
            policy.kind, policy.name, dict(policy.settings.tags), shared, values, states
        )

    def local(self) -> list[PolicySnapshot]:
        """Return the snapshots of all policies in this process."""
        return self._read_each(self.read)

    def attempts(self) -> Counts:
        """Return this process's counts of attempts at jobs and steps."""
        inherited = self.process_group.inherited
        return {
            key: it - inherited.get(key, 0) for key, it in self._attempt_counter.counts().items()
        }

    def worker_statuses(self) -> list[WorkerStatus]:
        """Return the status of each `Worker`, in all of the server's processes."""
        replies = self.process_group.request_all(
            "statuses", timeout=_STATUS_TIMEOUT
        ).replies.values()
        return [*worker_statuses(), *(_status_from(each) for reply in replies for each in reply)]

    def snapshot(self) -> MetricsSnapshot:
        """Return the metrics of all server processes, including the counts of those that exited."""
        gathered, saved = self.process_group.gather("readings")
        replies = gathered.replies.values()
        by_policy: dict[tuple[str, str], list[PolicySnapshot]] = {}
        for policy in (PolicySnapshot(*each) for reply, _, _ in replies for each in reply):
            # During a graceful restart, another process may run a different release.
            if policy.kind in KINDS:
                by_policy.setdefault((policy.kind, policy.name), []).append(policy)
        merged = [_merge(by_policy[key]) for key in sorted(by_policy)]
        for policy in merged:
            for key, *_ in _counters(policy.kind):
                policy.values[key] += saved.get(_counter_id(policy.kind, key, policy.name), 0)
        earlier = {key: it for key, it in saved.items() if key.split()[0] in attempts.METRICS}
        attempt_counts = add([earlier, *(counts for _, counts, _ in replies)])
        statuses = [_status_from(each) for _, _, reply in replies for each in reply]
        return MetricsSnapshot(
            merged, attempt_counts, len(replies), gathered.unresponsive, statuses
        )

    def _report(self) -> tuple[list[PolicySnapshot], Counts, list[dict[str, Any]]]:
        """Return this process's part of a snapshot, for the process that is merging them."""
        report = self.local(), self.attempts(), _statuses_json()
        self.process_group.save()
        return report

    def _policies(self) -> list[Policy[Any]]:
        return self.registry.unlisted.beside(self.registry.policies())

    def _read_each(self, read: Callable[[Policy[Any]], T]) -> list[T]:
        """Call `read` for each policy. One whose metrics raise is logged and left out."""
        results = []
        for policy in (each for each in self._policies() if each.kind in KINDS):
            try:
                results.append(read(policy))
            except Exception as error:
                log_failure(
                    error, "cannot read the metrics of %s", policy.title, throttle=_THROTTLE
                )
        return results

    def _counts(self) -> Counts:
        """Return every counter of this process, including what it inherited in a fork."""
        return add([self._attempt_counter.counts(), *self._read_each(self._counts_of)])

    def _counts_of(self, policy: Policy[Any]) -> Counts:
        counts = self._measure(policy, _counters(policy.kind))
        return {_counter_id(policy.kind, key, policy.name): it for key, it in counts.items() if it}

    def _measure(self, policy: Policy[Any], measures: Iterable[Measure]) -> dict[str, float]:
        """Read each of `measures` from `policy`. A value that is unknown becomes -1."""
        # Read `metrics` only if a measure needs it, because a shared limiter queries its store for
        # it.
        metrics, values = None, {}
        for measure in measures:
            if measure.event is not None:
                counter = self._event_counts.get(policy, {}).get(measure.key)
                value = 0 if counter is None else atomics.count_of(counter)
            elif measure.key.startswith("settings."):
                value = attrgetter(measure.key)(policy)
            else:
                metrics = metrics or policy.metrics
                value = attrgetter(measure.key)(metrics)
            values[measure.key] = -1.0 if value is None else float(value)
        return values

    def _listen_to(self, policy: Policy[Any]) -> None:
        """Start counting events, for the measures that a policy does not count itself."""
        for listener, types in self._new_counters(policy):
            policy.subscribe(listener, *types)

    def _new_counters(self, policy: Policy[Any]) -> Iterator[Subscription]:
        """Create the event counters that `policy` lacks, and yield a subscription for each."""
        for measure in KINDS[policy.kind].measures if policy.kind in KINDS else ():
            if measure.event is not None:
                counter = atomics.counter()
                if (
                    self._event_counts.setdefault(policy, {}).setdefault(measure.key, counter)
                    is counter
                ):
                    yield partial(next, counter), (measure.event,)


def _statuses_json() -> list[dict[str, Any]]:
    return [asdict(each) for each in worker_statuses()]


def _status_from(fields: dict[str, Any]) -> WorkerStatus:
    sources = tuple(SourceStatus(**each) for each in fields["sources"])
    return WorkerStatus(**{**fields, "sources": sources})


def _counters(kind: str) -> list[Measure]:
    return [each for each in KINDS[kind].measures if each.aggregation is Aggregation.COUNTER]


def _counter_id(kind: str, key: str, name: str) -> str:
    return f"{kind} {key} {name}"


def _merge(snapshots: list[PolicySnapshot]) -> PolicySnapshot:
    """Merge one policy's snapshots from several processes, by each measure's aggregation."""
    first, values = snapshots[0], {}
    for measure in KINDS[first.kind].measures:
        found = [each.values[measure.key] for each in snapshots if measure.key in each.values]
        use_max = measure.aggregation is Aggregation.MAX or (
            measure.aggregation is Aggregation.POOL and first.shared
        )
        values[measure.key] = max(found, default=-1) if use_max else sum(found)
    states = sum((Counter(each.states) for each in snapshots), Counter[str]())
    return first._replace(values=values, states=dict(states))


_observers_lock = threading.Lock()
_observers: WeakValueDictionary[int, Observer] = WeakValueDictionary()
