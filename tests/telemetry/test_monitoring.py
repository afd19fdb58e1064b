"""The Grafana dashboard and the alert rules, against promtool and a real Prometheus."""

import json
import math
import re
import subprocess
import sys
from contextlib import ExitStack

import httpx
import yaml
from click.testing import CliRunner

from seawall import cli
from tests.support.servers import free_port, until
from tests.support.tools import tool

STATE, CALLS = (
    "resilience4j_circuitbreaker_state",
    "resilience4j_circuitbreaker_calls_seconds_count",
)
ONE, ZERO = "1x200", "0x200"


def series(metric, values, name="bad", **labels):
    """Returns a series with a value for each minute, as each of two processes reports it."""
    text = "".join(f',{label}="{value}"' for label, value in {"name": name, **labels}.items())
    return [
        {"series": f'{metric}{{job="shop",instance="{instance}"{text}}}', "values": values}
        for instance in ("a", "b")
    ]


def bad_and_good(metric, values=ONE, **labels):
    return series(metric, values, **labels) + series(metric, ZERO, "good", **labels)


# For each alert: its series, a minute at which it is still quiet, one at which it fires, and its
# summary. No series that is named "good" may fire it.
CASES = {
    "SeawallBreakerOpen": (
        bad_and_good(STATE, "1 1 1 0 1 1 1", state="open")
        + series(STATE, "0 0 0 1 0 0 0", state="half_open")
        + series(STATE, ONE, "good", state="closed"),
        *(4, 6, "Breaker bad is open."),
    ),
    "SeawallBreakerForcedOpen": (
        bad_and_good(STATE, state="forced_open"),
        *(119, 121, "Breaker bad is still forced open."),
    ),
    "SeawallUnguardedCallsFail": (
        bad_and_good(STATE, state="disabled")
        + series(CALLS, "0+30x20", kind="failed")
        + series(CALLS, "0+10x20", kind="successful")
        + series(CALLS, "0+30x20", "good", kind="failed"),
        *(4, 10, "Breaker bad cannot open, and 75% of its calls fail."),
    ),
    "SeawallStoreDown": (
        series("seawall_store_up", "1 1 0x10")[:1] + series("seawall_store_up", ONE)[1:],
        *(3, 5, "The store does not answer. The alerts about queues and runs may be silent."),
    ),
    "SeawallHealthCheckDown": (
        bad_and_good("seawall_health_check_status", status="down"),
        *(4, 6, "Health check bad is down."),
    ),
    "SeawallWorkerStalled": (
        series("seawall_worker_stalled", ONE)[:1] + series("seawall_worker_stalled", ZERO)[1:],
        *(9, 11, "No attempt starts or ends in a worker on a."),
    ),
    "SeawallJobsWithoutWorker": (
        bad_and_good("seawall_queue_jobs_without_worker"),
        *(4, 6, "Jobs wait in bad, and no worker has their task."),
    ),
    "SeawallRunsWithoutWorker": (
        bad_and_good("seawall_workflow_runs_without_worker"),
        *(4, 6, "Runs of bad wait, and no worker has their version."),
    ),
    "SeawallQueueBehind": (
        series("seawall_queue_oldest_age_seconds", "0+60x40")
        + series("seawall_queue_oldest_age_seconds", "0+60x40", "good")
        + series("seawall_queue_paused", ZERO)
        + series("seawall_queue_paused", ONE, "good"),
        *(20, 30, "The oldest job in bad has waited for 30m 0s."),
    ),
    "SeawallQueuePaused": (
        bad_and_good("seawall_queue_jobs", state="ready")
        + series("seawall_queue_paused", ONE)
        + series("seawall_queue_paused", ONE, "good"),
        *(59, 61, "Queue bad is still paused, and jobs wait in it."),
    ),
    "SeawallJobsDie": (
        bad_and_good("seawall_queue_job_rate", "0 0.02 0x30", kind="dead"),
        *(20, 10, "Jobs in bad have run out of attempts."),
    ),
    "SeawallRunsNeedAttention": (
        bad_and_good("seawall_workflow_runs", "0 0 1 1", status="needs_attention"),
        *(1, 3, "Runs of bad need a person to decide."),
    ),
    "SeawallScheduleOverdue": (
        bad_and_good("seawall_schedule_overdue_seconds", "0+60x20", queue="mail"),
        *(5, 10, "Schedule bad is 10m 0s overdue."),
    ),
}
LABELS = {
    "SeawallStoreDown": {},
    "SeawallWorkerStalled": {"instance": "a"},
    "SeawallScheduleOverdue": {"name": "bad", "queue": "mail"},
}


