import pytest
from click.testing import CliRunner

from seawall.cli import main


@pytest.mark.parametrize(
    "command",
    ["queues list", "runs list", "lead", "breakers list", "breakers force-open pay", "dashboard"],
)
def test_a_mistyped_file_is_not_taken_for_an_empty_store(tmp_path, command):
    result = CliRunner().invoke(main, [*command.split(), "--store", str(tmp_path / "jbos.db")])

    assert result.exit_code == 1
    assert "jbos.db" in result.output
    assert "there is no such file" in result.output
    assert not list(tmp_path.iterdir())
