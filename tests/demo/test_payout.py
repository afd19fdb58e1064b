import subprocess
import sys

import pytest


@pytest.mark.chaos
def test_one_payout_survives_a_kill_and_one_is_undone():
    done = subprocess.run(
        [sys.executable, "-m", "seawall", "demo", "payout"], capture_output=True, text=True
    )

    assert (done.returncode, done.stderr) == (0, "")
    monday, tuesday = (line.split() for line in done.stdout.splitlines()[-2:])
    assert " ".join(monday) == "monday 200 made, 0 reversed, 200 standing"
    assert 100 < int(tuesday[1]) == int(tuesday[3]) < 200
    assert "shop 120 has closed its account" in done.stdout
