"""The table in docs/operations/metrics.md.

`python -m tests.telemetry.test_metrics_page` rewrites it.
"""

import re

from seawall.policies.kinds import KINDS
from seawall.telemetry import attempts, samples, store_stats
from tests.support.doc_tables import ROOT

PAGE = ROOT / "docs/operations/metrics.md"


def with_fresh_table():
    found = {samples.BREAKER_STATE.name: (samples.BREAKER_STATE.doc, [])}
    for kind in KINDS.values():
        for measure in (each for each in kind.measures if each.metric):
            found.setdefault(kind.metric_name(measure), (measure.doc, []))[1].append(
                measure.variant
            )
    for gauge in (*samples.GAUGES, *store_stats.GAUGES):
        found.setdefault(gauge.name, (gauge.doc, []))
    for name, doc in attempts.METRICS.items():
        found[name] = doc, attempts.OUTCOMES if "attempts" in name else []
    rows = [
        f"| `{name}` | {doc} | {', '.join(variants)} |\n"
        for name, (doc, variants) in sorted(found.items())
    ]
    table = "| Metric | Meaning | `kind` |\n|---|---|---|\n" + "".join(rows)
    return re.sub(r"(?s)(?<=<!-- metrics -->\n).*?(?=<!-- end -->)", table, PAGE.read_text("utf-8"))


def test_the_table_of_metrics_is_current():
    assert PAGE.read_text("utf-8") == with_fresh_table(), __doc__


if __name__ == "__main__":
    PAGE.write_text(with_fresh_table(), "utf-8")
