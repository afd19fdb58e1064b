"""Reads a simulation's scenario from a YAML file. Every error names its line.

Users call `load_scenario`, or give the file to `seawall simulate`.

A `Table` is a dict that remembers the line of each key.

See `scenario.py` for *scenario*.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from seawall.config.entries import Table
from seawall.config.files import read_text
from seawall.config.problems import Origin, camel, nearest, relaxed
from seawall.config.values import coerce
from seawall.config.yaml_reader import read_yaml
from seawall.core.errors import ConfigError
from seawall.core.settings import Duration, SettingSpec, declared
from seawall.simulation.scenario import (
    Conditions,
    Incident,
    IncidentPeriod,
    Scenario,
    ScenarioSettings,
)

_TOP = {**declared(ScenarioSettings), **declared(Conditions)}
_IN_AN_INCIDENT = {**declared(IncidentPeriod), **declared(Conditions)}
_MAX_INCIDENTS = 1000


def load_scenario(path: str | Path, **overrides: Any) -> Scenario:
    """Read a scenario from a YAML file. `overrides` replace its top-level keys."""
    for kind in (ScenarioSettings, Conditions):
        kind.build("scenario", {key: it for key, it in overrides.items() if key in declared(kind)})
    path, origin = Path(path), Origin(str(path), 1)
    text = read_text(path, origin._replace(line=None))
    documents = [each for each in read_yaml(text, origin) if each is not None]
    if len(documents) != 1 or type(documents[0]) is not Table:
        message = "a scenario is one mapping, with keys such as duration, rate and incidents"
        raise origin.invalid(message)
    (top,) = documents
    settings = _read(top, _TOP, origin, skip="incidents") | overrides
    # Only the duration is needed here. The low rate avoids the limit on the number of calls, which
    # can be checked only when the incidents are known.
    with _with_line_number(top, origin):
        duration = Scenario(path.stem, **settings | {"rate": 1}).frame.duration
    incidents = []
    for table, where in _incident_tables(top, origin):
        values = _read(table, _IN_AN_INCIDENT, where)
        with _with_line_number(table, where):
            incidents.append(Incident(**values))
            incidents[-1].check_within(duration)
    with _with_line_number(top, origin):
        return Scenario(path.stem, *incidents, **settings)


def _incident_tables(top: Table, origin: Origin) -> Iterator[tuple[Table, Origin]]:
    """Yield each item of the list `incidents`, with its place in the file."""
    listed = top.get("incidents")
    if not listed:
        return
    where = origin._replace(line=top.lines["incidents"])
    # The YAML reader returns a list as a subclass of `Table`, and a mapping as a plain `Table`.
    if not isinstance(listed, Table) or type(listed) is Table:
        fix = "Start each incident with a dash."
        raise where.invalid("it must be a list", fix, "incidents")
    if len(listed) > _MAX_INCIDENTS:
        raise where.invalid(f"there are more than {_MAX_INCIDENTS:,}", key="incidents")
    for key, table in listed.items():
        where = origin._replace(line=listed.lines[key])
        if type(table) is not Table:
            raise where.invalid("an incident is a mapping with a start and an end")
        yield table, where


def _read(
    table: Table, known: Mapping[str, SettingSpec], origin: Origin, skip: str = ""
) -> dict[str, Any]:
    """Return the converted values of `table`. Each key but `skip` must be in `known`."""
    for key, _, line in table.rewritten:
        raise origin._replace(line=line).invalid("it is written twice", key=key)
    by_spelling, values = {relaxed(name): each for name, each in known.items()}, {}
    for key, text in table.items():
        where = origin._replace(line=table.lines[key])
        if key == skip:
            continue
        if (setting := by_spelling.get(relaxed(key))) is None:
            keys = [*map(camel, known), *filter(None, [skip])]
            near = nearest(key, keys)
            fix = f"Did you mean {near[0]}?" if near else f"The keys here are {', '.join(keys)}."
            raise where.invalid("there is no such key", fix, key[:80])
        if setting.name in values:
            raise where.invalid("it is written twice", key=key)
        values[setting.name] = _value(setting, text, key, where)
    return values


def _value(setting: SettingSpec, text: Any, key: str, where: Origin) -> Any:
    """Convert the text of one key, or raise an error that names its line."""
    rule = setting.validator
    if not isinstance(text, str):
        raise where.invalid(f"it must be {rule.expects}", key=key)
    # Configuration files read `30` as milliseconds, but `start: 30` probably means seconds.
    if isinstance(rule, Duration) and re.fullmatch(r"[\d_.]{1,20}", text) and text != "0":
        raise where.invalid(f"{text} has no unit", f"Write {text}s or {text}ms.", key)
    try:
        number = text.removesuffix("%") if setting.name == "error_rate" else text
        return rule.parse(coerce(rule, number))
    except ValueError:
        message = f"{text[:80]!r} is not valid; it must be {rule.expects}"
        raise where.invalid(message, key=key) from None


@contextmanager
def _with_line_number(table: Table, origin: Origin) -> Iterator[None]:
    """Add to a `ConfigError` the line of the key that its message starts with."""
    try:
        yield
    except ConfigError as error:
        message = str(error).partition(": ")[2]
        lines = {relaxed(key): line for key, line in table.lines.items()}
        where = origin._replace(line=lines.get(relaxed(message.split()[0]), origin.line))
        raise where.invalid(message) from None
