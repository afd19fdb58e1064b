"""The Lua scripts and the PL/pgSQL functions give the same answers as the Python arithmetic."""

import random

import pytest

from seawall.core.durations import SECOND
from seawall.core.shared_state import AlgorithmCode, LimiterOp, LimitSpec, OpCode, PermitClaim
from seawall.stores.limiter_state import apply_op
from seawall.stores.semaphore import apply_claim
from tests.support.frozen import EPOCH
from tests.support.stores import on

TIMEOUT = 30 * SECOND
MS = 1000
IN_SERVERS = on("redis", "postgres")


class Scenario:
    """Ops on one limiter, each with what Python answers and stores, for a server to repeat."""

    def __init__(self, spec):
        self.spec, self.now = spec, EPOCH
        self.records, self.steps = {}, []
        #: The permits, time and mark of each reservation that has not been refunded.
        self.reservations = []

    def apply(self, *ops):
        results = [self._apply(op) for op in ops]
        record = self.records.get(ops[0].key)
        times = record and [record.written, record.idle_at]
        self.steps.append((self.now, self.spec, ops, results, times))
        return results

    def _apply(self, op):
        written, result = apply_op(op, self.spec, self.records.get(op.key), self.now, is_full=False)
        if written:
            self.records[op.key] = written
        if op.code is OpCode.ADVANCE and result.permits and op[2:] in self.reservations:
            self.reservations.remove(op[2:])
        if op.code in (OpCode.RESERVE, OpCode.ADVANCE) and result.permits:
            self.reservations.append((result.permits, self.now + result.wait, result.mark))
        return result

    def repeat_in(self, frozen):
        for number, (now, spec, ops, results, times) in enumerate(self.steps):
            frozen.set(now)
            where = number, spec, ops
            assert frozen.shared.apply_limiter_ops(spec, ops, TIMEOUT) == results, where
            assert frozen.limiter_times(spec.name, ops[0].key) == times, where


