"""Finds the concurrency limit at which a dependency is busy but has only a short queue.

`AdaptiveBulkhead` reports each call to a `LimitController`, and reads its `limit`.

- A *round* is a sample of calls that started under one limit (`rounds.py`). The limit is computed
  again after each round.
- The *baseline* is the dependency's latency when it has no queue.
- A *probe* measures the baseline. It halves the limit, round after round, until latency stops
  falling. The latency that remains is the baseline.
- A round is *saturated* if many calls were denied because the limit was full.
- *Slow start* restores the limit quickly after an outage (`slow_start.py`).

Above a dependency's capacity, latency grows in proportion to the calls in flight (Little's law). So
multiplying the limit by `tolerance * baseline / latency` moves it to `tolerance` times the
capacity. For example, with a tolerance of 1.5, a baseline of 100 ms and a latency of 180 ms, a
limit of 60 becomes about 50.

Probes are needed because the baseline is never observed during a long overload. A dependency that
has become slower would look like one that has a queue.

Latencies are stored as logarithms, so a difference here is a ratio.
"""

import math

from seawall.core.durations import SECOND, nanos
from seawall.policies.adaptive.rounds import (
    CallSample,
    LoadSignal,
    Round,
    RoundResult,
    log_latency_of,
    seconds_of,
)
from seawall.policies.adaptive.settings import AdaptiveBulkheadSettings
from seawall.policies.adaptive.slow_start import SlowStart

# A round has enough calls to measure its latency with this standard error, within the two sizes.
_PRECISION = 0.07
_MIN_ROUND_SIZE, _MAX_ROUND_SIZE = 20, 200
# Without a probe, one round moves the baseline by this share of its difference from it.
_DRIFT = 0.1
# One slow round may be chance, so it keeps at least this share of the limit. A second starts a
# probe.
_FIRST_DECREASE = 0.8
# A probe continues while latency falls at least this fast, relative to the calls in flight.
_STILL_QUEUEING = 0.4
# Slow calls make rounds long. Without these gaps, one timed probe would directly follow another.
_LATENCIES_BETWEEN_PROBES = 15
_ROUNDS_BETWEEN_PROBES = 3
# A round that loses this share of its calls may be the start of an outage.
_OUTAGE_SHARE = 0.1


