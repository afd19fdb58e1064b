"""Finds the concurrency at which a dependency is busy but has only a short queue.

Below its capacity a dependency answers in its baseline time, however many calls it has. Above it,
latency grows in proportion to the calls in flight (Little's law). So scaling the limit by
`tolerance * baseline / latency` leads it to `tolerance` times the capacity, from either side.

Under lasting overload the baseline is never seen, and a dependency that has become slower looks
like one that has a queue. A probe tells them apart: it halves the limit until latency stops
falling with it, and what is left is the baseline.

Latencies are kept as logarithms, so a difference here is a ratio.
"""

import math

from seawall.core.durations import SECOND, nanos
from seawall.policies.adaptive.rounds import (
    CallSample,
    LoadSignal,
    Round,
    RoundResult,
    cost_of,
    seconds_of,
)
from seawall.policies.adaptive.settings import AdaptiveBulkheadSettings
from seawall.policies.adaptive.slow_start import SlowStart

# A round is as long as it takes to know its cost within this standard error, inside the bounds.
_PRECISION = 0.07
_MIN_ROUND_SIZE, _MAX_ROUND_SIZE = 20, 200
# How much of a difference the baseline takes on in one round without a probe.
_DRIFT = 0.1
# One slow round may be chance, so it leaves this much of the limit. A second starts a probe.
_FIRST_CUT = 0.8
# A probe goes on while latency falls at least this fast, relative to the calls in flight.
_STILL_QUEUEING = 0.4
# Where calls are slow, rounds are long, and probes by the clock alone would follow one another.
_LATENCIES_BETWEEN_PROBES = 15
_ROUNDS_BETWEEN_PROBES = 3
# A round that loses this share of its calls may be the start of an outage.
_OUTAGE_SHARE = 0.1


