"""The rules for a shared limiter's record. `test_lua.py` holds the servers to the same ones."""

import pytest

from seawall.core.shared_state import AlgorithmCode, LimiterOp, LimitSpec, OpCode
from seawall.stores.limiter_state import apply_op

NOW, PERIOD = 10**12, 1000


def spec_of(kind):
    return LimitSpec("m", kind, 2, PERIOD, 1)


@pytest.mark.parametrize("kind", list(AlgorithmCode))
@pytest.mark.parametrize(
    "op", [LimiterOp("", OpCode.PAUSE, 0, 5 * PERIOD), LimiterOp("", OpCode.RESERVE, 2)]
)
def test_a_clock_that_is_set_back_changes_no_wait(kind, op):
    stored, _ = apply_op(op, spec_of(kind), None, NOW, False)
    read = LimiterOp("", OpCode.READ, 0)

    unchanged, before = apply_op(read, spec_of(kind), stored, NOW, False)
    written, after = apply_op(read, spec_of(kind), stored, NOW - 100 * PERIOD, False)

    assert after.wait == before.wait > 0
    assert (unchanged, written.idle_at) == (None, stored.idle_at - 100 * PERIOD)


@pytest.mark.parametrize("code", [OpCode.RESERVE, OpCode.TAKE])
def test_a_full_limiter_refuses_only_keys_that_are_new(code):
    spec = spec_of(AlgorithmCode.FIXED_WINDOW)
    stored, _ = apply_op(LimiterOp("a", code, 1), spec, None, NOW, False)

    def permits(key, record, now=NOW):
        return apply_op(LimiterOp(key, code, 1), spec, record, now, True)[1].permits

    assert (permits("a", stored), permits("", None)) == (1, 1)
    assert (permits("b", None), permits("a", stored, stored.idle_at)) == (0, 0)


@pytest.mark.parametrize("patience", [0, 10 * PERIOD])
def test_a_refused_key_is_told_to_wait_longer_than_it_would(patience):
    op = LimiterOp("b", OpCode.RESERVE, 1, patience)
    written, result = apply_op(op, spec_of(AlgorithmCode.FIXED_WINDOW), None, NOW, True)

    assert (written, result[:4]) == (None, (0, max(PERIOD, patience + 1), NOW, 0))


def test_a_token_bucket_that_an_earlier_release_stored_has_no_credit():
    spec = spec_of(AlgorithmCode.TOKEN_BUCKET)
    stored, _ = apply_op(LimiterOp("", OpCode.RESERVE, 2), spec, None, NOW, False)
    earlier, op = stored._replace(numbers=stored.numbers[:2]), LimiterOp("", OpCode.CHARGE, 1)

    assert apply_op(op, spec, earlier, NOW, False) == apply_op(op, spec, stored, NOW, False)
