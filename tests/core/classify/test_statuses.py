"""What each HTTP status, gRPC code and request to wait means, at its edges."""

import math
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from seawall import Retry
from seawall.core.classify.classification import for_status
from seawall.core.classify.responses import is_overload_status, response_status
from seawall.core.classify.retry_after import seconds_asked, wait_in_error, wait_in_headers
from seawall.core.classify.sdk_rules import http_status_of_grpc
from tests.support.calls import Script

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC).timestamp()


def statuses(fact, remote=True):
    return {it for it in range(100, 600) if getattr(for_status(it, remote=remote), fact)}


def test_the_meaning_of_every_status():
    declined = set(range(400, 500)) - {408, 409, 425, 429}

    assert statuses("transient") == {408, 425, 429, *range(500, 600)}
    assert statuses("definite") == statuses("no_effect") == declined
    assert statuses("no_effect", remote=False) == set()
    assert statuses("throttled") == {429, 503, 529}
    assert statuses("timeout") == {408, 504}
    assert statuses("lost_reply") == {502, 504}
    assert set(filter(is_overload_status, range(600))) == {408, 429, 503, 504, 529}
    assert [for_status(it, remote=True) for it in (99, 600, "503", None)] == [None] * 4


@pytest.mark.parametrize(
    ("name", "attributes", "status"),
    [
        ("Response", {"status_code": 503}, 503),
        ("ClientResponse", {"status": 200}, 200),
        ("Response", {"status": "paid"}, None),
        ("Response", {"status_code": property(lambda self: 1 / 0)}, None),
        ("Order", {"status": 503}, None),
    ],
)
def test_only_a_response_has_a_status(name, attributes, status):
    assert response_status(type(name, (), attributes)()) == status


@pytest.mark.parametrize(
    ("status", "codes"),
    {
        200: "OK",
        400: "INVALID_ARGUMENT FAILED_PRECONDITION OUT_OF_RANGE",
        401: "UNAUTHENTICATED",
        403: "PERMISSION_DENIED",
        404: "NOT_FOUND UNIMPLEMENTED",
        409: "ABORTED ALREADY_EXISTS",
        429: "RESOURCE_EXHAUSTED",
        499: "CANCELLED",
        500: "INTERNAL UNKNOWN DATA_LOSS",
        503: "UNAVAILABLE",
        504: "DEADLINE_EXCEEDED",
    }.items(),
)
def test_the_status_of_a_grpc_code(status, codes):
    assert {http_status_of_grpc(code) for code in codes.split()} == {status}


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        *[(0, 0), (b" 2 ", 2), ("1.5", 1.5), ("250ms", 0.25), (timedelta(minutes=1), 60)],
        *[("Tue, 01 Jan 2030 12:00:05 GMT", 5), ("Tue Jan  1 12:00:05 2030", 5)],
        *[("Tue, 01 Jan 2030 13:00:05 +0100", 5), ("Tue, 01 Jan 2030 11:00:00 GMT", 0)],
        *[(10**400, math.inf), ("9" * 400, math.inf), (1e18, math.inf), (0.5, 0.5), (-0.5, None)],
        *[
            ("Tue, 01 Jan 2030 12:00:05".ljust(width) + "GMT", it)
            for width, it in [(61, 5), (62, None)]
        ],
        *[(-1, None), (math.nan, None), (True, None), ("soon", None), ("x" * 100, None)],
    ],
    ids=lambda value: str(value)[:32],
)
def test_the_forms_of_a_request_to_wait(value, seconds):
    assert seconds_asked(value, NOON) == seconds


def test_a_date_without_a_zone_is_not_local_time(monkeypatch):
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "JST-9")
            time.tzset()
            assert seconds_asked("Tue Jan  1 12:00:05 2030", NOON) == 5
    finally:
        time.tzset()


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After-Ms": "1500", "Retry-After": "2"}, 1.5),
        ({"x-amz-retry-after": "250"}, 0.25),
        ({"Retry-After-Ms": "soon", "Retry-After": "2"}, 2),
        ({"Retry-After": "Tue, 01 Jan 2030 12:00:05 GMT", "Date": "7"}, 5),
        (
            {
                "Retry-After": "Tue, 01 Jan 2030 13:00:05 GMT",
                "Date": "Tue, 01 Jan 2030 13:00:00 GMT",
            },
            5,
        ),
        ({"Server": "nginx"}, None),
    ],
)
def test_headers_that_ask_to_wait(headers, seconds):
    assert wait_in_headers(headers, NOON) == seconds


def trailers(*pairs):
    return {"trailing_metadata": lambda: pairs or None}


@pytest.mark.parametrize(
    ("attributes", "seconds"),
    [
        ({"retry_after": 1, "headers": {"Retry-After": "2"}}, 1),
        ({"headers": {"Retry-After": "2"}}, 2),
        ({"response": SimpleNamespace(headers={"Retry-After": "3"})}, 3),
        ({"response": {"ResponseMetadata": {"HTTPHeaders": {"retry-after": "4"}}}}, 4),
        (trailers(("trace", "1"), ("grpc-retry-pushback-ms", "500")), 0.5),
        (trailers(("grpc-retry-pushback-ms", "-1")), math.inf),
        (trailers(), None),
        ({}, None),
    ],
)
def test_where_an_error_keeps_its_request_to_wait(attributes, seconds):
    assert wait_in_error(SimpleNamespace(**attributes), NOON) == seconds


def test_a_retry_counts_a_date_from_its_own_clock(clock):
    clock.advance(100)
    date, began = datetime.fromtimestamp(clock.wall() / 10**9 + 7, UTC), clock.now()
    retry = Retry("r", clock=clock, retry_after=lambda _: date)

    assert retry.call(Script(ConnectionError(), "ok")) == "ok"
    assert 7 <= (clock.now() - began) / 10**9 + 0.001 < 9