def realistic(seed, unit=MS):
    chance = random.Random(seed)

    def random_spec(kind):
        limit = chance.choice([1, 2, 3, 7, 50, 101, 250, 10_000])
        return LimitSpec(f"m{seed}", kind, limit, chance.choice([7, 1000, 1001, 60_000]) * unit, 10)

    it = Scenario(random_spec(AlgorithmCode(seed % 3 + 1)))
    reservations = it.reservations
    for _ in range(60):
        period, few = it.spec.period, chance.randint(1, max(it.spec.limit // 2, 2))
        it.now += chance.choice([0, 0, 0, 1, period // 150, period // 7, period // 2, period])
        if chance.random() < 0.03:
            it.now -= chance.choice([1, period // 3, 100 * period])
        roll = chance.random()
        if roll < 0.03:
            it.spec = random_spec(chance.choice([it.spec.kind, *AlgorithmCode]))
        if roll < 0.5 or (roll < 0.85 and not reservations):
            max_wait = chance.choice([0, period, 20 * period, 20 * period])
            it.apply(LimiterOp("", OpCode.RESERVE, few, max_wait))
        elif roll < 0.7:
            permits, at, _ = reservations.pop(chance.randrange(-min(len(reservations), 5), 0))
            it.apply(LimiterOp("", OpCode.REFUND, chance.choice([permits, 1]), at))
        elif roll < 0.85:
            waiting = [each for each in reservations if each[1] > it.now]
            it.apply(LimiterOp("", OpCode.ADVANCE, *(waiting or reservations)[0]))
        else:
            code = chance.choice(
                [OpCode.CHARGE, OpCode.DRAIN, OpCode.PAUSE, OpCode.READ, OpCode.TAKE]
            )
            op = LimiterOp("", code, few, chance.randrange(2 * period))
            it.apply(op._replace(permits=0) if code is OpCode.DRAIN and op.time % 2 else op)
    return it


def crowded(seed):
    """Numbers so small that times and amounts often coincide, in a mix of ops that `seed` picks."""
    chance = random.Random(seed)
    # Above a limit of 100, the entries of a sliding log cover a hundredth of the period.
    is_large = chance.random() < 0.3

    def random_spec(kind):
        limit = chance.choice([100, 101, 101, 102] if is_large else [1, 2, 2, 3, 3, 4, 5])
        period = chance.choice([99, 100, 201, 300] if is_large else [1, 2, 3, 4, 6])
        return LimitSpec(f"c{seed}", kind, limit, period, 10)

    def random_op():
        [code] = chance.choices(list(weights), weights.values())
        limit, period = it.spec.limit, it.spec.period
        few = chance.choice([1, 1, 2, limit // 2 + 1, limit, chance.randint(1, limit + 1)])
        if code in (OpCode.REFUND, OpCode.ADVANCE):
            recent = [each for each in it.reservations if each[1] >= it.now - period]
            if not recent:
                return LimiterOp("", OpCode.RESERVE, few, 9 * period)
            permits, at, mark = reservation = chance.choice(recent)
            if code is OpCode.ADVANCE:
                return LimiterOp("", code, permits, at, mark)
            it.reservations.remove(reservation)
            return LimiterOp("", code, chance.choice([permits, permits, 1]), at)
        if code is OpCode.RESERVE:
            return LimiterOp("", code, few, chance.choice([0, 1, period, *[9 * period] * 3]))
        if code is OpCode.DRAIN:
            return LimiterOp("", code, chance.choice([0, 1, few]))
        return LimiterOp("", code, few, chance.randint(0, period + 1))

    it = Scenario(
        random_spec(AlgorithmCode.SLIDING_LOG if is_large else AlgorithmCode(seed % 3 + 1))
    )
    weights = {code: chance.choice([0, 0, 1, 2]) for code in OpCode}
    weights |= {code: chance.choice([2, 5]) for code in (OpCode.REFUND, OpCode.ADVANCE)}
    weights[OpCode.RESERVE] = chance.choice([4, 8])
    pace, trouble = chance.choice([0.15, 0.3, 0.6]), chance.choice([0, 0, 0.15])
    for _ in range(20):
        period = it.spec.period
        if chance.random() < pace:
            due = min([at - it.now for _, at, _ in it.reservations if at > it.now], default=1)
            it.now += chance.choice([1, 1, 2, period - 1, period, due - 1, due])
        if chance.random() < trouble:
            it.now -= chance.choice([1, 2, period])
        if chance.random() < trouble:
            other = random_spec(chance.choice(list(AlgorithmCode)))
            field = chance.choice(["kind", "limit", "period"])
            it.spec = it.spec._replace(**{field: getattr(other, field)})
        it.apply(*(random_op() for _ in range(chance.choice([1, 1, 2, 4]))))
    return it


def batched(kind):
    chance, it = random.Random(kind), Scenario(LimitSpec("m", kind, 250, 1000 * MS, 10))
    for _ in range(150):
        it.now += chance.choice([0, 1, 3 * MS, 20 * MS, 20 * MS, 150 * MS])
        keys = chance.choice([[""], ["a"], ["a"], ["", "a", "b"]])
        ops = [
            (
                chance.choice(keys),
                OpCode.RESERVE,
                chance.randint(1, 15),
                chance.choice([0, 50 * MS]),
            )
            for _ in range(chance.randint(1, 6))
        ]
        it.apply(*(LimiterOp(*op) for op in ops))
    return it


@IN_SERVERS
def test_limiters_agree(frozen):
    for seed in range(30):
        realistic(seed).repeat_in(frozen)


@IN_SERVERS
def test_limiters_agree_when_times_and_amounts_coincide(frozen):
    for seed in range(150):
        crowded(seed).repeat_in(frozen)


@IN_SERVERS
@pytest.mark.parametrize("kind", list(AlgorithmCode))
def test_batches_of_reservations_agree(frozen, kind):
    batched(kind).repeat_in(frozen)


@IN_SERVERS
@pytest.mark.chaos
@pytest.mark.timeout(900)
def test_limiters_agree_at_length(frozen):
    first = random.randrange(10**9)
    for seed in range(first, first + 3000):
        realistic(seed, unit=random.choice([1, MS])).repeat_in(frozen)
        crowded(seed).repeat_in(frozen)


@IN_SERVERS
def test_a_sliding_log_rounds_a_wait_up_only_to_spare_an_earlier_reservation(frozen):
    period, slot = 999_900, 10_000
    # Each step is the time that passes, the permits to reserve, and the wait for them.
    cases = {
        "after permits that are used now": [(0, 100, 0), (period - 1, 100, 0), (0, 1, 1)],
        "with a reservation": [(0, 200, 0), (0, 1, period), (0, 1, period)],
        "just after a reservation": [
            *((slot - 1, 100, 0), (1, 100, 0)),
            *((0, 100, period - 1), (0, 100, 100 * slot)),
        ],
    }
    for name, steps in cases.items():
        scenario = Scenario(LimitSpec(name, AlgorithmCode.SLIDING_LOG, 200, period, 10))
        for passed, permits, wait in steps:
            scenario.now += passed
            [result] = scenario.apply(LimiterOp("", OpCode.RESERVE, permits, 2 * period))
            assert (result.permits, result.wait) == (permits, wait), name

        scenario.repeat_in(frozen)


def reserve(permits, key=""):
    return LimiterOp(key, OpCode.RESERVE, permits, 1000)


def refund(permits, at, key=""):
    return LimiterOp(key, OpCode.REFUND, permits, EPOCH + at)


def advance(permits, at):
    return LimiterOp("", OpCode.ADVANCE, permits, EPOCH + at)


def take(permits):
    return LimiterOp("", OpCode.TAKE, permits)


FIXED, LOG = AlgorithmCode.FIXED_WINDOW, AlgorithmCode.SLIDING_LOG
# The algorithm, the limit and the period. Then ops, batches, times that pass, and new settings.
RARE = {
    "two refunds are taken in parts": (
        (FIXED, 5, 10),
        [reserve(2), reserve(3), reserve(1), refund(2, 0), refund(3, 0), take(4), take(4)],
    ),
    "the smaller of two refunds is used first": (
        (FIXED, 5, 10),
        [reserve(2), reserve(3), reserve(1), refund(3, 0), refund(2, 0), reserve(2), reserve(3)],
    ),
    "a move leaves one permit of a refund": (
        (FIXED, 3, 10),
        [reserve(3), reserve(2), reserve(3), refund(3, 0), advance(2, 10), 10, take(3)],
    ),
    "up to a limit of 100, each time has its own entry": (
        (LOG, 100, 300),
        [reserve(50), 1, reserve(50), 299, take(100)],
    ),
    "a refund after the limit was lowered": (
        (FIXED, 5, 10),
        [reserve(1), {"limit": 2}, refund(1, 0)],
    ),
    "a new algorithm whose limit is what was left": (
        (FIXED, 3, 10),
        [reserve(1), {"kind": LOG, "limit": 2}, LimiterOp("", OpCode.READ)],
    ),
    "draining one permit drops the refunds": (
        (LOG, 5, 10),
        [
            *(reserve(4), 1, reserve(1), reserve(1), reserve(4), refund(1, 10)),
            *(refund(1, 1), refund(2, 11), 9, LimiterOp("", OpCode.DRAIN, 1)),
        ],
    ),
    "a partly refunded reservation does not move": (
        (LOG, 3, 10),
        [reserve(3), reserve(2), refund(2, 0), refund(1, 10), advance(2, 10)],
    ),
    "nor does one above the limit": (
        (LOG, 3, 10),
        [reserve(1), reserve(4), refund(1, 0), advance(4, 10)],
    ),
    "nor one in the current hundredth of the period": (
        (LOG, 101, 300),
        [3, reserve(101), reserve(1), 297, refund(101, 3), advance(1, 303)],
    ),
    "a key keeps its refunds to itself": (
        (FIXED, 1, 10),
        [
            [reserve(1, "a"), reserve(1, "a"), refund(1, 0, "a"), reserve(1, "b")],
            [reserve(1, "b"), reserve(1, "a")],
        ],
    ),
}


def rare(name):
    settings, steps = RARE[name]
    it = Scenario(LimitSpec(name, *settings, 10))
    for step in steps:
        match step:
            case int():
                it.now += step
            case dict():
                it.spec = it.spec._replace(**step)
            case _:
                it.apply(*(step if isinstance(step, list) else [step]))
    return it


@IN_SERVERS
def test_limiters_agree_in_cases_that_chance_seldom_finds(frozen):
    for name in RARE:
        rare(name).repeat_in(frozen)


@on("postgres")
@pytest.mark.parametrize("kind", list(AlgorithmCode))
@pytest.mark.parametrize("limit", [2, 200])
def test_postgresql_grants_free_permits_without_its_general_function(frozen, kind, limit):
    scenario = Scenario(LimitSpec("m", kind, limit, 1000, 10**6))
    frozen.shared.count_keys("m", TIMEOUT)
    frozen.store.execute("DROP FUNCTION {limiter_apply_op}")
    unkeyed = scenario.spec._replace(name="never counted")
    assert frozen.shared.apply_limiter_ops(unkeyed, [reserve(1)], TIMEOUT)[0].permits == 1
    half = [limit // 2]
    steps = [(0, [limit]), (1000, half), (0, half), (1000, half), (500, half), (500, half)]
    steps += [(1000, half * 2)]

    for passed, amounts in steps:
        scenario.now += passed
        for key in ("", "a"):
            scenario.apply(*(reserve(each, key)._replace(time=0) for each in amounts))

    scenario.repeat_in(frozen)


def claims(seed):
    """Yields a time, a claim, its grant and the holders after it. Times fall on each deadline."""
    chance, now, holders, held = random.Random(seed), EPOCH, {}, dict.fromkeys("abc", 0)
    for _ in range(40):
        now += chance.choice([0, 0, 0, 100, 100, 100, 200, 400, 500, -300]) * MS
        holder = chance.choice("abc")
        held[holder] -= chance.choice([0, 0, min(held[holder], 1), held[holder]])
        wanted, waits = chance.choice([0, 1, 1, 2]), chance.random() < 0.7
        lease, at = chance.choice([600, 1000]) * MS, now + chance.choice([0, 0, 0, 0, -1, 1])
        claim = PermitClaim(f"b{seed}", holder, held[holder], wanted, waits, 3, lease)

        written, grant = apply_claim(claim, holders, at)
        holders = holders if written is None else written
        held[holder] += grant.permits
        yield at, claim, grant, {name: list(each) for name, each in holders.items()}


@IN_SERVERS
def test_bulkheads_agree(frozen):
    for seed in range(20):
        for now, claim, grant, holders in claims(seed):
            frozen.set(now)

            assert frozen.shared.lease_permits(claim, TIMEOUT) == grant, (now, claim)
            assert frozen.holders(claim.name) == holders, (now, claim)


@pytest.mark.parametrize("limit", [5, 100, 101, 5000])
def test_a_stored_sliding_log_stays_small_and_no_window_passes_the_limit(limit):
    chance, spec = (
        random.Random(limit),
        LimitSpec("m", AlgorithmCode.SLIDING_LOG, limit, 1000 * MS, 1),
    )
    stored, now, used = None, EPOCH, []
    while now < EPOCH + 3 * spec.period:
        now += chance.randrange(spec.period // limit)
        written, result = apply_op(
            LimiterOp("", OpCode.RESERVE, 1), spec, stored, now, is_full=False
        )
        stored = written or stored
        used += [now] * result.permits
        assert len(stored.numbers) <= 2 * 102

    assert len(used) > 2.8 * limit
    assert min(b - a for a, b in zip(used, used[limit:], strict=False)) >= spec.period
