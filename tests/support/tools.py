"""Programs that some tests need, and that pip cannot install."""

import os
import shutil
import subprocess

import pytest

_HOW_TO = {
    "chromium": "apt-get install chromium-headless-shell, or put Chrome on PATH as google-chrome",
    "firefox": "apt-get install firefox-esr, or put Firefox on PATH",
    "nginx": "apt-get install nginx-light, or brew install nginx",
    "npm": "apt-get install npm, or brew install node",
    "prometheus": "apt-get install prometheus, or brew install prometheus",
    "promtool": "apt-get install prometheus (or promtool), or brew install prometheus",
}
# The first that is found is used. The headless shell opens a page with a fifth of the CPU time.
_NAMES = {
    "chromium": ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"),
    "firefox": ("firefox-esr", "firefox"),
    "nginx": ("nginx", "/usr/sbin/nginx"),
}


def tool(name):
    """The program's path. Without it the test is skipped, or fails under `CI=true`."""
    for each in _NAMES.get(name, (name,)):
        if found := shutil.which(each):
            return found
    stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    stop(f"{name} is not on PATH: {_HOW_TO[name]}")


def promtool_complaints(text):
    checked = subprocess.run(
        [tool("promtool"), "check", "metrics"], input=text, capture_output=True, text=True
    )
    return checked.stdout + checked.stderr if checked.returncode else ""
