"""`seawall check`: validates configuration files, and prints the policies that they define.

`config/report.py` builds the report as a dict. This module prints it, as JSON or as text. An
*instance* is one configured policy. A *chain* is the policies that share a name, in the order in
which `protect(name)` applies them.
"""

import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import click

from seawall.cli.user_modules import import_option, load_names, names_option
from seawall.config.problems import Origin, camel
from seawall.config.report import report
from seawall.config.schema import json_schema
from seawall.core.durations import describe, nanos
from seawall.core.wording import counted, printable


@click.command("check")
@click.argument("files", nargs=-1, metavar="FILE...")
@click.option("--profile", "profiles", multiple=True, help="An active profile. Can be repeated.")
@names_option
@import_option
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--schema", is_flag=True, help="Print a JSON Schema for editors instead.")
def command(
    files: tuple[str, ...],
    profiles: tuple[str, ...],
    names: str | None,
    as_json: bool,
    schema: bool,
) -> None:
    """Validate configuration files, and show the policies that they define.

    Later files override earlier ones, and environment variables override all files. The exit
    status is 1 if there are errors.
    """
    if schema:
        click.echo(json.dumps(json_schema(), indent=2))
        return
    if not files:
        raise click.UsageError("Name at least one file, or pass --schema.")
    found = report(files, profiles or None, load_names(names))
    click.echo(json.dumps(found, indent=2) if as_json else "\n".join(_lines(found)))
    sys.exit(0 if found["ok"] else 1)


def _lines(found: Mapping[str, Any]) -> Iterator[str]:
    """Yield the report as lines of text."""
    by_key = {(each["kind"], each["name"]): each for each in found["instances"]}
    kinds: dict[str, list[str]] = {}
    for kind, name in by_key:
        kinds.setdefault(name, []).append(kind)
    for chain in found["chains"]:
        name = chain["name"]
        yield click.style(printable(name), bold=True)
        if chain["kinds"]:
            yield f"  protect: {' > '.join(map(_label, chain['kinds']))} > your function"
        if chain["worst_case"]:
            yield f"  worst case: {_bounds(**chain['worst_case'])}"
        if (longest := chain["worst_case_with_retry_after"]) != chain["worst_case"]:
            yield f"  if errors ask for a wait (Retry-After): {_bounds(**longest)}"
        for kind in dict.fromkeys([*chain["kinds"], *kinds[name]]):
            yield from _settings(by_key[kind, name])
        yield ""
    for section, note in (("work", "overrides the code"), ("configs", "under configs")):
        for each in found[section]:
            yield click.style(f"{printable(each['name'])} ({note})", bold=True)
            yield from _settings(each)
            yield ""
    if found["defaults"]:
        yield click.style("Names that are not listed (configs.default)", bold=True)
        for each in found["defaults"]:
            yield from _settings(each)
        yield ""
    yield from _problems(found["problems"])
    errors = sum(each["severity"] == "error" for each in found["problems"])
    counts = (
        (len(by_key) + len(found["work"]), "instance"),
        *([(len(found["configs"]), "named config")] if found["configs"] else []),
        (errors, "error"),
        (len(found["problems"]) - errors, "warning"),
    )
    profiles = printable(", ".join(found["profiles"]) or "none")
    yield f"{', '.join(counted(*each) for each in counts)}. Profiles: {profiles}."


def _settings(instance: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines for one policy: each setting, its value, and where that comes from."""
    broken = "" if instance["ok"] else click.style(" (cannot be built)", fg="red")
    yield f"  {_label(instance['kind'])}{broken}"
    rows = [
        (camel(name), _text(each["value"]), _where(each))
        for name, each in instance["settings"].items()
        if each["key"] or each["value"] not in (None, [], {})
    ]
    width = max((len(name) for name, _, _ in rows), default=0)
    # A long value, such as a list of errors, does not push the other rows to the right.
    value_width = max([11, *(len(value) for _, value, _ in rows if len(value) <= 16)])
    for name, value, where in sorted(rows, key=lambda row: row[2] == "built-in"):
        line = f"    {name:<{width}}  {value:<{value_width}}  {where}"
        yield click.style(line, dim=True) if where == "built-in" else line


def _problems(problems: list[dict[str, Any]]) -> Iterator[str]:
    for each in problems:
        severity = click.style(
            each["severity"], fg="red" if each["severity"] == "error" else "yellow"
        )
        yield f"{_where(each)}: {severity}: {printable(each['message'])}"
        yield from (
            f"    {label}: {printable(each[label])}" for label in ("key", "fix") if each[label]
        )
    if unmapped := dict.fromkeys(each["unmapped"] for each in problems if each["unmapped"]):
        yield "\nPass this as names=, and to this command with --names MODULE:NAMES:\nNAMES = {"
        yield from (f"    {json.dumps(name)}: ...," for name in unmapped)
        yield "}"
    if problems:
        yield ""


def _bounds(attempts: int | None, seconds: float | None, waiting: float | None) -> str:
    """Describe a call's worst case: its attempts, and its total time or else its total waits."""
    tries = "an unknown number of attempts" if attempts is None else counted(attempts, "attempt")
    if seconds is not None:
        return f"{tries}, {describe(nanos(seconds))} in all"
    waits = (
        "waits of no known length" if waiting is None else f"{describe(nanos(waiting))} of waits"
    )
    return f"{tries}, {waits}, and no bound on the whole call"


def _text(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{name}={text}" for name, text in value.items()]
    if isinstance(value, list):
        return printable(", ".join(map(str, value)) or "none")
    return printable(value) if isinstance(value, str) else json.dumps(value).removesuffix(".0")


def _where(each: Mapping[str, Any]) -> str:
    return str(Origin(each["source"], each["line"]))


def _label(kind: str) -> str:
    return kind.replace("_", " ")
