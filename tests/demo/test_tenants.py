import re

from click.testing import CliRunner

from seawall.cli.commands import demo
from seawall.demo.scenes import tenants


def test_the_other_tenants_wait_for_the_flood_only_without_partitions(monkeypatch):
    monkeypatch.setattr(tenants, "_REQUESTS", 1)
    monkeypatch.setattr(tenants, "_FLOOD", 300)

    result = CliRunner().invoke(demo.command, ["tenants"], catch_exceptions=False)

    rows = re.findall(r"(\d+) jobs +([\d,]+) ms", result.output)
    assert [int(count) for count, _ in rows] == [300, 1, 1, 1] * 2
    waits = [int(wait.replace(",", "")) for _, wait in rows]
    assert max(waits[5:]) < min(waits[1:4])
