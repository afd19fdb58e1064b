import os
import textwrap

import pytest


@pytest.fixture(autouse=True)
def clean_surroundings(isolated_registry, monkeypatch, tmp_path):
    for name in os.environ:
        if name.startswith(("RESILIENCE4J_", "SPRING_", "KUBERNETES_")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    """Saves indented text in one step, as `application.yml` unless told otherwise."""

    def write(text, name="application.yml"):
        draft = tmp_path / "draft"
        draft.write_text(textwrap.dedent(text).strip("\n").rstrip(" ") + "\n", "utf-8")
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        draft.replace(tmp_path / name)
        return name

    return write
