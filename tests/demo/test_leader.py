import re
import subprocess
import sys


def test_three_leaders_follow_one_another():
    done = subprocess.run(
        [sys.executable, "-m", "seawall", "demo", "leader"], capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert len(set(re.findall(r"(\w+) is elected", done.stdout))) == 3
    fences = [int(fence) for fence in re.findall(r"with fence (\d+)", done.stdout)]
    assert fences == sorted(fences)
    assert "\x1b" not in done.stdout