class LimitController:
    """The limit and what it is based on. Its owner holds a lock around every method."""

    __slots__ = (
        "_climbs",
        "_healthy_limit",
        "_is_vouched",
        "_probe",
        "_probe_period",
        "_recovery",
        "_rounds",
        "_saturated_rounds",
        "_settings",
        "_spread",
        "_stuck_since",
        "_trials",
        "_was_slow",
        "baseline",
        "last",
        "limit",
        "round",
    )

    def __init__(self, settings: AdaptiveBulkheadSettings) -> None:
        self.limit = float(settings.initial_limit)
        self.baseline: float | None = None
        self.last: RoundResult | None = None
        # The reading from before the probe in progress, and then one for each of its steps.
        self._probe: list[RoundResult] = []
        self._probe_period: int | None = None
        # The first baseline may itself include a queue, until a probe, a climb or a calm round.
        self._is_vouched = False
        self._was_slow = False
        # For how many rounds in a row the limit has grown with latency near its baseline.
        self._climbs = 0
        # The rounds since the last probe by the clock, and those in a row that held calls back.
        self._rounds = self._saturated_rounds = 0
        self._spread = 0.0
        self._stuck_since: int | None = None
        self._trials = 0
        self._healthy_limit = self.limit
        self._recovery: SlowStart | None = None
        self.apply_settings(settings)

    def apply_settings(self, settings: AdaptiveBulkheadSettings) -> None:
        self._settings = settings
        self._move_to(self.limit)

    def held_back(self, now: int, needed: float) -> None:
        """A call did not get a permit, for which it `needed` this limit.

        Calls that last, such as streams, can fill the limit, and then nothing would end and nothing
        be learned. So one more call is let in, and ever more rarely while still none ends.
        """
        self.round.held_back += 1
        if self._stuck_since is None:
            self._stuck_since, self._trials = now, 0
        latency = seconds_of(self.last.cost if self.last else None)
        stall_timeout = SECOND if latency is None else max(nanos(4 * latency), SECOND // 4)
        if now - self._stuck_since > stall_timeout << self._trials:
            self._trials += 1
            self.limit = min(max(self.limit, needed), self._settings.max_limit)

    def call_ended(self, call: CallSample, now: int, wall: int) -> None:
        self._stuck_since = None
        if self._recovery is not None:
            self._recover(self._recovery, call, now)
        last = self.last
        if last is not None and self._is_due(wall, last):
            self._rounds = 0
            self._step_down(last)
        elif self.round.ended(call):
            reading = self.round.read(now)
            if reading is not None:
                self._watch_for_outage(reading)
            self._learn(reading)

    def _watch_for_outage(self, reading: RoundResult) -> None:
        """Remember the limit to come back to, for as long as it is losses that keep it down."""
        if reading.lost >= _OUTAGE_SHARE:
            if self._recovery is None or reading.lost == 1:
                self._recovery = SlowStart(self._healthy_limit)
        elif self._recovery is None:
            if not self._probe:
                self._healthy_limit = self.limit
        elif self.limit >= self._recovery.target or self._is_slow(reading.cost - 2 * reading.error):
            self._recovery = None

    def _recover(self, recovery: SlowStart, call: CallSample, now: int) -> None:
        was_climbing, limit = recovery.is_climbing, self.limit
        if call.verdict is LoadSignal.ANSWERED:
            limit = recovery.after_answer(limit, timely=not self._is_slow(cost_of(call, now)))
        elif call.verdict is LoadSignal.OVERLOADED:
            limit = recovery.after_loss(limit)
        if recovery.is_climbing and not was_climbing:
            # What has been measured so far describes the outage.
            self._probe, self._was_slow, self.last = [], False, None
            self._move_to(limit)
        else:
            self.limit = min(max(limit, self._settings.min_limit), self._settings.max_limit)

    def _is_slow(self, cost: float) -> bool:
        margin = math.log(self._settings.latency_tolerance)
        return self.baseline is not None and cost > self.baseline + margin

    def _is_due(self, wall: int, last: RoundResult) -> bool:
        """Whether to probe now, which is worth its cost only while calls are being held back.

        Probes follow the wall clock, so that processes sharing a dependency ease off together. One
        that probed alone would take the others' queue for the baseline. While the limit climbs and
        latency does not, there is no queue to look for.
        """
        # The round in which an overload began is part calm, and so no measure for a probe.
        if self._saturated_rounds < 1 + self._is_vouched or last.cost == math.inf:
            return False
        period = wall // nanos(self._settings.probe_interval)
        # Processes see the same latency, so they also agree on which periods to leave out.
        least_gap = _LATENCIES_BETWEEN_PROBES * (seconds_of(last.cost) or 0)
        stride = 2 ** math.ceil(math.log2(max(least_gap / self._settings.probe_interval, 1)))
        is_new = period != self._probe_period and period % stride == 0
        self._probe_period = period
        if self._probe or self._climbs or not last.saturated:
            return False
        return not self._is_vouched or (is_new and self._rounds >= _ROUNDS_BETWEEN_PROBES)

    def _learn(self, reading: RoundResult | None) -> None:
        self._rounds += 1
        self._saturated_rounds = self._saturated_rounds + 1 if reading and reading.saturated else 0
        self.last, climbs, self._climbs = reading, self._climbs, 0
        if reading is None:
            probe, self._probe = self._probe, []
            self._move_to(probe[0].used if probe else self.limit)
        elif reading.cost == math.inf:
            self._probe = []
            self._move_to(min(self.limit, reading.used) / 2)
        else:
            # The round in which latency jumps has a wide spread, and must not slow the response.
            self._spread = min((self._spread + reading.spread) / 2, self._spread + 0.1)
            if self._probe:
                self._go_on_probing(reading)
            else:
                self._steer(reading, climbs)

    def _steer(self, reading: RoundResult, climbs: int) -> None:
        noise, margin = 2 * reading.error, math.log(self._settings.latency_tolerance)
        if self.baseline is None:
            self.baseline = reading.cost
        self.baseline = min(self.baseline, reading.cost + noise)
        room = self.baseline + margin - reading.cost
        was_slow, self._was_slow = self._was_slow, room < -noise - _PRECISION
        if self._was_slow and was_slow:
            self._step_down(reading)
        elif self._was_slow or (room < 0 and reading.saturated):
            # What is added favours small limits, so that processes drift toward equal shares.
            in_use = min(self.limit, reading.used + 1)
            self._move_to(min(in_use * max(math.exp(room), _FIRST_CUT) + 0.3, self.limit))
        elif room > 0 and reading.used * 2 >= self.limit:
            if room > margin - max(noise, margin / 2) and self.limit < self._settings.max_limit:
                self._climbs = climbs + 1
                self._is_vouched |= self._climbs > 1
            if abs(reading.cost - self.baseline) < noise:
                self.baseline += 2 * _DRIFT * (reading.cost - self.baseline)
            # Scaling alone is slow to lift a small limit by a whole call.
            grown = max(self.limit * math.exp(room), self.limit + bool(self._climbs))
            # Room that is never used would all turn into queue when a spike comes.
            self._move_to(min(grown, 2 * reading.used))
        else:
            self._is_vouched = True
            self.baseline += _DRIFT * (reading.cost - self.baseline)
            self._move_to(self.limit)

    def _step_down(self, reading: RoundResult) -> None:
        self._probe.append(reading)
        self._was_slow = False
        self._move_to(min(self.limit, reading.used) / 2)

    def _go_on_probing(self, reading: RoundResult) -> None:
        before, margin = self._probe[-1], math.log(self._settings.latency_tolerance)
        eased = math.log(before.crowd / reading.crowd)
        queueing = before.cost - reading.cost > _STILL_QUEUEING * max(eased, 0) + reading.error
        known = self.baseline if self._is_vouched else None
        confirmed = known is not None and abs(reading.cost - known) < 2 * _PRECISION
        if queueing and not confirmed and self.limit > self._settings.min_limit:
            self._step_down(reading)
            return
        self.baseline = reading.cost
        if known is not None and known < reading.cost:
            # A rise may be the queue of other processes. Were each to take it in full and
            # then add its own tolerance, they would push one another up without end.
            self.baseline = max(known + (reading.cost - known) / 4, reading.cost - margin / 2)
        # Each step's throughput, as the calls in flight that would give it with no queue.
        capacity = max(
            step.crowd * math.exp(min(reading.cost - step.cost, 0))
            for step in (*self._probe, reading)
        )
        self._probe, self._is_vouched = [], True
        # It was the probe that held calls back, so this reading is no ground for another.
        self.last = reading._replace(saturated=False)
        self._move_to(capacity * math.exp(self.baseline + margin - reading.cost))

    def _move_to(self, limit: float) -> None:
        self.limit = min(max(limit, self._settings.min_limit), self._settings.max_limit)
        # Calls that are being refused for no reason cannot wait for a precise answer.
        in_a_hurry = self._climbs and self.last and self.last.saturated
        precision = 2 * _PRECISION if in_a_hurry else _PRECISION
        size = min(max(int((self._spread / precision) ** 2), _MIN_ROUND_SIZE), _MAX_ROUND_SIZE)
        # Each permit is used about twice, so that the queue has time to follow the limit.
        in_use = min(self.limit, self.last.crowd) if self.last else self.limit
        self.round = Round(max(size, int(2 * in_use)))
