"""`--import`, which loads the user's modules before a command reads any configuration."""

import sys

import pytest
from click.testing import CliRunner

from seawall.cli import main


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "app.yaml").write_text("resilience4j.retry.instances.pay.maxAttempts: 2\n")
    for name in ("first_plugin", "second_plugin"):
        (tmp_path / f"{name}.py").write_text("print('imported', __name__)\n")
    yield
    for name in ("first_plugin", "second_plugin"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("arguments", [["app.yaml"], ["--schema"]])
def test_modules_are_imported_in_order_from_the_working_directory(arguments):
    imports = ["--import", "first_plugin", "--import", "second_plugin.py"]
    result = CliRunner().invoke(main, ["check", *arguments, *imports])
    assert result.exit_code == 0
    assert result.output.startswith("imported first_plugin\nimported second_plugin\n")


@pytest.mark.parametrize("command", [["check", "app.yaml"], ["simulate", "app.yaml", "pay"]])
def test_a_missing_module_is_an_error_that_names_it(command):
    result = CliRunner().invoke(main, [*command, "--import", "absent_plugin"])
    assert result.exit_code == 1
    assert "there is no module 'absent_plugin'" in result.output
