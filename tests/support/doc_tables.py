"""Writes the docs' settings tables from the declarations. Run with `make docs`.

A table stands between `<!-- settings: dotted.path.Settings -->` and `<!-- end -->`.
"""

import pkgutil
import re
import sys
from pathlib import Path

from seawall.core.durations import describe, nanos
from seawall.core.settings import REQUIRED, Duration, declared

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def with_fresh_tables(text):
    return re.sub(
        r"(<!-- settings: (\S+) -->\n).*?(<!-- end -->)",
        lambda match: match[1] + _table(pkgutil.resolve_name(match[2])) + match[3],
        text,
        flags=re.DOTALL,
    )


def _table(settings_type):
    own = vars(settings_type).get("__slots__", ())
    ordered = sorted(declared(settings_type).values(), key=lambda each: each.name not in own)
    rows = ["| Setting | Default | Meaning | Accepts |", "|---|---|---|---|"]
    for each in ordered:
        # These two maximums only prevent an overflow.
        accepts = each.validator.expects.partition(" to 100 years")[0].replace(" to 10^15", "")
        rows.append(f"| `{each.name}` | {_default(each)} | {each.doc} | {accepts} |")
    return "\n".join(rows) + "\n"


def _default(setting):
    value = setting.default
    if value is REQUIRED:
        return "required"
    if value is None or value == ():
        return "none"
    if isinstance(setting.validator, Duration):
        return f"`{describe(nanos(value))}`"
    return f"`{value:g}`" if isinstance(value, float) else f"`{value}`"


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:] or PAGES):
        page.write_text(with_fresh_tables(page.read_text("utf-8")), "utf-8")
