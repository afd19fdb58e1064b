import re
import subprocess
import sys


def test_the_demo_shows_a_shop_surviving_its_dependency():
    run = subprocess.run([sys.executable, "-m", "seawall", "demo"], capture_output=True, text=True)

    def row(label):
        (line,) = (line for line in run.stdout.splitlines() if line.strip().startswith(label))
        figures = re.findall(r"\d[\d,]*", line.replace(label, ""))
        return [int(figure.replace(",", "")) for figure in figures]

    assert (run.returncode, run.stderr) == (0, "")
    assert "\x1b" not in run.stdout
    assert "breaker OPEN" in run.stdout
    answers = zip(row("answers, fresh"), row("answers, from fallback"), row("failed"), strict=True)
    assert [sum(each) for each in answers] == row("customers")
    assert row("failed")[1] == 0 < row("failed")[0]
    assert row("load on the flight service")[1] < row("load on the flight service")[0]
