import re
import subprocess
import sys


def test_the_queue_saves_the_orders_that_the_database_would_drop():
    done = subprocess.run(
        [sys.executable, "-m", "seawall", "demo", "queue"], capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    direct, queued = map(int, re.findall(r"(\d+) saved", done.stdout))
    assert direct < queued == 250
    assert max(map(int, re.findall(r"(\d+) writes", done.stdout))) <= 60
    assert "\x1b" not in done.stdout
