"""Runs the suites named on the command line, or all, and fails if a target is missed."""

import pkgutil
import sys
from importlib import import_module

from rich.console import Console
from rich.table import Table

import benchmarks


def main() -> int:
    console, missed = Console(width=None if sys.stdout.isatty() else 160, markup=False), 0
    found = [each.name for each in pkgutil.iter_modules(benchmarks.__path__)]
    for name in sys.argv[1:] or [name for name in found if not name.startswith("_")]:
        suite = import_module(f"benchmarks.{name}")
        if not hasattr(suite, "run"):
            continue
        table = Table("figure", "measured", "target", "", "detail", title=name, box=None)
        for figure in suite.run():
            verdict = "" if not figure.target else "ok" if figure.holds else "MISSED"
            table.add_row(figure.name, f"{figure.value:.3g}", figure.target, verdict, figure.detail)
            missed += not figure.holds
        console.print(table)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
