import subprocess
import sys


def test_two_trips_are_booked_and_one_is_undone():
    done = subprocess.run(
        [sys.executable, "-m", "seawall", "demo", "trip"], capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert "taken back by" in done.stdout
    assert [" ".join(line.split()) for line in done.stdout.splitlines()[-3:]] == [
        "istanbul the morning flight to Istanbul, a room in Istanbul, a car in Istanbul",
        "lisbon the evening flight to Lisbon, a room in Lisbon, a car in Lisbon",
        "oslo nothing",
    ]
    assert "\x1b" not in done.stdout