class LimitController:
    """Computes the limit of an `AdaptiveBulkhead`, which holds a lock around every method.

    `round` is the measurement in progress, and `last` is the result of the one before.
    """

    def __init__(self, settings: AdaptiveBulkheadSettings) -> None:
        self.limit = float(settings.initial_limit)
        self.baseline: float | None = None
        self.last: RoundResult | None = None
        # The result from before the current probe, and then one for each of its steps.
        self._probe: list[RoundResult] = []
        self._probe_period: int | None = None
        # The first baseline may include a queue. A probe, a rising limit or a quiet round confirms
        # it.
        self._baseline_confirmed = False
        self._was_slow = False
        # For how many rounds in a row the limit has grown with latency near its baseline.
        self._climbs = 0
        # The rounds since the last timed probe, and the consecutive rounds that denied many calls.
        self._rounds = self._saturated_rounds = 0
        self._spread = 0.0
        self._stalled_since: int | None = None
        self._stall_count = 0
        self._healthy_limit = self.limit
        self._slow_start: SlowStart | None = None
        self.apply_settings(settings)

    def apply_settings(self, settings: AdaptiveBulkheadSettings) -> None:
        """Use new settings, and start a new round."""
        self._settings = settings
        self._start_round(self.limit)

    def record_denied(self, now: int, needed: float) -> None:
        """Record that a call found no free permit. A limit of `needed` would have admitted it.

        Long calls, such as streams, can fill the limit. Then no call ends, and nothing is measured.
        So after a stall the limit admits one more call, with exponential backoff while still no
        call ends.
        """
        self.round.denied += 1
        if self._stalled_since is None:
            self._stalled_since, self._stall_count = now, 0
        latency = seconds_of(self.last.log_latency if self.last else None)
        stall_timeout = SECOND if latency is None else max(nanos(4 * latency), SECOND // 4)
        if now - self._stalled_since > stall_timeout << self._stall_count:
            self._stall_count += 1
            self.limit = min(max(self.limit, needed), self._settings.max_limit)

    def call_ended(self, call: CallSample, now: int, wall: int) -> None:
        """Record a call's end. If that completes the round, compute a new limit."""
        self._stalled_since = None
        if self._slow_start is not None:
            self._update_slow_start(self._slow_start, call, now)
        last = self.last
        if last is not None and self._is_probe_due(wall, last):
            self._rounds = 0
            self._step_down(last)
        elif self.round.ended(call):
            result = self.round.read(now)
            if result is not None:
                self._watch_for_outage(result)
            self._end_round(result)

    def _watch_for_outage(self, result: RoundResult) -> None:
        """Remember the limit from before an outage, while overload errors keep the limit low."""
        if result.lost >= _OUTAGE_SHARE:
            if self._slow_start is None or result.lost == 1:
                self._slow_start = SlowStart(self._healthy_limit)
        elif self._slow_start is None:
            if not self._probe:
                self._healthy_limit = self.limit
        elif self.limit >= self._slow_start.target or self._is_slow(
            result.log_latency - 2 * result.error
        ):
            self._slow_start = None

    def _update_slow_start(self, slow_start: SlowStart, call: CallSample, now: int) -> None:
        """Let slow start raise or lower the limit after one call."""
        was_climbing, limit = slow_start.is_climbing, self.limit
        if call.signal is LoadSignal.ANSWERED:
            limit = slow_start.after_answer(
                limit, timely=not self._is_slow(log_latency_of(call, now))
            )
        elif call.signal is LoadSignal.OVERLOADED:
            limit = slow_start.after_loss(limit)
        if slow_start.is_climbing and not was_climbing:
            # What has been measured so far describes the outage.
            self._probe, self._was_slow, self.last = [], False, None
            self._start_round(limit)
        else:
            self.limit = min(max(limit, self._settings.min_limit), self._settings.max_limit)

    def _is_slow(self, log_latency: float) -> bool:
        """Whether this latency is more than `latency_tolerance` times the baseline."""
        margin = math.log(self._settings.latency_tolerance)
        return self.baseline is not None and log_latency > self.baseline + margin

    def _is_probe_due(self, wall: int, last: RoundResult) -> bool:
        """Whether to start a probe. It is worth its cost only while calls are being denied.

        Probes follow the wall clock, so that all processes that share a dependency lower their
        limits together. A process that probed alone would mistake the others' queue for the
        baseline. There is no probe while the limit grows and latency does not, because then there
        is no queue.
        """
        # The round in which an overload began is partly normal, so a probe cannot start from it.
        if self._saturated_rounds < 1 + self._baseline_confirmed or last.log_latency == math.inf:
            return False
        period = wall // nanos(self._settings.probe_interval)
        # Processes see the same latency, so they also agree on which periods to leave out.
        min_gap = _LATENCIES_BETWEEN_PROBES * (seconds_of(last.log_latency) or 0)
        stride = 2 ** math.ceil(math.log2(max(min_gap / self._settings.probe_interval, 1)))
        is_new = period != self._probe_period and period % stride == 0
        self._probe_period = period
        if self._probe or self._climbs or not last.saturated:
            return False
        return not self._baseline_confirmed or (is_new and self._rounds >= _ROUNDS_BETWEEN_PROBES)

    def _end_round(self, result: RoundResult | None) -> None:
        """Choose the next limit. `result` is `None` if the round had too few useful calls."""
        self._rounds += 1
        self._saturated_rounds = self._saturated_rounds + 1 if result and result.saturated else 0
        self.last, climbs, self._climbs = result, self._climbs, 0
        if result is None:
            probe, self._probe = self._probe, []
            self._start_round(probe[0].used if probe else self.limit)
        elif result.log_latency == math.inf:
            self._probe = []
            self._start_round(min(self.limit, result.used) / 2)
        else:
            # The round in which latency jumps has a wide spread, and must not slow the response.
            self._spread = min((self._spread + result.spread) / 2, self._spread + 0.1)
            if self._probe:
                self._continue_probe(result)
            else:
                self._adjust(result, climbs)

    def _adjust(self, result: RoundResult, climbs: int) -> None:
        """Move the limit after a round that was not part of a probe."""
        noise, margin = 2 * result.error, math.log(self._settings.latency_tolerance)
        if self.baseline is None:
            self.baseline = result.log_latency
        self.baseline = min(self.baseline, result.log_latency + noise)
        headroom = self.baseline + margin - result.log_latency
        was_slow, self._was_slow = self._was_slow, headroom < -noise - _PRECISION
        if self._was_slow and was_slow:
            self._step_down(result)
        elif self._was_slow or (headroom < 0 and result.saturated):
            # The added constant favours small limits, so that processes move toward equal shares.
            in_use = min(self.limit, result.used + 1)
            self._start_round(
                min(in_use * max(math.exp(headroom), _FIRST_DECREASE) + 0.3, self.limit)
            )
        elif headroom > 0 and result.used * 2 >= self.limit:
            if headroom > margin - max(noise, margin / 2) and self.limit < self._settings.max_limit:
                self._climbs = climbs + 1
                self._baseline_confirmed |= self._climbs > 1
            if abs(result.log_latency - self.baseline) < noise:
                self.baseline += 2 * _DRIFT * (result.log_latency - self.baseline)
            # Scaling alone is slow to lift a small limit by a whole call.
            grown = max(self.limit * math.exp(headroom), self.limit + bool(self._climbs))
            # An unused part of the limit would all become a queue when a spike comes.
            self._start_round(min(grown, 2 * result.used))
        else:
            self._baseline_confirmed = True
            self.baseline += _DRIFT * (result.log_latency - self.baseline)
            self._start_round(self.limit)

    def _step_down(self, result: RoundResult) -> None:
        """Start a probe, or take its next step, by halving the limit."""
        self._probe.append(result)
        self._was_slow = False
        self._start_round(min(self.limit, result.used) / 2)

    def _continue_probe(self, result: RoundResult) -> None:
        """Halve the limit again if latency is still falling. Otherwise, end the probe."""
        before, margin = self._probe[-1], math.log(self._settings.latency_tolerance)
        reduction = math.log(before.in_flight / result.in_flight)
        queueing = (
            before.log_latency - result.log_latency
            > _STILL_QUEUEING * max(reduction, 0) + result.error
        )
        known = self.baseline if self._baseline_confirmed else None
        confirmed = known is not None and abs(result.log_latency - known) < 2 * _PRECISION
        if queueing and not confirmed and self.limit > self._settings.min_limit:
            self._step_down(result)
            return
        self.baseline = result.log_latency
        if known is not None and known < result.log_latency:
            # A rise may be the queue of other processes. If each accepted all of it and then added
            # its own tolerance, they would raise one another's baselines without end.
            self.baseline = max(
                known + (result.log_latency - known) / 4, result.log_latency - margin / 2
            )
        # Each step's throughput, as the calls in flight that would give it with no queue.
        capacity = max(
            step.in_flight * math.exp(min(result.log_latency - step.log_latency, 0))
            for step in (*self._probe, result)
        )
        self._probe, self._baseline_confirmed = [], True
        # The probe itself denied calls, so this result must not start another probe.
        self.last = result._replace(saturated=False)
        self._start_round(capacity * math.exp(self.baseline + margin - result.log_latency))

    def _start_round(self, limit: float) -> None:
        """Set the limit, and start a round that measures it."""
        self.limit = min(max(limit, self._settings.min_limit), self._settings.max_limit)
        # While calls are rejected needlessly, a quick measurement matters more than a precise one.
        is_urgent = self._climbs and self.last and self.last.saturated
        precision = 2 * _PRECISION if is_urgent else _PRECISION
        size = min(max(int((self._spread / precision) ** 2), _MIN_ROUND_SIZE), _MAX_ROUND_SIZE)
        # Each permit is used about twice, so that the queue has time to follow the limit.
        in_use = min(self.limit, self.last.in_flight) if self.last else self.limit
        self.round = Round(max(size, int(2 * in_use)))
