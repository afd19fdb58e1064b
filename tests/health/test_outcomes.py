"""Every way for a check to say no."""

import asyncio
import enum
import subprocess
from concurrent.futures import Future
from dataclasses import dataclass

import flask
import httpx
import numpy as np
import pytest
import requests
import urllib3
from starlette.responses import JSONResponse

from seawall import CheckFailed, Degraded, Health, HealthStatus

State = enum.Enum("State", "SERVING UNHEALTHY")


@dataclass
class Row:
    status: object


def result_of(check):
    health = Health()
    health.add("it", check, timeout="20s")
    return health.run().checks["it"]


def from_requests(status):
    response = requests.Response()
    response.status_code = status
    return response


def finished(value):
    future = Future()
    future.set_result(value)
    return future


def report_of(value):
    health = Health()
    health.add("inner", lambda: value, timeout="20s")
    return health.run()


ANSWERS = {
    "UP": [
        *(None, True, 1, np.True_, "PONG", b"OK", [(1,)], (0,), object(), HealthStatus.UP),
        *({}, {"lag": 0}, {"status": "UP"}, {"status": 0}, {"ok": 1.0}, {"status": None}),
        *(from_requests(200), httpx.Response(204), subprocess.CompletedProcess([], 0)),
        # A check may end with a query, whatever the row says.
        *(Row("failed"), Row("error"), Row(500), Row(None), State.SERVING, {1: "a"}),
    ],
    "DEGRADED": [{"status": "yellow"}, {"status": "warn"}, HealthStatus.DEGRADED, Degraded()],
    "DOWN": [
        *(False, 0, 0.0, "", [], np.False_, np.array([True, False]), (False, "no route")),
        *(from_requests(500), httpx.Response(503), urllib3.HTTPResponse(status=404)),
        *({"status": "DOWN"}, {"status": "fail"}, {"status": 503}, {"status": False}),
        *({"ok": 0.0}, {"healthy": False}, "down", HealthStatus.DOWN, flask.Response(status=500)),
        *(subprocess.CompletedProcess([], 2), OSError("refused"), finished(False), "".isspace),
        *(Row("DOWN"), Row(State.UNHEALTHY), State.UNHEALTHY, {"Status": "unhealthy"}),
        *({"status": State.UNHEALTHY}, JSONResponse({}, 503), b"down\n"),
    ],
}


@pytest.mark.parametrize(
    ("value", "status"), [(value, status) for status in ANSWERS for value in ANSWERS[status]]
)
def test_what_a_check_returns(value, status):
    result = result_of(lambda: value)

    assert (result.status, result.error is None) == (status, status == "UP")


def test_a_report_of_other_checks_passes_its_status_on():
    assert [result_of(lambda it=it: report_of(it)).status for it in (1, 0)] == ["UP", "DOWN"]


def test_a_mapping_that_reports_a_failure_is_still_the_details():
    result = result_of(lambda: {"status": "DOWN", "replicas": 0})

    assert (result.error, result.details["replicas"]) == ("the check returned status: DOWN", 0)


@pytest.mark.parametrize(
    ("second", "status", "error_type"),
    [(Degraded("b"), "DEGRADED", "Degraded"), (CheckFailed("b"), "DOWN", "CheckFailed")],
)
def test_a_task_group_is_judged_by_its_leaves(second, status, error_type):
    async def fail(error):
        raise error

    async def check():
        async with asyncio.TaskGroup() as tasks:
            for error in (Degraded("a", lag=3), second):
                tasks.create_task(fail(error))

    result = result_of(check)

    assert (result.status, result.error, result.error_type) == (status, "a; b", error_type)
    assert result.details == {"lag": 3}
