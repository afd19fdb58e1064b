"""Drives the sync and async clients of openai and anthropic through one blocking interface."""

import asyncio
import inspect
import ssl
from importlib import import_module

import httpx2

import seawall

LLMS = ["openai", "openai async", "anthropic", "anthropic async"]
REQUEST = {"model": "model", "max_tokens": 100, "messages": [{"role": "user", "content": "Hello"}]}
# Loading the system's certificates takes longer than a test.
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Llm:
    """`client` is the protected client, after `protect`."""

    def __init__(self, kind, url):
        self.name, self.is_async, self.url = kind.split()[0], kind.endswith("async"), url
        self.sdk = import_module(self.name)
        self._runner, self._clients = asyncio.Runner(), []

    def new_client(self, **options):
        name = "Async" * self.is_async + {"openai": "OpenAI", "anthropic": "Anthropic"}[self.name]
        http = (httpx2.AsyncClient if self.is_async else httpx2.Client)(
            trust_env=False, verify=_TLS
        )
        options = {"base_url": self.url, "api_key": "dummy", "http_client": http, **options}
        self._clients.append(getattr(self.sdk, name)(**options))
        return self._clients[-1]

    def protect(self, *policies, fallback=None, **options):
        pipeline = seawall.Pipeline(*policies, fallback=fallback)
        self.client = seawall.clients.protect(self.new_client(), pipeline, **options)

    def endpoint(self, client=None):
        client = client or self.client
        return client.chat.completions if self.name == "openai" else client.messages

    def run(self, result):
        """Return `result`, awaited if it needs to be."""

        async def awaited():
            return await result

        return self._runner.run(awaited()) if inspect.isawaitable(result) else result

    def create(self, client=None, **options):
        return self.run(self.endpoint(client).create(**{**REQUEST, **options}))

    def next(self, stream):
        """Return the next item, or `None` at the end."""
        return self.run(anext(stream, None)) if self.is_async else next(stream, None)

    def text(self, stream):
        """Read a stream to its end, and return its text."""
        events = iter(lambda: self.next(stream), None)
        if self.name == "openai":
            return "".join(each.choices[0].delta.content for each in events)
        return "".join(each.delta.text for each in events if each.type == "content_block_delta")

    def enter(self, manager):
        return self.run(manager.__aenter__() if self.is_async else manager.__enter__())

    def exit(self, manager):
        leave = manager.__aexit__ if self.is_async else manager.__exit__
        self.run(leave(None, None, None))

    def close(self):
        for client in self._clients:
            self.run(client.close())
        self._runner.close()
