"""One blocking interface to every client, so that one suite covers them all."""

import asyncio
import inspect
import ssl
from contextvars import copy_context
from functools import partial
from typing import NamedTuple

import aiohttp
import httpx
import httpx2
import requests

from seawall.clients import protect

# Shared, because loading the certificates would take most of each test's time.
TLS = ssl.create_default_context()


class Answer(NamedTuple):
    status: int
    body: bytes
    response: object


class Driver:
    """`request(method, url, body=, headers=, timeout=, stream=, files=)` gives an `Answer`."""

    is_async = False
    always_streams = False
    client = proxy = None

    def protect(self, *policies, connections=10, **options):
        self.client = protect(self.build(connections), *policies, **options)
        return self

    def get(self, url, **options):
        return self.request("GET", url, **options)

    def request(self, method, url, *, within=None, **options):
        """`within` is a guard around the caller, not one of the client's."""
        send = self.send if within is None else within(self.send)
        return self.run(send(method, url, **options))

    def run(self, result):
        return result

    def chunks(self, *chunks):
        yield from chunks

    def close(self):
        if self.client is not None:
            self.client.close()


class AsyncDriver(Driver):
    is_async = True

    def __init__(self):
        self.runner = asyncio.Runner()

    def run(self, result):
        return (
            self.runner.run(result, context=copy_context())
            if inspect.iscoroutine(result)
            else result
        )

    async def chunks(self, *chunks):
        for chunk in chunks:
            yield chunk

    def close(self):
        if self.client is not None:
            self.run((getattr(self.client, "aclose", None) or self.client.close)())
        self.runner.close()


class Httpx(Driver):
    def __init__(self, library):
        super().__init__()
        self.library = library
        self.timeout_error, self.connect_error = library.ReadTimeout, library.ConnectError
        self.broken_error = library.TransportError
        self.header_error = library.LocalProtocolError

    def build(self, connections):
        kind = self.library.AsyncClient if self.is_async else self.library.Client
        limits = self.library.Limits(max_connections=connections)
        options = {"limits": limits, "proxy": self.proxy, "follow_redirects": True}
        return kind(verify=TLS, trust_env=False, **options)

    def prepare(self, method, url, body=None, timeout=30, **options):
        timeout = timeout and self.library.Timeout(30, read=timeout)
        return self.client.build_request(method, url, content=body, timeout=timeout, **options)

    def send(self, method, url, stream=False, **options):
        response = self.client.send(self.prepare(method, url, **options), stream=stream)
        assert response.is_closed != stream
        return Answer(response.status_code, response.read(), response)


class AsyncHttpx(Httpx, AsyncDriver):
    async def send(self, method, url, stream=False, **options):
        response = await self.client.send(self.prepare(method, url, **options), stream=stream)
        assert response.is_closed != stream
        return Answer(response.status_code, await response.aread(), response)


class Requests(Driver):
    timeout_error, connect_error = requests.ReadTimeout, requests.ConnectionError
    broken_error = requests.RequestException
    header_error = ValueError

    def build(self, connections):
        session = requests.Session()
        session.trust_env = False
        session.proxies = {"https": self.proxy} if self.proxy else {}
        pool = requests.adapters.HTTPAdapter(pool_maxsize=connections, pool_block=True)
        session.mount("http://", pool)
        return session

    def send(self, method, url, body=None, timeout=30, **options):
        timeout = (30, timeout) if isinstance(timeout, float) else timeout
        response = self.client.request(method, url, data=body, timeout=timeout, **options)
        return Answer(response.status_code, response.content, response)


class Aiohttp(AsyncDriver):
    always_streams = True
    timeout_error, connect_error = aiohttp.SocketTimeoutError, aiohttp.ClientConnectorError
    broken_error = aiohttp.ClientError
    header_error = ValueError

    def build(self, connections):
        async def build():
            connector = aiohttp.TCPConnector(limit=connections)
            return aiohttp.ClientSession(connector=connector, proxy=self.proxy)

        return self.run(build())

    async def send(self, method, url, body=None, timeout=30, stream=True, files=None, **options):
        if files is not None:
            body = aiohttp.FormData()
            for name, content in files.items():
                body.add_field(name, content, filename=name)
        if not isinstance(timeout, aiohttp.ClientTimeout):
            timeout = aiohttp.ClientTimeout(sock_read=timeout)
        async with self.client.request(method, url, data=body, timeout=timeout, **options) as reply:
            return Answer(reply.status, await reply.content.read(), reply)


DRIVERS = {
    "httpx": partial(Httpx, httpx),
    "httpx-async": partial(AsyncHttpx, httpx),
    "httpx2": partial(Httpx, httpx2),
    "httpx2-async": partial(AsyncHttpx, httpx2),
    "requests": Requests,
    "aiohttp": Aiohttp,
}
