import os
import subprocess

import pytest

from tests.support.doc_tables import ROOT

RELEASE = "4a7ab51"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder with the source, the docs and the example of the last release."""
    folder = tmp_path_factory.mktemp("release")
    command = ["git", "archive", RELEASE, "README.md", "docs", "examples", "src"]
    try:
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        is_required = os.environ.get("CI") == "true" and not (ROOT / ".git/shallow").exists()
        stop = pytest.fail if is_required else pytest.skip
        stop(f"this needs git, and a clone that has the commit {RELEASE}")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive, check=True)
    return folder
