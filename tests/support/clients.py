"""Real clients, each as a function that makes one POST to a `FaultyServer`.

`CLIENTS[name](server)` reads the whole reply, and raises the client's own error for a failure or a
bad status. Their own retries are off. The gRPC equivalents are in `faulty_grpc.py`.
"""

import asyncio
import functools
import ssl
import urllib.request
from importlib import import_module


@functools.cache
def _trusting(ca_file):
    return ssl.create_default_context(cafile=ca_file)


def with_urllib(server):
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}),
        urllib.request.HTTPSHandler(context=_trusting(server.ca_file)),
    )
    request = urllib.request.Request(server.url, b"{}")
    if server.proxy:  # A handler would let the environment's no_proxy decide.
        request.set_proxy(server.proxy.removeprefix("http://"), "http")
    with opener.open(request, timeout=min(server.connect_timeout, server.read_timeout)) as reply:
        return reply.read()


def with_urllib3(server):
    """urllib3 raises for a status only if it is told to retry that status."""
    import urllib3

    timeout = urllib3.Timeout(connect=server.connect_timeout, read=server.read_timeout)
    retries = urllib3.Retry(
        total=None,
        connect=0,
        read=0,
        other=0,
        status=0,
        redirect=2,
        allowed_methods=None,
        status_forcelist=range(400, 600),
    )
    options = {"ca_certs": server.ca_file, "timeout": timeout, "retries": retries}
    manager = functools.partial(urllib3.ProxyManager, server.proxy)
    with (manager if server.proxy else urllib3.PoolManager)(**options) as pool:
        return pool.request("POST", server.url, body=b"{}").data


def with_requests(server):
    import requests

    with requests.Session() as session:
        session.trust_env = False
        response = session.post(
            server.url,
            b"{}",
            verify=server.ca_file,
            proxies={"https": server.proxy},
            timeout=(server.connect_timeout, server.read_timeout),
        )
        response.raise_for_status()
        return response.content


def httpx_options(library, server):
    return {
        "verify": _trusting(server.ca_file),
        "proxy": server.proxy,
        "timeout": library.Timeout(server.read_timeout, connect=server.connect_timeout),
        "follow_redirects": True,
        "trust_env": False,
    }


def with_httpx(name, server):
    library = import_module(name)
    with library.Client(**httpx_options(library, server)) as client:
        return client.post(server.url, content=b"{}").raise_for_status().content


async def with_async_httpx(name, server):
    library = import_module(name)
    async with library.AsyncClient(**httpx_options(library, server)) as client:
        return (await client.post(server.url, content=b"{}")).raise_for_status().content


async def with_aiohttp(server):
    import aiohttp

    timeout = aiohttp.ClientTimeout(
        sock_connect=server.connect_timeout, sock_read=server.read_timeout
    )
    options = {"data": b"{}", "ssl": _trusting(server.ca_file), "proxy": server.proxy}
    async with (
        aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as session,
        session.post(server.url, **options) as response,
    ):
        return await response.read()


def llm_client(name, server, max_retries=0):
    """An `openai.OpenAI` or an `anthropic.Anthropic` that talks to `server`."""
    import httpx2

    sdk, options = import_module(name), httpx_options(httpx2, server)
    return (sdk.OpenAI if name == "openai" else sdk.Anthropic)(
        base_url=server.url,
        api_key="dummy",
        max_retries=max_retries,
        timeout=options["timeout"],
        http_client=httpx2.Client(**options),
    )


def with_llm(name, server, max_retries=0, **options):
    with llm_client(name, server, max_retries) as client:
        endpoint = client.chat.completions if name == "openai" else client.messages
        messages = [{"role": "user", "content": "Hello"}]
        reply = endpoint.create(model="model", max_tokens=1, messages=messages, **options)
        return list(reply) if options.get("stream") else reply


@functools.cache
def aws_session():
    import boto3
    import botocore.session

    core = botocore.session.Session()
    core.set_config_variable("metadata_service_num_attempts", 0)
    core.set_config_variable("defaults_mode", "legacy")
    return boto3.Session("dummy", "dummy", region_name="us-east-1", botocore_session=core)


def aws_client(service, server, attempts=1):
    from botocore.config import Config

    config = Config(
        connect_timeout=server.connect_timeout,
        read_timeout=server.read_timeout,
        retries={"total_max_attempts": attempts, "mode": "legacy"},
        proxies={"https": server.proxy} if server.proxy else {},
    )
    return aws_session().client(
        service, endpoint_url=server.url, verify=server.ca_file, config=config
    )


def with_boto3(server, attempts=1):
    client = aws_client("dynamodb", server, attempts)
    try:
        return client.put_item(TableName="charges", Item={"id": {"S": "1"}})
    finally:
        client.close()


def _run(function, *args):
    return lambda server: asyncio.run(function(*args, server))


CLIENTS = {
    "urllib": with_urllib,
    "urllib3": with_urllib3,
    "requests": with_requests,
    "httpx": functools.partial(with_httpx, "httpx"),
    "httpx async": _run(with_async_httpx, "httpx"),
    "httpx2": functools.partial(with_httpx, "httpx2"),
    "httpx2 async": _run(with_async_httpx, "httpx2"),
    "aiohttp": _run(with_aiohttp),
    "openai": functools.partial(with_llm, "openai"),
    "anthropic": functools.partial(with_llm, "anthropic"),
    "boto3": with_boto3,
}
