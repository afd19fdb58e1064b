"""The Django example's own tests."""

import subprocess
import sys
from pathlib import Path

BOOKSHOP = Path(__file__).parents[2] / "examples/django_bookshop"


def test_its_own_tests_pass():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]

    result = subprocess.run(command, cwd=BOOKSHOP, capture_output=True, text=True, timeout=110)

    assert result.returncode == 0, result.stdout + result.stderr
    assert not (BOOKSHOP / "bookshop.db").exists()
