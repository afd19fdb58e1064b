"""Calls an actuator without a server, and parses its metrics as Prometheus would."""

import asyncio
from contextlib import suppress

import httpx
from prometheus_client.parser import text_string_to_metric_families

from seawall.web import Actuator

TOKEN = "right-token"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


class Operator:
    """Sends requests, with the token unless `headers` are given, through ASGI or through WSGI."""

    def __init__(self, gateway, *arguments, **options):
        self.gateway = gateway
        self.actuator = Actuator(*arguments, **{"token": TOKEN, **options})

    def request(self, method, path, headers=BEARER, **options):
        url, options = f"http://service.test/actuator/{path}", {**options, "headers": headers}
        if self.gateway == "wsgi":
            transport = httpx.WSGITransport(self._wsgi)
            return httpx.Client(transport=transport).request(method, url, **options)
        transport = httpx.ASGITransport(self.actuator, root_path="/actuator")
        return asyncio.run(httpx.AsyncClient(transport=transport).request(method, url, **options))

    def _wsgi(self, environ, start_response):
        # httpx decodes the path as UTF-8, where a server gives its bytes as Latin-1.
        environ["PATH_INFO"] = environ["PATH_INFO"].encode().decode("latin-1")
        return self.actuator.wrap_wsgi(None)(environ, start_response)

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def read(self, path):
        reply = self.get(path)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def post(self, path, headers=BEARER, **fields):
        return self.request("POST", path, headers, json=fields)


class Scrape:
    """`scrape(name, **labels)` is the value of the one series that has those labels."""

    def __init__(self, text):
        self.text = text
        self.samples = [s for each in text_string_to_metric_families(text) for s in each.samples]

    def __call__(self, metric, /, **labels):
        (found,) = (
            s for s in self.samples if s.name == metric and labels.items() <= s.labels.items()
        )
        return found.value


def fail(guard, error=None, times=1):
    """Make calls through `guard` that raise."""

    def broken():
        raise error or OSError("refused")

    for _ in range(times):
        with suppress(Exception):
            guard.call(broken)
