"""A definite answer does not take back a request that came before it."""

import pytest
import requests
import urllib3

import seawall
from seawall.core import classify
from seawall.core.effects import EffectWatch
from tests.clients.scripted import DROP, Reply, ScriptedServer
from tests.support.clients import with_boto3
from tests.support.faulty_server import FaultyServer


@pytest.fixture
def server():
    with ScriptedServer() as server:
        yield server


@pytest.mark.parametrize(("earlier", "doubt"), [([], False), ([DROP], True), ([Reply(503)], True)])
def test_the_retries_of_a_requests_adapter(server, earlier, doubt):
    server.script(*earlier, Reply(402))
    retries = urllib3.Retry(2, allowed_methods=None, status_forcelist=[503])

    with requests.Session() as session, pytest.raises(requests.HTTPError) as caught:
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retries))
        session.post(server.url).raise_for_status()

    assert classify.may_have_taken_effect(caught.value) is doubt


@pytest.mark.parametrize("reraise", [False, True])
@pytest.mark.parametrize("earlier", [[], [DROP]])
def test_the_retries_of_tenacity(server, earlier, reraise):
    tenacity = pytest.importorskip("tenacity")
    server.script(*earlier, Reply(402))
    stop = tenacity.stop_after_attempt(len(earlier) + 1)

    with pytest.raises((requests.HTTPError, tenacity.RetryError)) as caught:
        tenacity.Retrying(stop=stop, reraise=reraise)(
            lambda: requests.post(server.url).raise_for_status()
        )

    assert classify.may_have_taken_effect(caught.value) is bool(earlier)


def test_an_aws_token_that_has_been_used():
    body = {"__type": "IdempotentParameterMismatchException"}
    with FaultyServer(400, body=body) as server, pytest.raises(Exception) as caught:
        with_boto3(server)

    assert classify.is_definite(caught.value)
    assert classify.may_have_taken_effect(caught.value)


@pytest.mark.parametrize(("status", "doubt"), [(402, False), (500, True)])
def test_a_protected_client_that_returns_a_failure(server, status, doubt):
    server.script(Reply(status))
    session = seawall.clients.protect(requests.Session(), seawall.Retry("r"))

    with session, EffectWatch() as watch:
        assert session.post(server.url).status_code == status

    assert watch.succeeded is doubt
