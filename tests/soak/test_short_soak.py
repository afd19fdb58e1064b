"""The soak itself, with brief faults and leases."""

import pytest

from soak import faults
from soak.run import Soak


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "cycle",
    [
        pytest.param((faults.kill, faults.cut_replies, faults.promotion), id="three faults"),
        pytest.param(None, id="every fault", marks=pytest.mark.chaos),
    ],
)
def test_nothing_goes_wrong(postgres, tmp_path, cycle):
    soak = Soak(tmp_path, "postgres", "short", jobs=1000, seconds=2, seed=1, faults=cycle)

    soak.run()

    assert soak.problems == {}
    assert soak.figures["jobs"] >= 3000
