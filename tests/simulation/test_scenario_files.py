import pytest
from hypothesis import given
from hypothesis import strategies as st

import seawall
from seawall.simulation import load_scenario

GOOD = """\
duration: 2m
latency-spread: 3
incidents:
  - start: 30s
    end: PT1M
    errorRate: 50%
"""


def load(folder, text, encoding="utf-8", **overrides):
    (path := folder / "sale.yml").write_bytes(text.encode(encoding))
    return load_scenario(path, **overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    scenario = load(tmp_path, GOOD.replace("\n", line_end), encoding, rate=7)
    (incident,) = scenario.incidents

    assert (scenario.name, scenario.frame.duration) == ("sale", 120)
    assert (scenario.normal.latency_spread, scenario.normal.rate) == (3, 7)
    assert (incident.start, incident.end, incident.changes) == (30, 60, {"error_rate": 50})


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("duration: 2m", "duration: 120", 1, "120 has no unit. Write 120s or 120ms"),
        ("duration: 2m", "duration: 2d", 1, "duration must be at most 1d"),
        ("latency-spread: 3", "capacty: 3", 2, "Did you mean capacity?"),
        ("latency-spread: 3", "rate: lots", 2, "'lots' is not valid; it must be a number"),
        ("latency-spread: 3", "rate: nan", 2, "'nan' is not valid"),
        ("latency-spread: 3", "rate:", 2, "it must be a number"),
        ("latency-spread: 3", "rate: [1]", 2, "it must be a number"),
        ("latency-spread: 3", "rate: 1000000", 2, "120,000,000 calls"),
        ("latency-spread: 3", "rate: 0", 2, "come to 0 calls"),
        ("latency-spread: 3", "duration: 1m", 2, "it is written twice"),
        ("latency-spread: 3", "Duration: 1m", 2, "it is written twice"),
        ("latency-spread: 3", "rate: !!python/name:os.getcwd", 2, "tags are not supported"),
        ("incidents:", "incident:", 3, "Did you mean incidents?"),
        ("  - start", "    start", 3, "Start each incident with a dash"),
        ("  - start", "  - soon\n  - start", 4, "an incident is a mapping"),
        ("start: 30s\n    end: PT1M", "start: 3m\n    end: 4m", 4, "before the end of the run"),
        ("    end: PT1M\n", "", 4, "end is required"),
        ("    errorRate: 50%\n", "", 4, "changes none of rate"),
        ("end: PT1M", "end: 10s", 5, "must be later than start"),
        ("    end", "\tend", 5, "not valid YAML"),
        ("50%", "150", 6, "at most 100"),
        ("errorRate: 50%", "patience: 1s", 6, "there is no such key"),
        (GOOD, "- a list", 1, "a scenario is one mapping"),
        (GOOD, "", 1, "a scenario is one mapping"),
    ],
)
def test_a_mistake_is_reported_with_its_line(tmp_path, old, new, line, message):
    with pytest.raises(seawall.ConfigError) as raised:
        load(tmp_path, GOOD.replace(old, new))

    assert f"sale.yml:{line}: " in str(raised.value)
    assert message in str(raised.value)


def test_a_bad_override_is_not_blamed_on_the_file(tmp_path):
    with pytest.raises(seawall.ConfigError, match=r"^scenario: latency is 'soon'"):
        load(tmp_path, GOOD, latency="soon")


@given(
    st.integers(0, len(GOOD)), st.integers(0, 8), st.text(" \n:-[]{}&*#,.019smé\x1b", max_size=4)
)
def test_a_damaged_file_loads_or_gives_a_line(tmp_path, at, cut, inserted):
    try:
        load(tmp_path, GOOD[:at] + inserted + GOOD[at + cut :])
    except seawall.ConfigError as error:
        assert str(error).partition("sale.yml:")[2][0].isdigit()
        assert "\x1b" not in str(error)