def printed(file):
    result = CliRunner().invoke(cli.main, ["monitoring", file])
    assert result.exit_code == 0, result.output
    return result.output


def rules():
    return [it for group in yaml.safe_load(printed("alerts"))["groups"] for it in group["rules"]]


def promtool_test(rule):
    name = rule["alert"]
    given, quiet_at, firing_at, summary = CASES[name]
    labels = {"job": "shop", **LABELS.get(name, {"name": "bad"}), **rule["labels"]}
    alert = {"exp_labels": labels, "exp_annotations": {"summary": summary}}
    checks = [
        {"alertname": name, "eval_time": f"{minute}m", "exp_alerts": alerts}
        for minute, alerts in ((quiet_at, []), (firing_at, [alert]))
    ]
    return {"interval": "1m", "input_series": given, "alert_rule_test": checks}


def test_each_alert_fires_when_it_should(tmp_path):
    suite = {"rule_files": ["alerts.yml"], "tests": [promtool_test(rule) for rule in rules()]}
    (tmp_path / "alerts.yml").write_text(printed("alerts"))
    (tmp_path / "tests.yml").write_text(yaml.safe_dump(suite))

    command = [tool("promtool"), "test", "rules", "tests.yml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
    assert len(suite["tests"]) == len(CASES)


def queries():
    """Returns each query of the dashboard, and each selector that its variables and alerts use."""
    dashboard = json.loads(printed("grafana"))
    found = [it["expr"] for panel in dashboard["panels"] for it in panel.get("targets", ())]
    _, job = dashboard["templating"]["list"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", job["query"]).groups()
    found.append(f'{metric}{{{label}="shop"}}')
    for rule in rules():
        found += re.findall(r"(?:seawall|resilience4j)_\w+(?:\{.*?\})?", rule["expr"])
    return {it.replace("$job", "shop").replace("$__rate_interval", "1m") for it in found}


def start(stack, command, **options):
    process = stack.enter_context(subprocess.Popen(command, text=True, **options))
    stack.callback(process.kill)
    return process


def test_every_query_returns_data_from_the_demo(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    demo_port, port, token_file = free_port(), free_port(), tmp_path / "token"
    scrape = {
        "job_name": "shop",
        "scrape_interval": "1s",
        "metrics_path": "/actuator/prometheus",
        "authorization": {"credentials_file": str(token_file)},
        "static_configs": [{"targets": [f"127.0.0.1:{demo_port}"]}],
    }
    token_file.write_text("not known yet")
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [scrape]}))
    prometheus = [tool("prometheus"), f"--web.listen-address=127.0.0.1:{port}", "--log.level=error"]
    prometheus += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    demo = [sys.executable, "-u", "-m", "seawall", "demo", "--dashboard", f"--port={demo_port}"]
    empty = queries()
    assert len(empty) > 40

    with ExitStack() as stack:
        client = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False)
        )
        start(stack, prometheus, cwd=tmp_path)
        output = start(stack, demo, stdout=subprocess.PIPE).stdout
        token_file.write_text(
            next(it for it in output if "#token=" in it).partition("=")[2].strip()
        )

        def has_data(query):
            try:
                reply = client.get("/api/v1/query", params={"query": query})
            except httpx.TransportError:
                return False
            assert reply.status_code in (200, 503), reply.text
            found = reply.json()["data"]["result"] if reply.is_success else ()
            return any(math.isfinite(float(it["value"][1])) for it in found)

        def all_have_data():
            if has_data("up == 1"):
                empty.difference_update(list(filter(has_data, empty)))
            return not empty

        try:
            until(all_have_data, 45, pause=0.3)
        finally:
            assert not empty
